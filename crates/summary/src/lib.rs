//! Internal to truexec: what an engine executes, as plain data.
//!
//! `truexec-engine` writes it and `truexec-report` reads it. Both re-export it, and neither needs the other.

mod device;
mod plan;

pub use device::{DeviceKind, DeviceSummary, Roofline, Transfers};
pub use plan::{KernelKind, KernelSummary, PlanSummary, SkippedPadding, TensorSummary, shares};
pub use truexec_tensor::Precision;

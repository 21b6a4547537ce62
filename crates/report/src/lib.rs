//! Benchmark reports: schema, findings and rendering.

mod plan;

pub use plan::{DeviceKind, DeviceSummary, KernelKind, KernelSummary, PlanSummary, Precision, TensorSummary};

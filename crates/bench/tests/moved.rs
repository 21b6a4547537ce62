//! Released items that another crate now defines. This compiles only while each is still at its old path.
//!
//! cargo-semver-checks sees one crate at a time, and takes them for removed. `cargo xtask semver` excuses
//! just those that have a line here.

#![allow(unused_imports, reason = "that they resolve is the test")]

use truexec_bench::Candidate;
use truexec_bench::ChannelDeviation;
use truexec_bench::Deviation;
use truexec_bench::Overflow;
use truexec_bench::Untuned;
use truexec_bench::find_overflows;
use truexec_engine::Progress;
use truexec_engine::Request;
use truexec_engine::Timing;
use truexec_report::DeviceKind;
use truexec_report::DeviceSummary;
use truexec_report::KernelKind;
use truexec_report::KernelSummary;
use truexec_report::PlanSummary;
use truexec_report::Roofline;
use truexec_report::TensorSummary;
use truexec_report::Transfers;

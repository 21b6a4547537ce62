//! Benchmark reports: what was measured, what it means, and how it is shown.
//!
//! Measuring writes samples and facts into a [`Report`]. Its statistics, its [findings](Finding), a
//! [`Comparison`], a [`Sweep`] and every [rendering](Render) are pure functions of that data, so they
//! give the same answer on a laptop as on the machine that measured. [`Saved`] reads them back, and reads
//! trtexec's logs and exports into the same form.
//!
//! ```
//! use truexec_report::{Code, Report, Samples};
//!
//! let mut report = Report::default();
//! report.samples = Samples::of_compute((0..1000).map(|i| if i % 400 == 399 { 70.0 } else { 2.0 }));
//! report.analyze();
//!
//! assert_eq!(report.compute_ms.as_ref().map(|compute| compute.median), Some(2.0));
//! assert_eq!(report.findings[0].code, Code::Outliers);
//! ```

mod compare;
mod explain;
mod findings;
mod generation;
mod json;
mod load;
mod mix;
mod plan_difference;
mod profile;
mod render;
mod report;
mod samples;
mod saved;
mod sweep;
mod telemetry;
mod text;
mod trtexec;
mod words;

pub use compare::{Comparison, OutputComparison, Side};
pub use explain::Explanation;
pub use findings::{Code, Finding};
pub use generation::Generation;
pub use json::to_json;
pub use load::{Arrivals, Load};
pub use mix::{Compilations, MixedShape, Padding};

pub use plan_difference::KernelChange;
pub use profile::{Bound, KernelTime, Profile};
pub use render::Render;
pub use report::{Check, ColdStart, InputOrigin, PrecisionSummary, Report, Stop};
pub use samples::{Sample, Samples, Summary};
pub use saved::Saved;
pub use sweep::{Curve, Point, Setting, Sweep};
pub use telemetry::{Process, Reading, Telemetry};
pub use truexec_stats::Verdict;
pub use truexec_summary::{
    DeviceKind, DeviceSummary, KernelKind, KernelSummary, PlanSummary, Precision, Roofline, TensorSummary,
    Transfers,
};
#[doc(hidden)]
pub use words::{printable, some_of};

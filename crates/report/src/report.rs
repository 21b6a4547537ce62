//! One benchmark run: the facts and samples that measuring wrote, and the figures drawn from them.
//!
//! Everything but the facts is recomputed by [`Report::analyze`]. A run known only by its summary
//! figures, such as one read from a log, is a report with no samples, and keeps the figures it was given.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::findings::{self, Finding};
use crate::generation::Generation;
use crate::json::Schema;
use crate::load::Load;
use crate::mix::{self, Compilations, MixedShape, Padding};
use crate::profile::{KernelTime, Profile};
use crate::samples::{Samples, Summary};
use crate::telemetry::Telemetry;
use truexec_summary::{DeviceKind, DeviceSummary, KernelSummary, PlanSummary, Precision, shares};

/// One benchmark run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    schema: Schema,
    /// The program that measured, with its version.
    pub producer: String,
    /// The name of the model or engine file.
    pub model: String,
    /// Its whole path, as a log's command gave it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model_path: Option<String>,
    /// Whether the figures are those of a log's summary. They stand, whatever the samples would give.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_from_summary: bool,
    /// The file that it was read back from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// Its place in that file, counted from 1, if that is a log of several runs. Those that failed count too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source_run: Option<usize>,
    /// Where it ran.
    pub device: DeviceSummary,
    /// Samples in one inference.
    pub batch: Option<usize>,
    /// Timed inferences, the warm-up not included.
    pub iterations: Option<usize>,
    /// From the first timed request's start to the last one's result.
    pub wall_seconds: Option<f64>,
    /// The time between two device events around one inference.
    pub compute_ms: Option<Summary>,
    /// See [`Sample::latency_ms`](crate::Sample::latency_ms).
    pub latency_ms: Option<Summary>,
    /// The host's time to submit one inference.
    pub enqueue_ms: Option<Summary>,
    /// The copy of the inputs to the device.
    pub copy_in_ms: Option<Summary>,
    /// The copy of the outputs to the host.
    pub copy_out_ms: Option<Summary>,
    /// The wait before being served, where requests arrive at a set rate.
    pub queue_ms: Option<Summary>,
    /// Inferences completed over the wall time.
    pub batches_per_second: Option<f64>,
    /// Samples completed over the wall time.
    pub samples_per_second: Option<f64>,
    /// The throughput that trtexec printed, which `--batch` may have multiplied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claimed_per_second: Option<f64>,
    /// The whole board's energy for one sample.
    pub joules_per_sample: Option<f64>,
    /// The precision asked for, and those executed.
    pub precision: PrecisionSummary,
    /// Whatever is surprising about the run, each with its reason.
    pub findings: Vec<Finding>,
    /// How requests were offered.
    pub load: Load,
    /// The shapes that the requests took in rotation, if there were several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mix: Vec<MixedShape>,
    /// The requests that waited for a compiler, if any did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compilations: Option<Compilations>,
    /// How much of the work is on padding, if any is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub padding: Option<Padding>,
    /// If a decoder generated tokens. An inference is then a step, and its time the wall time between two tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<Generation>,
    /// Why the run ended.
    pub stop: Option<Stop>,
    /// The costs paid once, which no other figure includes.
    pub cold_start: ColdStart,
    /// Where each input's values came from.
    pub inputs: Vec<InputOrigin>,
    /// What was checked before timing.
    pub checks: Vec<Check>,
    /// What a reader should know about how the figures were obtained.
    pub notes: Vec<String>,
    /// What the engine executed.
    pub plan: Option<PlanSummary>,
    /// Each kernel's time.
    pub profile: Option<Profile>,
    /// Without a `profile`: the same from a few inferences, which is taken only for the findings' sake.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quick_profile: Option<Profile>,
    /// The GPU's state beside the samples.
    pub telemetry: Option<Telemetry>,
    /// On a CPU: the time of a fixed loop before the run and after it, which shows what neighbours took.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_probe_ms: Option<[f64; 2]>,
    /// The compute times of the warm-up.
    pub warm_up_ms: Vec<f64>,
    /// Every timed request.
    pub samples: Samples,
}

/// The precision asked for, and those executed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PrecisionSummary {
    /// `None` is the file's own types.
    pub requested: Option<Precision>,
    /// See [`PlanSummary::flops_share`].
    pub flops_share: BTreeMap<Precision, f64>,
    /// The same kernels' share of time in each precision, if they were profiled.
    pub time_share: BTreeMap<Precision, f64>,
    /// The 8-bit scales were invented: the timings hold, the outputs do not.
    pub synthetic_scales: bool,
    /// From trtexec's files, which give no FLOPs: the share of the GEMM layers in each precision.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub layers_share: BTreeMap<Precision, f64>,
    /// From trtexec's log: its first warnings that work runs wider than was asked.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub builder_warnings: Vec<String>,
    /// From trtexec's log: the narrow types that its flags name, the narrowest first. They have no effect on a loaded engine.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub flags: Vec<Precision>,
}

impl PrecisionSummary {
    /// The best known shares of the work, and what they are shares of.
    pub(crate) fn executed(&self) -> (&BTreeMap<Precision, f64>, &'static str) {
        if self.flops_share.is_empty() {
            (&self.layers_share, "layers")
        } else {
            (&self.flops_share, "FLOPs")
        }
    }
}

/// Why a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Stop {
    /// The median's interval became tight.
    Settled,
    /// Time ran out before it did.
    Unsettled,
    /// It ran the number of iterations asked for.
    Iterations,
    /// It ran for the time asked for.
    Duration,
    /// The user stopped it.
    Interrupted,
}

/// The costs paid once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ColdStart {
    /// Building the engine from ONNX.
    pub build_ms: Option<f64>,
    /// Loading the engine from its file.
    pub load_ms: Option<f64>,
    /// Making an execution context and running the first inference on it.
    pub first_inference_ms: Option<f64>,
}

/// Where one input's values came from. Data changes a GPU's power draw, and so its speed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct InputOrigin {
    /// The input's name.
    pub name: String,
    /// In words: `ones`, `random ids below 30522, seed 0`, `given (checksum 3fa2c1d0)`.
    pub values: String,
}

impl InputOrigin {
    /// Describes one input's values.
    pub fn new(name: impl Into<String>, values: impl Into<String>) -> Self {
        Self { name: name.into(), values: values.into() }
    }
}

/// Something checked before timing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Check {
    /// A fixed name for scripts, such as `finite`.
    pub name: String,
    /// Whether it held.
    pub passed: bool,
    /// What was found, in words.
    pub detail: String,
}

impl Check {
    /// Records one check.
    pub fn new(name: impl Into<String>, passed: bool, detail: impl Into<String>) -> Self {
        Self { name: name.into(), passed, detail: detail.into() }
    }
}

impl Report {
    /// Draws every figure and finding from the facts and samples. Doing it twice changes nothing.
    pub fn analyze(&mut self) {
        self.sum_up_samples();
        mix::analyze(&mut self.mix, &self.samples);
        self.sum_up_plan();
        self.sum_up_throughput();
        if let Some(generation) = &mut self.generation {
            generation.analyze(&self.samples, self.batch.unwrap_or(1));
        }
        self.findings = findings::of_run(self);
    }

    fn sum_up_samples(&mut self) {
        let columns = [
            (&mut self.compute_ms, &self.samples.compute_ms),
            (&mut self.latency_ms, &self.samples.latency_ms),
            (&mut self.enqueue_ms, &self.samples.enqueue_ms),
            (&mut self.copy_in_ms, &self.samples.copy_in_ms),
            (&mut self.copy_out_ms, &self.samples.copy_out_ms),
            (&mut self.queue_ms, &self.samples.queue_ms),
        ];
        for (summary, column) in columns.into_iter().filter(|(_, column)| !column.is_empty()) {
            let of_column = Summary::of(column);
            match summary {
                Some(logged) if self.is_from_summary && self.samples.averaged_over.is_none() => {
                    *logged = logged.completed_by(of_column.unwrap_or_default());
                }
                _ if self.samples.averaged_over.is_none() => *summary = of_column,
                None => *summary = of_column.map(|averages| Summary::of_median(averages.median)),
                Some(_) => {}
            }
        }
        if self.samples.are_requests() {
            self.iterations = Some(self.samples.len());
        }
    }

    fn sum_up_plan(&mut self) {
        let compute_ms = self.median_ms();
        let profiled_shape =
            self.mix.iter().find_map(|shape| Some((shape.plan.as_ref()?, shape.compute_ms.as_ref())));
        let of_shape = profiled_shape.map(|(plan, compute)| (plan, compute.map(|compute| compute.median)));
        if let Some((plan, compute_ms)) = self.plan.as_ref().map(|plan| (plan, compute_ms)).or(of_shape) {
            self.profile
                .iter_mut()
                .chain(&mut self.quick_profile)
                .for_each(|profile| profile.analyze(plan, compute_ms));
        }
        let Some(plan) = &self.plan else { return };
        if plan.is_complete() {
            (self.device, self.batch) = (plan.device.clone(), Some(plan.batch.max(1)));
            self.precision.requested = plan.requested;
            self.precision.flops_share = plan.flops_share();
            self.precision.synthetic_scales = plan.synthetic_scales;
        } else {
            let heavy = plan.kernels.iter().filter(|kernel| kernel.kind.is_heavy());
            self.precision.layers_share = shares(heavy.map(|kernel| (kernel.precision, 1.0)));
        }
        let heavy = self.timed_kernels().filter(|(kernel, _)| kernel.has_gemms());
        self.precision.time_share = shares(heavy.map(|(kernel, time)| (kernel.precision, time.ms)));
    }

    /// Counts only requests that have a sample. A throughput that was merely claimed is kept, to be judged.
    fn sum_up_throughput(&mut self) {
        if let Some(seconds) =
            self.wall_seconds.filter(|&seconds| seconds > 0.0 && self.samples.are_requests())
        {
            let logged = self.batches_per_second.filter(|_| self.is_from_summary);
            self.batches_per_second = logged.or(Some(self.samples.len() as f64 / seconds));
        }
        if let Some((batches, batch)) = self.batches_per_second.zip(self.batch) {
            self.samples_per_second = Some(batches * batch as f64);
        }
        if let Some(seconds) = self.wall_seconds.filter(|&seconds| seconds > 0.0 && !self.mix.is_empty()) {
            let samples: f64 =
                self.mix.iter().map(|shape| shape.iterations as f64 * shape.batch as f64).sum();
            self.samples_per_second = Some(samples / seconds);
        }
        let watts = self.telemetry.as_ref().and_then(Telemetry::mean_watts);
        if let Some((watts, rate)) = watts.zip(self.samples_per_second) {
            self.joules_per_sample = Some(watts / rate);
        }
    }

    /// Where it was read back from, in words.
    pub(crate) fn origin(&self) -> Option<String> {
        let source = self.source.as_ref()?;
        Some(self.source_run.map_or(source.clone(), |number| format!("{source}, run {number}")))
    }

    /// What to call it among other runs: where it was read from, or else its model.
    pub(crate) fn name(&self) -> String {
        self.origin().unwrap_or(self.model.clone())
    }

    /// The median compute time.
    pub fn median_ms(&self) -> Option<f64> {
        self.compute_ms.as_ref().map(|compute| compute.median)
    }

    /// The plan that a profile would be of: the run's, or that of one of its shapes.
    pub(crate) fn profiled_plan(&self) -> Option<&PlanSummary> {
        self.plan.as_ref().or_else(|| self.mix.iter().find_map(|shape| shape.plan.as_ref()))
    }

    /// The profile that was asked for, or else the quick one, with its plan.
    pub(crate) fn any_profile(&self) -> Option<(&PlanSummary, &Profile)> {
        self.profiled_plan().zip(self.profile.as_ref().or(self.quick_profile.as_ref()))
    }

    /// The plan's kernels with their times; empty without a profile.
    pub(crate) fn timed_kernels(&self) -> impl Iterator<Item = (&KernelSummary, &KernelTime)> {
        let kernels = self.profiled_plan().into_iter().flat_map(|plan| &plan.kernels);
        kernels.zip(self.profile.iter().flat_map(|profile| &profile.kernels))
    }

    pub(crate) fn on_gpu(&self) -> bool {
        self.device.kind == DeviceKind::Cuda
    }
}

//! One run of a log, gathered message by message into a report. What it keeps is bounded, however long
//! the log.

use itertools::Itertools;
use truexec_stats::samples_needed;

use super::command::{self, Setup};
use super::exports::ExportKind;
use super::join::LoggedRun;
use super::layers;
use super::messages::{Message, Stage, Topic, number_between};
use crate::report::{PrecisionSummary, Report};
use crate::samples::{Samples, Summary};
use truexec_summary::Transfers;
use truexec_summary::{DeviceKind, DeviceSummary, KernelSummary, PlanSummary, Precision, TensorSummary};

const MAX_ITEMS: usize = 100_000;
const MAX_WARNINGS: usize = 3;
const MAX_FIGURES_BYTES: usize = 2000;

#[derive(Default)]
pub(super) struct Run {
    pub(super) setup: Setup,
    /// Whether anything showed that this is trtexec's text and not other prose.
    is_certain: bool,
    has_banner: bool,
    has_failed: bool,
    first_error: Option<String>,
    inputs: Vec<TensorSummary>,
    precision: PrecisionSummary,
    has_explicit_scales: bool,
    layers: Vec<KernelSummary>,
    dumped_layers: Vec<KernelSummary>,
    gpu_layers: usize,
    layer_ms: Vec<(String, f64)>,
    queries: Option<f64>,
    averages: Samples,
    averages_have_gap: bool,
    throughput: Option<f64>,
    wall_seconds: Option<f64>,
    compute_seconds: Option<f64>,
    /// Each stage's figures without their spaces: `min=1.2ms,max=1.4ms,...`.
    figures: [String; 6],
    heading: Option<Stage>,
}

fn push_bounded<T>(items: &mut Vec<T>, item: Option<T>, most: usize) {
    items.extend(item.filter(|_| items.len() < most));
}

impl Run {
    fn has_summary(&self) -> bool {
        self.throughput.is_some() || self.figures.iter().any(|text| !text.is_empty())
    }

    /// Whether the message must belong to a later run.
    pub(super) fn is_over_before(&self, message: &Message) -> bool {
        let has_summary = self.has_summary();
        match message.topic {
            Topic::Started | Topic::Typed => self.has_banner || has_summary || !self.averages.is_empty(),
            Topic::Figures(stage) | Topic::Heading(stage) => !self.figures[stage as usize].is_empty(),
            Topic::Throughput => {
                self.throughput.is_some() && number_between(message.rest, "", "qps").is_some()
            }
            Topic::Setting(_) | Topic::InputShape | Topic::InputBinding | Topic::Queries | Topic::Average => {
                has_summary
            }
            _ => false,
        }
    }

    pub(super) fn read(&mut self, &Message { topic, opening, rest }: &Message) {
        let number = |unit: &str| number_between(rest, "", unit);
        match topic {
            Topic::Started | Topic::Ended | Topic::Failed => {
                self.setup.read_command(rest);
                (self.has_banner, self.is_certain, self.has_failed) = (true, true, topic == Topic::Failed);
            }
            Topic::Typed => {
                self.setup = Setup::default();
                self.setup.read_command(&format!("-{rest}"));
            }
            Topic::Error => _ = self.first_error.get_or_insert_with(|| rest.chars().take(300).collect()),
            Topic::Setting(name) => {
                self.setup.read_setting(name, rest);
                self.is_certain |= matches!(name, "maxBatch" | "deviceName" | "version");
            }
            Topic::InputShape => self.add_input(rest.rsplit_once('=')),
            Topic::InputBinding => {
                let binding = rest.rsplit_once(" with dimensions ");
                self.add_input(binding.and_then(|(name, rest)| Some((name, rest.split(' ').next()?))));
            }
            Topic::InventedScales => self.precision.synthetic_scales = true,
            Topic::ExplicitScales => self.has_explicit_scales = true,
            Topic::Fallback => {
                let warning = format!("{} {rest}", opening.trim_end()).chars().take(300).collect();
                push_bounded(&mut self.precision.builder_warnings, Some(warning), MAX_WARNINGS);
            }
            Topic::Layer => push_bounded(&mut self.layers, layers::from_verbose_line(rest), MAX_ITEMS),
            Topic::DumpedLayer => {
                push_bounded(&mut self.dumped_layers, layers::from_dumped_line(rest), MAX_ITEMS)
            }
            Topic::GpuLayer => self.gpu_layers += 1,
            Topic::FlopsShare => {
                let share = |precision: Precision| {
                    Some((precision, number_between(rest, &format!("{precision} ="), "%")? / 1e2))
                };
                self.precision.flops_share = Precision::ALL.iter().copied().filter_map(share).collect();
            }
            Topic::Queries => {
                (self.queries, self.wall_seconds) = (number("queries"), number_between(rest, "over", "s"));
            }
            Topic::Average => _ = self.add_average(rest),
            Topic::Omitted => self.averages_have_gap = true,
            Topic::Throughput => self.throughput = number("qps").or(self.throughput),
            Topic::WallTime => self.wall_seconds = number("s").or(self.wall_seconds),
            Topic::TotalCompute => self.compute_seconds = number("s").or(self.compute_seconds),
            Topic::Figures(stage) => self.add_figures(stage, rest),
            Topic::Heading(stage) => self.heading = Some(stage),
            Topic::Figure => {
                let name = match number_between(rest, " at ", "%") {
                    Some(percent) => format!("percentile({percent}%)"),
                    None => opening.replace(':', ""),
                };
                if let Some((stage, ms)) = self.heading.zip(number("ms")) {
                    self.add_figures(stage, &format!("{name}={ms}ms,"));
                }
            }
            Topic::Profile => self.layer_ms.clear(),
        }
    }

    pub(super) fn add_figures(&mut self, stage: Stage, text: &str) {
        let figures = &mut self.figures[stage as usize];
        let room = MAX_FIGURES_BYTES.saturating_sub(figures.len());
        figures.extend(text.chars().filter(|character| !character.is_whitespace()).take(room));
    }

    pub(super) fn add_layer_time(&mut self, layer: (String, f64)) {
        push_bounded(&mut self.layer_ms, Some(layer), MAX_ITEMS);
    }

    fn add_input(&mut self, described: Option<(&str, &str)>) {
        if let Some(input) = described.and_then(|(name, sizes)| command::input(name, sizes)) {
            self.inputs.retain(|known| known.name != input.name);
            push_bounded(&mut self.inputs, Some(input), 1000);
        }
    }

    fn add_average(&mut self, text: &str) -> Option<()> {
        let (runs, compute_ms) =
            (number_between(text, "", "runs")?, number_between(text, "GPU latency:", "ms")?);
        self.averages.averaged_over = Some(runs as usize);
        self.averages_have_gap |= self.averages.len() == MAX_ITEMS;
        push_bounded(&mut self.averages.compute_ms, Some(compute_ms), MAX_ITEMS);
        push_bounded(&mut self.averages.enqueue_ms, number_between(text, "enqueue", "ms"), MAX_ITEMS);
        Some(())
    }

    /// The report, or why there are no times; `None` if nothing of trtexec's was seen.
    pub(super) fn finish(mut self) -> Option<Result<LoggedRun, String>> {
        if self.averages.enqueue_ms.len() != self.averages.len() {
            self.averages.enqueue_ms.clear();
        }
        let mut report = Report::default();
        self.describe_setup(&mut report);
        self.describe_times(&mut report);
        let reason = self.why_no_times();
        self.add_notes(&mut report);
        let layers = if self.dumped_layers.is_empty() { self.layers } else { self.dumped_layers };
        layers::set_layers(&mut report, layers);
        layers::set_times(&mut report, self.layer_ms);
        report.samples = self.averages;
        report.analyze();
        let has_content =
            report.compute_ms.is_some() || report.profile.is_some() || !report.findings.is_empty();
        let named = |kind: ExportKind| Some((kind, self.setup.value(kind.flag())?.to_owned()));
        let exports = ExportKind::ALL.into_iter().filter_map(named).collect();
        if has_content { Some(Ok(LoggedRun { report, exports })) } else { reason.map(Err) }
    }

    fn describe_setup(&self, report: &mut Report) {
        let setup = &self.setup;
        let kind = if setup.value("backEnd") == Some("cpu") { DeviceKind::Cpu } else { DeviceKind::Cuda };
        let board = setup.value("deviceName");
        let dla = setup.dla_core().map(|core| format!("DLA {core}"));
        report.device = DeviceSummary::new(kind, dla.as_deref().into_iter().chain(board).join(" of "));
        (report.producer, report.load) = (setup.program(), setup.load());
        report.model_path = setup.model_path().map(String::from);
        report.model = command::file_name(setup.model_path().unwrap_or_default()).into();
        report.precision = PrecisionSummary {
            requested: setup.requested(),
            flags: setup.allowed(),
            ..self.precision.clone()
        };
        if self.precision.synthetic_scales {
            report.precision.requested.get_or_insert(Precision::Int8);
        }
        let mut inputs = if self.inputs.is_empty() { setup.shapes() } else { self.inputs.clone() };
        // Inputs that disagree on their first size do not say which of them is the batch.
        let leading_sizes = inputs.iter().filter(|input| input.shape.len() > 1).map(|input| input.shape[0]);
        let leading_size = leading_sizes.into_iter().all_equal_value().ok();
        report.batch = if setup.has_implicit_batch() {
            setup.count("batch")
        } else {
            setup.count("samples").or(leading_size)
        };
        // The options list them in no fixed order.
        inputs.sort_by(|left, right| left.name.cmp(&right.name));
        let plan = report.plan.insert(PlanSummary::default());
        (plan.device, plan.requested, plan.inputs) =
            (report.device.clone(), report.precision.requested, inputs);
    }

    fn describe_times(&self, report: &mut Report) {
        // `--batch=N` multiplies both the throughput and the count of queries by N, whatever the engine ran.
        let factor = self.setup.count("batch").filter(|_| !self.setup.is_ours()).unwrap_or(1) as f64;
        let mean_ms =
            number_between(&self.figures[Stage::Compute as usize], "mean=", "ms").filter(|&ms| ms > 0.0);
        let from_totals = self.compute_seconds.zip(mean_ms).map(|(seconds, ms)| (1e3 * seconds / ms).round());
        let counted = self.queries.filter(|&queries| queries > 0.0).map(|queries| queries / factor);
        let iterations = from_totals
            .filter(|total| counted.is_none_or(|count| (count / total - 1.0).abs() > 0.01))
            .or(counted);
        let wall_seconds = self.wall_seconds.filter(|&seconds| seconds > 0.0);
        let executed = iterations.zip(wall_seconds).map(|(count, seconds)| count / seconds);

        // 7.x prints a throughput of 0 for every ONNX model.
        let printed = self.throughput.filter(|&rate| rate > 0.0);
        let is_inflated = |rate: f64| executed.is_some_and(|executed| rate > 1.5 * executed);
        report.batches_per_second =
            printed.map(|rate| rate / factor).filter(|&rate| !is_inflated(rate)).or(executed);
        report.claimed_per_second = printed.filter(|_| !self.setup.has_implicit_batch());
        (report.iterations, report.wall_seconds) = (iterations.map(|count| count as usize), wall_seconds);

        let summary = |stage: Stage| summary(&self.figures[stage as usize], report.iterations);
        [report.latency_ms, report.enqueue_ms, report.copy_in_ms, report.compute_ms, report.copy_out_ms] =
            [Stage::Latency, Stage::Enqueue, Stage::CopyIn, Stage::Compute, Stage::CopyOut].map(summary);

        report.is_from_summary = report.compute_ms.is_some();

        let is_zero = |copy: &Option<Summary>| copy.as_ref().is_some_and(|copy| copy.max == Some(0.0));
        if is_zero(&report.copy_in_ms) && is_zero(&report.copy_out_ms) {
            report.load.transfers = Transfers::None;
        }
        if let (None, Some((busy, wall))) = (self.setup.streams(), self.compute_seconds.zip(wall_seconds)) {
            report.load.streams = super::exports::streams_needed(busy, wall);
        }
    }

    fn add_notes(&self, report: &mut Report) {
        let setup = &self.setup;
        let wants_int8 = setup.requested() == Some(Precision::Int8);
        let scales_are_known =
            self.has_explicit_scales || self.precision.synthetic_scales || setup.has("calib");
        let by_tensorrt = !setup.is_ours();
        let has_no_times = report.compute_ms.is_none() && self.averages.is_empty();
        let notes = [
            (
                setup.is_empty(),
                "The log lacks its command and options, so trtexec 10's defaults are assumed.",
            ),
            (self.has_failed, "The run ended in FAILED."),
            (self.averages_have_gap, "Part of the trace is left out, so positions in it are approximate."),
            (
                report.compute_ms.is_none() && !self.averages.is_empty(),
                "The summary is missing, so the figures are those of the trace's averages.",
            ),
            (has_no_times && self.only_builds(), "The run only built an engine, so it has no times."),
            (
                has_no_times && !self.only_builds() && !self.layer_ms.is_empty(),
                "The log has no GPU Compute Time. With --dumpProfile, that takes --separateProfileRun.",
            ),
            (
                has_no_times && !self.only_builds() && self.layer_ms.is_empty(),
                "The log ends before its performance summary.",
            ),
            (
                by_tensorrt && wants_int8 && !setup.asks_for(Precision::Fp16),
                "--int8 was given without --fp16, so every layer with no INT8 kernel ran in FP32.",
            ),
            (
                by_tensorrt && wants_int8 && !scales_are_known,
                "The log does not show where the INT8 scales came from. Without Q/DQ nodes or --calib, trtexec \
                 invents them.",
            ),
        ];
        report
            .notes
            .extend(notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_owned()));
        report.notes.extend(setup.dla_core().map(|core| {
    let fallback = match self.gpu_layers {
        0 => String::new(),
        count => format!(" The builder left {count} of its layers to the GPU, and each change of device costs time."),
    };
    format!("It ran on DLA core {core}, which is made for low power and is mostly slower than the GPU.{fallback}")
}));
    }

    fn only_builds(&self) -> bool {
        self.setup.has("skipInference") || self.setup.has("buildOnly")
    }

    fn why_no_times(&self) -> Option<String> {
        let reason = match &self.first_error {
            _ if self.has_summary() => {
                "its `GPU Compute Time` line is missing or cut short; copy the whole summary".into()
            }
            _ if !self.is_certain => return None,
            Some(error) => format!("it failed with `{error}`"),
            None if self.has_failed => {
                "it failed; the reason went to standard error, so log with `2>&1`".into()
            }
            None if self.only_builds() => "it only built an engine".into(),
            None => "it ends before the performance summary".to_owned(),
        };
        Some(reason)
    }
}

/// A stage's figures. trtexec prints a p99 from ten iterations; such a figure is dropped.
fn summary(figures: &str, iterations: Option<usize>) -> Option<Summary> {
    let figure = |name: &str| number_between(figures, &format!("{name}="), "ms");
    let percentile = |percent: f64| {
        let is_supported = iterations.is_none_or(|count| count >= samples_needed(percent / 1e2));
        figure(&format!("percentile({percent}%)")).filter(|_| is_supported)
    };
    Some(Summary {
        mean: figure("mean"),
        min: figure("min"),
        max: figure("max"),
        p90: percentile(90.0),
        p95: percentile(95.0),
        p99: percentile(99.0),
        p99_9: percentile(99.9),
        ..Summary::of_median(figure("median")?)
    })
}

//! One run, laid out: the answer, the findings, the times, and the conditions that they hold under.

use std::cmp::Reverse;

use itertools::Itertools;

use super::csv::{self, Sheet};
use super::document::Column::{Number, Text};
use super::document::{Block, Document, Layout, Table, cell, line};
use super::{kernels, run_charts};
use crate::generation::Generation;
use crate::mix::MixedShape;
use crate::report::{Report, Stop};
use crate::samples::Summary;
use crate::words::{self, count, digits, duration, figure, scaled};

const SHAPES_SHOWN: usize = 12;

impl Layout for Report {
    fn document(&self) -> Document {
        let mut blocks = vec![answer(self)];
        if self.compute_ms.is_some() || !self.findings.is_empty() {
            blocks.push(Block::Findings(self.findings.clone()));
        }
        blocks.extend(run_charts::timeline(self));
        blocks.extend(run_charts::distribution(self));
        blocks.extend(mix(self));
        blocks.extend([times(self), facts(self)]);
        blocks.extend(kernels::profile(self));
        Document { title: title(self), blocks }
    }

    fn sheet(&self) -> Sheet {
        let (samples, columns) = (&self.samples, self.samples.columns().collect_vec());
        let row = |position: usize| {
            let times = columns.iter().map(move |(_, column)| csv::number(column.get(position)));
            times.chain([csv::number(samples.stream.get(position))])
        };
        let header = columns.iter().map(|(name, _)| *name).chain(["stream"]).join(",");
        Sheet::new(&header, (0..samples.len()).map(row))
    }
}

pub(super) fn title(report: &Report) -> String {
    let place = line([Some(report.model.clone()), Some(report.device.name.clone())], " on ");
    let precision = report.precision.requested.map(|precision| precision.to_string());
    line([place, precision, report.batch.map(|batch| format!("batch {batch}"))], ", ")
        .unwrap_or(report.name())
}

fn answer(report: &Report) -> Block {
    let failed = report.checks.iter().filter(|check| !check.passed);
    let mut figures = failed.map(|check| ("Check failed:".to_owned(), check.detail.clone())).collect_vec();
    if let Some(generation) = &report.generation {
        return Block::Answer(tokens(generation));
    }
    if let Some(compute) = &report.compute_ms {
        let interval = cell(compute.median_interval, |[low, high]| {
            format!("; 95% interval {} to {}", digits(low, 4), digits(high, 4))
        });
        let words = format!("of compute per inference (median{interval})");
        figures.push((format!("{} ms", digits(compute.median, 4)), words));
    }
    match (report.samples_per_second.zip(report.batch), report.batches_per_second.map(figure)) {
        (Some((samples, batch)), Some(batches)) => {
            figures.push((
                format!("{} samples/s", figure(samples)),
                format!("({batches} batches/s of {batch})"),
            ));
        }
        (None, Some(batches)) if !report.mix.is_empty() => {
            let samples = cell(report.samples_per_second, figure);
            figures.push((format!("{samples} samples/s"), format!("({batches} batches/s of mixed shapes)")));
        }
        (None, Some(batches)) => {
            figures.push((format!("{batches} batches/s"), "(of an unknown size)".into()))
        }
        (_, None) => {}
    }
    if figures.is_empty() {
        figures.push(("No times".into(), "were measured.".into()));
    }
    Block::Answer(figures)
}

fn tokens(generation: &Generation) -> Vec<(String, String)> {
    let first = format!("to the first token, from a prompt of {}", generation.prompt_tokens);
    let mut figures = vec![(format!("{} ms", figure(generation.first_token_ms)), first)];
    if let Some((times, rate)) = generation.token_ms.as_ref().zip(generation.tokens_per_second) {
        figures.push((format!("{} ms", digits(times.median, 4)), "from token to token (median)".into()));
        figures
            .push((format!("{} tokens/s", figure(rate)), format!("(over {} steps)", generation.tokens - 1)));
    }
    let share = cell(generation.bandwidth_share, |share| format!(", {:.0}% of a copy's rate", 100.0 * share));
    let words = format!("of weights and cache{share}");
    figures.extend(generation.bytes_per_second().map(|rate| (scaled(rate, "B/s"), words)));
    figures
}

fn cache(generation: &Generation) -> String {
    format!("{} for {}", scaled(generation.cache_bytes as f64, "B"), count(generation.capacity, "position"))
}

fn times(report: &Report) -> Block {
    let stages = [
        ("latency", &report.latency_ms),
        ("queue", &report.queue_ms),
        ("enqueue", &report.enqueue_ms),
        ("copy in", &report.copy_in_ms),
        (if report.generation.is_some() { "token" } else { "compute" }, &report.compute_ms),
        ("copy out", &report.copy_out_ms),
    ];
    let row = |(name, summary): (&str, &Option<Summary>)| {
        let times = summary.as_ref().filter(|times| times.max != Some(0.0))?;
        let [median, min, p90, p99, max] =
            [Some(times.median), times.min, times.p90, times.p99, times.max].map(|ms| cell(ms, figure));
        Some([name.to_owned(), median, min, p90, p99, max])
    };
    let columns = [Text("ms"), Number("median"), Number("min"), Number("p90"), Number("p99"), Number("max")];
    Block::Table(Table::new(columns, stages.into_iter().filter_map(row)))
}

fn mix(report: &Report) -> Vec<Block> {
    let row = |place: &MixedShape| {
        let median = |times: &Option<Summary>| cell(times.as_ref(), |times| figure(times.median));
        let slowest = cell(place.latency_ms.as_ref().and_then(|times| times.max), figure);
        [
            cell(place.first_use_ms, figure),
            median(&place.compute_ms),
            median(&place.latency_ms),
            slowest,
            place.shapes.clone(),
        ]
    };
    let columns = [
        Number("first use ms"),
        Number("compute ms"),
        Number("latency ms"),
        Number("slowest"),
        Text("shapes"),
    ];
    let table = |places: Vec<&MixedShape>| Block::Table(Table::new(columns, places.into_iter().map(row)));
    let all = report.mix.iter().collect_vec();
    match all.len() {
        0 => Vec::new(),
        1..=SHAPES_SHOWN => vec![table(all)],
        shapes => {
            let commonest =
                all.iter().copied().sorted_by_key(|place| Reverse(place.iterations)).take(SHAPES_SHOWN);
            vec![
                Block::Heading(format!("The commonest of {shapes} shapes:")),
                table(commonest.collect()),
                Block::Details("Every shape".into(), table(all).into()),
            ]
        }
    }
}

fn facts(report: &Report) -> Block {
    let checks = report.checks.iter().map(|check| check.passed.then(|| check.detail.clone()));
    let notes = report.plan.iter().flat_map(|plan| &plan.notes).chain(&report.notes);
    let facts = [
        ("Load", load(report).filter(|_| report.generation.is_none())),
        ("Cache", report.generation.as_ref().map(cache)),
        ("Work", work(report)),
        ("Inputs", inputs(report)),
        ("Checks", line(checks, "; ")),
        ("GPU", gpu(report)),
        ("Cold start", cold_start(report)),
    ];
    let facts = facts.into_iter().filter_map(|(label, text)| Some((label, text?)));
    Block::Facts(facts.chain(notes.map(|note| ("Note", note.clone()))).collect())
}

fn load(report: &Report) -> Option<String> {
    let length = report.iterations.map(|iterations| {
        count(iterations, "iteration")
            + &cell(report.wall_seconds, |seconds| format!(" in {}", duration(1e3 * seconds)))
    });
    let stop = match report.stop {
        Some(Stop::Settled) => "until the median settled",
        Some(Stop::Unsettled) => "and the median had NOT settled",
        Some(Stop::Interrupted) => "until interrupted",
        Some(Stop::Iterations | Stop::Duration) | None => "",
    };
    report.compute_ms.as_ref()?;
    line([Some(report.load.to_string()), line([length, Some(stop.into())], ", ")], "; ")
}

fn work(report: &Report) -> Option<String> {
    let plan = report.plan.as_ref().filter(|plan| plan.flops() > 0);
    let amount = plan.map(|plan| {
        format!("{} in {}", scaled(plan.flops() as f64, "FLOP"), count(plan.kernels.len(), "kernel"))
    });
    // Streams overlap, so one inference's time says little of what the device does.
    let per_second = if report.load.streams > 1 {
        report.batches_per_second
    } else {
        report.median_ms().map(|ms| 1e3 / ms)
    };
    let rate =
        plan.zip(per_second).map(|(plan, per_second)| scaled(plan.flops() as f64 * per_second, "FLOP/s"));
    let shares =
        |shares, of: &str| Some(words::shares(shares)).filter(|text| !text.is_empty()).map(|text| text + of);
    let precision = &report.precision;
    let executed = [
        shares(&precision.flops_share, " by FLOPs"),
        shares(&precision.layers_share, " by layers"),
        shares(&precision.time_share, " by time"),
    ];
    line([line([amount, rate], ", ")].into_iter().chain(executed), "; ")
}

fn inputs(report: &Report) -> Option<String> {
    let described = report.inputs.iter().map(|input| {
        let tensor =
            report.plan.iter().flat_map(|plan| &plan.inputs).find(|tensor| tensor.name == input.name);
        let name = tensor.map_or(input.name.clone(), |tensor| words::shapes(std::slice::from_ref(tensor)));
        format!("{name} ({})", input.values)
    });
    line([Some(words::some_of(described, 4))], "")
}

fn gpu(report: &Report) -> Option<String> {
    let telemetry = report.telemetry.as_ref()?;
    let seen = [
        telemetry.median(|reading| reading.clock_mhz).map(|mhz| format!("{mhz:.0} MHz")),
        telemetry.median(|reading| reading.temperature_celsius).map(|celsius| format!("{celsius:.0} °C")),
        telemetry.mean_watts().map(|watts| scaled(watts, "W")),
        report.joules_per_sample.map(|joules| format!("{} mJ per sample", figure(1e3 * joules))),
    ];
    let unseen = (!telemetry.unseen.is_empty()).then(|| format!("not seen: {}", telemetry.unseen.join(", ")));
    line([line(seen, ", "), unseen], "; ")
}

fn cold_start(report: &Report) -> Option<String> {
    let cold = &report.cold_start;
    let costs =
        [("build", cold.build_ms), ("load", cold.load_ms), ("first inference", cold.first_inference_ms)];
    line(costs.map(|(name, ms)| Some(format!("{name} {}", duration(ms?)))), ", ")
}

//! The profile as a table, the costliest work first. A network repeats its layers, so kernels that do
//! the same work in the same way share a row; the page and the CSV also list each on its own.

use itertools::Itertools;

use super::csv::{self, Sheet};
use super::document::Column::{Number, Text};
use super::document::{Block, Table, cell};
use crate::profile::{Bound, KernelTime, Profile};
use crate::report::Report;
use crate::words::{self, count, figure, milliseconds, percent, scaled};
use truexec_summary::{KernelKind, KernelSummary, Roofline};

/// The rows of the first table. A profile of hundreds of layers has a few that matter.
const ROWS_SHOWN: usize = 25;

type Timed<'a> = (&'a KernelSummary, &'a KernelTime);

pub(super) fn profile(report: &Report) -> Vec<Block> {
    let Some((profile, plan)) = report.profile.as_ref().zip(report.profiled_plan()) else {
        return Vec::new();
    };
    let work = |(kernel, _): &Timed| {
        // Where the amount of work is unknown, no two kernels are known to be alike.
        let name = (kernel.bytes == 0).then(|| kernel.name.clone());
        (kernel.kind, kernel.precision, kernel.flops, kernel.bytes, kernel.tactic.clone(), name)
    };
    let alike = report.timed_kernels().sorted_by_key(work).chunk_by(work);
    let groups = alike.into_iter().map(|(_, group)| group.collect_vec());
    let groups = groups.sorted_by(|left, right| total_ms(right).total_cmp(&total_ms(left))).collect_vec();
    let each = report.timed_kernels().map(|timed| vec![timed]).collect_vec();

    let (shown, rest) = groups.split_at(groups.len().min(ROWS_SHOWN));
    let label = |group: &[Timed]| group[0].0.label();
    let every_node = |group: &[Timed]| group[0].0.nodes.join(", ");
    let folded = &plan.folded_nodes;
    let mut blocks = vec![
        Block::Heading("Kernels".into()),
        Block::Table(table(shown, profile, label)),
        Block::Paragraph(
            left_out(&rest.concat(), profile) + &gap(profile) + &cell(profile.roofline.as_ref(), roofline),
        ),
        Block::Details(
            "Every kernel, in launch order".into(),
            Block::Table(table(&each, profile, every_node)).into(),
        ),
    ];
    if !folded.is_empty() {
        let summary = format!("{} folded into constants and views", count(folded.len(), "node"));
        blocks.push(Block::Details(summary, Block::Paragraph(folded.join(", ")).into()));
    }
    blocks
}

fn left_out(kernels: &[Timed], profile: &Profile) -> String {
    let share = percent(total_ms(kernels) / profile.total_ms.max(f64::MIN_POSITIVE));
    cell((!kernels.is_empty()).then_some(kernels.len()), |others| {
        format!("Not shown here: {} with {share} of the time. ", count(others, "kernel"))
    })
}

fn total_ms(group: &[Timed]) -> f64 {
    group.iter().map(|(_, time)| time.ms).sum()
}

fn table(groups: &[Vec<Timed>], profile: &Profile, name: impl Fn(&[Timed]) -> String) -> Table {
    let row = |group: &Vec<Timed>| {
        let ((kernel, first), total_ms) = (group[0], total_ms(group));
        let each_ms = total_ms / group.len() as f64;
        let rate = |amount: u64, unit: f64| {
            cell((amount > 0 && each_ms > 0.0).then_some(1e3 * amount as f64 / each_ms / unit), figure)
        };
        let limit = cell(first.roofline_share.zip(first.bound), |(share, bound)| {
            let bound = if bound == Bound::Compute { "math" } else { "memory" };
            format!("{} {bound}", percent(share * first.ms / each_ms))
        });
        [
            percent(total_ms / profile.total_ms.max(f64::MIN_POSITIVE)),
            if group.len() > 1 { format!("{} x", group.len()) } else { String::new() },
            figure(1e3 * each_ms),
            rate(if kernel.has_gemms() { kernel.flops } else { 0 }, 1e12),
            rate(kernel.bytes, 1e9),
            limit,
            match (kernel.kind, kernel.bytes) {
                (KernelKind::Other, 0) => String::new(),
                (kind, _) if kind.is_heavy() => format!("{} {}", kernel.precision, kind.name()),
                // Other arithmetic is FP32 in every mode, so naming it would only look like a fallback.
                (kind, _) => kind.name().into(),
            },
            kernel.tactic.clone(),
            name(group),
        ]
    };
    let columns = [
        Number("time"),
        Number(""),
        Number("µs"),
        Number("TFLOP/s"),
        Number("GB/s"),
        Number("of roofline"),
        Text("kernel"),
        Text("tactic"),
        Text("ONNX nodes"),
    ];
    let longest = groups.iter().map(|group| total_ms(group)).fold(f64::MIN_POSITIVE, f64::max);
    let bar = |group: &Vec<Timed>| {
        let kernel = group[0].0;
        (total_ms(group) / longest, if kernel.kind.is_heavy() { kernel.precision.name() } else { "light" })
    };
    Table { bars: groups.iter().map(bar).collect(), ..Table::new(columns, groups.iter().map(row)) }
}

fn gap(profile: &Profile) -> String {
    let real = cell(profile.gap_ms, |gap_ms| match gap_ms < 0.0 {
        true => format!(
            " A real inference takes {} less, with nothing between its kernels.",
            milliseconds(-gap_ms)
        ),
        false => {
            format!(" A real inference takes {} more, for launches and colder caches.", milliseconds(gap_ms))
        }
    });
    format!("Timed one by one, the kernels add up to {}.{real}", milliseconds(profile.total_ms))
}

fn roofline(roofline: &Roofline) -> String {
    let gemm_rates = roofline.flops_per_second.iter();
    let peaks = gemm_rates.map(|(precision, &rate)| format!("{} in {precision}", scaled(rate, "FLOP/s")));
    let limits = std::iter::once(scaled(roofline.bytes_per_second, "B/s")).chain(peaks);
    format!(" The roofline was measured on this device: {}.", words::some_of(limits, usize::MAX))
}

impl Report {
    /// The profile as CSV, with a row for each kernel in launch order.
    pub fn profile_csv(&self) -> String {
        let row = |(kernel, time): Timed| {
            [
                csv::text(&kernel.name),
                csv::text(kernel.kind.name()),
                csv::text(kernel.precision),
                csv::text(&kernel.tactic),
                csv::number(Some(time.ms)),
                csv::number(Some(kernel.flops)),
                csv::number(Some(kernel.bytes)),
                csv::number(time.roofline_share),
                csv::text(kernel.nodes.join(" + ")),
            ]
        };
        let header = "kernel,kind,precision,tactic,ms,flops,bytes,roofline_share,nodes";
        Sheet::new(header, self.timed_kernels().map(row)).finish()
    }
}

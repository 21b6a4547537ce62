//! A comparison and an explanation, laid out: the verdict first, then what accounts for it.

use itertools::Itertools;
use truexec_stats::Verdict;

use super::csv::{self, Sheet};
use super::document::Column::{Number, Text};
use super::document::{Block, Document, Layout, Table, cell, line};
use super::{run, sweep};
use crate::compare::{Comparison, OutputComparison, Side};
use crate::explain::Explanation;
use crate::findings::Finding;
use crate::plan_difference::KernelChange;
use crate::report::Report;
use crate::words::{self, count, digits, figure, percent};

const CHANGES_SHOWN: usize = 8;

impl Layout for Comparison {
    fn document(&self) -> Document {
        let mut blocks = vec![verdict(self), Block::Findings(self.findings.clone()), sides(self)];
        blocks.extend(differences(self));
        Document { title: format!("{} (new) against {} (base)", self.new.name, self.base.name), blocks }
    }

    fn sheet(&self) -> Sheet {
        let row = |change: &KernelChange| {
            let [base_ms, new_ms] = change.ms.map(csv::number);
            [csv::text(change.nodes.join(" + ")), csv::text(describe(change)), base_ms, new_ms]
        };
        Sheet::new("nodes,change,base_ms,new_ms", self.changes.iter().map(row))
    }
}

fn verdict(comparison: &Comparison) -> Block {
    let verdict = match comparison.verdict {
        Verdict::Faster => "Faster:",
        Verdict::Slower => "Slower:",
        Verdict::Same => "The same speed:",
        Verdict::Inconclusive => "Inconclusive:",
    };
    let interval =
        comparison.ratio_interval.map_or("too few samples for an interval".into(), |[low, high]| {
            format!("95% interval {} to {}", digits(low, 4), digits(high, 4))
        });
    let rounds = cell(comparison.rounds, |rounds| format!("; {}", count(rounds, "interleaved round")));
    let words = format!(
        "the new run takes {} times the base's compute time ({interval}{rounds}; changes under {} do not count)",
        digits(comparison.ratio, 4),
        percent(comparison.threshold)
    );
    Block::Answer(
        [(verdict.into(), words)].into_iter().chain(comparison.outputs.as_ref().map(outputs)).collect(),
    )
}

fn outputs(outputs: &OutputComparison) -> (String, String) {
    let top1 = cell(outputs.top1_agreement, |share| format!("; top-1 agreement {}", percent(share)));
    let (error, samples) = (outputs.relative_error, count(outputs.samples, "sample"));
    (
        if outputs.faults.is_empty() { "The outputs agree:" } else { "The outputs differ:" }.into(),
        format!(
            "the relative error is at most {error:.1e} on {samples} ({} is allowed{top1})",
            outputs.max_error
        ),
    )
}

fn sides(comparison: &Comparison) -> Block {
    let row = |(label, side): (&str, &Side)| {
        [
            label.to_owned(),
            cell((side.runs > 1).then_some(side.runs), |runs| runs.to_string()),
            cell(side.batch, |batch| batch.to_string()),
            digits(side.compute_ms.median, 4),
            cell(side.compute_ms.p99, |ms| digits(ms, 4)),
            cell(side.samples_per_second, figure),
            cell(side.batches_per_second, figure),
            cell(side.precision.requested, |precision| precision.to_string()),
            words::shares(side.precision.executed().0),
        ]
    };
    let columns = [
        Text(""),
        Number("runs"),
        Number("batch"),
        Number("compute ms"),
        Number("p99"),
        Number("samples/s"),
        Number("batches/s"),
        Text("asked for"),
        Text("ran in"),
    ];
    Block::Table(Table::new(columns, [("base", &comparison.base), ("new", &comparison.new)].map(row)))
}

/// Why the runs are not comparable, and the kernels that changed.
fn differences(comparison: &Comparison) -> Vec<Block> {
    let warnings = comparison.warnings.iter().map(|text| ("Warning", text.clone()));
    let is_open = comparison.verdict == Verdict::Inconclusive && comparison.rounds.is_none();
    let remedy = "Separate runs differ by more than any one of them shows. Give several reports for each side, or the \
              two models, which then take turns.";
    let mut blocks = vec![Block::Facts(warnings.chain(is_open.then(|| ("Note", remedy.into()))).collect())];
    let changes = &comparison.changes;
    let table = |changes: &[KernelChange]| {
        let row = |change: &KernelChange| {
            let [base, new] = change.ms.map(|ms| cell(ms, |ms| figure(1e3 * ms)));
            let name = change.kernels.iter().flatten().next().cloned().unwrap_or_default();
            [base, new, describe(change), line([Some(words::some_of(&change.nodes, 1))], "").unwrap_or(name)]
        };
        let columns = [Number("base µs"), Number("new µs"), Text("change"), Text("ONNX nodes")];
        Block::Table(Table::new(columns, changes.iter().map(row)))
    };
    let (shown, rest) = changes.split_at(changes.len().min(CHANGES_SHOWN));
    if !shown.is_empty() {
        let part = if rest.is_empty() { "" } else { "; the costliest" };
        blocks.extend([
            Block::Heading(format!("{} changed{part}:", count(changes.len(), "kernel"))),
            table(shown),
        ]);
    }
    if !rest.is_empty() {
        blocks.push(Block::Details(format!("The other {}", rest.len()), table(rest).into()));
    }
    blocks
}

fn describe(change: &KernelChange) -> String {
    let fusion = match &change.kernels {
        [None, _] => Some("new kernel"),
        [_, None] => Some("kernel gone"),
        _ => change.fusion_changed.then_some("fused differently"),
    };
    let precision = change.precision.map(|[base, new]| format!("{base} to {new}"));
    let otherwise = if change.tactic.is_some() { "another tactic" } else { "time" };
    line([precision, fusion.map(String::from)], ", ").unwrap_or(otherwise.into())
}

impl Layout for Explanation {
    fn document(&self) -> Document {
        match (self.runs.as_slice(), &self.sweep) {
            (_, Some(sweep)) if self.is_one_sweep => return sweep.document(),
            ([only], _) => return only.document(),
            _ => {}
        }
        let mut blocks = Vec::from_iter(self.comparison.iter().map(verdict));
        blocks.extend([Block::Findings(self.findings.clone()), runs(&self.runs)]);
        blocks.extend(self.comparison.iter().flat_map(differences));
        blocks.extend(
            self.sweep.iter().flat_map(sweep::figures).filter(|block| matches!(block, Block::Chart(_))),
        );
        let notes = self.runs.iter().flat_map(|run| &run.notes).unique();
        blocks.push(Block::Facts(notes.map(|note| ("Note", note.clone())).collect()));
        Document { title: count(self.runs.len(), "run"), blocks }
    }

    fn sheet(&self) -> Sheet {
        let row = |finding: &Finding| {
            let [message, evidence, advice] =
                [&finding.message, &finding.evidence, &finding.advice].map(csv::text);
            [csv::text(finding.code), message, evidence, advice]
        };
        Sheet::new("code,message,evidence,advice", self.findings.iter().map(row))
    }
}

fn runs(runs: &[Report]) -> Block {
    let row = |(position, report): (usize, &Report)| {
        [
            (position + 1).to_string(),
            cell(report.median_ms(), |ms| digits(ms, 4)),
            cell(report.samples_per_second, figure),
            cell(report.batches_per_second, figure),
            run::title(report),
            report.origin().unwrap_or_default(),
        ]
    };
    let columns = [
        Number("run"),
        Number("compute ms"),
        Number("samples/s"),
        Number("batches/s"),
        Text(""),
        Text("from"),
    ];
    Block::Table(Table::new(columns, runs.iter().enumerate().map(row)))
}

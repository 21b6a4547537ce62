//! What any number of saved runs say, each alone and together.

use itertools::Itertools;
use serde::{Serialize, Serializer};

use crate::compare::Comparison;
use crate::findings::between::slower_in_eight_bits;
use crate::findings::{Code, Finding};
use crate::json::Schema;
use crate::report::Report;
use crate::samples::{Samples, Summary};
use crate::saved::Saved;
use crate::sweep::{Sweep, is_one_series, is_same_network};

/// The findings of one run or several.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    schema: Schema,
    #[serde(skip)]
    pub(crate) is_one_sweep: bool,
    /// The compute time, if there is just one run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_ms: Option<Summary>,
    /// What the runs show together, then what each shows.
    pub findings: Vec<Finding>,
    /// The second run against the first, if there are two and they are no batch series.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub comparison: Option<Comparison>,
    /// The batch series that the runs form, if they do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sweep: Option<Sweep>,
    /// The runs. Their JSON leaves out the samples, which are in the files that they came from.
    #[serde(serialize_with = "without_samples")]
    pub runs: Vec<Report>,
}

fn without_samples<S: Serializer>(runs: &[Report], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(runs.iter().map(|run| {
        let mut run = run.clone();
        (run.samples, run.warm_up_ms) = (Samples::default(), Vec::new());
        run
    }))
}

impl Explanation {
    /// Explains what was read from files. A lone sweep is explained as the sweep that it was.
    pub fn of_saved(Saved { mut runs, mut sweeps, .. }: Saved) -> Self {
        if runs.is_empty()
            && let [only] = sweeps.as_slice()
        {
            return Self {
                is_one_sweep: true,
                findings: only.findings.clone(),
                sweep: sweeps.pop(),
                ..Self::default()
            };
        }
        runs.extend(sweeps.into_iter().flat_map(|sweep| sweep.points).filter_map(|point| point.report));
        Self::of(runs)
    }

    /// Explains analysed runs.
    pub fn of(runs: Vec<Report>) -> Self {
        if let [only] = runs.as_slice() {
            let (compute_ms, findings) = (only.compute_ms.clone(), only.findings.clone());
            return Self { compute_ms, findings, runs, ..Self::default() };
        }
        let mut sweep = Sweep::of_runs(&runs);
        sweep.iter_mut().flat_map(|sweep| &mut sweep.points).for_each(|point| point.report = None);
        let comparison = match runs.as_slice() {
            [base, new] if sweep.is_none() => {
                Comparison::of_runs(base, new, Comparison::DEFAULT_THRESHOLD).ok()
            }
            _ => None,
        };
        let findings = match &comparison {
            Some(comparison) => comparison.findings.clone(),
            None => {
                let of_precisions = runs.iter().enumerate().filter_map(|(position, narrow)| {
                    let finding = runs
                        .iter()
                        .filter(|wide| is_same_network(wide, narrow))
                        .find_map(|wide| slower_in_eight_bits(wide, narrow))?;
                    Some(finding.about(&format!("Run {}", position + 1)))
                });
                let of_each = runs.iter().enumerate().flat_map(|(position, run)| {
                    let relevant = run.findings.iter().filter(|finding| finding.code != Code::TooFewSamples);
                    relevant.map(move |finding| finding.about(&format!("Run {}", position + 1)))
                });
                of_series(&runs).into_iter().chain(of_precisions).chain(of_each).collect()
            }
        };
        Self { findings, comparison, sweep, runs, ..Self::default() }
    }
}

/// Whether the device is full, for each model that was run at several batch sizes.
fn of_series(runs: &[Report]) -> Vec<Finding> {
    let mut all: Vec<Vec<Report>> = Vec::new();
    for run in runs {
        match all.iter_mut().find(|series| is_one_series(&series[0], run)) {
            Some(series) => series.push(run.clone()),
            None => all.push(vec![run.clone()]),
        }
    }
    let findings = |sweep: Sweep| {
        let of_curves = sweep.findings[..sweep.curves.len()].iter();
        of_curves
            .map(|finding| if all.len() > 1 { finding.about(&sweep.model) } else { finding.clone() })
            .collect_vec()
    };
    all.iter().filter_map(|series| Sweep::of_runs(series)).flat_map(findings).collect()
}

//! The difference of two plans, in terms of the ONNX nodes that both came from.
//!
//! Kernel names and positions change from build to build, so kernels are paired by the nodes they share.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use serde::Serialize;

use crate::report::Report;
use truexec_summary::{KernelSummary, PlanSummary, Precision};

/// A kernel that changed precision, fusion or time. Each pair is `[base, new]`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct KernelChange {
    /// The ONNX nodes of the new kernel, or of the base kernel if it is gone.
    pub nodes: Vec<String>,
    /// The kernel's name in each plan; `None` where the plan has no such kernel.
    pub kernels: [Option<String>; 2],
    /// The precisions, if they differ.
    pub precision: Option<[Precision; 2]>,
    /// Why the new kernel runs wider than requested.
    pub wider_because: Option<String>,
    /// Whether its nodes are grouped differently.
    pub fusion_changed: bool,
    /// The tactics, if they differ.
    pub tactic: Option<[String; 2]>,
    /// The profiled times.
    pub ms: [Option<f64>; 2],
    /// Its operations per inference.
    pub flops: u64,
}

impl KernelChange {
    fn added_ms(&self) -> f64 {
        self.ms[1].unwrap_or(0.0) - self.ms[0].unwrap_or(0.0)
    }

    pub(crate) fn is_wider(&self) -> bool {
        self.precision.is_some_and(|[base, new]| new.bits() > base.bits())
    }
}

/// The changes, the costliest first. Empty unless both reports list their kernels.
pub(crate) fn between(base: &Report, new: &Report) -> Vec<KernelChange> {
    let plans = [base, new].map(|report| report.plan.as_ref().filter(|plan| !plan.kernels.is_empty()));
    let [Some(base_plan), Some(new_plan)] = plans else { return Vec::new() };
    // Nodes that only one model has, such as Q/DQ pairs, are no change of fusion.
    let shared = &all_nodes(base_plan) & &all_nodes(new_plan);
    let shared_nodes = |kernel: &KernelSummary| -> Vec<String> {
        kernel.nodes.iter().filter(|node| shared.contains(node)).sorted().cloned().collect()
    };
    let both_profiled = base.profile.is_some() && new.profile.is_some();
    let time = |report: &Report, position: Option<usize>| {
        Some(report.profile.as_ref().filter(|_| both_profiled)?.kernels.get(position?)?.ms)
    };
    let notable_ms = 0.002 * base.profile.as_ref().map_or(0.0, |profile| profile.total_ms);

    let describe = |(base_position, new_position): (Option<usize>, Option<usize>)| {
        let before = base_position.map(|position| &base_plan.kernels[position]);
        let after = new_position.map(|position| &new_plan.kernels[position]);
        let (latest, both) = (after.or(before)?, before.zip(after));
        let change = KernelChange {
            nodes: latest.nodes.clone(),
            kernels: [before, after].map(|kernel| kernel.map(|kernel| kernel.name.clone())),
            precision: both.map(|(before, after)| [before.precision, after.precision]).filter(differ),
            wider_because: after.and_then(|kernel| kernel.wider_because.clone()),
            fusion_changed: both.is_none_or(|(before, after)| shared_nodes(before) != shared_nodes(after)),
            tactic: both.map(|(before, after)| [before.tactic.clone(), after.tactic.clone()]).filter(differ),
            ms: [time(base, base_position), time(new, new_position)],
            flops: latest.flops,
        };
        let time_changed = change.added_ms().abs() > notable_ms.max(0.1 * change.ms[0].unwrap_or(0.0));
        (change.precision.is_some() || change.fusion_changed || time_changed).then_some(change)
    };
    let mut changes: Vec<_> = pair_kernels(base_plan, new_plan).into_iter().filter_map(describe).collect();
    changes.sort_by(|left, right| {
        right.added_ms().abs().total_cmp(&left.added_ms().abs()).then(right.flops.cmp(&left.flops))
    });
    changes
}

fn differ<T: PartialEq>([base, new]: &[T; 2]) -> bool {
    base != new
}

fn all_nodes(plan: &PlanSummary) -> HashSet<&String> {
    plan.kernels.iter().flat_map(|kernel| &kernel.nodes).chain(&plan.folded_nodes).collect()
}

/// Pairs each new kernel with the unpaired base kernel of its kind that shares the most nodes with it.
/// A kernel with no nodes, such as an input's conversion, pairs with another that has none.
fn pair_kernels(base: &PlanSummary, new: &PlanSummary) -> Vec<(Option<usize>, Option<usize>)> {
    fn keys(kernel: &KernelSummary) -> impl Iterator<Item = Option<&String>> {
        kernel.nodes.iter().map(Some).chain(kernel.nodes.is_empty().then_some(None))
    }
    let holders: HashMap<_, Vec<usize>> = (base.kernels.iter().enumerate())
        .flat_map(|(position, kernel)| keys(kernel).map(move |node| ((kernel.kind, node), position)))
        .into_group_map();

    let mut is_paired = vec![false; base.kernels.len()];
    let mut pairs = Vec::new();
    for (position, kernel) in new.kernels.iter().enumerate() {
        let candidates = keys(kernel).filter_map(|node| holders.get(&(kernel.kind, node))).flatten();
        let overlaps = candidates.copied().filter(|&candidate| !is_paired[candidate]).counts();
        let best =
            overlaps.into_iter().max_by_key(|&(candidate, shared)| (shared, std::cmp::Reverse(candidate)));
        if let Some((candidate, _)) = best {
            is_paired[candidate] = true;
        }
        pairs.push((best.map(|(candidate, _)| candidate), Some(position)));
    }
    pairs.extend(is_paired.iter().positions(|paired| !paired).map(|position| (Some(position), None)));
    pairs
}

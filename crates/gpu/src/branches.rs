//! Spreads kernels that do not depend on each other, such as a detector's heads, over several streams.

use crate::kernel::Bound;
use anyhow::Result;
use itertools::Itertools;
use std::collections::BTreeSet;
use truexec_cuda::{Gpu, Graph, GraphBuilder};
use truexec_plan::{BufferId, Place, Plan};

const MAX_STREAMS: usize = 6;
/// Finding the dependencies takes quadratic time.
const MAX_KERNELS: usize = 1000;

/// Where each kernel runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Branches(Vec<Slot>);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Slot {
    stream: usize,
    /// The kernels on other streams that it waits for.
    awaited: Vec<usize>,
}

impl Branches {
    /// All kernels on one stream.
    pub fn serial(kernels: usize) -> Self {
        Self(vec![Slot::default(); kernels])
    }

    pub fn parallel(plan: &Plan) -> Self {
        let kernels = plan.kernels.len();
        if kernels > MAX_KERNELS { Self::serial(kernels) } else { Self::of(&dependencies(plan)) }
    }

    fn of(dependencies: &[Vec<usize>]) -> Self {
        let (mut places, mut lasts, mut ancestors) =
            (Vec::new(), Vec::<usize>::new(), Vec::<BTreeSet<usize>>::new());
        for (kernel, needed) in dependencies.iter().enumerate() {
            let implied = |&earlier: &usize| ancestors[earlier].iter().copied().chain([earlier]);
            let mut before: BTreeSet<_> = needed.iter().flat_map(implied).collect();
            // The stream whose last kernel must be awaited anyway, or a new one, or the longest unused.
            let continued =
                lasts.iter().positions(|last| before.contains(last)).max_by_key(|&stream| lasts[stream]);
            let unused = (lasts.len() < MAX_STREAMS).then_some(lasts.len());
            let stream = continued.or(unused).or(lasts.iter().position_min()).unwrap_or(0);
            let mut ordered: BTreeSet<_> = lasts.get(stream).into_iter().flat_map(implied).collect();
            let mut awaited = Vec::new();
            for earlier in needed.iter().sorted().rev() {
                if !ordered.contains(earlier) {
                    awaited.push(*earlier);
                    ordered.extend(implied(earlier));
                }
            }
            before.extend(ordered);
            ancestors.push(before);
            places.push(Slot { stream, awaited });
            lasts.resize(lasts.len().max(stream + 1), 0);
            lasts[stream] = kernel;
        }
        Self(places)
    }

    pub fn streams(&self) -> usize {
        self.0.iter().map(|slot| slot.stream + 1).max().unwrap_or(1)
    }

    /// Makes one graph of the kernels.
    pub fn graph<'a>(&self, gpu: &Gpu, kernels: impl IntoIterator<Item = &'a Bound>) -> Result<Graph> {
        let (mut graph, mut lasts) = (GraphBuilder::new(gpu)?, [None; MAX_STREAMS]);
        for (position, (kernel, Slot { stream, awaited })) in kernels.into_iter().zip(&self.0).enumerate() {
            let after = lasts[*stream].replace(position).into_iter().chain(awaited.iter().copied());
            kernel.add_to(&mut graph, &after.collect_vec(), awaited.is_empty())?;
        }
        graph.finish()
    }
}

/// For each size that the kernel at `position` reads and that a kernel computes, the first kernel to read it.
///
/// Sizes are read ahead of the PDL wait. So that kernel starts without PDL, and the other readers start after it.
pub fn first_readers(plan: &Plan, position: usize) -> impl Iterator<Item = usize> {
    let computed = plan.kernels[position].sizes().filter(|&id| !matches!(plan[id].place, Place::Input(_)));
    computed.filter_map(|id| plan.kernels.iter().position(|kernel| kernel.sizes().contains(&id)))
}

/// For each kernel, the earlier ones whose results it reads or whose memory it reuses.
fn dependencies(plan: &Plan) -> Vec<Vec<usize>> {
    let accesses = plan.kernels.iter().map(|kernel| (kernel.reads(), kernel.writes())).collect_vec();
    let reuses = |new: BufferId, old: BufferId| match (&plan[new].place, &plan[old].place) {
        (&Place::Arena(a), &Place::Arena(b)) => {
            new != old && a < b + plan[old].bytes() && b < a + plan[new].bytes()
        }
        // A state is overwritten only after all that read it.
        (Place::State(a), Place::State(b)) => a == b,
        _ => false,
    };
    let needed = |(kernel, (reads, writes)): (usize, &(Vec<BufferId>, Vec<BufferId>))| {
        let is_needed = |(earlier_reads, earlier_writes): &(Vec<BufferId>, Vec<BufferId>)| {
            let mut touched = earlier_reads.iter().chain(earlier_writes);
            reads.iter().any(|read| earlier_writes.contains(read))
                || touched.any(|&old| writes.iter().any(|&new| reuses(new, old)))
        };
        let first_readers = first_readers(plan, kernel).filter(|&first| first < kernel);
        accesses[..kernel].iter().positions(is_needed).chain(first_readers).collect()
    };
    accesses.iter().enumerate().map(needed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_diamond_forks_and_joins() {
        let branches = Branches::of(&[vec![], vec![0], vec![0], vec![0, 1, 2]]);
        let slots = branches.0.iter().map(|slot| format!("{} after {:?}", slot.stream, slot.awaited));
        assert_eq!(slots.collect_vec(), ["0 after []", "0 after []", "1 after [0]", "1 after [1]"]);
    }

    #[test]
    fn every_dependency_is_kept() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let needs = |kernel: usize| (0..kernel).filter(|_| random.usize(..kernel + 2) == 0).collect_vec();
            let dependencies = (0..40).map(needs).collect_vec();
            let Branches(places) = Branches::of(&dependencies);
            let mut finished_before = Vec::<BTreeSet<usize>>::new();
            for (kernel, Slot { stream, awaited }) in places.iter().enumerate() {
                let direct = (0..kernel)
                    .filter(|earlier| places[*earlier].stream == *stream || awaited.contains(earlier));
                let all = direct
                    .flat_map(|earlier| finished_before[earlier].iter().copied().chain([earlier]))
                    .collect();
                finished_before.push(all);
                assert!(dependencies[kernel].iter().all(|needed| finished_before[kernel].contains(needed)));
            }
        }
    }
}

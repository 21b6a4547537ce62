//! Times kernels and graphs against each other.

use crate::branches::Branches;
use crate::kernel::Bound;
use anyhow::Result;
use itertools::Itertools;
use truexec_cuda::{Event, Gpu, Graph, Stream};

/// A graph repeats a kernel until it takes about this long, so that its own launch hardly counts.
const GRAPH_MS: f64 = 0.25;
const MOST_REPEATS: usize = 16;
/// What is this many times slower than the best is not timed again.
const HOPELESS: f64 = 1.3;

pub struct Stopwatch<'a> {
    gpu: &'a Gpu,
    stream: &'a Stream,
    start: Event,
    end: Event,
}

impl<'a> Stopwatch<'a> {
    pub fn new(gpu: &'a Gpu, stream: &'a Stream) -> Result<Self> {
        Ok(Self { gpu, stream, start: Event::new(gpu)?, end: Event::new(gpu)? })
    }

    /// The milliseconds of each kernel when it follows itself, as it would follow another in a chain.
    ///
    /// # Safety
    /// The memory that the kernels are bound to must be allocated.
    pub unsafe fn kernels(&self, kernels: &[&Bound], rounds: usize) -> Result<Vec<f64>> {
        let Some(first) = kernels.first() else { return Ok(Vec::new()) };
        // SAFETY: the caller vouches for the memory, and every run ends before this function does.
        let once = self.time(|| unsafe { first.launch(self.stream, true) })?;
        let repeats = ((GRAPH_MS / once) as usize).clamp(2, MOST_REPEATS);
        let repeated = |&kernel| Branches::serial(repeats).graph(self.gpu, std::iter::repeat(kernel));
        let graphs: Vec<_> = kernels.iter().map(repeated).try_collect()?;
        // SAFETY: as above.
        let times = unsafe { self.graphs(&graphs, rounds) }?;
        Ok(times.into_iter().map(|time| time / repeats as f64).collect())
    }

    /// The median milliseconds of each graph.
    ///
    /// # Safety
    /// As for [`Stopwatch::samples`].
    pub unsafe fn graphs(&self, graphs: &[Graph], rounds: usize) -> Result<Vec<f64>> {
        // SAFETY: the caller gives the same promise.
        let samples = unsafe { self.samples(graphs, rounds) }?;
        Ok(samples.iter().map(|times| times[(times.len() - 1) / 2]).collect())
    }

    /// Each graph's milliseconds, sorted. The graphs take turns, so that a change of clocks hits all alike.
    ///
    /// # Safety
    /// The kernels of the graphs must be loaded, and their memory allocated.
    pub unsafe fn samples(&self, graphs: &[Graph], rounds: usize) -> Result<Vec<Vec<f64>>> {
        let mut times = vec![Vec::new(); graphs.len()];
        let least = |times: &[f64]| times.iter().copied().fold(f64::INFINITY, f64::min);
        for round in 0..rounds {
            let bar = if round < 2 { f64::INFINITY } else { HOPELESS * least(&times.concat()) };
            for (graph, times) in graphs.iter().zip(&mut times).filter(|(_, times)| least(times) <= bar) {
                // SAFETY: the caller vouches for the memory, and `time` waits for the run.
                times.push(self.time(|| unsafe { self.stream.replay(graph) })?);
            }
        }
        times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
        Ok(times)
    }

    /// The first run keeps the GPU busy while the host enqueues the second, which alone is timed.
    pub fn time(&self, enqueue: impl Fn() -> Result<()>) -> Result<f64> {
        enqueue()?;
        self.stream.record(&self.start)?;
        enqueue()?;
        self.stream.record(&self.end)?;
        self.end.synchronize()?;
        self.end.since(&self.start)
    }
}

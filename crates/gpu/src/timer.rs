//! Times kernels and graphs against each other.

use crate::branches::Branches;
use crate::finalists::race;
use crate::kernel::Bound;
use anyhow::Result;
use itertools::Itertools;
use truexec_cuda::{Event, Gpu, Graph, Stream};

/// A graph repeats a kernel until it takes about this long, so that its own launch hardly counts.
const GRAPH_MS: f64 = 0.25;
const MAX_REPEATS: usize = 16;

pub struct Timer<'a> {
    gpu: &'a Gpu,
    stream: &'a Stream,
    start: Event,
    end: Event,
}

impl<'a> Timer<'a> {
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
        let repeats = ((GRAPH_MS / once) as usize).clamp(2, MAX_REPEATS);
        let repeated = |&kernel| Branches::serial(repeats).graph(self.gpu, std::iter::repeat(kernel));
        let graphs: Vec<_> = kernels.iter().map(repeated).try_collect()?;
        // SAFETY: as above.
        let times = unsafe { self.graphs(&graphs, rounds) }?;
        Ok(times.into_iter().map(|time| time / repeats as f64).collect())
    }

    /// The median milliseconds of each graph.
    ///
    /// # Safety
    /// As for [`Timer::samples`].
    pub unsafe fn graphs(&self, graphs: &[Graph], rounds: usize) -> Result<Vec<f64>> {
        // SAFETY: the caller gives the same promise.
        let samples = unsafe { self.samples(graphs, rounds) }?;
        Ok(samples.iter().map(|times| times[(times.len() - 1) / 2]).collect())
    }

    /// Each graph's milliseconds, sorted.
    ///
    /// # Safety
    /// The kernels of the graphs must be loaded, and their memory allocated.
    pub unsafe fn samples(&self, graphs: &[Graph], rounds: usize) -> Result<Vec<Vec<f64>>> {
        // SAFETY: the caller vouches for the memory, and `time` waits for the run.
        race(graphs.len(), rounds, |graph| self.time(|| unsafe { self.stream.replay(&graphs[graph]) }))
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

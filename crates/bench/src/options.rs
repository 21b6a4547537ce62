//! What to measure, and for how long.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use truexec_error::{ErrorKind, OrKind};

use anyhow::{Result, ensure};
use truexec_report::{Arrivals, DeviceKind, Load, Transfers};

/// Each stream is a thread. A GPU has at most 128 kernels under way, so this is far past any gain.
const MAX_STREAMS: usize = 1024;

/// How long a run lasts, after its warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Length {
    /// Until the median is known within 1% and there is a p99, from one second on and for ten at most.
    #[default]
    Settled,
    /// Exactly this many requests, over all streams.
    Iterations(usize),
    /// Until this much time has passed and this many requests have run.
    AtLeast(Duration, usize),
}

/// Stops a run from another thread, such as a Ctrl-C handler. What was measured until then is reported.
#[derive(Clone, Debug, Default)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// Stops every run that has this interrupt or a clone of it.
    pub fn raise(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether it has been raised.
    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// How an engine is measured.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// How requests are offered.
    pub load: Load,
    /// How long the run lasts.
    pub length: Length,
    /// How long the warm-up lasts. By default, until the times level off, and a second at most.
    pub warm_up: Option<Duration>,
    /// Whether to time each kernel afterwards.
    pub profile: bool,
    /// The seed of Poisson arrivals, and of a sweep's inputs.
    pub seed: u64,
    /// Ends the run early.
    pub interrupt: Interrupt,
}

impl Options {
    /// The load as this kind of device runs it, so that a report never claims a copy or a graph on the CPU.
    pub fn load_on(&self, device: DeviceKind) -> Result<Load> {
        self.check()?;
        let mut load = self.load;
        let on_cpu = device == DeviceKind::Cpu;
        if on_cpu {
            (load.transfers, load.cuda_graph, load.cold_cache) = (Transfers::None, false, false);
        }
        if load.arrivals == Arrivals::Pipelined && (on_cpu || load.idle_ms > 0.0) {
            load.arrivals = Arrivals::Serial;
        }
        Ok(load)
    }

    /// Fails if no run can have these options, which a caller may want to know before a long build.
    pub fn check(&self) -> Result<()> {
        self.check_limits().or_kind(ErrorKind::BadOption)
    }

    fn check_limits(&self) -> Result<()> {
        let load = &self.load;
        ensure!(load.streams > 0, "a run needs at least one stream");
        ensure!(
            load.streams <= MAX_STREAMS,
            "{} streams are too many; the limit is {MAX_STREAMS}",
            load.streams
        );
        ensure!(self.length != Length::Iterations(0), "a run needs at least one iteration");
        ensure!(load.idle_ms >= 0.0 && load.idle_ms.is_finite(), "the idle time must be zero or more");
        if let Some(rate) = load.arrivals.rate() {
            ensure!(rate > 0.0 && rate.is_finite(), "the rate must be above zero, and is {rate}");
        }
        Ok(())
    }
}

//! What the GPU said of itself during a run, and what it could not be asked.

use serde::{Deserialize, Serialize};

use crate::words;

/// The GPU's state at one moment. `None` is a figure that this board does not give.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Reading {
    /// When, from the start of the measurement. Negative during the warm-up.
    pub at_ms: f64,
    /// The SMs' clock.
    pub clock_mhz: Option<f64>,
    /// The memory's clock.
    pub memory_clock_mhz: Option<f64>,
    /// The chip's temperature.
    pub temperature_celsius: Option<f64>,
    /// The board's power, which lags by most of a second.
    pub power_watts: Option<f64>,
    /// The energy used since some fixed moment.
    pub energy_joules: Option<f64>,
    /// The share of time in which any kernel ran, from 0 to 1. It does not say how full the GPU was.
    pub utilization: Option<f64>,
    /// Why the clock is held down, such as `power cap`. Being idle is not a reason.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub throttle_reasons: Vec<String>,
}

/// Another user of the GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Process {
    /// Its id; unknown inside a container, where the driver gives the host's ids.
    pub pid: Option<u32>,
    /// Its program's name.
    pub name: Option<String>,
    /// Whether it draws, as a display server does.
    pub graphics: bool,
}

/// The readings taken beside a run's samples.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Telemetry {
    /// Where they came from: `NVML`, `sysfs` or both.
    pub sources: Vec<String>,
    /// The highest clock that the GPU allows.
    pub max_clock_mhz: Option<f64>,
    /// The other processes seen on the GPU, or under MIG in the same instance.
    pub other_processes: Vec<Process>,
    /// The utilization that remained while the measuring process itself left the GPU idle. Above zero it
    /// shows another user, even where a container hides that user's process.
    pub idle_utilization: Option<f64>,
    /// What could not be seen, such as `other processes`.
    pub unseen: Vec<String>,
    /// The readings, in order.
    pub readings: Vec<Reading>,
}

impl Telemetry {
    /// The evidence that the GPU had another user, as a clause; `None` if there is none.
    pub(crate) fn signs_of_sharing(&self) -> Option<String> {
        let listed = (!self.other_processes.is_empty())
            .then(|| format!("the driver listed {}", words::processes(&self.other_processes)));
        let busy = (self.idle_utilization.filter(|&share| share > 0.0)).map(|share| {
            format!("the GPU was busy {} of the time while we left it idle", words::percent(share))
        });
        [listed, busy].into_iter().flatten().reduce(|listed, busy| format!("{listed}, and {busy}"))
    }

    /// The readings taken after the warm-up.
    pub(crate) fn measured(&self) -> impl DoubleEndedIterator<Item = &Reading> + Clone {
        self.readings.iter().filter(|reading| reading.at_ms >= 0.0)
    }

    /// The median of one figure after the warm-up.
    pub(crate) fn median(&self, figure: impl Fn(&Reading) -> Option<f64>) -> Option<f64> {
        truexec_stats::median(self.measured().filter_map(figure))
    }

    /// The clock at the last reading up to a moment.
    pub(crate) fn clock_at(&self, at_ms: f64) -> Option<f64> {
        let after = self.readings.partition_point(|reading| reading.at_ms <= at_ms);
        self.readings.get(after.saturating_sub(1))?.clock_mhz
    }

    /// The mean power after the warm-up, from the energy counter.
    ///
    /// The counter moves in steps, some 100 ms apart, so the span runs from its first step to its last.
    pub(crate) fn mean_watts(&self) -> Option<f64> {
        let counter: Vec<_> =
            self.measured().filter_map(|reading| Some((reading.at_ms, reading.energy_joules?))).collect();
        let mut steps = counter.windows(2).filter(|pair| pair[1].1 > pair[0].1).map(|pair| pair[1]);
        let (first, last) = (steps.next()?, steps.next_back()?);
        (last.0 - first.0 >= 300.0).then(|| 1e3 * (last.1 - first.1) / (last.0 - first.0))
    }
}

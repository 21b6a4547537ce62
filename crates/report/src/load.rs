//! How requests were offered to the engine. A time means nothing without this.

use std::fmt;

use serde::{Deserialize, Serialize};
use truexec_summary::Transfers;

/// When requests arrive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Arrivals {
    /// A few requests are always in flight, so the device never waits for the host.
    #[default]
    Pipelined,
    /// The next request starts when the last has returned.
    Serial,
    /// At even intervals, whether or not the last has returned.
    Paced {
        /// Requests per second, over all streams.
        per_second: f64,
    },
    /// At random, as independent clients would send them.
    Poisson {
        /// Requests per second on average, over all streams.
        per_second: f64,
    },
}

impl Arrivals {
    /// The requests per second, where arrivals do not wait for results.
    pub fn rate(self) -> Option<f64> {
        match self {
            Self::Paced { per_second } | Self::Poisson { per_second } => Some(per_second),
            Self::Pipelined | Self::Serial => None,
        }
    }
}

/// The shape of a benchmark's load.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Load {
    /// When requests arrive.
    pub arrivals: Arrivals,
    /// Execution contexts that run side by side.
    pub streams: usize,
    /// The copies of each request.
    pub transfers: Transfers,
    /// Whether the kernels are launched as one CUDA graph.
    pub cuda_graph: bool,
    /// Whether the L2 cache is cleared before each request.
    pub cold_cache: bool,
    /// The pause after each request, in which the device may lower its clocks.
    pub idle_ms: f64,
}

impl Default for Load {
    fn default() -> Self {
        Self {
            arrivals: Arrivals::default(),
            streams: 1,
            transfers: Transfers::default(),
            cuda_graph: true,
            cold_cache: false,
            idle_ms: 0.0,
        }
    }
}

impl fmt::Display for Load {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.arrivals {
            Arrivals::Pipelined => write!(formatter, "pipelined")?,
            Arrivals::Serial => write!(formatter, "one request at a time")?,
            Arrivals::Paced { per_second } => write!(formatter, "{per_second} requests/s, evenly paced")?,
            Arrivals::Poisson { per_second } => write!(formatter, "{per_second} requests/s, Poisson")?,
        }
        if self.idle_ms > 0.0 {
            write!(formatter, ", idle for {} ms after each", self.idle_ms)?;
        }
        if self.streams > 1 {
            write!(formatter, ", {} streams", self.streams)?;
        }
        formatter.write_str(match self.transfers {
            Transfers::Pinned => ", with pinned copies",
            Transfers::Pageable => ", with pageable copies",
            Transfers::None => ", no copies",
            _ => "",
        })?;
        formatter.write_str(if self.cuda_graph { ", CUDA graph" } else { "" })?;
        formatter.write_str(if self.cold_cache { ", cold L2" } else { "" })
    }
}

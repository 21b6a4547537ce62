//! How one inference is run, and how long it took.

use truexec_summary::Transfers;

/// How one inference is run. On the CPU none of it makes a difference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// Where the inputs are copied from and the outputs to.
    pub transfers: Transfers,
    /// Whether the kernels are launched as one CUDA graph.
    pub cuda_graph: bool,
    /// Whether the L2 cache is cleared before the inference starts.
    pub cold_cache: bool,
}

impl Default for Request {
    fn default() -> Self {
        Self { transfers: Transfers::Pinned, cuda_graph: true, cold_cache: false }
    }
}

/// The milliseconds that one request took.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Timing {
    /// What the host spent on queueing it. Zero on the CPU, like the copies.
    pub enqueue_ms: f64,
    /// The copy of the inputs to the device.
    pub copy_in_ms: f64,
    /// The time between two device events around the inference.
    pub compute_ms: f64,
    /// The copy of the outputs to the host.
    pub copy_out_ms: f64,
}

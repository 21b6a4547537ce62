//! Reports from simulated and recorded runs: their findings, comparisons and renderings.

mod comparing;
mod findings;
mod formats;
mod kernels;
mod logs;
mod recorded;
mod simulated;
mod sweeps;

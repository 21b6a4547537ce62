//! The generated CUDA text, tested without a GPU: compiled by NVRTC, and run on the host.

mod host;
mod nvrtc;
mod tactics;

use libtest_mimic::{Arguments, Trial};

fn main() {
    let trials = [tactics::trials, nvrtc::trials, host::trials].iter().flat_map(|trials| trials()).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}

/// A trial that is listed as ignored, with the reason, where what it needs is missing.
fn trial(
    name: String,
    missing: Option<&str>,
    test: impl FnOnce() -> anyhow::Result<()> + Send + 'static,
) -> Trial {
    let trial = Trial::test(name, || test().map_err(|error| format!("{error:#}").into()));
    trial
        .with_ignored_flag(missing.is_some())
        .with_kind(missing.map_or(String::new(), |what| format!("needs {what}")))
}

//! Times one generation of a decoder.

use crate::telemetry::Sensors;
use anyhow::{Context, Result};
use std::ops::ControlFlow;
use std::time::{Duration, Instant};
use truexec_engine::{Decoder, DeviceKind, GenerateOptions, Tensor};
use truexec_report::{Generation, Profile, Report, Samples};

/// Enough for a GPU to have launched every graph, and to have raised its clock.
const WARM_UP_TOKENS: usize = 16;
const PROFILE_PASSES: usize = 5;

/// The tokens of a generation, and its report.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Generated {
    /// `I64`, batch x steps.
    pub tokens: Tensor,
    /// It has a [`Generation`].
    pub report: Report,
}

/// Does what [`Decoder::generate`] does, and measures it. A GPU is first warmed up by a short generation.
pub fn generate(
    decoder: &mut Decoder,
    inputs: &[(String, Tensor)],
    options: &GenerateOptions,
    profiles: bool,
    on_token: impl FnMut(&[i64]) -> ControlFlow<()>,
) -> Result<Generated> {
    // Before the weights are loaded, so that the copy's buffers do not add to the peak of memory.
    let copy_rate = decoder.device().roofline(&[])?.map(|roofline| roofline.bytes_per_second);
    let (ms, mut report, started) =
        (|time: &Duration| 1e3 * time.as_secs_f64(), Report::default(), Instant::now());
    decoder.prepare(inputs, options)?;
    report.cold_start.build_ms = Some(ms(&started.elapsed()));
    let (plan, cache) = decoder.summary().zip(decoder.cache()).context("the decoder has no plan")?;
    let (generation, telemetry) = Sensors::open(&plan.device).watch(|| {
        if plan.device.kind != DeviceKind::Cpu {
            let warm_up = GenerateOptions::new(options.tokens.min(WARM_UP_TOKENS));
            decoder.generate(inputs, &warm_up, |_| ControlFlow::Continue(()))?;
        }
        Ok((Instant::now(), decoder.generate(inputs, options, on_token)?))
    })?;

    let mut facts = Generation::default();
    (facts.prompt_tokens, facts.tokens) = (generation.prompt_tokens, generation.tokens.shape()[1]);
    (facts.capacity, facts.cache_bytes) = (cache.capacity, cache.bytes);
    // Attention's bytes are those of a full cache.
    let unfilled = cache.capacity.saturating_sub(facts.prompt_tokens + facts.tokens / 2) as u64;
    let bytes: u64 = plan.kernels.iter().map(|kernel| kernel.bytes).sum();
    (facts.first_token_ms, facts.bytes_per_step) =
        (ms(&generation.first_token), bytes.saturating_sub(unfilled * cache.bytes_per_position));
    facts.copy_bytes_per_second = copy_rate;
    if profiles {
        let roofline = decoder.device().roofline(&plan.flops_share().into_keys().collect::<Vec<_>>())?;
        let passes = (0..PROFILE_PASSES).map(|_| decoder.profile()).collect::<Result<Vec<_>>>()?;
        report.profile = Some(Profile::of_passes(&passes, roofline));
    }
    report.producer = format!("truexec {}", env!("CARGO_PKG_VERSION"));
    report.samples = Samples::of_compute(generation.token_times.iter().map(ms));
    (report.generation, report.telemetry, report.plan) = (Some(facts), telemetry, Some(plan));
    report.analyze();
    Ok(Generated { tokens: generation.tokens, report })
}

//! Times the kernels one by one: at length if that was asked for, and otherwise just enough for the findings.

use std::time::{Duration, Instant};

use anyhow::Result;
use truexec_engine::{Context, PlanSummary, Precision};
use truexec_report::{DeviceKind, Profile, Report, Roofline};

use crate::bench::Bench;

const PASSES: usize = 15;
const TIME: Duration = Duration::from_secs(2);
const QUICK_PASSES: usize = 3;

/// Beyond any GPU. A plan that has no slow kernel against these has none against its own device.
const MAX_BYTES_PER_SECOND: f64 = 2e13;
const MAX_FLOPS_PER_SECOND: f64 = 1e16;

impl Bench {
    pub(crate) fn add_profile(&mut self, report: &mut Report, is_wanted: bool) -> Result<()> {
        let (context, device) = (&mut self.contexts[0], self.engine.device());
        if let Some(traffic) = &self.traffic {
            context.run(traffic.profiled())?;
        }
        let plan = context.summary().clone();
        let precisions: Vec<_> = plan.flops_share().into_keys().collect();
        if is_wanted {
            report.profile =
                Some(Profile::of_passes(&passes(context, PASSES)?, device.roofline(&precisions)?));
            return Ok(());
        }
        let on_gpu = plan.device.kind != DeviceKind::Cpu;
        if !on_gpu && !plan.kernels.iter().any(|kernel| kernel.is_host_segment()) {
            return Ok(());
        }
        let profile = report.quick_profile.insert(Profile::of_passes(&passes(context, QUICK_PASSES)?, None));
        // Measuring the roofline tunes a GEMM and takes memory, so it waits for a suspicion.
        if on_gpu && may_have_slow_kernels(profile, &plan, &precisions) {
            match device.roofline(&precisions) {
                Ok(roofline) => profile.roofline = roofline,
                Err(error) => report.notes.push(format!("Slow kernels were not looked for: {error:#}.")),
            }
        }
        Ok(())
    }
}

fn passes(context: &mut Context, count: usize) -> Result<Vec<Vec<f64>>> {
    let (began, mut passes) = (Instant::now(), Vec::new());
    while passes.is_empty() || (passes.len() < count && began.elapsed() < TIME) {
        passes.push(context.profile()?);
    }
    Ok(passes)
}

fn may_have_slow_kernels(profile: &Profile, plan: &PlanSummary, precisions: &[Precision]) -> bool {
    let mut ceiling = Roofline::default();
    ceiling.bytes_per_second = MAX_BYTES_PER_SECOND;
    ceiling.flops_per_second =
        precisions.iter().map(|&precision| (precision, MAX_FLOPS_PER_SECOND)).collect();
    profile.has_slow_kernels(plan, &ceiling)
}

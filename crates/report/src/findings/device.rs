//! Findings that the GPU's own telemetry shows.

use itertools::Itertools;

use super::{Code, Finding};
use crate::report::Report;
use crate::words::percent;

pub(super) fn throttled(report: &Report) -> Option<Finding> {
    let telemetry = report.telemetry.as_ref()?;
    let clock = telemetry.median(|reading| reading.clock_mhz)?;
    let highest_seen =
        telemetry.readings.iter().filter_map(|reading| reading.clock_mhz).fold(clock, f64::max);
    let allowed = telemetry.max_clock_mhz.unwrap_or(0.0).max(highest_seen);

    let held = telemetry.measured().filter(|reading| !reading.throttle_reasons.is_empty());
    let held_share = held.clone().count() as f64 / telemetry.measured().count() as f64;
    let held_clock = truexec_stats::median(held.clone().filter_map(|reading| reading.clock_mhz));
    if let Some(held_clock) = held_clock.filter(|&held| held_share >= 0.1 && held < 0.97 * allowed) {
        let reasons = held.flat_map(|reading| &reading.throttle_reasons).unique().join(", ");
        let temperature = telemetry.median(|reading| reading.temperature_celsius);
        return Some(Finding::new(
            Code::Throttled,
            format!("The GPU lowered its clock: {reasons}."),
            format!(
                "In {} of the readings it ran at about {held_clock:.0} of {allowed:.0} MHz{}.",
                percent(held_share),
                temperature.map_or(String::new(), |celsius| format!(", at {celsius:.0} °C"))
            ),
            "A sustained load gets this speed, and a short burst more. Compare runs of equal length, and \
             check the power limit and the cooling.",
        ));
    }
    // Many boards never reach the highest clock that they list, so only a wide gap to it counts.
    (clock < 0.9 * highest_seen || clock < 0.75 * allowed).then(|| {
        let message = match report.load.arrivals.rate().is_some() || report.load.idle_ms > 0.0 {
            true => "The GPU lowered its clock, as it does when it idles between requests.",
            false => "The GPU ran well below its highest clock, and gave no reason.",
        };
        Finding::new(
            Code::Throttled,
            message,
            format!("Its median clock was {clock:.0} of {allowed:.0} MHz."),
            "For steady times lock the clocks: `nvidia-smi --lock-gpu-clocks`, or on Jetson `nvpmodel` and \
             `jetson_clocks`.",
        )
    })
}

pub(super) fn shared(report: &Report) -> Option<Finding> {
    let telemetry = report.telemetry.as_ref()?;
    Some(Finding::new(
        Code::GpuShared,
        "Another process was on the GPU. Whenever it has work, the two take turns.",
        format!("Seen: {}.", telemetry.signs_of_sharing()?),
        match telemetry.other_processes.iter().any(|process| process.graphics) {
            true => "Measure again with the display off, or on another GPU.",
            false => "Measure again with the GPU to yourself.",
        },
    ))
}

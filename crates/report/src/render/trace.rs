//! A run in the Trace Event format, which Perfetto and Chrome open.
//!
//! Each span's length is measured. The device's spans are placed backwards from the moment when the host
//! saw the result, and the profile's kernels end to end.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::json::SCHEMA;
use crate::report::Report;

/// Named tracks, whose spans never overlap: a viewer would drop those that did.
#[derive(Default)]
struct Trace {
    events: Vec<Value>,
    /// Each track's id, and where its last span ended, in nanoseconds.
    tracks: BTreeMap<String, (usize, i64)>,
}

impl Trace {
    fn span(&mut self, track: String, name: &str, (start_ms, length_ms): (f64, f64), details: Value) {
        if length_ms <= 0.0 {
            return;
        }
        let next_id = self.tracks.len() + 1;
        let (id, free_from) = self.tracks.entry(track).or_insert((next_id, 0));
        let (start, length) = (((1e6 * start_ms) as i64).max(*free_from), (1e6 * length_ms) as i64);
        *free_from = start.saturating_add(length).saturating_add(1);
        let [start, length] = [start, length].map(|nanoseconds| nanoseconds as f64 / 1e3);
        self.events.push(json!({"ph": "X", "pid": 1, "tid": id, "name": name, "ts": start, "dur": length, "args": details}));
    }
}

impl Report {
    /// Every request, the telemetry and the profile, as JSON that opens in Perfetto.
    pub fn trace(&self) -> String {
        let mut trace = Trace::default();
        for (iteration, sample) in self.samples.iter().enumerate() {
            let computed = sample.end_ms - sample.copy_out_ms;
            let copied_in = computed - sample.compute_ms;
            let stages = [
                ("enqueue", (sample.start_ms, sample.enqueue_ms)),
                ("copy in", (copied_in - sample.copy_in_ms, sample.copy_in_ms)),
                ("compute", (copied_in, sample.compute_ms)),
                ("copy out", (computed, sample.copy_out_ms)),
            ];
            for (stage, span) in stages {
                trace.span(
                    format!("stream {}: {stage}", sample.stream),
                    stage,
                    span,
                    json!({"iteration": iteration}),
                );
            }
        }
        let after_run = self.samples.end_ms.iter().copied().fold(0.0, f64::max);
        for (kernel, time) in self.timed_kernels() {
            trace.span(
                "kernels, timed one by one".into(),
                &kernel.label(),
                (after_run, time.ms),
                json!(kernel),
            );
        }
        for reading in self.telemetry.iter().flat_map(|telemetry| telemetry.measured()) {
            let counters = [
                ("clock", "MHz", reading.clock_mhz),
                ("temperature", "°C", reading.temperature_celsius),
                ("power", "W", reading.power_watts),
            ];
            trace.events.extend(counters.into_iter().filter_map(|(name, unit, value)| {
                Some(json!({"ph": "C", "pid": 1, "name": name, "ts": 1e3 * reading.at_ms, "args": {unit: value?}}))
            }));
        }
        let names = (trace.tracks.iter())
            .map(|(name, (id, _))| json!({"ph": "M", "pid": 1, "tid": id, "name": "thread_name", "args": {"name": name}}));
        let process = json!({"ph": "M", "pid": 1, "name": "process_name", "args": {"name": self.model}});
        let events: Vec<Value> = [process].into_iter().chain(names).chain(trace.events).collect();
        // The events come first, since some releases of Perfetto stop reading at a key that they do not know.
        format!("{{\"traceEvents\":{},\"schema\":{SCHEMA}}}\n", Value::Array(events))
    }
}

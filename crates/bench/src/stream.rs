//! The timing loop of one stream. Every request that it starts, it finishes and records.

use std::collections::VecDeque;

use anyhow::Result;
use truexec_engine::Timing;
use truexec_report::{Arrivals, Load, Sample};

/// What the loop drives: an execution context, a clock in milliseconds, and a share of the schedule.
pub(crate) trait Stream {
    fn now_ms(&self) -> f64;
    /// Takes the next request of the run, and returns its arrival.
    fn next_arrival(&mut self) -> Option<f64>;
    /// False if the run was stopped first.
    fn wait_until(&mut self, ms: f64) -> bool;
    fn submit(&mut self) -> Result<()>;
    fn collect(&mut self) -> Result<Timing>;
    fn record(&mut self, sample: Sample);
}

pub(crate) fn serve(stream: &mut impl Stream, load: &Load) -> Result<()> {
    // A second request waits on the device, so that the device never waits for the host.
    let depth = if load.arrivals == Arrivals::Pipelined { 2 } else { 1 };
    let mut in_flight = VecDeque::with_capacity(depth);
    while let Some(arrival_ms) = stream.next_arrival() {
        if !stream.wait_until(arrival_ms) {
            break;
        }
        in_flight.push_back((arrival_ms, stream.now_ms()));
        stream.submit()?;
        if in_flight.len() == depth
            && let Some(oldest) = in_flight.pop_front()
        {
            finish(stream, load, oldest)?;
        }
        if load.idle_ms > 0.0 {
            stream.wait_until(stream.now_ms() + load.idle_ms);
        }
    }
    in_flight.into_iter().try_for_each(|request| finish(stream, load, request))
}

/// A sample with all but its queue and latency, which depend on the load.
fn timed(timing: Timing, start_ms: f64, end_ms: f64) -> Sample {
    let mut sample = Sample::default();
    (sample.start_ms, sample.end_ms) = (start_ms, end_ms);
    (sample.enqueue_ms, sample.compute_ms) = (timing.enqueue_ms, timing.compute_ms);
    (sample.copy_in_ms, sample.copy_out_ms) = (timing.copy_in_ms, timing.copy_out_ms);
    sample
}

fn finish(stream: &mut impl Stream, load: &Load, (arrival_ms, start_ms): (f64, f64)) -> Result<()> {
    let timing = stream.collect()?;
    let mut sample = timed(timing, start_ms, stream.now_ms());
    if load.arrivals.rate().is_some() {
        sample.queue_ms = (start_ms - arrival_ms).max(0.0);
    }
    sample.latency_ms = match load.arrivals {
        // The wait behind the previous request is of our own making.
        Arrivals::Pipelined => timing.copy_in_ms + timing.compute_ms + timing.copy_out_ms,
        _ => sample.queue_ms + sample.end_ms - start_ms,
    };
    stream.record(sample);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::Length;
    use crate::schedule::Schedule;

    /// A device that takes the given times, behind a host that needs 1 ms to submit.
    struct Simulated {
        now_ms: f64,
        schedule: Schedule,
        compute_ms: VecDeque<f64>,
        /// Each queued request's compute time and end.
        queued: VecDeque<(f64, f64)>,
        samples: Vec<Sample>,
    }

    impl Stream for Simulated {
        fn now_ms(&self) -> f64 {
            self.now_ms
        }

        fn next_arrival(&mut self) -> Option<f64> {
            self.schedule.take(self.now_ms)
        }

        fn wait_until(&mut self, ms: f64) -> bool {
            self.now_ms = self.now_ms.max(ms);
            true
        }

        fn submit(&mut self) -> Result<()> {
            self.now_ms += 1.0;
            let start_ms = self.queued.back().map_or(self.now_ms, |last| last.1.max(self.now_ms));
            let compute_ms = self.compute_ms.pop_front().unwrap();
            self.queued.push_back((compute_ms, start_ms + compute_ms));
            Ok(())
        }

        fn collect(&mut self) -> Result<Timing> {
            let (compute_ms, end_ms) = self.queued.pop_front().unwrap();
            self.wait_until(end_ms);
            let mut timing = Timing::default();
            timing.compute_ms = compute_ms;
            Ok(timing)
        }

        fn record(&mut self, sample: Sample) {
            self.samples.push(sample);
        }
    }

    /// Each request's latency, and when the last ended.
    fn run(arrivals: Arrivals, idle_ms: f64, compute_ms: &[f64]) -> (Vec<f64>, f64) {
        let schedule = Schedule::new(arrivals, Length::Iterations(compute_ms.len()), 0);
        let compute_ms = compute_ms.iter().copied().collect();
        let mut stream =
            Simulated { now_ms: 0.0, schedule, compute_ms, queued: VecDeque::new(), samples: Vec::new() };
        let mut load = Load::default();
        (load.arrivals, load.idle_ms) = (arrivals, idle_ms);
        serve(&mut stream, &load).unwrap();
        (
            stream.samples.iter().map(|sample| sample.latency_ms).collect(),
            stream.samples.last().unwrap().end_ms,
        )
    }

    #[test]
    fn a_pipeline_hides_the_host_and_does_not_count_its_own_queue() {
        assert_eq!(run(Arrivals::Pipelined, 0.0, &[4.0; 3]), (vec![4.0; 3], 13.0));
        assert_eq!(run(Arrivals::Serial, 0.0, &[4.0; 3]), (vec![5.0; 3], 15.0));
    }

    #[test]
    fn an_idle_gap_is_no_part_of_the_latency() {
        assert_eq!(run(Arrivals::Serial, 100.0, &[4.0; 3]), (vec![5.0; 3], 215.0));
    }

    #[test]
    fn a_stall_counts_against_the_requests_that_arrive_during_it() {
        let (latencies, _) =
            run(Arrivals::Paced { per_second: 100.0 }, 0.0, &[4.0, 24.0, 4.0, 4.0, 4.0, 4.0]);
        assert_eq!(latencies, [5.0, 25.0, 20.0, 15.0, 10.0, 5.0]);
    }
}

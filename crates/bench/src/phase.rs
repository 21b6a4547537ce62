//! One stretch of load on real contexts: a thread for each stream, and the caller's to judge when to stop.
//!
//! Judging sorts the samples, so it is kept off the threads that feed the device.

use std::sync::{Mutex, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use truexec_engine::{Context, Request, Timing};
use truexec_error::ErrorKind;
use truexec_report::{Load, Sample};

use crate::options::{Interrupt, Length, Options};
use crate::schedule::Schedule;
use crate::stream::{self, Stream};
use crate::traffic::Traffic;

/// A sleep may overrun by this much, so the last of a wait is spun.
const SPIN_MS: f64 = 0.5;
const TICK: Duration = Duration::from_millis(10);

pub(crate) fn elapsed_ms(since: Instant) -> f64 {
    1e3 * since.elapsed().as_secs_f64()
}

pub(crate) fn request(load: &Load) -> Request {
    let mut request = Request::default();
    (request.transfers, request.cuda_graph, request.cold_cache) =
        (load.transfers, load.cuda_graph, load.cold_cache);
    request
}

pub(crate) struct Phase {
    pub(crate) began: Instant,
    /// In the order submitted.
    pub(crate) samples: Vec<Sample>,
}

/// What the streams of a phase share.
struct Shared<'a> {
    began: Instant,
    request: Request,
    schedule: Mutex<Schedule>,
    traffic: Option<&'a Traffic>,
    interrupt: &'a Interrupt,
    ended: Interrupt,
}

impl Shared<'_> {
    fn is_stopped(&self) -> bool {
        self.ended.is_raised() || self.interrupt.is_raised()
    }
}

/// Runs `load` for `length`, or until `is_enough` says so of the compute times and the seconds so far.
pub(crate) fn run(
    contexts: &mut [Context],
    traffic: Option<&Traffic>,
    (load, length): (&Load, Length),
    options: &Options,
    mut is_enough: impl FnMut(&[f64], f64) -> bool,
) -> Result<Phase> {
    let shared = &Shared {
        began: Instant::now(),
        request: request(load),
        schedule: Mutex::new(Schedule::new(load.arrivals, length, options.seed)),
        traffic,
        interrupt: &options.interrupt,
        ended: Interrupt::default(),
    };
    let (sender, receiver) = mpsc::channel();
    // Nothing is sent on this one. It closes when the last stream has ended, however it ended.
    let (running, all_ended) = mpsc::channel::<()>();
    let mut samples: Vec<Sample> = Vec::new();

    thread::scope(|scope| {
        let start = |(index, context)| {
            let (mut stream, running) =
                (RealStream { index, context, shared, sender: sender.clone(), place: 0 }, running.clone());
            let serve = move || {
                let _running = running;
                stream::serve(&mut stream, load).inspect_err(|_| shared.ended.raise())
            };
            let started =
                thread::Builder::new().spawn_scoped(scope, serve).inspect_err(|_| shared.ended.raise());
            started.with_context(|| {
                ErrorKind::OutOfMemory
                    .error(format!("cannot start a thread for stream {}; use fewer", index + 1))
            })
        };
        let threads: Vec<_> = contexts.iter_mut().enumerate().map(start).collect::<Result<_>>()?;
        drop(running);

        let mut compute_ms = Vec::new();
        while all_ended.recv_timeout(TICK.max(shared.began.elapsed() / 20))
            == Err(mpsc::RecvTimeoutError::Timeout)
        {
            samples.extend(receiver.try_iter());
            compute_ms.extend(samples[compute_ms.len()..].iter().map(|sample| sample.compute_ms));
            if !compute_ms.is_empty()
                && !shared.is_stopped()
                && is_enough(&compute_ms, elapsed_ms(shared.began) / 1e3)
            {
                shared.ended.raise();
            }
        }
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    samples.extend(receiver.try_iter());
    samples.sort_by(|left, right| left.start_ms.total_cmp(&right.start_ms));
    Ok(Phase { began: shared.began, samples })
}

struct RealStream<'a> {
    index: usize,
    context: &'a mut Context,
    shared: &'a Shared<'a>,
    sender: mpsc::Sender<Sample>,
    /// That of the request in flight. With traffic there is only one.
    place: usize,
}

impl Stream for RealStream<'_> {
    fn now_ms(&self) -> f64 {
        elapsed_ms(self.shared.began)
    }

    fn next_arrival(&mut self) -> Option<f64> {
        self.shared.schedule.lock().unwrap_or_else(PoisonError::into_inner).take(self.now_ms())
    }

    fn wait_until(&mut self, ms: f64) -> bool {
        while !self.shared.is_stopped() {
            match ms - self.now_ms() {
                ..=0.0 => return true,
                ..=SPIN_MS => std::hint::spin_loop(),
                left_ms => thread::sleep(Duration::from_secs_f64((left_ms - SPIN_MS).min(50.0) / 1e3)),
            }
        }
        false
    }

    fn submit(&mut self) -> Result<()> {
        if let Some(entry) = self.shared.traffic.map(Traffic::take) {
            self.place = entry.place;
            self.context.set_inputs(&entry.feed)?;
        }
        self.context.submit(self.shared.request)
    }

    fn collect(&mut self) -> Result<Timing> {
        let timing = self.context.collect()?;
        if self.shared.traffic.is_some() {
            self.context.outputs()?;
        }
        Ok(timing)
    }

    fn record(&mut self, mut sample: Sample) {
        (sample.stream, sample.place) = (self.index, self.place);
        self.sender.send(sample).expect("the receiver outlives the streams");
    }
}

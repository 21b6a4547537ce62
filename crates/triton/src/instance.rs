//! One instance of a model: runs batches, answers their requests and reports their statistics.

use crate::api::{
    self, TRITONBACKEND_ModelInstanceReportBatchStatistics, TRITONBACKEND_ModelInstanceReportStatistics,
    check,
};
use crate::model::Model;
use crate::request::{Request, log_failure};
use anyhow::Result;
use itertools::Itertools;
use std::time::{Duration, Instant};
use truexec_engine::DeviceChoice;
use truexec_serve::{Answer, Copier, Execution, Runner, Times, catching_panics};

pub struct Instance {
    runner: Runner,
    copier: Copier,
    gpu: Option<usize>,
    statistics: Statistics,
}

struct Statistics {
    instance: *mut api::Instance,
    /// Whether a request's first axis counts samples.
    has_batches: bool,
}

impl Instance {
    /// `raw` must outlive the result.
    pub unsafe fn new(raw: *mut api::Instance, model: &Model, device: DeviceChoice) -> Result<Self> {
        let service = model.service(device)?;
        let (gpu, mut runner) = (service.engine().summary().device.index, Runner::new(service)?);
        runner.warm_up()?;
        let statistics = Statistics { instance: raw, has_batches: model.max_batch.is_some() };
        Ok(Self { runner, copier: Copier::default(), gpu, statistics })
    }

    /// Takes over `batch`, whose requests must be live.
    pub unsafe fn execute(&mut self, batch: &[*mut api::Request]) {
        // SAFETY: the caller vouches for them.
        let requests = batch.iter().map(|&raw| unsafe { Request::new(raw, self.gpu) }).collect_vec();
        // Triton would release them again if it saw an error now.
        log_failure(catching_panics(|| {
            let mut readable = Vec::new();
            for mut request in requests {
                match request.read(&mut self.copier) {
                    Ok(()) => readable.push(request),
                    outcome => self.statistics.finish(Execution {
                        answers: vec![Answer { request, outcome }],
                        times: Times::now(),
                    }),
                }
            }
            self.runner.run_batch(readable, &mut |execution| self.statistics.finish(execution));
            Ok(())
        }));
    }
}

impl Statistics {
    /// Reports an inference, and then answers its requests, so that a client which has its answer finds it counted.
    fn finish(&self, Execution { answers, times }: Execution<Request>) {
        let [start, compute, outputs, end] =
            monotonic_ns([times.start, times.compute, times.outputs, Instant::now()]);
        let succeeded = answers.iter().filter(|answer| answer.outcome.is_ok());
        let samples: usize =
            succeeded.map(|answer| if self.has_batches { answer.request.samples() } else { 1 }).sum();
        if samples > 0 {
            // SAFETY: the instance is live.
            log_failure(unsafe {
                check(TRITONBACKEND_ModelInstanceReportBatchStatistics(
                    self.instance,
                    samples as u64,
                    start,
                    compute,
                    outputs,
                    end,
                ))
            });
        }
        for Answer { mut request, outcome } in answers {
            // SAFETY: the request is live until it is dropped.
            log_failure(unsafe {
                check(TRITONBACKEND_ModelInstanceReportStatistics(
                    self.instance,
                    request.raw,
                    outcome.is_ok(),
                    start,
                    compute,
                    outputs,
                    end,
                ))
            });
            log_failure(request.answer(outcome));
        }
    }
}

/// `instants` on the clock of Triton's own timestamps.
fn monotonic_ns<const N: usize>(instants: [Instant; N]) -> [u64; N] {
    let (now, mut time) = (Instant::now(), libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: it writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    let clock = Duration::new(time.tv_sec as u64, time.tv_nsec as u32);
    instants.map(|instant| clock.saturating_sub(now - instant).as_nanos() as u64)
}

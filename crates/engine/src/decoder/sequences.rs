//! The new tokens of a generation as they come, and when it ends.

use super::Generation;
use super::graphs::NOT_FINITE;
use crate::state::wiring::Stateful;
use anyhow::{Result, ensure};
use itertools::Itertools;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};
use truexec_error::{ErrorKind, Opt};
use truexec_import::Liveness;
use truexec_tensor::Tensor;

pub struct Sequences<'a, OnToken> {
    stop: &'a [i64],
    on_token: OnToken,
    started: Instant,
    /// For each step, the id of each sample.
    steps: Vec<Vec<i64>>,
    times: Vec<Duration>,
    failure: Option<anyhow::Error>,
}

impl<'a, OnToken: FnMut(&[i64]) -> ControlFlow<()>> Sequences<'a, OnToken> {
    /// Starts the clock.
    pub fn new(stop: &'a [i64], on_token: OnToken) -> Self {
        Self { stop, on_token, started: Instant::now(), steps: Vec::new(), times: Vec::new(), failure: None }
    }

    pub fn steps(&self) -> usize {
        self.steps.len()
    }

    /// Takes the `outputs` of a plan that chooses tokens, and says whether the generation goes on.
    pub fn extend(&mut self, outputs: &[Tensor], live: &Liveness) -> ControlFlow<()> {
        self.times.push(self.started.elapsed());
        match self.next_ids(outputs, live) {
            Ok(ids) => self.steps.push(ids),
            Err(error) => self.failure = Some(error),
        }
        let Some(ids) = self.steps.last().filter(|_| self.failure.is_none()) else {
            return ControlFlow::Break(());
        };
        (self.on_token)(ids)?;
        if ids.iter().all(|id| self.stop.contains(id)) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    fn next_ids(&self, outputs: &[Tensor], live: &Liveness) -> Result<Vec<i64>> {
        outputs
            .iter()
            .skip(1)
            .try_for_each(|counts| live.check_counts(counts))
            .map_err(Stateful::explain_void_run)?;
        let ended =
            |sample: usize| self.steps.last().map(|ids| ids[sample]).filter(|id| self.stop.contains(id));
        let ids =
            outputs[0].scalars().enumerate().map(|(sample, id)| ended(sample).unwrap_or(id.to_int() as i64));
        let ids = ids.collect_vec();
        ensure!(
            !ids.contains(&NOT_FINITE),
            ErrorKind::UnsupportedModel
                .error(format!("the logits of new token {} are not finite", self.steps.len() + 1))
                .remedy(
                    "if FP16 overflows, use {}, or build an engine with prompts in {}, which pins what does",
                    [Opt::Precision.set_to("bf16"), Opt::Calib.into()]
                )
        );
        Ok(ids)
    }

    pub fn finish(self, prompt_tokens: usize) -> Result<Generation> {
        let Self { steps, times, failure, .. } = self;
        failure.map_or(Ok(()), Err)?;
        let batch = steps[0].len();
        let tokens = (0..batch).flat_map(|sample| steps.iter().map(move |ids| ids[sample])).collect();
        Ok(Generation {
            tokens: Tensor::new([batch, steps.len()], tokens)?,
            prompt_tokens,
            first_token: times[0],
            token_times: times.iter().tuple_windows().map(|(earlier, later)| *later - *earlier).collect(),
        })
    }
}

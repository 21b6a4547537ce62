//! A decoder's plans for one batch size and capacity: one for every step, and one for each width of a prompt.

use super::graphs::{self, Choosing};
use super::prompt::Feeds;
use crate::backend::Effort;
use crate::compiled::{Compiled, History};
use crate::state::runner::{Runner, Runners};
use crate::state::wiring::{Run, Stateful, Wired};
use anyhow::{Context, Result, ensure};
use std::fmt;
use truexec_error::{ErrorKind, OrKind};
use truexec_import::Liveness;

pub struct Plans {
    /// What the step is for.
    pub run: Run,
    pub wired: Wired,
    pub step: Runner,
    pub prompts: Runners<Prompt>,
}

/// What a prompt's plan is for.
pub struct Prompt {
    /// The tokens that it takes.
    pub width: usize,
    /// Whether the model gives the logits of every position, so that a prompt may end before the last.
    takes_padding: bool,
    pub live: Liveness,
}

/// The error of a prompt that ends in padding, where the model would take that for its last token.
#[derive(Debug)]
pub struct OnlyLastLogits;

impl fmt::Display for OnlyLastLogits {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the model gives only the last position's logits, so give prompts of one length")
    }
}

impl std::error::Error for OnlyLastLogits {}

impl Plans {
    /// Makes what `feeds` need, unless `plans` has it. `has_weights` says whether others keep those on the device.
    pub fn provide(
        plans: &mut Option<Self>,
        model: &Stateful,
        feeds: &Feeds,
        capacity: usize,
        has_weights: bool,
    ) -> Result<()> {
        let check_padding = |takes_padding: bool| {
            ensure!(takes_padding || !feeds.ends_in_padding, OnlyLastLogits);
            Ok(())
        };
        let step = model.run_of(&feeds.step, 1, capacity, false);
        let has_step = plans.as_ref().is_some_and(|plans| plans.run == step);
        if let Some(plans) = plans.as_mut().filter(|_| has_step)
            && let Some((known, _)) = plans.prompts.select(|prompt| prompt.width == feeds.width)?
        {
            return check_padding(known.takes_padding);
        }
        let first = model.run_of(&feeds.prompt, feeds.width, capacity, true);
        let prompt = model
            .wire(&first, &[])
            .with_context(|| format!("cannot build the model for {:#}", first.shapes))?;
        let Choosing { graph, takes_padding } =
            graphs::choosing(model, &prompt, false).or_kind(ErrorKind::UnsupportedModel)?;
        check_padding(takes_padding)?;
        let has_weights = has_weights || plans.is_some();
        let plans = match plans {
            Some(plans) if has_step => plans,
            _ => plans.insert(Self::of_step(model, step, &prompt, has_weights)?),
        };
        // A later width is compiled while a request waits.
        let effort = if has_step { Effort::Untuned } else { Effort::Tuned };
        let history = History { shares_weights: true, effort, ..History::default() };
        let compiled = model.compile(&graph, &graphs::STATES, history)?;
        let made_for = Prompt { width: feeds.width, takes_padding, live: prompt.live };
        plans.prompts.add(&model.device, made_for, compiled)?;
        plans.prompts.select(|prompt| prompt.width == feeds.width).map(drop)
    }

    fn of_step(model: &Stateful, run: Run, prompt: &Wired, shares_weights: bool) -> Result<Self> {
        let wired = model
            .wire(&run, &prompt.states)
            .context("cannot build one step for every length of the cache")?;
        let graph = graphs::choosing(model, &wired, true).or_kind(ErrorKind::UnsupportedModel)?.graph;
        let compiled =
            model.compile(&graph, &graphs::STATES, History { shares_weights, ..History::default() })?;
        let state = compiled.executable.state()?;
        // A step's inputs stay in its arena while the prompt runs.
        Ok(Self {
            run,
            wired,
            step: Runner::new(compiled, state.clone(), None)?,
            prompts: Runners::new(state),
        })
    }

    /// The step's, and then the prompts'.
    pub fn compiled(&self) -> impl Iterator<Item = &Compiled> {
        [&self.step.compiled].into_iter().chain(self.prompts.iter().map(|(_, compiled)| compiled))
    }
}

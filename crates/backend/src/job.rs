//! What a back end is asked to build, and how it reports on the way.

use std::collections::BTreeMap;
use std::sync::{Arc, MutexGuard};
use truexec_plan::Plan;
use truexec_tensor::Tensor;

/// What an executable is built from.
pub struct Job<'a> {
    /// What is to run.
    pub plan: Arc<Plan>,
    /// The compute capability, such as 80, whose instructions the kernels must keep to.
    pub architecture: Option<u32>,
    /// What [`crate::Executable::save`] gave for these shapes, perhaps in another release or on another GPU.
    pub saved: Option<&'a [u8]>,
    /// Inputs to tune with, by name: those that decide how much work there is. The others are made up.
    pub examples: &'a BTreeMap<String, Tensor>,
    /// How much time the build may take.
    pub effort: Effort,
    /// Makes plans for a sample of the other shapes that may come, so that [`Effort::Immediate`] finds their kernels.
    pub samples: &'a (dyn Fn() -> Vec<Plan> + Sync),
    /// A lock among concurrent builds, so that none uploads or compiles what another is about to. Tuning does not need it.
    pub turn: Option<MutexGuard<'a, ()>>,
    /// Called from any thread.
    pub progress: OnProgress<'a>,
}

/// How a build chooses its kernels.
#[derive(Clone, Copy, Debug, Default)]
pub enum Effort {
    /// By timing them.
    #[default]
    Tuned,
    /// By an estimate.
    Untuned,
    /// A request waits, so it takes generic kernels that are loaded already.
    Immediate {
        /// Whether they are tuned once many requests have come, which takes the memory of one more inference.
        tunes_in_background: bool,
    },
}

/// What a build reports its progress to.
pub type OnProgress<'a> = &'a (dyn Fn(Progress) + Send + Sync);

/// How far a build or a load has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// What is being done, such as `Tuning`.
    pub stage: &'a str,
    /// The steps of the stage that are done.
    pub done: usize,
    /// All of its steps, or zero if they are not counted.
    pub total: usize,
}

impl<'a> Progress<'a> {
    /// A stage that has done `done` of `total` things. A total of zero means that they are not counted.
    pub fn new(stage: &'a str, done: usize, total: usize) -> Self {
        Self { stage, done, total }
    }
}

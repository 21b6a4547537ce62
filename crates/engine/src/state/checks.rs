//! What a request to a model with state must satisfy.

use super::wiring::Stateful;
use crate::specialization::Values;
use crate::tensors::{check_complete, checked_shapes, described};
use anyhow::{Result, ensure};
use truexec_error::{ErrorKind, Opt, OrKind};
use truexec_tensor::Tensor;

impl Stateful {
    /// The room of the caches, if the model fixes it or it is `asked` for.
    pub fn capacity(&self, asked: Option<usize>) -> Result<Option<usize>> {
        let (fixed, wrong) = (self.fixed_capacity(), |why: String| ErrorKind::BadOption.error(why));
        ensure!(asked != Some(0), wrong("a cache needs room for at least one position".into()));
        if let Some((fixed, asked)) = fixed.zip(asked) {
            ensure!(
                asked == fixed,
                wrong(format!("the model fixes its cache at {fixed} positions, not {asked}"))
            );
        }
        Ok(fixed.or(asked))
    }

    /// Fails unless `needed` positions fit into `capacity`.
    pub fn check_room(&self, needed: usize, capacity: usize, what: &str) -> Result<()> {
        let is_bounded = self.pairs.iter().any(|pair| pair.kind.has_positions());
        let error = ErrorKind::BadInput
            .error(format!("{what} need {needed} positions, and the cache has {capacity}"));
        match self.fixed_capacity() {
            _ if needed <= capacity || !is_bounded => Ok(()),
            Some(_) => Err(anyhow::Error::from(error)
                .context("the model's cache is too short; export it with a longer one")),
            None => Err(error.remedy("raise {}", [Opt::Capacity]).into()),
        }
    }

    /// `inputs` by name, once they are known to be inputs of the model that are no states, and of its types.
    pub fn checked(&self, inputs: &[(impl AsRef<str>, Tensor)]) -> Result<Values> {
        for name in checked_shapes(&self.source.model.graph.inputs, described(inputs))?.0.keys() {
            let is_state = self.pairs.iter().any(|pair| pair.input.name == *name);
            ensure!(!is_state, "the input `{name}` is state, which stays on the device; leave it out");
        }
        Ok(inputs.iter().map(|(name, tensor)| (name.as_ref().into(), tensor.clone())).collect())
    }

    /// Fails unless `values` has every input that is no state.
    pub fn check_complete(&self, values: &Values) -> Result<()> {
        let wanted = self.inputs.iter().map(|input| &input.info);
        check_complete(wanted, |name| values.contains_key(name)).or_kind(ErrorKind::BadInput)
    }
}

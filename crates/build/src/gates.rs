//! What a model must achieve on its task, besides staying within an error.

use anyhow::{Context, Result, ensure};
use std::path::Path;
use std::sync::Arc;
use truexec_error::{ErrorKind, OrKind};
use truexec_tensor::{Dims, read_npy};

/// Limits on the answers of a classifier or a detector.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Gates {
    /// The least share of top-1 answers, or of detections, that must be the reference's.
    pub min_top1: Option<f64>,
    /// The right class of each sample, in the order of the samples.
    pub labels: Option<Arc<[usize]>>,
    /// How far the top-1 accuracy on `labels` may fall below the reference's, as a share of all samples.
    pub max_drop: Option<f64>,
}

impl Gates {
    /// Whether anything can fail them.
    pub fn are_set(&self) -> bool {
        self.min_top1.is_some() || self.max_drop.is_some()
    }

    /// Takes the labels from an `.npy` file with a class number for each sample.
    pub fn load_labels(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let (array, name) = (read_npy(&path)?, path.as_ref().display());
        let is_list = array.shape().iter().filter(|&&size| size != 1).count() <= 1;
        let unfit =
            format!("{name} is {}, and labels are one class number for each sample", Dims(array.shape()));
        ensure!(is_list, ErrorKind::BadInput.error(unfit));
        let class = |value: f64| {
            (value >= 0.0 && value.fract() == 0.0)
                .then_some(value as usize)
                .with_context(|| format!("{name} holds {value}, and a label is a class number from 0 on"))
        };
        let labels: Result<_> = array.scalars().map(|value| class(value.to_f64())).collect();
        self.labels = Some(labels.or_kind(ErrorKind::BadInput)?);
        Ok(())
    }
}

//! What a decoder's run adds to a report. The times from token to token are the report's samples.

use crate::samples::{Samples, Summary};
use serde::{Deserialize, Serialize};

/// One generation of a batch of sequences.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Generation {
    /// The tokens of the longest prompt.
    pub prompt_tokens: usize,
    /// The new tokens of each sequence.
    pub tokens: usize,
    /// The wall time from the prompt to the first new token.
    pub first_token_ms: f64,
    /// The wall time from one token to the next, of every token after the first.
    pub token_ms: Option<Summary>,
    /// Those tokens, of all sequences, over their time.
    pub tokens_per_second: Option<f64>,
    /// The positions that the cache has room for.
    pub capacity: usize,
    /// The memory of the cache.
    pub cache_bytes: u64,
    /// What an average step must move: the weights that it multiplies by, its activations, and the filled cache.
    pub bytes_per_step: u64,
    /// The rate of a plain copy on a GPU.
    pub copy_bytes_per_second: Option<f64>,
    /// `bytes_per_step` over the median time, as a share of that rate.
    pub bandwidth_share: Option<f64>,
}

impl Generation {
    pub(crate) fn analyze(&mut self, samples: &Samples, batch: usize) {
        let times = &samples.compute_ms;
        self.token_ms = Summary::of(times);
        let seconds = Some(times.iter().sum::<f64>() / 1e3).filter(|&seconds| seconds > 0.0);
        self.tokens_per_second = seconds.map(|seconds| (batch * times.len()) as f64 / seconds);
        self.bandwidth_share =
            self.bytes_per_second().zip(self.copy_bytes_per_second).map(|(own, copy)| own / copy);
    }

    pub(crate) fn bytes_per_second(&self) -> Option<f64> {
        self.token_ms.as_ref().map(|times| 1e3 * self.bytes_per_step as f64 / times.median)
    }
}

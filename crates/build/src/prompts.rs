//! Lets the samples of a decoder be prompts alone. Each then gets empty caches, and its mask and positions.

use anyhow::Result;
use std::sync::{Arc, Mutex, PoisonError};
use truexec_engine::{BuildOptions, Decoder, Device, Model, StateOptions};
use truexec_onnx::Graph;
use truexec_quant::{DataSet, Feed, Samples};

/// What makes all of a decoder's inputs of its prompts.
#[derive(Clone)]
pub struct Prompts {
    decoder: Arc<Mutex<Decoder>>,
    /// The inputs that samples must have, and a cache, which tells those that have all.
    required: Vec<String>,
    cache: String,
}

impl Prompts {
    /// `None` unless `model` is a decoder.
    pub fn of(model: &Model) -> Option<Self> {
        let decoder =
            Decoder::new(model.clone(), &Device::cpu(), &BuildOptions::default(), &StateOptions::default())
                .ok()?;
        let required = decoder.required_inputs().iter().map(|input| input.name.clone()).collect();
        let cache = decoder.pairs().next()?.0.into();
        Some(Self { decoder: Arc::new(Mutex::new(decoder)), required, cache })
    }

    /// `feed` with all inputs, unless it has its own caches.
    pub fn complete(&self, feed: Feed) -> Result<Feed> {
        if feed.iter().any(|(name, _)| *name == self.cache) {
            return Ok(feed);
        }
        self.decoder.lock().unwrap_or_else(PoisonError::into_inner).first_inputs(&feed)
    }

    /// The samples that `open` gives for all inputs of `graph` if it has those, and else for its prompts.
    pub fn samples(&self, graph: &Graph, open: impl Fn(&Graph) -> Result<Samples>) -> Result<Samples> {
        if open(graph).is_ok_and(|mut whole| matches!(whole.next(), Some(Ok(_)))) {
            return open(graph);
        }
        let (mut of_prompts, own) = (Graph::default(), self.clone());
        of_prompts.inputs =
            graph.inputs.iter().filter(|input| self.required.contains(&input.name)).cloned().collect();
        Ok(open(&of_prompts)?.completed_by(move |feed| own.complete(feed)))
    }

    /// The same for each pass over `data_set`.
    pub fn data_set(self, data_set: DataSet) -> DataSet {
        DataSet::new(move |graph| self.samples(graph, |graph| data_set.samples(graph)))
    }
}

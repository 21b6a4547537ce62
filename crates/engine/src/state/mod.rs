//! State: outputs that feed back to inputs, in place on the device.

mod checks;
mod context;
pub mod pairs;
pub mod roles;
pub mod runner;
pub mod wiring;

pub use context::StatefulContext;

use crate::Shapes;
use anyhow::{Context, Result};
use itertools::Itertools;
use pairs::Kind;
use roles::Role;
use std::collections::BTreeMap;
use truexec_error::ErrorKind;
use truexec_onnx::{Dim, Graph, ValueInfo};

/// Which tensors stay on the device, and how far they may grow.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StateOptions {
    /// For each input that is state, the output that feeds it. If there are none, they are found by the graph's
    /// structure and by names such as `past_key_values.0.key` and `present.0.key`, or `h_in` and `h_out`.
    pub pairs: BTreeMap<String, String>,
    /// The positions that a cache has room for.
    pub capacity: Option<usize>,
}

impl StateOptions {
    /// Takes the pairs from text such as `h=h_next,c=c_next`.
    pub fn set_pairs(&mut self, text: &str) -> Result<()> {
        let pair = |pair: &str| {
            let wrong = || ErrorKind::BadOption.error(format!("write `{pair}` as INPUT=OUTPUT"));
            pair.split_once('=').map(|(input, output)| (input.into(), output.into())).with_context(wrong)
        };
        self.pairs = text.split(',').map(pair).try_collect()?;
        Ok(())
    }
}

/// The shapes of a step after one token, if `graph` is a decoder that leaves sizes open besides the batch.
pub(crate) fn one_step(graph: &Graph) -> Option<Shapes> {
    let pairs = pairs::find(graph, &BTreeMap::new()).ok()?;
    let inputs = roles::find(graph, &pairs);
    let has_cache = pairs.iter().any(|pair| matches!(pair.kind, Kind::Cache(_)));
    (has_cache && inputs.iter().any(|input| input.role == Role::Tokens)).then_some(())?;
    let shape = |info: &ValueInfo| {
        let grows = inputs.iter().any(|input| input.grows() && input.info.name == info.name);
        let size = |(axis, dim): (usize, &Dim)| dim.size().unwrap_or(if grows && axis == 1 { 2 } else { 1 });
        Some((info.name.clone(), info.shape.as_ref()?.iter().enumerate().map(size).collect()))
    };
    let infos = inputs.iter().map(|input| &input.info).chain(pairs.iter().map(|pair| &pair.input));
    infos.map(shape).collect::<Option<_>>().map(Shapes)
}

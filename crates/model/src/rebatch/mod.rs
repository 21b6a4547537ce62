//! Changes a model's batch size. No result is returned that was not run and found to treat each sample alone.

mod follow;
mod proof;
mod repair;

use crate::shapes::{InputShapes, settled_shapes, with_doubled};
use anyhow::{Context, Result, bail, ensure};
use follow::{Follower, Rewritten};
use itertools::Itertools;
use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::str::FromStr;
use truexec_import::limits::MAX_SIZE;
use truexec_onnx::{Dim, Model, ValueInfo};

/// A free batch is followed beyond this size, by its shapes alone.
const LARGE_BATCH: usize = 1024;

/// The batch size that a model is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Batch {
    /// This many samples.
    Fixed(usize),
    /// Any number, under the name `batch` unless the axis has a name already.
    Dynamic,
}

impl FromStr for Batch {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().parse() {
            Ok(size @ 1..=MAX_SIZE) => Ok(Self::Fixed(size)),
            _ if text.trim().eq_ignore_ascii_case("dynamic") => Ok(Self::Dynamic),
            _ => bail!("write a positive number, or `dynamic`"),
        }
    }
}

impl fmt::Display for Batch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::Fixed(size) = self { size.fmt(formatter) } else { formatter.pad("dynamic") }
    }
}

/// What [`rebatch`] cannot tell from the model.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RebatchOptions {
    /// Shapes at which the model works as it is. The proof runs at these, but for the batch.
    pub shapes: InputShapes,
    /// The batch axis of an input, or `None` for one that all samples share.
    ///
    /// By default it is the axis that is named `batch` or `batch_size`, or else the first if that has the batch's size.
    pub axes: BTreeMap<String, Option<usize>>,
}

/// A model at another batch size.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rebatched {
    /// The new model.
    pub model: Model,
    /// The batch size that it had.
    pub original_batch: usize,
    /// The nodes that were changed, in order.
    pub edits: Vec<Edit>,
    /// How it was checked.
    pub proof: Proof,
}

/// A change to one node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Edit {
    /// The node's label.
    pub node: String,
    /// What changed, such as `target [1, 6] -> [2, 6]`.
    pub change: String,
}

/// A run of the new model on distinct samples, beside runs of the original on the same ones.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Proof {
    /// The batch that was run. Where the one asked for would take long on a CPU, the same edits are
    /// run at a small one, and only the shapes are checked at the large one.
    pub batch: usize,
    /// The greatest distance of a sample's output from the original's, relative to its size.
    pub error: f64,
}

/// Where a tensor holds its samples: position `(outer * batch + sample) * inner + i` of `axis`.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Place {
    axis: usize,
    inner: usize,
    /// Whether the original squeezed the batch away, so that the tensor has gained a first axis.
    is_new: bool,
}

/// A model, its shapes, and where its inputs hold their samples.
struct Original<'a> {
    model: &'a Model,
    shapes: InputShapes,
    axes: BTreeMap<String, usize>,
    batch: usize,
}

/// Gives `model` another batch size, following the batch axis through the constants that it was baked into.
///
/// Fails, naming the node, if the model mixes its samples.
pub fn rebatch(model: &Model, batch: Batch, options: &RebatchOptions) -> Result<Rebatched> {
    let original = Original::new(model, options)?;
    let small = if original.batch == 3 { 2 } else { 3 };
    let size = if let Batch::Fixed(size) = batch { size } else { small };
    ensure!((1..=MAX_SIZE).contains(&size), "a batch cannot have {size} samples");
    let result = Follower::rewrite(&original, batch, size)?;
    original.check_other_sizes(&result.model, batch, size)?;
    // A size that is baked in as a bound cuts off only a larger batch.
    if batch == Batch::Dynamic {
        let large = Follower::rewrite(&original, batch, LARGE_BATCH.max(original.batch) + 1)?;
        let edited: HashSet<_> = result.edits.iter().map(|edit| &edit.node).collect();
        if let Some(Edit { node, .. }) = large.edits.iter().find(|edit| !edited.contains(&edit.node)) {
            bail!(
                "node `{node}` follows the batch only up to some size; export the model without that bound"
            );
        }
    }
    let proof = match size <= small || proof::is_affordable(&original, size)? {
        true => proof::prove(&original, &result, size)?,
        false => proof::prove(&original, &Follower::rewrite(&original, Batch::Fixed(small), small)?, small)?,
    };
    Ok(Rebatched { model: result.model, original_batch: original.batch, edits: result.edits, proof })
}

impl<'a> Original<'a> {
    fn new(model: &'a Model, options: &RebatchOptions) -> Result<Self> {
        let shapes = settled_shapes(model, &options.shapes)
            .context("the model leaves sizes open; give those of all its inputs")?;
        for (name, axis) in &options.axes {
            let rank = shapes.get(name).with_context(|| format!("the model has no input `{name}`"))?.len();
            ensure!(axis.is_none_or(|axis| axis < rank), "the input `{name}` has only {rank} axes");
        }
        struct Candidate<'n> {
            input: &'n String,
            axis: usize,
            size: usize,
            is_vector: bool,
        }
        let candidate = |input: &'a ValueInfo| {
            let axis = options.axes.get(&input.name).copied().unwrap_or(input.batch_axis().or(Some(0)))?;
            let shape = &shapes[&input.name];
            Some(Candidate { input: &input.name, axis, size: *shape.get(axis)?, is_vector: shape.len() == 1 })
        };
        let candidates: Vec<_> = model.graph.inputs.iter().filter_map(candidate).collect();
        let leader =
            candidates.iter().min_by_key(|one| (!options.axes.contains_key(one.input), one.is_vector));
        let batch =
            leader.map(|one| one.size).filter(|&size| size > 0).context("no input has a batch axis")?;
        let axes = candidates.iter().filter(|one| one.size == batch).map(|one| (one.input.clone(), one.axis));
        Ok(Self { model, axes: axes.collect(), shapes, batch })
    }

    /// The proof is at one value of each other free size, so no edit may depend on those.
    fn check_other_sizes(&self, result: &Model, batch: Batch, size: usize) -> Result<()> {
        let graph = &self.model.graph;
        let is_other = |dim: &&Dim| dim.size().is_none();
        for dim in
            graph.inputs.iter().flat_map(|input| input.shape.iter().flatten()).filter(is_other).unique()
        {
            let mut other = Original {
                shapes: with_doubled(graph, &self.shapes, dim).0,
                axes: self.axes.clone(),
                ..*self
            };
            other.shapes = other.shapes_at(self.batch);
            let rewritten =
                (other.shapes != self.shapes).then(|| Follower::rewrite(&other, batch, size).ok()).flatten();
            let Some(Rewritten { model, .. }) = rewritten else { continue };
            let mut added = model.graph.initializers.iter().filter(|(name, _)| !graph.has_initializer(name));
            ensure!(
                model.graph.nodes.len() == result.graph.nodes.len()
                    && added.all(|(name, value)| result.graph.initializers.get(name) == Some(value)),
                "the edits would hold only for one size of `{dim}`; export the model with that size fixed, or with a free batch"
            );
        }
        Ok(())
    }

    fn shapes_at(&self, batch: usize) -> InputShapes {
        let mut shapes = self.shapes.clone();
        for (name, &axis) in &self.axes {
            shapes.get_mut(name).into_iter().for_each(|shape| shape[axis] = batch);
        }
        shapes
    }
}

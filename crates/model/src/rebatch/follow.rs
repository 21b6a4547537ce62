//! Follows the batch axis by importing the model twice in step: as it is, and at the new batch size.
//!
//! A node is right if its outputs grow with the batch on one axis. One that does not is repaired, or refused.

use super::{Batch, Edit, Original, Place};
use crate::edit::Editor;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use std::collections::{HashMap, HashSet};
use truexec_import::{Bindings, Walk, labels};
use truexec_onnx::{Dim, Model, Node, ValueInfo};
use truexec_tensor::Dims;

pub struct Rewritten {
    pub model: Model,
    pub edits: Vec<Edit>,
    /// For each tensor that holds samples, where.
    pub places: HashMap<String, Place>,
}

pub struct Follower<'a> {
    pub original: &'a Original<'a>,
    pub target: Batch,
    /// The batch of `new`.
    pub size: usize,
    pub old: Walk<'a>,
    pub new: Walk<'a>,
    pub places: HashMap<String, Place>,
    pub editor: Editor,
    /// The tensors that are the same whatever the shapes of the inputs are.
    pub stored: HashSet<String>,
    /// The integer tensors that are computed from a range over the batch.
    pub counts_samples: HashSet<String>,
    /// The tensor that holds the batch size at run time, once there is one.
    pub size_tensor: Option<String>,
}

impl Follower<'_> {
    /// The model for `target`, whose shapes are checked at a batch of `size`.
    pub fn rewrite(original: &Original, target: Batch, size: usize) -> Result<Rewritten> {
        let model = original.model;
        let [before, after] = [original.batch, size].map(|batch| Bindings {
            shapes: original.shapes_at(batch),
            waits_for_data: true,
            ..Bindings::default()
        });
        truexec_import::import(model, &before, &truexec_cpu::evaluate)
            .with_context(|| format!("the model fails at its own batch of {}", original.batch))?;
        let place =
            |(name, &axis): (&String, &usize)| (name.clone(), Place { axis, inner: 1, is_new: false });
        let mut follower = Follower {
            original,
            target,
            size,
            old: Walk::start(model, &before, &truexec_cpu::evaluate)?,
            new: Walk::start(model, &after, &truexec_cpu::evaluate)?,
            places: original.axes.iter().map(place).collect(),
            editor: Editor::new(model),
            stored: model.graph.initializers.keys().cloned().collect(),
            counts_samples: HashSet::new(),
            size_tensor: None,
        };
        let (mut result, mut edits) = (model.clone(), Vec::new());
        result.graph.nodes.clear();
        let nodes = model.graph.nodes.iter().zip(labels(&model.graph.nodes)).zip(model.graph.live_nodes());
        for (node, label) in nodes.filter_map(|(labelled, is_live)| is_live.then_some(labelled)) {
            let followed =
                if size == original.batch { Ok((node.clone(), None)) } else { follower.follow(node) };
            let (node, change) = followed.with_context(|| {
                format!("cannot follow the batch through node `{label}` ({})", node.op_type)
            })?;
            for added in follower.editor.nodes.drain(..) {
                match added.constant_value() {
                    Some(value) => _ = result.graph.initializers.insert(added.outputs[0].clone(), value),
                    None => result.graph.nodes.push(added),
                }
            }
            result.graph.nodes.push(node);
            edits.extend(change.map(|change| Edit { node: label, change }));
        }
        result.graph.value_info.clear();
        result.graph.remove_unused();
        result.set_opset(model.opset());
        let name = follower.batch_name();
        result
            .graph
            .inputs
            .iter_mut()
            .chain(&mut result.graph.outputs)
            .for_each(|port| follower.declare(port, &name));
        Ok(Rewritten { model: result, edits, places: follower.places })
    }

    /// The node as it must be, and in words how it was changed.
    fn follow(&mut self, node: &Node) -> Result<(Node, Option<String>)> {
        self.old.step(node, "")?;
        if node.reads().all(|name| self.stored.contains(name)) {
            self.stored.extend(node.outputs.iter().cloned());
        }
        let mut edited = node.clone();
        let mut change = self.prepare(&mut edited);
        if let Err(fault) = self.attempt(&edited) {
            let lacked_batch = self.carrier(node).is_some_and(|(_, place)| place.is_new);
            ensure!(
                !lacked_batch,
                "the model drops its batch axis before this node, which cannot take one; export it for a batch"
            );
            let Some(repair) = self.repair(&mut edited) else { return Err(fault) };
            self.attempt(&edited).map_err(|_| fault)?;
            change = Some(change.into_iter().chain([repair]).join("; "));
        }
        for output in &node.outputs {
            let is_range = node.is("Range") && self.places.contains_key(output);
            let is_index =
                self.old.facts(output).is_some_and(|facts| facts.dtype.is_integer() && !node.is("Shape"));
            if is_range || is_index && node.reads().any(|name| self.counts_samples.contains(name)) {
                self.counts_samples.insert(output.clone());
            }
        }
        Ok((edited, change))
    }

    /// Imports `node` at the new batch, and notes where its outputs hold their samples.
    fn attempt(&mut self, node: &Node) -> Result<()> {
        self.editor.nodes.iter().chain([node]).try_for_each(|node| self.new.step(node, ""))?;
        let carrier = self
            .carrier(node)
            .filter(|(name, _)| self.old.facts(name).is_some_and(|facts| !facts.is_constant));
        for output in &node.outputs {
            let Some((old, new)) = self.old.facts(output).zip(self.new.facts(output)) else { continue };
            let grown = (0..old.shape.len().min(new.shape.len()))
                .filter(|&axis| old.shape[axis] != new.shape[axis])
                .collect_vec();
            let place = match grown[..] {
                _ if self.original.batch == 1 && new.shape == [&[self.size], &old.shape[..]].concat() => {
                    Place { axis: 0, inner: 1, is_new: true }
                }
                [] if old.shape == new.shape => {
                    let is_mixed = carrier.is_some() && !old.is_constant;
                    ensure!(
                        !is_mixed,
                        "it mixes or drops samples: its output is {} at any batch",
                        Dims(&old.shape)
                    );
                    continue;
                }
                [axis]
                    if old.shape.len() == new.shape.len()
                        && old.shape[axis] * self.size == new.shape[axis] * self.original.batch =>
                {
                    Place { axis, inner: self.inner(node, &old.shape, axis)?, is_new: false }
                }
                // A table such as a range over the batch holds no samples.
                _ if old.is_constant => continue,
                _ => bail!(
                    "it mixes samples: its output of {} becomes {} at a batch of {}",
                    Dims(&old.shape),
                    Dims(&new.shape),
                    self.size
                ),
            };
            self.places.insert(output.clone(), place);
        }
        Ok(())
    }

    /// The input that brings the samples to `node`. One that depends on the model's inputs is preferred.
    pub fn carrier<'n>(&self, node: &'n Node) -> Option<(&'n str, Place)> {
        let batched = node.reads().filter_map(|name| Some((name, *self.places.get(name)?)));
        batched.min_by_key(|(name, _)| self.old.facts(name).is_none_or(|facts| facts.is_constant))
    }

    /// How many positions of `axis` in an output of `shape` one sample takes in a row.
    fn inner(&self, node: &Node, shape: &[usize], axis: usize) -> Result<usize> {
        let per_sample = shape[axis] / self.original.batch;
        let Some((name, place)) = self.carrier(node) else { return Ok(per_sample) };
        if (node.is("Reshape") || node.is("Flatten")) && node.input(0) == Some(name) {
            let places = self.places_after_reshape(name, shape);
            return Ok(places
                .iter()
                .find(|place| place.axis == axis)
                .context("it breaks samples apart")?
                .inner);
        }
        let own = self
            .old
            .facts(name)
            .filter(|_| !place.is_new)
            .map_or(1, |facts| facts.shape[place.axis] / self.original.batch);
        Ok(match per_sample {
            _ if own == per_sample || node.is("Concat") || node.is("Tile") => place.inner.min(per_sample),
            _ if place.inner == own => per_sample,
            _ => 1,
        })
    }

    /// Where the samples of `input` may lie once it is reshaped to `shape`, the likeliest place first.
    ///
    /// A batch of one fits at the end of one axis, at the start of the next, and in any axis of size one
    /// between them. An axis of its own is likeliest, and the channels are the least likely.
    pub fn places_after_reshape(&self, input: &str, shape: &[usize]) -> Vec<Place> {
        let Some((from, place)) = self.new.facts(input).zip(self.places.get(input)) else {
            return Vec::new();
        };
        let (stride, batch) =
            (place.inner * from.shape[place.axis + 1..].iter().product::<usize>(), self.original.batch);
        let fits = |axis: usize| {
            let below: usize = shape[axis + 1..].iter().product();
            let inner = stride.checked_div(below).filter(|&inner| inner > 0 && inner * below == stride)?;
            shape[axis].is_multiple_of(inner * batch).then_some(Place { axis, inner, is_new: false })
        };
        let rank =
            |place: &Place| (shape[place.axis] != batch, place.axis + 1 == shape.len(), place.inner == 1);
        (0..shape.len()).filter_map(fits).sorted_by_key(rank).collect()
    }

    fn batch_name(&self) -> String {
        let inputs = &self.original.model.graph.inputs;
        let dim =
            |input: &'_ ValueInfo| input.shape.as_ref()?.get(*self.original.axes.get(&input.name)?).cloned();
        let own = inputs
            .iter()
            .filter_map(dim)
            .find_map(|dim| if let Dim::Named(name) = dim { Some(name) } else { None });
        own.unwrap_or("batch".into())
    }

    /// Brings the declared shape of an input or output up to date.
    fn declare(&self, port: &mut ValueInfo, name: &str) {
        let place = self.places.get(&port.name);
        let (Some(dims), facts) = (&mut port.shape, self.new.facts(&port.name)) else { return };
        let (axis, per_sample) = match (place, facts) {
            (Some(place), Some(facts)) => {
                dims.splice(..0, place.is_new.then_some(Dim::Unknown));
                (place.axis, facts.shape[place.axis] / self.size)
            }
            // The proof holds an output of the CPU segment to this.
            (None, None) => (0, 1),
            _ => return,
        };
        if let Some(dim) = dims.get_mut(axis) {
            *dim = match self.target {
                Batch::Fixed(size) if per_sample == 1 || dim.size().is_some() => {
                    Dim::Fixed(per_sample * size)
                }
                Batch::Dynamic if per_sample == 1 => Dim::Named(name.into()),
                _ => Dim::Unknown,
            };
        }
    }
}

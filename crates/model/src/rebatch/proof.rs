//! Runs the old and the new model on the CPU, on the same distinct samples, and compares them sample by sample.

use super::follow::Rewritten;
use super::{Original, Place, Proof};
use crate::shapes::{InputShapes, survey};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use std::collections::HashMap;
use std::sync::Arc;
use truexec_import::{Bindings, Imported, labels};
use truexec_onnx::{Model, ValueInfo};
use truexec_tensor::{DType, Dims, Scalar, Tensor};

/// Within these limits, the proof runs at the very batch that was asked for.
const MAX_FLOPS: f64 = 1e11;
const MAX_COMPUTED_ELEMENTS: f64 = 5e8;
const MAX_SAMPLES: usize = 256;
/// How many tensors are looked at in one run, in the search for the node that mixes samples.
const WATCHED: usize = 48;

pub fn is_affordable(original: &Original, batch: usize) -> Result<bool> {
    let graph = survey(original.model, &original.shapes)?.0.graph;
    let computed = || graph.values().filter(|&value| !graph[value].is_constant);
    let flops: f64 = computed().map(|value| graph.flops(value) as f64).sum();
    let elements: f64 = computed().map(|value| graph[value].elements() as f64).sum();
    let runs = batch as f64 / original.batch as f64;
    Ok(batch <= MAX_SAMPLES && flops * runs <= MAX_FLOPS && elements * runs <= MAX_COMPUTED_ELEMENTS)
}

pub fn prove(original: &Original, new: &Rewritten, batch: usize) -> Result<Proof> {
    let outputs = original.model.graph.outputs.iter().map(|output| output.name.clone()).collect_vec();
    let trial = Trial { original, new, batch };
    let distances = trial.compare(&outputs)?;
    let Some((output, _)) = outputs.iter().zip(&distances).find(|(_, distance)| !distance.is_small()) else {
        return Ok(Proof {
            batch,
            error: distances.iter().map(|distance| distance.relative).fold(0.0, f64::max),
        });
    };
    let nodes = &original.model.graph.nodes;
    let results = nodes
        .iter()
        .zip(labels(nodes))
        .flat_map(|(node, label)| node.outputs.iter().map(move |name| (name, node, label.clone())));
    let kept: std::collections::HashSet<_> = new.model.graph.defined_names().collect();
    for watched in results
        .filter(|(name, ..)| new.places.contains_key(*name) && kept.contains(name.as_str()))
        .collect_vec()
        .chunks(WATCHED)
    {
        let distances = trial.compare(&watched.iter().map(|(name, ..)| (*name).clone()).collect_vec())?;
        if let Some(((_, node, label), _)) =
            watched.iter().zip(distances).find(|(_, distance)| !distance.is_small())
        {
            bail!(
                "node `{label}` ({}) mixes samples: in a batch of {batch}, `{output}` is not what each sample gives alone",
                node.op_type
            );
        }
    }
    bail!(
        "the output `{output}` does not keep its samples apart; if its size depends on data, cut the model before that with `truexec extract`"
    )
}

struct Trial<'a> {
    original: &'a Original<'a>,
    new: &'a Rewritten,
    batch: usize,
}

#[derive(Clone, Copy)]
struct Distance {
    relative: f64,
    dtype: DType,
}

impl Distance {
    /// Whether a different order of the same sums explains it.
    fn is_small(self) -> bool {
        self.relative <= if self.dtype.size() <= 2 && self.dtype.is_float() { 2e-2 } else { 1e-3 }
    }

    fn between(found: &Tensor, wanted: &Tensor) -> Self {
        let pairs =
            found.scalars().zip(wanted.scalars()).map(|(found, wanted)| (found.to_f64(), wanted.to_f64()));
        let (relative, is_alike) =
            (pairs.collect::<truexec_tensor::Difference>().relative_error(), found.len() == wanted.len());
        Self { relative: if is_alike { relative } else { f64::INFINITY }, dtype: wanted.dtype() }
    }
}

impl Trial<'_> {
    /// For each of `tensors`, the worst sample's distance.
    fn compare(&self, tensors: &[String]) -> Result<Vec<Distance>> {
        let (original, count) = (self.original, self.batch.max(self.original.batch));
        let before = self.run(original.model, original.batch, count, tensors, false)?;
        let after = self.run(&self.new.model, self.batch, count, tensors, true)?;
        let worst = |k: usize| {
            let distances =
                after.iter().zip(&before).map(|(after, before)| Distance::between(&after[k], &before[k]));
            distances.max_by(|a, b| a.relative.total_cmp(&b.relative)).context("there are no samples")
        };
        (0..tensors.len()).map(worst).collect()
    }

    /// The `tensors` for each of the first `count` samples, which go through `model` a `batch` at a time.
    fn run(
        &self,
        model: &Model,
        batch: usize,
        count: usize,
        tensors: &[String],
        is_new: bool,
    ) -> Result<Vec<Vec<Tensor>>> {
        let mut watched = model.clone();
        watched.graph.outputs = tensors.iter().map(ValueInfo::untyped).collect();
        let shapes = self.original.shapes_at(batch);
        let (imported, limits) =
            (import(&watched, &shapes)?, index_limits(&import(self.original.model, &self.original.shapes)?));
        let plan = Arc::new(truexec_plan::compile(&imported.graph, &truexec_plan::Options::default())?);
        let mut context = truexec_cpu::Context::new(Arc::new(truexec_cpu::Executable::new(
            plan.clone(),
            &Default::default(),
        )?))?;
        let mut samples = Vec::new();
        for first in (0..count).step_by(batch) {
            let input = |(name, value): &(String, truexec_ir::Value)| {
                invent(
                    name,
                    imported.graph[*value].dtype,
                    &shapes[name],
                    self.original.axes.get(name).copied(),
                    first,
                    limits.get(name).copied(),
                )
            };
            context.set_inputs(&imported.graph.inputs.iter().map(input).collect_vec())?;
            context.run(0..plan.kernels.len()).context("the model fails on invented samples")?;
            let head = context.outputs()?;
            let outputs = imported
                .tail
                .as_ref()
                .map_or(Ok(head.clone()), |tail| tail.run(&head, &truexec_cpu::evaluate))?;
            for sample in 0..batch {
                let part = |(name, tensor): (&String, &Tensor)| match self.new.places.get(name) {
                    Some(place) if place.is_new && !is_new => Ok(tensor.clone()),
                    Some(&place) => part_of(tensor, place, batch, sample),
                    None if imported.tensors.contains_key(name) || self.batch == self.original.batch => {
                        Ok(tensor.clone())
                    }
                    None => {
                        ensure!(
                            tensor.shape().first() == Some(&batch),
                            "the size of the output `{name}` ({}) depends on data, so its samples cannot be told apart; cut the model before it with `truexec extract`",
                            Dims(tensor.shape())
                        );
                        part_of(tensor, Place { axis: 0, inner: 1, is_new: false }, batch, sample)
                    }
                };
                samples.push(tensors.iter().zip(&outputs).map(part).try_collect()?);
            }
        }
        samples.truncate(count);
        Ok(samples)
    }
}

fn import(model: &Model, shapes: &InputShapes) -> Result<Imported> {
    truexec_import::import(
        model,
        &Bindings { shapes: shapes.clone(), waits_for_data: true, ..Bindings::default() },
        &truexec_cpu::evaluate,
    )
}

fn index_limits(imported: &Imported) -> HashMap<String, i128> {
    let limits = imported.graph.inputs.iter().zip(imported.graph.index_limits());
    limits.filter_map(|((name, _), limit)| Some((name.clone(), limit?))).collect()
}

/// The elements of one sample, as a vector.
fn part_of(tensor: &Tensor, place: Place, batch: usize, sample: usize) -> Result<Tensor> {
    let run =
        place.inner * tensor.shape()[place.axis + 1..].iter().product::<usize>() * tensor.dtype().size();
    let bytes = tensor.bytes().chunks(run.max(1)).skip(sample).step_by(batch).collect_vec().concat();
    Tensor::from_bytes(tensor.dtype(), [bytes.len() / tensor.dtype().size()], bytes)
}

/// An input whose samples, numbered from `first`, are each the same in any batch and unlike all others.
fn invent(
    name: &str,
    dtype: DType,
    shape: &[usize],
    axis: Option<usize>,
    first: usize,
    limit: Option<i128>,
) -> Tensor {
    let (batch, run) = axis.map_or((1, 1), |axis| (shape[axis], shape[axis + 1..].iter().product()));
    let seed = name.bytes().fold(0u64, |hash, byte| hash.wrapping_mul(257) ^ u64::from(byte));
    let is_mask = truexec_import::is_mask(name) || dtype == DType::Bool;
    let width = shape.last().copied().unwrap_or(1);
    Tensor::from_fn(dtype, shape, |position| {
        let sample = axis.map_or(0, |_| first + position / run % batch);
        let own = position / (run * batch) * run + position % run;
        let mut random = fastrand::Rng::with_seed(seed ^ ((sample as u64) << 40) ^ own as u64);
        match (dtype.integer_range(), limit) {
            // Each sample has padding of its own length.
            _ if is_mask => Scalar::Bool(own % width < width - sample % width.div_ceil(2)),
            (Some((_, max)), Some(limit)) => Scalar::Int(random.i128(0..limit.clamp(1, max + 1))),
            (Some((min, max)), None) if dtype.size() == 1 => Scalar::Int(random.i128(min..=max)),
            (Some(_), None) => Scalar::Int(random.i128(0..2)),
            // Samples that were all alike on average would hide statistics that are taken over the batch.
            (None, _) => Scalar::Float(random.f64() * (1.0 - 0.2 * (sample % 4) as f64)),
        }
    })
}

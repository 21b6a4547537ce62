//! Serves a shape with a larger one that is prepared: inputs are padded with zeros, and outputs cut back.
//!
//! That is right only for a model that ignores what its mask leaves out, so a build tries it first.

use crate::specialization::{Specialization, Values};
use crate::{Engine, Shapes};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use std::sync::Arc;
use truexec_error::{ErrorKind, Opt};
use truexec_ir::row_major_strides;
use truexec_tensor::{DType, Tensor};

/// Bounds the table of output shapes, whose entries take a few dozen bytes.
const MOST_REMEMBERED: usize = 1 << 12;
/// On an axis this short, an error at the edge is not diluted. A size of one would hide misplaced rows.
const SHORT: usize = 3;
/// Two plans of one model differ by their roundings, which stay well below these.
const ALLOWED_CHANGE: f64 = 0.02;
const ALLOWED_CHANGE_IN_8_BITS: f64 = 0.2;

/// How one set of shapes is served by a larger one.
pub struct Padding {
    pub larger: Arc<Specialization>,
    /// The shapes that the model's outputs have without padding.
    pub outputs: Vec<Vec<usize>>,
}

/// The corner of `tensor` that `shape` covers, and zeros where `shape` reaches beyond it.
pub fn resized(tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let (from, size) = (tensor.shape(), tensor.dtype().size());
    ensure!(from.len() == shape.len(), "padding changed the rank of an output");
    let common = from.iter().zip(shape).map(|(old, new)| *old.min(new)).collect_vec();
    let Some((&run, outer)) = common.split_last().filter(|_| from != shape) else {
        return Ok(tensor.clone());
    };
    let mut bytes = vec![0; shape.iter().product::<usize>() * size];
    let strides = [from, shape].map(row_major_strides);
    for point in outer.iter().map(|&size| 0..size).multi_cartesian_product() {
        let [source, target] = strides
            .each_ref()
            .map(|strides| point.iter().zip(strides).map(|(at, by)| at * by).sum::<usize>());
        bytes[target * size..][..run * size].copy_from_slice(&tensor.bytes()[source * size..][..run * size]);
    }
    Tensor::from_bytes(tensor.dtype(), shape, bytes)
}

fn elements(shapes: &Shapes) -> usize {
    shapes.0.values().map(|shape| shape.iter().product::<usize>()).sum()
}

impl Engine {
    /// The least prepared shapes that hold `shapes`, if the engine pads and these are not prepared themselves.
    pub(crate) fn padding(&self, shapes: &Shapes, values: &Values) -> Result<Option<Padding>> {
        let (source, prepared) = (&self.0.source, &self.0.prepared);
        if !source.options.pad_to_prepared {
            return Ok(None);
        }
        source.range.check(shapes)?;
        let holds = |larger: &&Arc<Specialization>| {
            let mut sizes = larger.shapes.0.values().flatten().zip(shapes.0.values().flatten());
            sizes.all(|(larger, size)| larger >= size) && larger.serves(&larger.shapes, values)
        };
        let least = prepared.iter().filter(holds).min_by_key(|larger| elements(&larger.shapes));
        let Some(larger) = least.filter(|larger| larger.shapes != *shapes).cloned() else { return Ok(None) };
        let known = || self.0.output_shapes.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        if let Some(outputs) = known().get(shapes).cloned() {
            return Ok(Some(Padding { larger, outputs }));
        }
        let outputs = self.output_shapes(shapes, values)?;
        if larger.bound.is_empty() && known().len() < MOST_REMEMBERED {
            known().insert(shapes.clone(), outputs.clone());
        }
        Ok(Some(Padding { larger, outputs }))
    }

    fn output_shapes(&self, shapes: &Shapes, values: &Values) -> Result<Vec<Vec<usize>>> {
        let graph = self.0.source.import(shapes, values)?.graph;
        Ok(graph.outputs.iter().map(|(_, value)| graph[*value].shape.clone()).collect())
    }

    /// Runs some smaller shapes of each prepared one both padded and as they are.
    pub(crate) fn check_padding(&self) -> Result<()> {
        let (source, prepared) = (&self.0.source, &self.0.prepared);
        let has_mask = self.inputs().iter().any(|input| truexec_import::is_mask(&input.name));
        ensure!(has_mask, "it has no input whose name says that it is a mask");
        ensure!(
            !source.range.is_one_point(),
            ErrorKind::BadOption.error("it has no range of shapes").remedy("give {}", [Opt::MaxShapes])
        );
        ensure!(
            prepared.iter().all(|one| one.tail.is_none()),
            "the shapes of its outputs depend on the data"
        );
        for larger in prepared {
            let trials = self.trial_shapes(larger);
            trials.iter().try_for_each(|shapes| self.check_padding_of(shapes, larger))?;
        }
        Ok(())
    }

    /// Each size made short by itself, if the model takes that; and all of them halved, or else least.
    fn trial_shapes(&self, larger: &Specialization) -> Vec<Shapes> {
        let changed = |change: &dyn Fn(usize) -> usize| {
            let mut shapes = larger.shapes.clone();
            let sizes = shapes.0.values_mut().flatten().zip(self.0.source.range.min.0.values().flatten());
            sizes.for_each(|(size, &least)| *size = least.max(change(*size)));
            shapes
        };
        let is_taken = |shapes: &Shapes| self.output_shapes(shapes, &larger.bound).is_ok();
        // Equal sizes change together, since the model may need them to be equal.
        let shortened = |&long: &usize| {
            let to = |short: usize| changed(&|size| if size == long { short } else { size });
            [SHORT.min(long.saturating_sub(1)), long / 2].map(to).into_iter().find(is_taken)
        };
        let halved = Some(changed(&|size| size / 2)).filter(is_taken).unwrap_or_else(|| changed(&|_| 0));
        let trials = larger.shapes.0.values().flatten().unique().filter_map(shortened).chain([halved]);
        trials.filter(|shapes| *shapes != larger.shapes).unique().collect()
    }

    fn check_padding_of(&self, shapes: &Shapes, larger: &Specialization) -> Result<()> {
        let inputs = self.generate_inputs_for(shapes, 0)?.into_iter().map(|input| input.tensor).collect_vec();
        let values =
            self.inputs().iter().map(|input| input.name.clone()).zip(inputs.iter().cloned()).collect();
        let exact = self.specialization(shapes, &values)?.compiled.run(&inputs)?;
        let padded =
            inputs.iter().zip(&larger.compiled.plan.inputs).map(|(input, port)| resized(input, &port.shape));
        let padded = larger.compiled.run(&padded.collect::<Result<Vec<_>>>()?)?;
        let is_quantized = self.summary().kernels.iter().any(|kernel| kernel.precision.is_quantized());
        let allowed = if is_quantized { ALLOWED_CHANGE_IN_8_BITS } else { ALLOWED_CHANGE };
        for ((padded, exact), output) in padded.iter().zip(&exact).zip(self.outputs()) {
            let change = relative_change(&resized(padded, exact.shape())?, exact)
                .context("cannot compare the outputs")?;
            ensure!(
                change <= allowed,
                "padding {shapes} to {} changes the output `{}` by {:.0}%",
                larger.shapes,
                output.name,
                change * 100.0
            );
        }
        Ok(())
    }
}

fn relative_change(new: &Tensor, old: &Tensor) -> Result<f64> {
    let (new, old) = (truexec_cpu::cast(new, DType::F64)?, truexec_cpu::cast(old, DType::F64)?);
    let (new, old) = (new.values::<f64>()?, old.values::<f64>()?);
    Ok(new.iter().copied().zip(old.iter().copied()).collect::<truexec_tensor::Difference>().relative_error())
}

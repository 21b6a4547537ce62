//! The inputs of a run, each with a description that tells two runs on different data apart.

use std::collections::BTreeMap;
use truexec_error::{ErrorKind, OrKind};

use anyhow::{Result, ensure};
use truexec_engine::{Engine, Shapes};
use truexec_onnx::{Dim, ValueInfo};
use truexec_report::InputOrigin;
use truexec_tensor::{Dims, Tensor};

/// The data of every request. What is not given is generated, in the shapes that the engine was built
/// for unless others are asked for.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Inputs {
    /// Tensors by the names of their inputs.
    pub given: Vec<(String, Tensor)>,
    /// Shapes within the engine's range.
    pub shapes: Shapes,
    /// The sizes of dimensions by name. `batch` also stands for a first axis of any name.
    pub dims: BTreeMap<String, usize>,
    /// The seed of generated values.
    pub seed: u64,
}

#[derive(Default)]
pub(crate) struct Completed {
    pub(crate) tensors: Vec<(String, Tensor)>,
    pub(crate) origins: Vec<InputOrigin>,
    pub(crate) notes: Vec<String>,
}

impl Inputs {
    /// Every input, in the model's order. A shape that the engine cannot run is an error.
    pub(crate) fn complete(&self, engine: &Engine) -> Result<Completed> {
        let shapes = self.wanted_shapes(engine).or_kind(ErrorKind::BadInput)?;
        let mut completed = Completed::default();
        for generated in engine.generate_inputs_for(&shapes, self.seed)? {
            let name = generated.name;
            let (tensor, values) = match self.given.iter().find(|(given, _)| *given == name) {
                Some((_, tensor)) if tensor.bytes().iter().all(|&byte| byte == 0) => {
                    if tensor.dtype().is_float() && tensor.len() > 1 {
                        let effect = "on which a GPU draws less power and can run faster";
                        completed.notes.push(format!("`{name}` is all zeros, {effect}."));
                    }
                    (tensor.clone(), "given, all zeros".into())
                }
                Some((_, tensor)) => {
                    (tensor.clone(), format!("given, checksum {:.8}", blake3::hash(tensor.bytes())))
                }
                None => (generated.tensor, generated.description),
            };
            completed.origins.push(InputOrigin::new(&name, values));
            completed.tensors.push((name, tensor));
        }
        Ok(completed)
    }

    fn wanted_shapes(&self, engine: &Engine) -> Result<Shapes> {
        let named = self.shapes.named(engine.inputs()).or_kind(ErrorKind::BadInput)?;
        let mut shapes = named.clone();
        for (name, tensor) in &self.given {
            let (asked, given) =
                (shapes.0.entry(name.clone()).or_insert(tensor.shape().into()), Dims(tensor.shape()));
            ensure!(asked == given.0, "the data for `{name}` is {given}, not the {} asked for", Dims(asked));
        }
        for (name, &size) in &self.dims {
            let axes = axes_named(engine.inputs(), name);
            ensure!(
                !axes.is_empty(),
                "the model has no dimension `{name}`; `truexec inspect` lists those that it has"
            );
            for (input, axis) in axes {
                let built = engine.summary().inputs.iter().find(|built| built.name == input);
                let is_set = named.0.contains_key(input) || self.given.iter().any(|given| given.0 == input);
                let shape = shapes
                    .0
                    .entry(input.into())
                    .or_insert_with(|| built.map(|built| built.shape.clone()).unwrap_or_default());
                if let Some(present) = shape.get_mut(axis) {
                    ensure!(
                        !is_set || *present == size,
                        "`{name}` is {present} in `{input}`, not the {size} asked for"
                    );
                    *present = size;
                }
            }
        }
        Ok(shapes)
    }
}

pub(crate) fn shapes_of(tensors: &[(String, Tensor)]) -> Shapes {
    tensors.iter().map(|(name, tensor)| (name, tensor.shape())).collect()
}

/// The axes that a dimension's name refers to. Where none has the name `batch`, it refers to the free
/// batch axes; and where none is free, to the fixed ones, so that the engine can say what to do.
pub(crate) fn axes_named<'a>(inputs: &'a [ValueInfo], name: &str) -> Vec<(&'a str, usize)> {
    let axes = |accept: &dyn Fn(bool, &Dim) -> bool| -> Vec<_> {
        let all = inputs
            .iter()
            .flat_map(|input| input.shape.iter().flatten().enumerate().map(move |axis| (input, axis)));
        all.filter(|&(input, (axis, dim))| accept(axis == input.batch_axis().unwrap_or(0), dim))
            .map(|(input, (axis, _))| (input.name.as_str(), axis))
            .collect()
    };
    let named = axes(&|_, dim| matches!(dim, Dim::Named(known) if known == name));
    if !named.is_empty() || name != "batch" {
        return named;
    }
    let free = axes(&|is_batch, dim| is_batch && dim.size().is_none());
    if free.is_empty() { axes(&|is_batch, _| is_batch) } else { free }
}

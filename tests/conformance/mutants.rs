//! Each case again with wrong attributes, shapes and types. A mutant is refused, or its plan agrees with the evaluator.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use itertools::Itertools;
use std::path::Path;
use truexec_engine::{BuildOptions, Compiled, DType, Device, Model, Tensor};
use truexec_import::{Bindings, Resolved, import};
use truexec_ir::{Graph, evaluate};
use truexec_onnx::Attribute;
use truexec_tensor::{Scalar, read_npz};

const NUMBERS: [i64; 14] = [0, 0, 1, 1, -1, 2, 2, 3, -3, 7, 65, i32::MAX as i64, i64::MAX, i64::MIN];
const FLOATS: [f32; 7] = [0.0, -1.0, 0.3, 2.5, 1e30, f32::INFINITY, f32::NAN];
const TYPES: [DType; 6] = [DType::Bool, DType::U8, DType::I32, DType::I64, DType::F32, DType::F64];
/// A graph of more elements than this is only planned.
const MAX_ELEMENTS: usize = 20_000;

/// Most mutants are rightly refused. Fewer comparisons than this mean that the importer or the plans are broken.
pub const MIN_COMPARED_SHARE: f64 = 0.25;

/// Tries a mutant of `case` for each of `seeds`, and returns how many had their values compared.
pub fn check(case: &Path, seeds: std::ops::Range<u64>, device: &Device) -> Result<usize> {
    let (original, inputs) = (Model::load(case.join("model.onnx"))?, read_npz(case.join("inputs.npz"))?);
    let name = case.file_name().unwrap_or_default().as_encoded_bytes();
    let mut compared = 0;
    for seed in seeds {
        let mut rng =
            Rng::with_seed(name.iter().fold(seed, |hash, &byte| hash.wrapping_mul(257) ^ u64::from(byte)));
        let mut model = original.clone();
        let mut bindings = Bindings { values: inputs.iter().cloned().collect(), ..Bindings::default() };
        let changes =
            (0..rng.usize(1..=2)).filter_map(|_| mutate(&mut model, &mut bindings, &mut rng)).join("; ");
        let outcome =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| try_mutant(&model, &bindings, device)));
        let outcome = outcome.ok().context("it panicked").flatten();
        compared += usize::from(outcome.with_context(|| format!("seed {seed}: {changes}"))?);
    }
    Ok(compared)
}

fn is_small(graph: &Graph) -> bool {
    graph.values().all(|value| {
        graph[value].elements() <= MAX_ELEMENTS && graph.flops(value) <= 10 * MAX_ELEMENTS as u64
    })
}

/// Whether its values were compared.
fn try_mutant(model: &Model, bindings: &Bindings, device: &Device) -> Result<bool> {
    let evaluate_small = |graph: &Graph, inputs: &[Tensor]| {
        ensure!(is_small(graph), "too large for this test");
        evaluate(graph, inputs)
    };
    let Ok(imported) = import(model, bindings, &evaluate_small) else { return Ok(false) };
    if !is_small(&imported.graph) {
        let _ = truexec_plan::compile(&imported.graph, &truexec_plan::Options::default());
        return Ok(false);
    }
    let inputs = imported.inputs_from(bindings).context("an input has no value")?;
    let found =
        Compiled::new(&imported.graph, device, &BuildOptions::default()).and_then(|plan| plan.run(&inputs));
    let Ok(wanted) = evaluate(&imported.graph, &inputs) else { return Ok(false) };
    // How an infinity spreads, and where a sum overflows, depend on the order of the arithmetic.
    let is_tame =
        inputs.iter().chain(&wanted).flat_map(Tensor::scalars).all(|number| number.to_f64().abs() < 1e6);
    let counts = wanted.last().filter(|_| imported.live.has_counts);
    let Ok(shapes) = imported.live.output_shapes(&Resolved::default(), counts) else { return Ok(false) };
    for (position, (found, wanted)) in found?.iter().zip(&wanted).enumerate() {
        let live = shapes.get(position).map_or(wanted.len(), |shape| shape.iter().product());
        let size = wanted.scalars().map(|number| number.to_f64().abs()).fold(1.0, f64::max);
        let tolerance = if wanted.dtype().is_float() { 2e-2 * size } else { 1.0 };
        let is_close = |(a, b): (Scalar, Scalar)| (a.to_f64() - b.to_f64()).abs() <= tolerance;
        let agrees = !is_tame || found.scalars().zip(wanted.scalars()).take(live).all(is_close);
        ensure!(
            found.shape() == wanted.shape() && agrees,
            "the plan gives {found:?}, and the evaluator {wanted:?}"
        );
    }
    let _ = imported.tail.map(|tail| tail.run(&wanted, &evaluate_small));
    Ok(is_tame && !wanted.is_empty())
}

/// Makes one change, and says which.
fn mutate(model: &mut Model, bindings: &mut Bindings, rng: &mut Rng) -> Option<String> {
    let number = rng.choice(NUMBERS)?;
    let graph = &mut model.graph;
    let node = rng.choice(graph.nodes.iter_mut())?;
    if rng.u8(..10) == 0 {
        let names = if rng.bool() { &mut node.inputs } else { &mut node.outputs };
        let position = rng.choice(0..names.len())?;
        return Some(format!("without {}", names.remove(position)));
    }
    if rng.bool() && !node.attributes.is_empty() {
        let (name, attribute) = rng.choice(node.attributes.iter_mut())?;
        match attribute {
            Attribute::Int(value) => *value = number,
            Attribute::Float(value) => *value = rng.choice(FLOATS)?,
            Attribute::Ints(values) if rng.u8(..4) == 0 => values.resize(rng.usize(..5), number),
            Attribute::Ints(values) => *rng.choice(values.iter_mut())? = number,
            Attribute::Tensor(tensor) => *tensor = mutated(tensor, number, rng)?,
            _ => return None,
        }
        return Some(format!("{name} = {attribute:?}"));
    }
    let input = rng.choice(graph.inputs.iter_mut())?;
    let tensor = bindings.values.get_mut(&input.name)?;
    *tensor = mutated(tensor, number, rng)?;
    input.dtype = Some(tensor.dtype());
    Some(format!("{} = {tensor:?}", input.name))
}

fn mutated(tensor: &Tensor, number: i64, rng: &mut Rng) -> Option<Tensor> {
    let (mut shape, chosen) = (tensor.shape().to_vec(), rng.usize(..tensor.len().max(1)));
    let replacement =
        if tensor.dtype().is_float() { Scalar::Float(rng.choice(FLOATS)?.into()) } else { number.into() };
    match rng.u8(..6) {
        0 => return Some(tensor.cast(rng.choice(TYPES)?)),
        1 => shape.insert(rng.usize(..=shape.len()), rng.usize(..3)),
        2 => _ = shape.remove(rng.choice(0..shape.len())?),
        3 => *rng.choice(shape.iter_mut())? = rng.usize(..4),
        _ if tensor.len() > 16 => *rng.choice(shape.iter_mut())? += 1,
        _ => {
            return Some(Tensor::from_fn(tensor.dtype(), shape, |k| {
                if k == chosen { replacement } else { tensor.get(k) }
            }));
        }
    }
    Some(Tensor::from_fn(tensor.dtype(), shape, |k| {
        if tensor.is_empty() { replacement } else { tensor.get(k % tensor.len()) }
    }))
}

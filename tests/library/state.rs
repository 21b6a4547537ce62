//! Stateful contexts, where a run's sizes depend on its data or where it fails, and what a cache's empty places hold.

use crate::refused;
use anyhow::{Result, ensure};
use truexec_engine::{BuildOptions, DType, Device, Engine, StateOptions, StatefulContext, Tensor};
use truexec_onnx::{Graph, Model, Node, ValueInfo};

/// Keeps the sum of all `x`, of which `nodes` make the output `y`.
fn summing(device: &Device, nodes: impl IntoIterator<Item = Node>) -> Result<StatefulContext> {
    let graph = Graph::default()
        .with_input(ValueInfo::new("x", DType::I64, [1, 4]))
        .with_input(ValueInfo::new("sum_in", DType::I64, [1, 4]))
        .with_initializer("zero", Tensor::scalar(DType::I64, 0))
        .with_initializer("one", Tensor::scalar(DType::I64, 1))
        .with_node(Node::new("Add", ["x", "sum_in"], ["sum_out"]))
        .with_output(ValueInfo::untyped("sum_out"))
        .with_output(ValueInfo::untyped("y"));
    let model = Model::new(nodes.into_iter().fold(graph, Graph::with_node), 17);
    Engine::build(model, device, &BuildOptions::default())?.stateful_context(&StateOptions::default())
}

fn add(context: &mut StatefulContext, x: [i64; 4]) -> Result<Vec<i64>> {
    let outputs = context.run(&[("x", Tensor::new([1, 4], x.to_vec())?)])?;
    Ok(outputs[0].1.values()?.to_vec())
}

pub fn has_counted_outputs(device: &Device) -> Result<()> {
    let mut context = summing(device, [Node::new("NonZero", ["sum_out"], ["y"])])?;
    for (x, places) in [([0, 1, 0, 1], &[0, 0, 1, 3][..]), ([0, -1, 0, 0], &[0, 3]), ([0, 0, 0, -1], &[])] {
        ensure!(add(&mut context, x)? == places, "wrong after {x:?}");
    }
    Ok(())
}

pub fn is_reset_after_a_failure(device: &Device) -> Result<()> {
    let greatest = Node::new("ReduceMax", ["sum_out"], ["greatest"]).with("keepdims", 0);
    let unbounded = summing(device, [greatest, Node::new("Range", ["zero", "greatest", "one"], ["y"])])?;
    let indexing = summing(device, [Node::new("Gather", ["x", "sum_out"], ["y"]).with("axis", 1)])?;
    for (mut context, cause, wanted) in
        [(unbounded, "needs room for a size of 900", &[0, 1][..]), (indexing, "out of range", &[0, 2, 2, 0])]
    {
        refused(add(&mut context, [0, 0, 900, 0]), cause)?;
        refused(add(&mut context, [0, 2, 2, 0]), "reset the context")?;
        context.reset()?;
        ensure!(add(&mut context, [0, 2, 2, 0])? == wanted, "the reset left a trace");
    }
    Ok(())
}

/// A caller's static cache may never have been written where the mask leaves it out.
pub fn ignores_masked_values(device: &Device) -> Result<()> {
    const KEYS: usize = 200;
    let is_seen = |key: usize| key < 150 && key % 7 != 3;
    for width in [64, 256] {
        let (query, cache) = ([1, 4, 1, width], [1, 2, KEYS, width]);
        let graph = Graph::default()
            .with_input(ValueInfo::new("q", DType::F16, query))
            .with_input(ValueInfo::new("k", DType::F16, cache))
            .with_input(ValueInfo::new("v", DType::F16, cache))
            .with_input(ValueInfo::new("mask", DType::Bool, [1, KEYS]))
            .with_node(Node::new("Attention", ["q", "k", "v", "mask"], ["y"]))
            .with_output(ValueInfo::untyped("y"));
        let mut options = BuildOptions::default();
        options.is_decoder = true;
        let mut context = Engine::build(Model::new(graph, 23), device, &options)?.context()?;
        let wave = |at: usize| (at as f64).sin();
        let mut attend = |unseen: f64| -> Result<Vec<f32>> {
            let value = |at: usize| if is_seen(at / width % KEYS) { wave(at) } else { unseen };
            let outputs = context.run(&[
                ("q", Tensor::from_fn(DType::F16, query, |at| wave(at).into())),
                ("k", Tensor::from_fn(DType::F16, cache, |at| wave(at * at).into())),
                ("v", Tensor::from_fn(DType::F16, cache, |at| value(at).into())),
                ("mask", Tensor::from_fn(DType::Bool, [1, KEYS], |key| is_seen(key).into())),
            ])?;
            Ok(outputs[0].1.cast(DType::F32).values()?.to_vec())
        };
        ensure!(attend(f64::NAN)? == attend(0.0)?, "a masked value counts in a head of {width}");
    }
    Ok(())
}

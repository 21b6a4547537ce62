//! Models whose sizes the data decides, over many requests of one context.

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools;
use truexec_cuda::{DeviceBuffer, Gpu, Stream};
use truexec_engine::{BuildOptions, Context, DType, Device, DeviceTensor, Engine, Tensor};
use truexec_onnx::{Graph, Model, Node, ValueInfo};

const LENGTH: usize = 64;

/// Twice each number that `pick` makes of `x`, by way of a matmul.
fn doubler(device: &Device, pick: impl IntoIterator<Item = Node>) -> Result<Engine> {
    let graph = Graph::default()
        .with_input(ValueInfo::new("x", DType::I64, [LENGTH]))
        .with_initializer("zero", Tensor::scalar(DType::I64, 0))
        .with_initializer("one", Tensor::scalar(DType::I64, 1))
        .with_initializer("column", Tensor::new([2], vec![-1i64, 1])?)
        .with_initializer("two", Tensor::new([1, 1], vec![2f32])?);
    let graph = pick
        .into_iter()
        .fold(graph, Graph::with_node)
        .with_node(Node::new("Cast", ["picked"], ["numbers"]).with("to", 1))
        .with_node(Node::new("Reshape", ["numbers", "column"], ["rows"]))
        .with_node(Node::new("MatMul", ["rows", "two"], ["y"]))
        .with_output(ValueInfo::untyped("y"));
    Engine::build(Model::new(graph, 17), device, &BuildOptions::default())
}

/// `0..n`, where only the data bounds `n`.
fn up_to_the_greatest() -> [Node; 2] {
    let greatest = Node::new("ReduceMax", ["x"], ["greatest"]).with("keepdims", 0);
    [greatest, Node::new("Range", ["zero", "greatest", "one"], ["picked"])]
}

fn input(element: impl Fn(usize) -> usize) -> Tensor {
    Tensor::from_fn(DType::I64, [LENGTH], |position| (element(position) as i64).into())
}

fn doubled(count: usize) -> Tensor {
    Tensor::from_fn(DType::F32, [count, 1], |position| (2 * position as i64).into())
}

pub fn stop_compiling(device: &Device) -> Result<()> {
    let unbounded = doubler(device, up_to_the_greatest())?;
    let on_the_host = doubler(device, [Node::new("Unique", ["x"], ["picked"])])?;
    let ranges = [3, 1000, 0, 1024, 300, 7].map(|count| (input(|_| count), count));
    let distinct = [5, 60, 1, 64, 33, 5].map(|count| (input(|position| position % count), count));
    for (engine, requests, compilations) in [(unbounded, ranges, 1), (on_the_host, distinct, 2)] {
        let mut context = engine.context()?;
        for (x, count) in requests {
            ensure!(context.run(&[("x", x)])?[0].1 == doubled(count), "wrong for a count of {count}");
        }
        ensure!(engine.compilations() == compilations, "it compiled {} times", engine.compilations());
    }
    Ok(())
}

pub fn in_the_callers_memory(device: &Device) -> Result<()> {
    let gpu = Gpu::open(device.summary().index.context("there is no GPU")?)?;
    let (stream, mut context) = (Stream::new(&gpu)?, doubler(device, up_to_the_greatest())?.context()?);
    let (source, target) = (DeviceBuffer::new(&gpu, 4096)?, DeviceBuffer::new(&gpu, 4096)?);
    let mut run = |count: usize| {
        stream.write(&source, 0, input(|_| count).bytes())?;
        let inputs = [DeviceTensor::new("x", DType::I64, &[LENGTH], source.address())];
        let bound = context.prepare(&inputs)?.remove(0);
        ensure!(bound.is_bound && bound.bytes() <= target.bytes(), "the layout is {bound:?}");
        let outputs = [DeviceTensor::new("y", DType::F32, &bound.shape, target.address())];
        // SAFETY: both buffers hold these tensors, and outlive the wait.
        unsafe { context.enqueue(stream.as_raw().addr(), &inputs, &outputs)? };
        let live = context.output_layouts()?.into_iter().exactly_one()?;
        let written =
            Tensor::from_bytes(live.dtype, &live.shape[..], stream.read(&target, 0, live.bytes())?)?;
        ensure!(written == doubled(count), "wrong for a count of {count}");
        Ok(())
    };
    [5, 256, 0].into_iter().try_for_each(&mut run)?;
    ensure!(run(700).is_err_and(|error| Context::has_grown(&error)), "a size of 700 found room");
    [700, 9].into_iter().try_for_each(run)
}

//! Models whose sizes the data decides, over many requests of one context.

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools;
use truexec_cuda::{DeviceBuffer, Gpu, Stream};
use truexec_engine::{BuildOptions, DType, Device, DeviceKind, DeviceTensor, Engine, ErrorKind, Tensor};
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

/// The same by a loop, whose body multiplies a list and extends it by its length.
fn counting_loop() -> [Node; 3] {
    let nodes = [
        Node::new("Cast", ["list"], ["floats"]).with("to", 1),
        Node::new("Reshape", ["floats", "column"], ["matrix"]),
        Node::new("MatMul", ["matrix", "unit"], ["product"]),
        Node::new("Reshape", ["product", "flat"], ["vector"]),
        Node::new("Cast", ["vector"], ["same"]).with("to", 7),
        Node::new("Shape", ["list"], ["length"]),
        Node::new("Concat", ["same", "length"], ["longer"]).with("axis", 0),
    ];
    let body = ["step", "goes_on", "list"]
        .map(ValueInfo::untyped)
        .into_iter()
        .fold(Graph::default(), Graph::with_input);
    let body = ["goes_on", "longer"].map(ValueInfo::untyped).into_iter().fold(body, Graph::with_output);
    let body = nodes
        .into_iter()
        .fold(body, Graph::with_node)
        .with_initializer("unit", Tensor::from_fn(DType::F32, [1, 1], |_| 1.into()))
        .with_initializer("flat", Tensor::from_fn(DType::I64, [1], |_| (-1).into()));
    [
        Node::new("ReduceMax", ["x"], ["greatest"]).with("keepdims", 0),
        Node::constant("empty", Tensor::from_fn(DType::I64, [0], |_| 0.into())),
        Node::new("Loop", ["greatest", "", "empty"], ["picked"]).with("body", body),
    ]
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
    let counted = [3, 20, 9, 32, 3, 17].map(|count| (input(|_| count), count));
    // The body, and what follows the loop: each for its first size, and then live up to the powers of two that came.
    let in_a_loop = (doubler(device, counting_loop())?, counted, 5);
    for (engine, requests, compilations) in [(unbounded, ranges, 1), (on_the_host, distinct, 2), in_a_loop] {
        let mut context = engine.context()?;
        for (x, count) in requests {
            ensure!(context.run(&[("x", x)])?[0].1 == doubled(count), "wrong for a count of {count}");
        }
        // On a GPU, a plan whose kernels are all loaded or cached does not count.
        let min = if device.summary().kind == DeviceKind::Cpu { compilations } else { 0 };
        let count = engine.compilations();
        ensure!((min..=compilations).contains(&count), "it compiled {count} times, and not {compilations}");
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
        ensure!(bound.is_upper_bound && bound.bytes() <= target.bytes(), "the layout is {bound:?}");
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
    let is_outgrown = |error| ErrorKind::of(&error) == ErrorKind::CapacityExceeded;
    ensure!(run(700).is_err_and(is_outgrown), "a size of 700 found room");
    [700, 9].into_iter().try_for_each(run)?;

    // An inference that outgrows its room is reported, whatever was queued after it.
    let mut context = doubler(device, up_to_the_greatest())?.context()?;
    for count in [700].into_iter().chain([9; 10]) {
        stream.write(&source, 0, input(|_| count).bytes())?;
        let inputs = [DeviceTensor::new("x", DType::I64, &[LENGTH], source.address())];
        let outputs = [DeviceTensor::new("y", DType::F32, &[256, 1], target.address())];
        // SAFETY: as above.
        unsafe { context.enqueue(stream.as_raw().addr(), &inputs, &outputs)? };
    }
    ensure!(context.synchronize().is_err_and(is_outgrown), "a later inference hid it");
    Ok(())
}

pub fn an_input_stays_data_at_other_shapes(device: &Device) -> Result<()> {
    let graph = Graph::default()
        .with_input(ValueInfo::new("image", DType::I64, ["batch", "height", "width"]))
        .with_input(ValueInfo::new("k", DType::I64, [1]))
        .with_node(Node::new("TopK", ["image", "k"], ["y", "places"]))
        .with_output(ValueInfo::untyped("y"));
    let mut options = BuildOptions::default();
    options.max_shapes = "image:1x8x8".parse()?;
    let engine = Engine::build(Model::new(graph, 17), device, &options)?;
    let mut context = engine.context()?;
    for k in 1..5 {
        let image = Tensor::from_fn(DType::I64, [1, 2, 5], |position| (position as i64 % 5).into());
        let wanted = Tensor::from_fn(DType::I64, [1, 2, k], |position| (4 - (position % k) as i64).into());
        let outputs = context.run(&[("image", image), ("k", Tensor::new([1], vec![k as i64])?)])?;
        ensure!(outputs[0].1 == wanted, "wrong for a k of {k}");
    }
    ensure!(engine.compilations() <= 1, "it compiled {} times", engine.compilations());
    Ok(())
}

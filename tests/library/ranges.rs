//! Engines for a range, at random shapes against the naive evaluator, with NaN in all memory beyond the live sizes.

use anyhow::{Context as _, Result, ensure};
use truexec_cuda::{DeviceBuffer, Gpu, Stream};
use truexec_engine::{BuildOptions, DType, Device, DeviceTensor, Dim, Engine, Precision, Tensor};
use truexec_import::{Bindings, import};
use truexec_onnx::{Graph, Model, Node, ValueInfo};
use truexec_tests::judge;

const WIDTH: usize = 16;
const MAX: [usize; 3] = [5, 40, WIDTH];
const REQUESTS: usize = 12;

fn noise(shape: &[usize], size: f64, rng: &mut fastrand::Rng) -> Tensor {
    Tensor::from_fn(DType::F32, shape, |_| (size * (2.0 * rng.f64() - 1.0)).into())
}

/// `nodes` lead from `x`, which is batch x length x WIDTH, to `y`. It has a second output that pools `y`.
fn model(nodes: impl IntoIterator<Item = Node>) -> Model {
    let mut rng = fastrand::Rng::with_seed(0);
    let graph = Graph::default()
        .with_input(ValueInfo::new("x", DType::F32, [Dim::from("batch"), "length".into(), WIDTH.into()]))
        .with_initializer("w", noise(&[WIDTH, WIDTH], 0.4, &mut rng))
        .with_initializer("taps", noise(&[WIDTH, WIDTH, 3], 0.2, &mut rng));
    let pooling = Node::new("ReduceMean", ["y"], ["mean"]).with("axes", [1]);
    let graph = nodes.into_iter().chain([pooling]).fold(graph, Graph::with_node);
    Model::new(graph.with_output(ValueInfo::untyped("y")).with_output(ValueInfo::untyped("mean")), 17)
}

/// Its tokens are packed.
fn attention() -> Model {
    model([
        Node::new("MatMul", ["x", "w"], ["h"]),
        Node::new("Transpose", ["h"], ["keys"]).with("perm", [0, 2, 1]),
        Node::new("MatMul", ["h", "keys"], ["scores"]),
        Node::new("Softmax", ["scores"], ["weights"]),
        Node::new("MatMul", ["weights", "h"], ["mixed"]),
        Node::new("MatMul", ["mixed", "w"], ["y"]),
    ])
}

/// Its tokens are not.
fn convolution() -> Model {
    model([
        Node::new("Transpose", ["x"], ["channels"]).with("perm", [0, 2, 1]),
        Node::new("Conv", ["channels", "taps"], ["y"]).with("pads", [1, 1]),
    ])
}

fn build(model: &Model, device: &Device) -> Result<Engine> {
    let mut options = BuildOptions::default();
    (options.shapes, options.max_shapes) = ("2x3x16".parse()?, [("x", MAX)].into_iter().collect());
    options.precision = Some(Precision::Fp16);
    let engine = Engine::build(model.clone(), device, &options)?;
    ensure!(engine.compiling_shapes().is_none(), "{:?}", engine.compiling_shapes());
    Ok(engine)
}

fn reference(model: &Model, x: &Tensor) -> Result<Vec<Tensor>> {
    let graph = import(model, &Bindings::default().with_shape("x", x.shape()), &truexec_ir::evaluate)?.graph;
    truexec_ir::evaluate(&graph, std::slice::from_ref(x))
}

/// Inputs of random shapes, each after one that fills the context with NaN. Every third has a sample of NaN too.
fn requests() -> impl Iterator<Item = Tensor> {
    let (mut rng, stale) =
        (fastrand::Rng::with_seed(1), Tensor::from_fn(DType::F32, MAX, |_| f64::NAN.into()));
    let request = move |number: usize| {
        let shape = [rng.usize(1..=MAX[0]), rng.usize(1..=MAX[1]), WIDTH];
        let (x, spoiled) = (noise(&shape, 1.0, &mut rng), number.is_multiple_of(3).then_some(1));
        let is_spoiled = |at: usize| Some(at / shape[1] / WIDTH) == spoiled;
        [
            stale.clone(),
            Tensor::from_fn(DType::F32, shape, |at| if is_spoiled(at) { f64::NAN.into() } else { x.get(at) }),
        ]
    };
    (0..REQUESTS).flat_map(request)
}

pub fn never_compile(device: &Device) -> Result<()> {
    for model in [attention(), convolution()] {
        let folder = tempfile::tempdir()?;
        build(&model, device)?.save(folder.path().join("engine"))?;
        let engine = Engine::load(folder.path().join("engine"), device)?;
        let mut context = engine.context()?;
        for x in requests() {
            let outputs: Vec<_> = context.run(&[("x", x.clone())])?.into_iter().map(|(_, y)| y).collect();
            judge(&outputs, &reference(&model, &x)?, 1e-2).with_context(|| format!("at {:?}", x.shape()))?;
        }
        ensure!(engine.compilations() == 0, "{} requests compiled", engine.compilations());
    }
    Ok(())
}

/// Its height and width both vary, so no bucket takes it.
fn detector() -> Model {
    let mut rng = fastrand::Rng::with_seed(0);
    let nodes = [
        Node::new("Conv", ["x", "stem"], ["a"]).with("pads", [1; 4]).with("strides", [2, 2]),
        Node::new("MaxPool", ["a"], ["b"]).with("kernel_shape", [3, 3]).with("pads", [1; 4]),
        Node::new("Concat", ["a", "b"], ["c"]).with("axis", 1),
        Node::new("Conv", ["c", "taps"], ["d"]).with("pads", [1; 4]),
        Node::new("Reshape", ["d", "flat"], ["e"]),
        Node::new("Softmax", ["e"], ["y"]),
    ];
    let dims = [Dim::from("batch"), 3.into(), "height".into(), "width".into()];
    let graph = Graph::default()
        .with_input(ValueInfo::new("x", DType::F32, dims))
        .with_initializer("stem", noise(&[32, 3, 3, 3], 0.3, &mut rng))
        .with_initializer("taps", noise(&[WIDTH, 64, 3, 3], 0.05, &mut rng))
        .with_initializer("flat", Tensor::from_fn(DType::I64, [3], |at| [0i64, 0, -1][at].into()));
    Model::new(nodes.into_iter().fold(graph, Graph::with_node).with_output(ValueInfo::untyped("y")), 17)
}

/// On a GPU, each shape runs generic kernels. The last is tuned in the background, while it goes on running.
pub fn images_are_right_before_and_after_tuning(device: &Device) -> Result<()> {
    let (model, mut options, mut rng) = (detector(), BuildOptions::default(), fastrand::Rng::with_seed(2));
    (options.shapes, options.max_shapes) = ("2x3x32x32".parse()?, "3x3x48x48".parse()?);
    options.precision = Some(Precision::Fp16);
    let mut context = Engine::build(model.clone(), device, &options)?.context()?;
    for request in 1..=REQUESTS {
        let x = noise(&[rng.usize(1..=3), 3, rng.usize(1..=48), rng.usize(1..=48)], 1.0, &mut rng);
        let (wanted, inputs) = (reference(&model, &x)?, [("x", x.clone())]);
        let check = |outputs: Vec<(String, Tensor)>| {
            judge(&[outputs[0].1.clone()], &wanted, 1e-2).with_context(|| format!("at {:?}", x.shape()))
        };
        check(context.run(&inputs)?)?;
        if request == REQUESTS {
            let until_hot = if device.summary().index.is_some() { 400 } else { 0 };
            (0..until_hot).try_for_each(|_| check(context.run(&inputs)?))?;
            context.tune()?;
            ensure!(!context.tune()?, "a shape was tuned twice");
            check(context.run(&inputs)?)?;
        }
    }
    Ok(())
}

/// The context lies in the caller's memory too. Each tensor has an allocation of just its size, for a sanitizer.
pub fn in_the_callers_memory(device: &Device) -> Result<()> {
    let (gpu, model) = (Gpu::open(device.summary().index.context("there is no GPU")?)?, attention());
    let (stream, engine) = (Stream::new(&gpu)?, build(&model, device)?);
    let arena = DeviceBuffer::new(&gpu, engine.context_bytes())?;
    // SAFETY: the arena outlives the context, which is the only one to use it.
    let context_in = |bytes| unsafe { engine.context_in(arena.address(), bytes) };
    crate::refused(context_in(arena.bytes() - 1), "a context needs")?;
    let mut context = context_in(arena.bytes())?;
    for x in requests() {
        let source = DeviceBuffer::new(&gpu, x.bytes().len())?;
        stream.write(&source, 0, x.bytes())?;
        let inputs = [DeviceTensor::new("x", DType::F32, x.shape(), source.address())];
        let layouts = context.prepare(&inputs)?;
        let targets = layouts
            .iter()
            .map(|layout| DeviceBuffer::new(&gpu, layout.bytes()))
            .collect::<Result<Vec<_>>>()?;
        let pairs = || layouts.iter().zip(&targets);
        let outputs: Vec<_> = pairs()
            .map(|(layout, at)| DeviceTensor::new(&layout.name, layout.dtype, &layout.shape, at.address()))
            .collect();
        // SAFETY: the buffers have the tensors' sizes, and outlive the wait.
        unsafe { context.enqueue(stream.as_raw().addr(), &inputs, &outputs)? };
        context.synchronize()?;
        let read = pairs().map(|(layout, at)| {
            Tensor::from_bytes(layout.dtype, &layout.shape[..], stream.read(at, 0, at.bytes())?)
        });
        judge(&read.collect::<Result<Vec<_>>>()?, &reference(&model, &x)?, 1e-2)?;
    }
    ensure!(engine.compilations() == 0, "{} requests compiled", engine.compilations());
    Ok(())
}

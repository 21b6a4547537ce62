//! An application gets from the library what the command gets, on contexts of its own as well.

use anyhow::Result;
use truexec_bench::{Bench, Inputs, Length, Options};
use truexec_engine::{BuildOptions, DType, Device, Engine, Tensor};
use truexec_onnx::{Graph, Model, Node, ValueInfo};

fn squaring() -> Result<Engine> {
    let graph = Graph::default()
        .with_input(ValueInfo::new("x", DType::F32, [1, 1]))
        .with_node(Node::new("MatMul", ["x", "x"], ["y"]))
        .with_output(ValueInfo::untyped("y"));
    Engine::build(Model::new(graph, 17), &Device::cpu(), &BuildOptions::default())
}

#[test]
fn four_benches_of_one_engine_each_keep_their_own_answer() -> Result<()> {
    let engine = &squaring()?;
    let measure = |value: f32| -> Result<f32> {
        let (mut inputs, mut options) = (Inputs::default(), Options::default());
        inputs.given.push(("x".into(), Tensor::new([1, 1], vec![value])?));
        (options.length, options.load.streams) = (Length::Iterations(100), 2);
        let mut bench = Bench::new(engine, &inputs)?;
        assert_eq!(bench.run(&options)?.iterations, Some(100));
        Ok(bench.outputs()[0].1.values::<f32>()?[0])
    };
    let answers = std::thread::scope(|scope| {
        let threads = [1.0, 2.0, 3.0, 4.0].map(|value| scope.spawn(move || measure(value)));
        threads.map(|thread| thread.join().unwrap().unwrap())
    });
    assert_eq!(answers, [1.0, 4.0, 9.0, 16.0]);
    Ok(())
}

#[test]
fn a_run_that_is_interrupted_before_it_starts_has_no_figures() -> Result<()> {
    let options = Options::default();
    options.interrupt.raise();
    let error = Bench::new(&squaring()?, &Inputs::default())?.run(&options).unwrap_err();
    assert!(error.to_string().contains("before anything was timed"), "{error}");
    Ok(())
}

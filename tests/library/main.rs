//! The Rust API as an application uses it, on the device that `TRUEXEC_TEST_DEVICE` names.

mod counts;
mod damage;
mod errors;
mod files;
mod leaks;
mod ranges;
mod state;

use anyhow::{Context as _, Result, ensure};
use libtest_mimic::{Arguments, Trial};
use std::sync::mpsc;
use truexec_cuda::{DeviceBuffer, Gpu, Stream};
use truexec_engine::{BuildOptions, DType, Device, DeviceTensor, Engine, Request, Tensor};
use truexec_onnx::{Graph, Model, Node, ValueInfo};

const ROWS: usize = 40;
const WIDTH: usize = 32;

type Test = fn(&Device) -> Result<()>;

fn main() -> Result<()> {
    let device = truexec_tests::device()?;
    let has_gpu = device.summary().index.is_some();
    let tests: [(&str, Test, bool); _] = [
        ("threads_get_their_own_answers", threads_get_their_own_answers, true),
        ("shapes_come_and_go", shapes_come_and_go, true),
        ("random_shapes_of_a_range_never_compile", ranges::never_compile, true),
        ("images_are_right_before_and_after_tuning", ranges::images_are_right_before_and_after_tuning, true),
        ("a_range_in_the_callers_memory_on_a_gpu", ranges::in_the_callers_memory, has_gpu),
        ("misuse_is_refused", misuse_is_refused, true),
        ("errors_have_their_kinds", errors::have_their_kinds, true),
        ("a_loaded_engine_saves_the_same", a_loaded_engine_saves_the_same, true),
        ("a_build_shows_progress_and_a_load_replays_it", a_build_shows_progress_and_a_load_replays_it, true),
        ("the_callers_memory_and_stream_on_a_gpu", the_callers_memory_and_stream, has_gpu),
        ("sizes_that_the_data_decides_stop_compiling", counts::stop_compiling, true),
        ("the_callers_memory_gets_counted_outputs_on_a_gpu", counts::in_the_callers_memory, has_gpu),
        ("an_input_stays_data_at_other_shapes", counts::an_input_stays_data_at_other_shapes, true),
        ("a_stateful_context_has_counted_outputs", state::has_counted_outputs, true),
        ("a_stateful_context_is_reset_after_a_failure", state::is_reset_after_a_failure, true),
        ("a_decoders_step_ignores_masked_values", state::ignores_masked_values, true),
        ("a_rewritten_file_never_gives_wrong_results", files::rewritten, true),
        ("a_padding_engine_notices_a_rewritten_file", files::rewritten_under_padding, true),
        ("a_file_may_be_replaced_by_renaming_or_removed", files::renamed_over, true),
        ("damaged_engines_never_panic", damage::engines, true),
        ("damaged_arrays_and_shapes_never_panic", damage::arrays_and_shapes, true),
        ("nothing_leaks", leaks::nothing_leaks, true),
    ];
    let trials = tests.map(|(name, test, can_run)| {
        let device = device.clone();
        Trial::test(name, move || test(&device).map_err(|error| format!("{error:#}").into()))
            .with_ignored_flag(!can_run)
    });
    // Memory is counted for the whole process.
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials.into()).exit()
}

/// For each id, a row that holds twice the id, by way of a table and a matmul. The table holds quarters,
/// since whole numbers and halves would be taken for a grid's positions and stay in FP32.
fn doubling_model() -> Model {
    let table = Tensor::from_fn(DType::F32, [ROWS, WIDTH], |at| ((at / WIDTH) as f64 / 4.0).into());
    let graph = Graph::default()
        .with_input(ValueInfo::new("ids", DType::I64, ["length"]))
        .with_initializer("table", table)
        .with_initializer("w", Tensor::from_fn(DType::F32, [WIDTH, WIDTH], |_| (8.0 / WIDTH as f64).into()))
        .with_node(Node::new("Gather", ["table", "ids"], ["x"]))
        .with_node(Node::new("MatMul", ["x", "w"], ["y"]))
        .with_output(ValueInfo::untyped("y"));
    Model::new(graph, 17)
}

fn doubler(device: &Device) -> Result<Engine> {
    let mut options = BuildOptions::default();
    (options.shapes, options.max_shapes) = ("4".parse()?, "24".parse()?);
    options.precision = Some("fp16".parse()?);
    Engine::build(doubling_model(), device, &options)
}

fn ids(id: usize, length: usize) -> [(&'static str, Tensor); 1] {
    [("ids", Tensor::from_fn(DType::I64, [length], |_| (id as i64).into()))]
}

fn doubled(id: usize, length: usize) -> Vec<(String, Tensor)> {
    vec![("y".into(), Tensor::from_fn(DType::F32, [length, WIDTH], |_| (2 * id as i64).into()))]
}

fn refused<T>(outcome: Result<T>, phrase: &str) -> Result<()> {
    let message =
        format!("{:#}", outcome.err().with_context(|| format!("nothing was refused with `{phrase}`"))?);
    ensure!(message.contains(phrase), "`{phrase}` is not in: {message}");
    Ok(())
}

fn threads_get_their_own_answers(device: &Device) -> Result<()> {
    let engine = &doubler(device)?;
    let serve = |thread: usize| {
        let mut context = engine.context()?;
        for round in 0..200 {
            let (id, length) = (thread * 5 + round % 5, 3 + round / 70);
            ensure!(
                context.run(&ids(id, length))? == doubled(id, length),
                "thread {thread} got another's answer"
            );
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..8).map(|thread| scope.spawn(move || serve(thread))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a thread panicked"))
    })
}

fn shapes_come_and_go(device: &Device) -> Result<()> {
    let mut context = doubler(device)?.context()?;
    for length in (1..=24).chain([1, 24, 4]) {
        ensure!(context.run(&ids(length, length))? == doubled(length, length), "wrong at length {length}");
        ensure!(context.summary().inputs[0].shape == [length], "the summary is of other shapes");
    }
    refused(context.run(&ids(0, 25)), "takes 1 to 24")
}

fn misuse_is_refused(device: &Device) -> Result<()> {
    let (mut context, [(name, good)]) = (doubler(device)?.context()?, ids(7, 4));
    let mut in_eight_bits = BuildOptions::default();
    in_eight_bits.precision = Some("int8".parse()?);
    refused(Engine::build(doubling_model(), device, &in_eight_bits), "int8 needs scales")?;
    refused(context.submit(Request::default()), "has no inputs")?;
    refused(context.collect(), "no request is in flight")?;
    refused(context.run(&[("other", good.clone())]), "no input `other`")?;
    refused(context.run(&[(name, good.cast(DType::I32))]), "must be int64, but it is int32")?;
    refused(context.run(&[(name, good.reshape([2, 2])?)]), "is 2x2")?;
    refused(context.run(&[(name, good.clone()), (name, good.clone())]), "given twice")?;
    refused(context.run(&ids(ROWS, 4)), "out of range")?;
    refused(context.outputs(), "no request has succeeded")?;

    context.set_inputs(&[(name, good)])?;
    (0..2).try_for_each(|_| context.submit(Request::default()))?;
    refused(context.submit(Request::default()), "two requests")?;
    refused(context.outputs(), "collect it first")?;
    (0..2).try_for_each(|_| context.collect().map(drop))?;
    ensure!(context.outputs()? == doubled(7, 4), "the context did not recover");
    Ok(())
}

fn a_loaded_engine_saves_the_same(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("engine");
    doubler(device)?.save(&path)?;
    let origin = truexec_engine::EngineFile::open(&path)?.origin();
    Engine::load(&path, device)?.save(&path)?;
    ensure!(truexec_engine::EngineFile::open(&path)?.origin() == origin, "the origin was lost");
    let engine = Engine::load(&path, device)?;
    ensure!(engine.model().is_none(), "the weights were not narrowed");
    ensure!(engine.context()?.run(&ids(9, 11))? == doubled(9, 11), "the outputs changed");
    Ok(())
}

fn a_build_shows_progress_and_a_load_replays_it(device: &Device) -> Result<()> {
    let (sender, stages) = mpsc::channel();
    let device = device.clone().with_progress(move |progress| _ = sender.send(progress.stage.to_owned()));
    let folder = tempfile::tempdir()?;
    let (path, built) = (folder.path().join("engine"), doubler(&device)?);
    built.save(&path)?;
    let shown: Vec<_> = stages.try_iter().collect();
    let mut rest = shown.iter();
    for wanted in ["Importing", "Planning", "Preparing weights", "Saving"] {
        ensure!(rest.any(|stage| stage == wanted), "`{wanted}` is not in its place among {shown:?}");
    }

    let loaded = Engine::load(&path, &device)?;
    ensure!(stages.try_iter().all(|stage| !stage.starts_with("Tuning")), "the load tuned again");
    ensure!(loaded.summary().kernels == built.summary().kernels, "the load chose other kernels");
    Ok(())
}

fn the_callers_memory_and_stream(device: &Device) -> Result<()> {
    let gpu = Gpu::open(device.summary().index.context("there is no GPU")?)?;
    let (stream, mut context) = (Stream::new(&gpu)?, doubler(device)?.context()?);
    let (source, target) = (DeviceBuffer::new(&gpu, 4096)?, DeviceBuffer::new(&gpu, 4096)?);
    let mut run = |id: usize, length: usize, offset: usize, claimed: usize| {
        stream.write(&source, offset, ids(id, length)[0].1.bytes())?;
        let (shape, rows) = ([length], [claimed, WIDTH]);
        let inputs = [DeviceTensor::new("ids", DType::I64, &shape, source.address() + offset as u64)];
        let outputs = [DeviceTensor::new("y", DType::F32, &rows, target.address() + offset as u64)];
        // SAFETY: both buffers are larger than these tensors, and outlive the wait.
        unsafe { context.enqueue(stream.as_raw().addr(), &inputs, &outputs)? };
        let written = stream.read(&target, offset, length * WIDTH * size_of::<f32>())?;
        context.synchronize()?;
        ensure!(written == doubled(id, length)[0].1.bytes()[..], "wrong for id {id} at length {length}");
        Ok(())
    };
    // Addresses that repeat, that are barely aligned, and another shape.
    for (id, length, offset) in [(1, 4, 0), (2, 4, 0), (3, 4, 0), (4, 4, 8), (5, 4, 8), (6, 9, 0), (7, 4, 0)]
    {
        run(id, length, offset, length)?;
    }
    refused(run(1, 4, 0, 3), "must be float32 4x32")?;
    refused(run(ROWS, 4, 0, 4), "out of range")?;
    run(8, 4, 0, 4)
}

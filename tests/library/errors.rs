//! Each way of failing has its kind, and a remedy that holds no flag of the command.

use crate::{ROWS, doubler, doubling_model, ids};
use anyhow::{Context, Result, ensure};
use truexec_engine::{BuildOptions, DType, Device, DeviceChoice, Engine, ErrorKind, Model};
use truexec_onnx::Node;

fn check<T>(case: &str, outcome: Result<T>, wanted: ErrorKind) -> Result<()> {
    let error = outcome.err().with_context(|| format!("{case} did not fail"))?;
    let (kind, text) = (ErrorKind::of(&error), format!("{error:#}"));
    ensure!(kind == wanted && !text.replace("--gpus", "").contains(" --"), "{case} is {kind:?}: {text}");
    Ok(())
}

pub fn have_their_kinds(device: &Device) -> Result<()> {
    use ErrorKind::*;
    let build = |model, change: fn(&mut BuildOptions)| {
        let mut options = BuildOptions::default();
        options.shapes = "4".parse()?;
        change(&mut options);
        Engine::build(model, device, &options)
    };
    let with = |change| build(doubling_model(), change);
    check("an unknown dimension", with(|options| _ = options.dims.insert("width".into(), 2)), BadOption)?;
    check(
        "a range without the shapes",
        with(|options| options.max_shapes = [("ids", [2])].into_iter().collect()),
        BadOption,
    )?;
    check("a limit", with(|options| options.memory_limit = Some(1)), OutOfMemory)?;
    check("an unknown device", "tpu".parse::<DeviceChoice>(), BadOption)?;
    check("a missing GPU", Device::open(DeviceChoice::Cuda(99)), DeviceUnavailable)?;
    let mut foreign = doubling_model();
    foreign.graph.nodes[1] = Node::new("Unheard", ["x"], ["y"]);
    check("an unknown operator", build(foreign, |_| ()), UnsupportedModel)?;

    let (folder, engine) = (tempfile::tempdir()?, doubler(device)?);
    let path = folder.path().join("file");
    check("a missing model", Model::load(&path), Io)?;
    check("a missing folder", engine.save(path.join("engine")), Io)?;
    engine.save(&path)?;
    check("an engine as a model", Model::load(&path), BadModel)?;
    std::fs::write(&path, &std::fs::read(&path)?[..100])?;
    check("half an engine", Engine::load(&path, device), BadModel)?;

    let (mut context, [(name, good)]) = (engine.context()?, ids(0, 4));
    check("outputs before a run", context.outputs(), BadCall)?;
    check("a shape outside the range", context.run(&ids(0, 25)), BadInput)?;
    check("another type", context.run(&[(name, good.cast(DType::I32))]), BadInput)?;
    check("an index outside its table", context.run(&ids(ROWS, 4)), BadInput)
}

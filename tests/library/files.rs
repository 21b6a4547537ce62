//! What becomes of an engine when the file that its weights are mapped from changes.

use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};
use truexec_engine::{BuildOptions, Context, DType, Device, Engine, Tensor};
use truexec_onnx::{Graph, Model, Node, ValueInfo};

/// A table of ones, large enough to be mapped.
fn lookup() -> Model {
    let graph = Graph::default()
        .with_input(ValueInfo::new("ids", DType::I64, ["length"]))
        .with_initializer("table", Tensor::from_fn(DType::F32, [1 << 19], |_| 1.0.into()))
        .with_node(Node::new("Gather", ["table", "ids"], ["y"]))
        .with_output(ValueInfo::untyped("y"));
    Model::new(graph, 17)
}

/// An engine for each kind of file that weights can lie in, with that file.
fn engines(folder: &Path, device: &Device) -> Result<[(Engine, PathBuf); 3]> {
    let mut options = BuildOptions::default();
    (options.shapes, options.max_shapes) = ("1".parse()?, "2".parse()?);
    let [whole, split, saved] = ["whole.onnx", "split.onnx", "saved.engine"].map(|name| folder.join(name));
    let build = |path: &Path| Engine::build(Model::load(path)?, device, &options);
    lookup().save(&whole)?;
    lookup().save_with_external_data(&split)?;
    build(&whole)?.save(&saved)?;
    Ok([
        (build(&whole)?, whole),
        (build(&split)?, folder.join("split.onnx.data")),
        (Engine::load(&saved, device)?, saved),
    ])
}

fn look_up(context: &mut Context, length: usize) -> Result<()> {
    let outputs = context.run(&[("ids", Tensor::new([length], vec![400_000i64; length])?)])?;
    ensure!(outputs[0].1.values::<f32>()?[..] == vec![1.0; length], "the result is wrong");
    Ok(())
}

pub fn rewritten(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let is_refused =
        |outcome: Result<()>| outcome.is_err_and(|error| format!("{error:#}").contains("was rewritten"));
    for (engine, file) in engines(folder.path(), device)? {
        let mut context = engine.context()?;
        std::fs::write(&file, "shorter")?;
        match device.summary().index {
            Some(_) => look_up(&mut context, 1)?,
            None => ensure!(is_refused(look_up(&mut context, 1)), "it ran on the CPU"),
        }
        ensure!(is_refused(look_up(&mut context, 2)), "it was compiled for a new shape");
        ensure!(is_refused(engine.save(folder.path().join("again"))), "it was saved");
    }
    Ok(())
}

pub fn renamed_over(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (engine, file) in engines(folder.path(), device)? {
        let (mut context, new) = (engine.context()?, folder.path().join("new"));
        std::fs::write(&new, "shorter")?;
        std::fs::rename(&new, &file)?;
        look_up(&mut context, 1)?;
        std::fs::remove_file(&file)?;
        look_up(&mut context, 2)?;
    }
    Ok(())
}

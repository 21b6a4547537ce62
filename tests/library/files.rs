//! What becomes of an engine when the file that its weights are mapped from changes.

use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};
use truexec_engine::{BuildOptions, Context, DType, Device, Engine, ErrorKind, Tensor};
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

fn is_refused<T>(outcome: Result<T>) -> bool {
    outcome.is_err_and(|error| {
        ErrorKind::of(&error) == ErrorKind::BadModel && format!("{error:#}").contains("was rewritten")
    })
}

pub fn rewritten(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    for (engine, file) in engines(folder.path(), device)? {
        let mut context = engine.context()?;
        look_up(&mut context, 1)?;
        // It is the file that counts, and not the name that it had.
        let moved = folder.path().join("moved");
        std::fs::rename(&file, &moved)?;
        std::fs::write(&moved, "shorter")?;
        if device.summary().index.is_some() {
            // Its buckets have their weights on the GPU.
            [1, 2].into_iter().try_for_each(|length| look_up(&mut context, length))?;
        } else {
            ensure!(is_refused(context.submit(Default::default())), "it ran again on the CPU");
            ensure!(is_refused(context.profile()), "it was profiled on the CPU");
            ensure!(is_refused(look_up(&mut context, 1)), "it ran on the CPU");
            ensure!(is_refused(look_up(&mut context, 2)), "it ran another shape on the CPU");
        }
        ensure!(is_refused(engine.save(folder.path().join("again"))), "it was saved");
    }
    Ok(())
}

/// Padding works out the outputs' shapes for each new input, which reads the model's constants.
pub fn rewritten_under_padding(device: &Device) -> Result<()> {
    let mut model = lookup();
    model.graph.nodes[0].outputs[0] = "found".into();
    model.graph = (model.graph.with_input(ValueInfo::new("mask", DType::F32, ["length"])))
        .with_initializer("shape", Tensor::new([1], vec![-1i64])?)
        .with_node(Node::new("Mul", ["found", "mask"], ["kept"]))
        .with_node(Node::new("Reshape", ["kept", "shape"], ["y"]));
    let mut options = BuildOptions::default();
    (options.max_shapes, options.pad_to_prepared) = ("ids:8".parse()?, true);
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("padding.engine");
    Engine::build(model, device, &options)?.save(&path)?;

    let engine = Engine::load(&path, device)?;
    let generated = engine.generate_inputs_for(&"ids:5".parse()?, 0)?;
    let inputs: Vec<_> = generated.into_iter().map(|input| (input.name, input.tensor)).collect();
    std::fs::write(&path, "shorter")?;
    ensure!(is_refused(engine.context()?.run(&inputs)), "it padded a new shape");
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

//! From the flags to an engine and its inputs: the device, the types, and the build or the load.

use super::line::Line;
use super::log::{general, info, warn};
use super::spelling::TrtexecFlags;
use super::{precision, shapes, values};
use crate::console;
use crate::open::{Opened, data_reader};
use anyhow::{Context, Result, bail, ensure};
use std::io::Read;
use std::path::Path;
use std::time::Instant;
use truexec_engine::{
    BuildOptions, DType, Device, DeviceChoice, Engine, EngineFile, Model, Shapes, Tensor, cache_folder,
};
use truexec_onnx::{Graph, Node, ValueInfo, dtype_to_code};

pub fn device(line: &Line) -> Result<Device> {
    let cache = cache_folder().filter(|_| !line.has("noBuilderCache") && !line.has("noCompilationCache"));
    let open = |choice| Device::open_with_cache(choice, cache.as_deref());
    let choice = match line.text("device") {
        Some(text) => text
            .parse()
            .map(DeviceChoice::Cuda)
            .or_else(|_| text.parse())
            .context("--device needs a GPU's number, or cpu")?,
        None => DeviceChoice::Auto,
    };
    // A script's `--device=0` should run on a laptop too, but never on the CPU of a machine that has a GPU.
    let device = open(choice).or_else(|error| match open(DeviceChoice::Auto) {
        Ok(cpu) if cpu.why_no_gpu().is_some() && line.number::<usize>("device").is_some() => Ok(cpu),
        _ => Err(error),
    })?;
    if let Some(reason) = device.why_no_gpu() {
        warn(format!(
            "No GPU can be used, so this runs on the CPU, and every \"GPU\" time below is the CPU's: {reason}"
        ));
    }
    Ok(device.with_progress(console::show_progress))
}

/// The engine, and the shapes to run it at.
pub fn open(line: &Line, path: &Path, device: &Device) -> Result<(Opened, Shapes)> {
    let began = Instant::now();
    let (engine, built_with) =
        if line.has("loadEngine") { load(path, device)? } else { build(line, path, device)? };
    let seconds = began.elapsed().as_secs_f64();
    info(format!(
        "Engine {} in {} sec.",
        if line.has("loadEngine") { "deserialized" } else { "built" },
        general(seconds)
    ))?;
    engine.notes().iter().for_each(|note| warn(note.spell(&TrtexecFlags)));
    if let Some(target) = line.path("saveEngine") {
        engine.save(&target)?;
        info(format!(
            "Created engine with size: {} MiB",
            general(target.metadata()?.len() as f64 / f64::from(1 << 20))
        ))?;
    }

    let sizes = shapes::for_run(line, engine.inputs(), &built_with)?;
    let usual = engine.summary().inputs.iter().map(|input| (input.name.clone(), input.shape.clone()));
    let settled = usual.chain(sizes.shapes.0.clone()).collect();
    let inputs =
        [sizes.values, read_inputs(&line.groups("refPair")?[0], engine.inputs(), &settled)?].concat();
    let ms = Some(1e3 * seconds);
    let (build_ms, load_ms) = if line.has("loadEngine") { (None, ms) } else { (ms, None) };
    Ok((Opened { engine, inputs, build_ms, load_ms }, sizes.shapes))
}

/// The files of `--loadInputs`. Raw bytes are read in `shapes`.
pub fn read_inputs(line: &Line, inputs: &[ValueInfo], shapes: &Shapes) -> Result<Vec<(String, Tensor)>> {
    let Some(files) = line.text("loadInputs") else { return Ok(Vec::new()) };
    let data =
        data_reader(inputs, shapes).read(&files.replace("\\'", "'")).context("cannot use --loadInputs")?;
    data.notes.iter().for_each(warn);
    Ok(data.tensors)
}

fn load(path: &Path, device: &Device) -> Result<(Engine, BuildOptions)> {
    if !EngineFile::is_engine(path) && is_tensorrt_plan(path) {
        bail!(
            "{0} is a TensorRT plan, which only TensorRT can load. Rebuild it from its ONNX file, with the flags that it \
             was built with: truexec --onnx={1} --saveEngine={2}",
            path.display(),
            path.with_extension("onnx").display(),
            path.with_extension("truexec.engine").display()
        );
    }
    Ok((Engine::load(path, device)?, EngineFile::open(path)?.options()?))
}

fn is_tensorrt_plan(path: &Path) -> bool {
    // Some exporters put their own metadata in front.
    let mut start = Vec::new();
    let was_read = path.is_file()
        && std::fs::File::open(path).and_then(|file| file.take(1 << 20).read_to_end(&mut start)).is_ok();
    was_read && truexec_onnx::is_tensorrt_plan(&start)
}

fn build(line: &Line, path: &Path, device: &Device) -> Result<(Engine, BuildOptions)> {
    ensure!(!EngineFile::is_engine(path), "{} is an engine; give it to --loadEngine", path.display());
    let began = Instant::now();
    let mut model = Model::load(path)?;
    info(format!("Finished parsing network model. Parse time: {}", general(began.elapsed().as_secs_f64())))?;

    let mut options = BuildOptions::default();
    options.source = Some(std::path::absolute(path)?);
    shapes::set_range(&mut options, line, &model.graph.inputs)?;
    precision::apply(line, device, &mut model, &mut options)?;
    cast_ports(line, "inputIOFormats", &mut model.graph)?;
    cast_ports(line, "outputIOFormats", &mut model.graph)?;
    Ok((Engine::build(model, device, &options)?, options))
}

/// Gives the inputs or the outputs the types of `flag`, with a Cast between each and the model.
fn cast_ports(line: &Line, flag: &str, graph: &mut Graph) -> Result<()> {
    let Some(formats) = line.text(flag).map(values::formats).transpose()? else { return Ok(()) };
    let is_input = flag == "inputIOFormats";
    let mut ports = if is_input { graph.inputs.clone() } else { graph.outputs.clone() };
    let count = ports.len();
    ensure!(
        [1, count].contains(&formats.len()),
        "--{flag} has {} entries; give one, or one for each of the {count}",
        formats.len()
    );

    for (port, wanted) in ports.iter_mut().zip(formats.into_iter().cycle()) {
        let Some((own, wanted)) = port.dtype.zip(wanted).filter(|(own, wanted)| own != wanted) else {
            continue;
        };
        // One entry is often given for all, and ids do not survive a float.
        if wanted.is_float() && !own.is_float() {
            warn(format!("`{}` keeps its type {own}, whatever --{flag} says.", port.name));
            continue;
        }
        let inner = format!("{} as {own}", port.name);
        ensure!(
            rename(graph, &port.name, &inner, is_input),
            "the type of `{}` cannot be changed, since the model passes it on as it is",
            port.name
        );
        let cast = |from: &str, to: &str, dtype: DType| {
            Node::new("Cast", [from], [to]).with("to", dtype_to_code(dtype))
        };
        match is_input {
            true => graph.nodes.insert(0, cast(&port.name, &inner, own)),
            false => graph.nodes.push(cast(&inner, &port.name, wanted)),
        }
        port.dtype = Some(wanted);
    }
    *(if is_input { &mut graph.inputs } else { &mut graph.outputs }) = ports;
    Ok(())
}

/// Renames a tensor wherever a node has it. False if it is a port on the other side too, or a constant.
fn rename(graph: &mut Graph, old: &str, new: &str, is_input: bool) -> bool {
    fn in_nodes(nodes: &mut [Node], old: &str, new: &str) {
        for node in nodes {
            node.inputs
                .iter_mut()
                .chain(&mut node.outputs)
                .filter(|name| *name == old)
                .for_each(|name| *name = new.into());
            node.subgraphs_mut().for_each(|inner| in_nodes(&mut inner.nodes, old, new));
        }
    }
    in_nodes(&mut graph.nodes, old, new);
    graph.value_info.retain(|info| info.name != old);
    let other_side = if is_input { &graph.outputs } else { &graph.inputs };
    other_side.iter().all(|port| port.name != old) && !graph.has_initializer(old)
}

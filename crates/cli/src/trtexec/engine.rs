//! From the flags to an engine and its inputs: the device, the types, and the build or the load.

use super::line::Line;
use super::log::{general, info, warn};
use super::spelling::TrtexecFlags;
use super::{precision, shapes, values};
use crate::console;
use crate::open::Opened;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use std::io::Read;
use std::path::Path;
use std::time::Instant;
use truexec_build::{Built, Options, data_reader};
use truexec_engine::{
    BuildOptions, Device, DeviceChoice, Engine, EngineFile, Model, Shapes, Tensor, cache_folder,
};
use truexec_error::Message;
use truexec_onnx::ValueInfo;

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

/// An engine with the inputs that the flags give.
pub struct Ready {
    pub opened: Opened,
    /// The shapes to run it at.
    pub shapes: Shapes,
}

pub fn open(line: &Line, path: &Path, device: &Device) -> Result<Ready> {
    let (began, is_loaded) = (Instant::now(), line.has("loadEngine"));
    let mut ready = if is_loaded { load(line, path, device)? } else { build(line, path, device)? };
    let (seconds, opened) = (began.elapsed().as_secs_f64(), &mut ready.opened);
    *(if is_loaded { &mut opened.load_ms } else { &mut opened.build_ms }) = Some(1e3 * seconds);
    info(format!(
        "Engine {} in {} sec.",
        if is_loaded { "deserialized" } else { "built" },
        general(seconds)
    ))?;
    if let Some(target) = line.path("saveEngine") {
        opened.engine.save(&target)?;
        info(format!(
            "Created engine with size: {} MiB",
            general(target.metadata()?.len() as f64 / f64::from(1 << 20))
        ))?;
    }
    Ok(ready)
}

impl Ready {
    fn new(engine: Engine, run: Run, notes: &[Message]) -> Self {
        notes.iter().for_each(|note| warn(note.spell(&TrtexecFlags)));
        let opened =
            Opened { engine, inputs: run.inputs, data: None, search: None, build_ms: None, load_ms: None };
        Self { opened, shapes: run.shapes }
    }
}

/// What the flags say of the inference.
struct Run {
    shapes: Shapes,
    inputs: Vec<(String, Tensor)>,
}

impl Run {
    /// Raw bytes are read in the `opt` shapes, unless a flag gives others.
    fn of(line: &Line, inputs: &[ValueInfo], built_with: &BuildOptions, opt: Shapes) -> Result<Self> {
        let sizes = shapes::for_run(line, inputs, built_with)?;
        let settled = opt.0.into_iter().chain(sizes.shapes.0.clone()).collect();
        let loaded = read_inputs(&line.groups("refPair")?[0], inputs, &settled)?;
        Ok(Self { shapes: sizes.shapes, inputs: [sizes.values, loaded].concat() })
    }
}

/// The files of `--loadInputs`. Raw bytes are read in `shapes`.
pub fn read_inputs(line: &Line, inputs: &[ValueInfo], shapes: &Shapes) -> Result<Vec<(String, Tensor)>> {
    let Some(files) = line.text("loadInputs") else { return Ok(Vec::new()) };
    let data =
        data_reader(inputs, shapes).read(&files.replace("\\'", "'")).context("cannot use --loadInputs")?;
    data.notes.iter().for_each(warn);
    Ok(data.tensors)
}

fn load(line: &Line, path: &Path, device: &Device) -> Result<Ready> {
    if !EngineFile::is_engine(path) && is_tensorrt_plan(path) {
        bail!(
            "{0} is a TensorRT plan, which only TensorRT can load. Rebuild it from its ONNX file, with the flags that it \
             was built with: truexec --onnx={1} --saveEngine={2}",
            path.display(),
            path.with_extension("onnx").display(),
            path.with_extension("truexec.engine").display()
        );
    }
    let file = EngineFile::open(path)?;
    let engine =
        Engine::from_file(&file, device).with_context(|| format!("cannot load {}", path.display()))?;
    let built_with = file.options()?;
    let run = Run::of(line, engine.inputs(), &built_with, built_with.shapes.clone())?;
    Ok(Ready::new(engine.clone(), run, engine.notes()))
}

fn is_tensorrt_plan(path: &Path) -> bool {
    // Some exporters put their own metadata in front.
    let mut start = Vec::new();
    let was_read = path.is_file()
        && std::fs::File::open(path).and_then(|file| file.take(1 << 20).read_to_end(&mut start)).is_ok();
    was_read && truexec_onnx::is_tensorrt_plan(&start)
}

fn build(line: &Line, path: &Path, device: &Device) -> Result<Ready> {
    ensure!(!EngineFile::is_engine(path), "{} is an engine; give it to --loadEngine", path.display());
    let began = Instant::now();
    let model = Model::load(path)?.with_functions(line.path("functions"))?;
    info(format!("Finished parsing network model. Parse time: {}", general(began.elapsed().as_secs_f64())))?;

    let mut options = Options::default();
    options.engine.source = Some(std::path::absolute(path)?);
    shapes::set_range(&mut options.engine, line, &model.graph.inputs)?;
    precision::set_in(&mut options, line, &model)?;
    let types = |flag| line.text(flag).map_or(Ok(Vec::new()), values::formats);
    (options.io_types.inputs, options.io_types.outputs) =
        (types("inputIOFormats")?, types("outputIOFormats")?);

    // As with `truexec run`, the inputs settle what depends on their values, and show where FP16 overflows.
    let with_io_types = options.io_types.apply(model.clone(), &mut Vec::new())?;
    let opt = options.engine.settle_shapes(&model).map(|settled| settled.shapes).unwrap_or_default();
    let run = Run::of(line, &with_io_types.graph.inputs, &options.engine, opt)?;
    let examples = options.engine.inputs.iter().chain(&run.inputs).cloned();
    options.engine.inputs = examples.unique_by(|(name, _)| name.clone()).collect();

    let Built { engine, notes, .. } = truexec_build::build(model, device, &options)?;
    let precision = engine.summary().requested.map(|precision| precision.name().to_uppercase());
    info(format!("Precision: {}", precision.as_deref().unwrap_or("the model's own types")))?;
    Ok(Ready::new(engine, run, &notes))
}

//! The options that commands share, and the way from a `MODEL` on the command line to an engine.

use crate::console::{self, WrongUsage, note};
use crate::flags::Flags;
use crate::results::sources;
use crate::scales::ScaleArgs;
use crate::search;
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Instant;
use truexec_build::{
    Built, Options, PrecisionChoice, Search, Sources, parse_assignment, parse_bytes, parse_positive,
    read_data, read_inputs,
};
use truexec_cuda::Architecture;
use truexec_engine::{BuildOptions, Device, DeviceChoice, Engine, EngineFile, Precision, Settled, Shapes};
use truexec_error::spell;
use truexec_onnx::{Model, ValueInfo};
use truexec_tensor::Tensor;

#[derive(Args, Clone, Debug, Default)]
pub struct DeviceArgs {
    /// auto, cpu, cuda or cuda:N. auto takes a GPU if there is one; cuda never falls back
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
}

#[derive(Args, Clone, Debug, Default)]
pub struct ShapeArgs {
    /// The shapes of inputs, such as a:1x384,b:1x384
    #[arg(long)]
    pub shapes: Option<Shapes>,
    /// The size of a named dimension, such as batch=8
    #[arg(long = "dim", value_name = "NAME=SIZE", value_delimiter = ',', value_parser = parse_assignment::<usize>)]
    pub dims: Vec<(String, usize)>,
}

#[derive(Args, Clone, Debug, Default)]
pub struct FunctionArgs {
    /// ONNX functions, as onnxscript writes them, that define the model's custom operators; may be repeated
    #[arg(long = "functions", value_name = "FILE")]
    pub files: Vec<PathBuf>,
}

/// How an ONNX file becomes an engine.
#[derive(Args, Clone, Debug, Default)]
pub struct ModelArgs {
    #[command(flatten)]
    pub device: DeviceArgs,
    /// fp32, tf32, fp16, bf16, int8, fp8, or best: the fastest within --max-error [default: the file's own types]
    #[arg(long)]
    pub precision: Option<PrecisionChoice>,
    /// The relative error that the outputs may have, such as 0.02, for `--precision best` and for `verify`
    #[arg(long, value_name = "ERROR", value_parser = parse_positive)]
    pub max_error: Option<f64>,
    #[command(flatten)]
    pub sizes: ShapeArgs,
    #[command(flatten)]
    pub functions: FunctionArgs,
    /// Run nodes in another float precision, such as '/head/*=fp32'
    #[arg(long = "pin", value_name = "NODE=PRECISION", value_parser = parse_assignment::<Precision>)]
    pub pins: Vec<(String, Precision)>,
    /// Keep to the instructions of an older GPU, such as sm_80
    #[arg(long)]
    pub architecture: Option<Architecture>,
    /// Refuse an engine that needs more device memory than this, such as 512M or 2G
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    pub memory_limit: Option<u64>,
    #[command(flatten)]
    pub scales: ScaleArgs,
    /// Why the command invents no inputs, if it does not. A missing one is then refused before the build.
    #[arg(skip)]
    pub needs_all_inputs: Option<&'static str>,
}

/// An engine, with what it took to get it.
pub struct Opened {
    pub engine: Engine,
    /// Those of its inputs that were given.
    pub inputs: Vec<(String, Tensor)>,
    pub search: Option<Search>,
    pub build_ms: Option<f64>,
    pub load_ms: Option<f64>,
}

fn each_once<T: Copy + PartialEq + Display>(
    flag: &str,
    given: &[(String, T)],
) -> Result<BTreeMap<String, T>> {
    let mut by_name = BTreeMap::new();
    for (name, value) in given {
        let earlier = by_name.insert(name.clone(), *value).unwrap_or(*value);
        ensure!(
            earlier == *value,
            WrongUsage(format!("{flag} gives `{name}` as {earlier} and as {value}; keep one"))
        );
    }
    Ok(by_name)
}

impl DeviceArgs {
    /// Opens the device, and says which one `auto` took.
    pub fn open(&self) -> Result<Device> {
        let device = Device::open(self.device)?.with_progress(console::show_progress);
        match (self.device, device.why_no_gpu()) {
            (_, Some(reason)) => note(format!("using {device}, because no GPU can be used: {reason}")),
            (DeviceChoice::Auto, None) => note(format!("using {device}")),
            _ => {}
        }
        Ok(device)
    }
}

impl FunctionArgs {
    /// The ONNX file at `path`, with these functions.
    pub fn load(&self, path: &Path) -> Result<Model> {
        Model::load(path)?.with_functions(&self.files)
    }

    /// Says that they make no difference to the engine at `path`, if there are any.
    pub fn note_unused(&self, path: &Path) {
        if !self.files.is_empty() {
            note(format!("{} keeps the functions that it was built with", path.display()));
        }
    }
}

impl ShapeArgs {
    /// Options that hold these sizes and nothing else.
    pub fn options(&self) -> Result<BuildOptions> {
        let mut options = BuildOptions::default();
        options.shapes = self.shapes.clone().unwrap_or_default();
        options.dims = each_once("--dim", &self.dims)?;
        Ok(options)
    }

    /// The shapes of all inputs with notes, or why they are open. That is an error only if sizes were given.
    pub fn settle_if_possible(&self, model: &Model) -> Result<Result<Settled, String>> {
        match self.options()?.settle_shapes(model) {
            Err(open) if self.shapes.is_none() && self.dims.is_empty() => Ok(Err(spell(&open, &Flags))),
            settled => settled.map(Ok),
        }
    }
}

impl ModelArgs {
    pub fn options(&self) -> Result<Options> {
        let mut options = Options::default();
        options.engine = self.sizes.options()?;
        options.engine.pins = each_once("--pin", &self.pins)?;
        options.engine.architecture = self.architecture.map(|wanted| wanted.0);
        (options.engine.memory_limit, options.max_error) = (self.memory_limit, self.max_error);
        self.precision.into_iter().for_each(|choice| options.set_precision(choice));
        self.scales.set_in(&mut options);
        Ok(options)
    }

    /// What a command reads that has these arguments, `files`, and these other `data` options.
    pub fn sources(&self, files: &[&Path], data: &[&Option<String>]) -> Sources {
        sources(files, &[data, &[&self.scales.calib]].concat()).and(&self.functions.files)
    }

    /// Builds the ONNX file or loads the engine at `path`, and reads `inputs`, the text of `--inputs`.
    pub fn open(&self, path: &Path, inputs: Option<&str>) -> Result<Opened> {
        if EngineFile::is_engine(path) {
            return self.load(path, inputs, &self.options()?);
        }
        let opened = self.build(path, inputs, self.options()?)?;
        opened.search.iter().map(search::table).for_each(note);
        Ok(opened)
    }

    /// Builds the ONNX file at `path` with `options`, which are these arguments' and perhaps more.
    pub fn build(&self, path: &Path, inputs: Option<&str>, mut options: Options) -> Result<Opened> {
        options.check().map_err(WrongUsage::of)?;
        let model = self.functions.load(path)?;
        if let Some(files) = inputs {
            read_inputs(files, &model, &mut options.engine)?.iter().for_each(note);
        }
        if let Some(reason) = self.needs_all_inputs {
            check_all_are_given(&model.graph.inputs, &options.engine.inputs, reason)?;
        }
        options.engine.source = Some(std::path::absolute(path)?);
        let (device, started) = (self.device.open()?, Instant::now());
        let Built { engine, notes, search, .. } = truexec_build::build(model, &device, &options)?;
        let build_ms = Some(1e3 * started.elapsed().as_secs_f64());
        console::clear_progress();
        notes.iter().for_each(console::relay);
        Ok(Opened { engine, inputs: options.engine.inputs, search, build_ms, load_ms: None })
    }

    fn load(&self, path: &Path, inputs: Option<&str>, asked: &Options) -> Result<Opened> {
        let file = EngineFile::open(path)?;
        let built_with = file.options()?;
        check_agreement(&asked.engine, &built_with)?;
        self.functions.note_unused(path);
        self.memory_limit.map_or(Ok(()), |limit| file.check_memory(limit))?;
        ensure!(
            !asked.asks_for_scales() && asked.max_error.is_none() && !asked.searches_precision,
            WrongUsage(
                "an engine's precision and scales were settled when it was built; give its ONNX file".into()
            )
        );
        let (device, started) = (self.device.open()?, Instant::now());
        let engine =
            Engine::from_file(&file, &device).with_context(|| format!("cannot load {}", path.display()))?;
        let load_ms = Some(1e3 * started.elapsed().as_secs_f64());
        let is_fixed = built_with.min_shapes == built_with.max_shapes;
        let shapes = if is_fixed { &built_with.shapes } else { &asked.engine.shapes };
        let data =
            inputs.map(|files| read_data(files, engine.graph(), shapes)).transpose()?.unwrap_or_default();
        console::clear_progress();
        data.notes.iter().for_each(note);
        engine.notes().iter().for_each(console::relay);
        Ok(Opened { engine, inputs: data.tensors, search: None, build_ms: None, load_ms })
    }
}

fn check_all_are_given(inputs: &[ValueInfo], given: &[(String, Tensor)], reason: &str) -> Result<()> {
    let given: HashSet<_> = given.iter().map(|(name, _)| name.as_str()).collect();
    let missing: Vec<_> =
        inputs.iter().map(|input| &input.name[..]).filter(|&name| !given.contains(name)).collect();
    let names = format!("the input{} `{}`", if missing.len() > 1 { "s" } else { "" }, missing.join("`, `"));
    match (missing.len(), given.len()) {
        (0, _) => Ok(()),
        (_, 0) => bail!(WrongUsage(format!("give {names} with --inputs; {reason}"))),
        _ => bail!("no data was given for {names}; add it to what --inputs names"),
    }
}

/// An engine's precision was settled when it was built, so asking for another must not pass unnoticed.
fn check_agreement(asked: &BuildOptions, built_with: &BuildOptions) -> Result<()> {
    let flag = match asked {
        _ if asked.precision.is_some_and(|asked| Some(asked) != built_with.precision) => "--precision",
        _ if !asked.pins.is_empty() && asked.pins != built_with.pins => "--pin",
        _ if asked.architecture.is_some_and(|asked| Some(asked) != built_with.architecture) => {
            "--architecture"
        }
        _ => return Ok(()),
    };
    bail!(WrongUsage(format!(
        "the engine was not built with this {flag}; give its ONNX file, or leave {flag} out"
    )))
}

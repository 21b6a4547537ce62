//! The options that commands share, and the way from a `MODEL` on the command line to an engine.

use crate::console::{self, WrongUsage, note};
use crate::flags::Flags;
use crate::measure::above_zero;
use crate::precision::{self, Asked};
use crate::scales::ScaleArgs;
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;
use std::path::Path;
use std::time::Instant;
use truexec_cuda::Architecture;
use truexec_engine::{BuildOptions, Device, DeviceChoice, Engine, EngineFile, Precision, Settled, Shapes};
use truexec_error::spell;
use truexec_onnx::{Dim, Model, ValueInfo};
use truexec_tensor::{DataReader, Tensor, Wanted};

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
    #[arg(long = "dim", value_name = "NAME=SIZE", value_delimiter = ',', value_parser = assignment::<usize>)]
    pub dims: Vec<(String, usize)>,
}

/// How an ONNX file becomes an engine.
#[derive(Args, Clone, Debug, Default)]
pub struct ModelArgs {
    #[command(flatten)]
    pub device: DeviceArgs,
    /// fp32, tf32, fp16, bf16, int8, fp8, or best: the fastest within --max-error [default: the file's own types]
    #[arg(long)]
    pub precision: Option<Asked>,
    /// The relative error that the outputs may have, such as 0.02, for `--precision best` and for `verify`
    #[arg(long, value_name = "ERROR", value_parser = above_zero)]
    pub max_error: Option<f64>,
    #[command(flatten)]
    pub sizes: ShapeArgs,
    /// Run nodes in another float precision, such as '/head/*=fp32'
    #[arg(long = "pin", value_name = "NODE=PRECISION", value_parser = assignment::<Precision>)]
    pub pins: Vec<(String, Precision)>,
    /// Keep to the instructions of an older GPU, such as sm_80
    #[arg(long)]
    pub architecture: Option<Architecture>,
    /// Refuse an engine that needs more device memory than this, such as 512M or 2G
    #[arg(long, value_name = "BYTES", value_parser = byte_count)]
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
    pub build_ms: Option<f64>,
    pub load_ms: Option<f64>,
}

fn assignment<T: std::str::FromStr<Err: Display>>(text: &str) -> Result<(String, T)> {
    let (name, value) = text.rsplit_once('=').context("there is no `=` in it")?;
    Ok((name.trim().into(), value.trim().parse().map_err(|error| anyhow::anyhow!("{error}"))?))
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

pub fn byte_count(text: &str) -> Result<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_uppercase();
    let power = ["", "K", "M", "G", "T"]
        .iter()
        .position(|known| *known == unit.trim_end_matches('B').trim_end_matches('I'));
    let number = number.trim().parse().ok().filter(|&number: &f64| number >= 0.0);
    number
        .zip(power)
        .map(|(number, power)| (number * 1024f64.powi(power as i32)) as u64)
        .context("write it like 512M")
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
    pub fn options(&self) -> Result<BuildOptions> {
        let mut options = self.sizes.options()?;
        (options.precision, options.pins) =
            (self.precision.and_then(Asked::fixed), each_once("--pin", &self.pins)?);
        (options.architecture, options.memory_limit) =
            (self.architecture.map(|wanted| wanted.0), self.memory_limit);
        Ok(options)
    }

    /// Builds the ONNX file or loads the engine at `path`, and reads `inputs`, the text of `--inputs`.
    pub fn open(&self, path: &Path, inputs: Option<&str>) -> Result<Opened> {
        open(path, inputs, self, self.options()?, |table| {
            note(table);
            Ok(())
        })
    }
}

/// Like [`ModelArgs::open`], with any options. `show` is given the table of `--precision best`.
pub fn open(
    path: &Path,
    inputs: Option<&str>,
    arguments: &ModelArgs,
    mut options: BuildOptions,
    show: impl FnOnce(String) -> Result<()>,
) -> Result<Opened> {
    let device = &arguments.device;
    let milliseconds = |started: Instant| Some(started.elapsed().as_secs_f64() * 1e3);
    let opened = if EngineFile::is_engine(path) {
        let file = EngineFile::open(path)?;
        let built_with = file.options()?;
        check_agreement(&options, &built_with)?;
        options.memory_limit.map_or(Ok(()), |limit| file.check_memory(limit))?;
        ensure!(
            !arguments.scales.is_given()
                && arguments.max_error.is_none()
                && arguments.precision != Some(Asked::Best),
            WrongUsage(
                "an engine's precision and scales were settled when it was built; give its ONNX file".into()
            )
        );
        let (device, started) = (device.open()?, Instant::now());
        let (engine, load_ms) = (Engine::load(path, &device)?, milliseconds(started));
        let is_fixed = built_with.min_shapes == built_with.max_shapes;
        let inputs =
            read_inputs(inputs, &file.model()?, if is_fixed { &built_with.shapes } else { &options.shapes })?;
        Opened { engine, inputs, build_ms: None, load_ms }
    } else {
        let model = Model::load(path)?;
        let settled = options.input_shapes(&model).ok().filter(|(_, assumed)| assumed.is_empty());
        options.inputs = read_inputs(inputs, &model, &settled.unwrap_or_default().0)?;
        if let Some(reason) = arguments.needs_all_inputs {
            check_all_are_given(&model.graph.inputs, &options.inputs, reason)?;
        }
        for (name, tensor) in &options.inputs {
            let (shape, found) = (options.shapes.0.get(name), truexec_tensor::Dims(tensor.shape()));
            let may_differ = !options.max_shapes.0.is_empty() || !options.min_shapes.0.is_empty();
            ensure!(
                may_differ || shape.is_none_or(|shape| shape == found.0),
                "the data for `{name}` is {found}, which is not what --shapes says; leave --shapes out"
            );
        }
        options.source = Some(std::path::absolute(path)?);
        let (device, started) = (device.open()?, Instant::now());
        let engine = precision::build(model, &device, arguments, &mut options, show)?;
        Opened { engine, inputs: options.inputs, build_ms: milliseconds(started), load_ms: None }
    };
    console::clear_progress();
    opened.engine.notes().iter().for_each(console::relay);
    Ok(opened)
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

/// A reader of data for a model's inputs or outputs. `shapes` are those that raw bytes are read in.
pub fn data_reader(tensors: &[ValueInfo], shapes: &Shapes) -> DataReader {
    let wanted = tensors.iter().filter_map(|tensor| {
        let declared = tensor.shape.as_ref().map(|dims| dims.iter().map(Dim::size).collect());
        let settled = shapes.0.get(&tensor.name).map(|shape| shape.iter().copied().map(Some).collect());
        Some(Wanted::new(&tensor.name, tensor.dtype?, settled.or(declared)))
    });
    DataReader::new(wanted).with_proto_decoder(|bytes| Ok(truexec_onnx::tensor_from_bytes(bytes)?.1))
}

fn read_inputs(source: Option<&str>, model: &Model, shapes: &Shapes) -> Result<Vec<(String, Tensor)>> {
    let (inputs, constants) = (&model.graph.inputs, model.graph.initializers.keys().cloned());
    let Some(source) = source.filter(|_| !inputs.is_empty()) else { return Ok(Vec::new()) };
    let data = data_reader(inputs, shapes).refusing_constants(constants).read(source)?;
    data.notes.iter().for_each(note);
    Ok(data.tensors)
}

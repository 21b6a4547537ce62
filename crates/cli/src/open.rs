//! The options that commands share, and the way from a `MODEL` on the command line to an engine.

use crate::console::{self, WrongUsage, note};
use crate::data::{DataArgs, Fitted, inputs_of};
use crate::flags::Flags;
use crate::gates::GateArgs;
use crate::results::sources;
use crate::scales::ScaleArgs;
use crate::search;
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use std::collections::{BTreeMap, HashSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::Instant;
use truexec_build::{
    Built, Options, PrecisionChoice, Prompts, Search, Sources, parse_assignment, parse_bytes, read_data,
    read_inputs, sized_inputs, take_extent,
};
use truexec_cuda::Architecture;
use truexec_engine::{BuildOptions, Device, DeviceChoice, Engine, EngineFile, Precision, Settled, Shapes};
use truexec_error::spell;
use truexec_onnx::{Graph, Model, ValueInfo};
use truexec_tensor::{Tensor, quoted_names};

#[derive(Args, Clone, Debug, Default)]
pub struct DeviceArgs {
    /// auto, cpu, cuda or cuda:N. auto takes a GPU if there is one; cuda never falls back
    #[arg(long, default_value = "auto")]
    pub device: DeviceChoice,
}

#[derive(Args, Clone, Debug, Default)]
pub struct ShapeArgs {
    /// The shapes of inputs, such as a:1x384,b:1x384. In a name, * stands for any text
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
    /// fp32, tf32, fp16, bf16, int8, fp8, or best: the fastest within the gates [default: the file's own types]
    #[arg(long)]
    pub precision: Option<PrecisionChoice>,

    #[command(flatten)]
    pub sizes: ShapeArgs,
    #[command(flatten)]
    pub functions: FunctionArgs,
    /// Run nodes in another float precision, such as '/head/*=fp32'
    #[arg(long = "pin", value_name = "NODE=PRECISION", value_parser = parse_assignment::<Precision>)]
    pub pins: Vec<(String, Precision)>,
    /// Spend no work on the tokens that the mask marks as padding. Outputs are then zero there, and unchanged elsewhere
    #[arg(long)]
    pub skip_padding: bool,
    /// Keep to the instructions of an older GPU, such as sm_80
    #[arg(long)]
    pub architecture: Option<Architecture>,
    /// Refuse an engine that needs more device memory than this, such as 512M or 2G
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    pub memory_limit: Option<u64>,
    #[command(flatten)]
    pub scales: ScaleArgs,
    #[command(flatten)]
    pub data: DataArgs,
    #[command(flatten)]
    pub gates: GateArgs,
    /// Why the command invents no inputs, if it does not. A missing one is then refused before the build.
    #[arg(skip)]
    pub needs_all_inputs: Option<&'static str>,
    /// Whether arrays that hold more than a fixed batch are a data set, and no mistake.
    #[arg(skip)]
    pub cuts_stacks: bool,
}

/// An engine, with what it took to get it.
pub struct Opened {
    pub engine: Engine,
    /// Those of its inputs that were given, or the first inference of `data`.
    pub inputs: Vec<(String, Tensor)>,
    /// The samples, if the inputs are a data set.
    pub data: Option<Fitted>,
    pub search: Option<Search>,
    pub build_ms: Option<f64>,
    pub load_ms: Option<f64>,
}

pub fn each_once<T: Clone + PartialEq + Display>(
    flag: &str,
    given: &[(String, T)],
) -> Result<BTreeMap<String, T>> {
    let mut by_name = BTreeMap::new();
    for (name, value) in given {
        let earlier = by_name.insert(name.clone(), value.clone()).unwrap_or_else(|| value.clone());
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
        // A command that builds several engines opens it for each.
        static SAID: Once = Once::new();
        SAID.call_once(|| match (self.device, device.why_no_gpu()) {
            (_, Some(reason)) => note(format!("using {device}, because no GPU can be used: {reason}")),
            (DeviceChoice::Auto, None) => note(format!("using {device}")),
            _ => {}
        });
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
        options.engine.skips_padding = self.skip_padding;
        options.engine.architecture = self.architecture.map(|wanted| wanted.0);
        (options.engine.memory_limit, options.max_error) = (self.memory_limit, self.gates.max_error);
        options.gates = self.gates.gates()?;
        self.precision.into_iter().for_each(|choice| options.set_precision(choice));
        self.scales.set_in(&mut options);
        Ok(options)
    }

    /// What a command reads that has these arguments, `files`, and these other `data` options.
    pub fn sources(&self, files: &[&Path], data: &[&Option<String>]) -> Sources {
        sources(files, &[data, &[&self.scales.calib]].concat()).and(
            &[self.functions.files.clone(), self.data.files(), Vec::from_iter(self.gates.labels.clone())]
                .concat(),
        )
    }

    /// The same for a command that applies the gates itself. A search still gets those that need no labels,
    /// since the labels are those of the command's inputs.
    pub fn leaving_gates(&self) -> Self {
        let searches = self.precision == Some(PrecisionChoice::Best);
        let of_search = GateArgs { labels: None, max_drop: None, ..self.gates.clone() };
        Self { gates: if searches { of_search } else { GateArgs::default() }, ..self.clone() }
    }

    /// The data set that `inputs` names, if it does, for a model that takes the inputs of `graph`.
    fn data_set(
        &self,
        inputs: Option<&str>,
        graph: Graph,
        model: impl FnOnce() -> Result<Model>,
    ) -> Result<Option<Fitted>> {
        self.data.check_used(&[inputs, self.scales.calib.as_deref()])?;
        let Some(source) = inputs.filter(|_| !graph.inputs.is_empty()) else { return Ok(None) };
        Ok(match self.data.data_set(source, &graph)? {
            Some(data_set) => {
                let completed = match Prompts::of(&model()?) {
                    Some(prompts) => prompts.data_set(data_set),
                    None => data_set,
                };
                Some(Fitted::new(completed, graph))
            }
            None => self.cuts_stacks.then(|| Fitted::of_stack(source, &graph)).flatten(),
        })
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
        self.data.decode_calib(&mut options)?;
        let sized = sized_inputs(&model.graph, &options.engine.shapes, &options.engine.dims);
        let data = self.data_set(inputs, sized, || Ok(model.clone()))?;
        match (&data, inputs) {
            (Some(data), _) => take_extent(data.extent()?, &mut options.engine),
            (None, Some(files)) => read_inputs(files, &model, &mut options.engine)?.iter().for_each(note),
            (None, None) => {}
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
        Ok(Opened { engine, inputs: options.engine.inputs, data, search, build_ms, load_ms: None })
    }

    fn load(&self, path: &Path, inputs: Option<&str>, asked: &Options) -> Result<Opened> {
        let file = EngineFile::open(path)?.within(self.memory_limit)?;
        let built_with = file.options()?;
        check_agreement(&asked.engine, &built_with)?;
        self.functions.note_unused(path);
        ensure!(
            !asked.asks_for_scales() && !self.gates.are_given() && !asked.searches_precision,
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
        let data = self.data_set(inputs, inputs_of(&engine, &asked.engine), || file.model())?;
        let inputs = match (&data, inputs) {
            (Some(data), _) => data.samples()?.next().context("there are no samples")??,
            (None, Some(files)) => {
                let read = read_data(files, engine.graph(), shapes)?;
                read.notes.iter().for_each(note);
                read.tensors
            }
            (None, None) => Vec::new(),
        };
        console::clear_progress();
        engine.notes().iter().for_each(console::relay);
        Ok(Opened { engine, inputs, data, search: None, build_ms: None, load_ms })
    }
}

fn check_all_are_given(inputs: &[ValueInfo], given: &[(String, Tensor)], reason: &str) -> Result<()> {
    let given: HashSet<_> = given.iter().map(|(name, _)| name.as_str()).collect();
    let missing: Vec<_> =
        inputs.iter().map(|input| &input.name[..]).filter(|&name| !given.contains(name)).collect();
    let names = format!("the input{} {}", if missing.len() > 1 { "s" } else { "" }, quoted_names(&missing));
    match (missing.len(), given.len()) {
        (0, _) => Ok(()),
        (_, 0) => bail!(WrongUsage(format!("give {names} with --inputs; {reason}"))),
        _ => bail!("no data was given for {names}; add it to what --inputs names"),
    }
}

/// An engine's precision was settled when it was built, so asking for another must not pass unnoticed.
pub fn check_agreement(asked: &BuildOptions, built_with: &BuildOptions) -> Result<()> {
    let flag = match asked {
        _ if asked.precision.is_some_and(|asked| Some(asked) != built_with.precision) => "--precision",
        _ if !asked.pins.is_empty() && asked.pins != built_with.pins => "--pin",
        _ if asked.skips_padding && !built_with.skips_padding => "--skip-padding",
        _ if asked.architecture.is_some_and(|asked| Some(asked) != built_with.architecture) => {
            "--architecture"
        }
        _ => return Ok(()),
    };
    bail!(WrongUsage(format!(
        "the engine was not built with this {flag}; give its ONNX file, or leave {flag} out"
    )))
}

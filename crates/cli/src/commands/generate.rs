//! `truexec generate`: greedy decoding, from ids or from text, and how fast it goes.

use crate::Status;
use crate::console::{self, WrongUsage, note};
use crate::measure::file_name;
use crate::open::{DeviceArgs, FunctionArgs, check_agreement, each_once};
use crate::results::{ResultArgs, check_output, sources};
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use itertools::Itertools;
use std::io::Write;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Instant;
use truexec_build::{Built, Options, build, data_reader, parse_assignment, parse_bytes};
use truexec_data::Tokenizer;
use truexec_engine::{
    BuildOptions, DType, Decoder, Device, EngineFile, GenerateOptions, Precision, Shapes, StateOptions,
    Tensor, ValueInfo,
};
use truexec_onnx::Graph;
use truexec_quant::Feed;
use truexec_report::printable;

#[derive(Args)]
pub struct Arguments {
    /// A decoder with a cache, as an ONNX file or an engine
    model: PathBuf,
    /// `input_ids`, any `attention_mask` of their padding, and what is no cache, mask or position
    #[arg(long, value_name = "DATA", required_unless_present = "prompts")]
    inputs: Option<String>,
    /// Text to continue; repeat it for a batch
    #[arg(long = "prompt", value_name = "TEXT", requires = "tokenizer", conflicts_with = "inputs")]
    prompts: Vec<String>,
    /// A tokenizer.json, with which the new tokens are shown as text
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// The new tokens of each sequence
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    tokens: u32,
    /// End a sequence at this id; may be repeated
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    stop: Vec<i64>,
    /// An ONNX encoder, which then takes the inputs or the prompts, and gives the decoder its result
    #[arg(long, value_name = "FILE", requires = "start")]
    encoder: Option<PathBuf>,
    /// Let the encoder's --inputs be a JPEG or PNG file: imagenet, clip, or a preprocessor_config.json
    #[arg(long, value_name = "RECIPE", requires = "encoder", requires = "inputs")]
    preprocess: Option<String>,
    /// The ids that the decoder starts from after an encoder, such as 0 for T5
    #[arg(long, value_name = "IDS", value_delimiter = ',', requires = "encoder")]
    start: Vec<i64>,
    /// The .npz file to write, whose `tokens` are the new ones
    #[arg(long, value_name = "OUT.npz")]
    outputs: Option<PathBuf>,
    /// The positions that the cache has room for [default: a power of two that suffices]
    #[arg(long, value_name = "N")]
    capacity: Option<usize>,
    /// An input that is state, and the output that feeds it; may be repeated [default: found by structure and names]
    #[arg(long, value_name = "INPUT=OUTPUT", value_delimiter = ',', value_parser = parse_assignment::<String>)]
    state: Vec<(String, String)>,
    #[command(flatten)]
    device: DeviceArgs,
    /// fp32, tf32, fp16 or bf16 [default: the file's own types]
    #[arg(long)]
    precision: Option<Precision>,
    /// Run nodes in another float precision, such as '/lm_head/*=fp32'
    #[arg(long = "pin", value_name = "NODE=PRECISION", value_parser = parse_assignment::<Precision>)]
    pins: Vec<(String, Precision)>,
    /// The size of a named dimension that a state leaves open, such as head_size=64
    #[arg(long = "dim", value_name = "NAME=SIZE", value_delimiter = ',', value_parser = parse_assignment::<usize>)]
    dims: Vec<(String, usize)>,
    /// Refuse a plan that needs more device memory than this, such as 512M or 2G
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    memory_limit: Option<u64>,
    #[command(flatten)]
    functions: FunctionArgs,
    /// Also time each kernel of a step
    #[arg(long)]
    profile: bool,
    /// Print the plan of a step
    #[arg(long, hide = true)]
    dump_plan: bool,
    #[command(flatten)]
    results: ResultArgs,
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    let Arguments { model, encoder, tokenizer, results, outputs, .. } = arguments;
    let read = [model].into_iter().chain(encoder).chain(tokenizer).chain(&arguments.functions.files);
    let read =
        sources(&read.map(PathBuf::as_path).collect_vec(), &[&arguments.inputs, &arguments.preprocess]);
    outputs.iter().try_for_each(|path| check_output(path, &read))?;
    results.check(&[outputs], &read)?;

    let tokenizer = tokenizer.as_ref().map(Tokenizer::load).transpose()?;
    let prompts = arguments.prompt_ids(tokenizer.as_ref())?;
    let mut decoder = arguments.open(&arguments.device.open()?)?;
    let inputs = match (encoder, &arguments.inputs) {
        (Some(encoder), _) => arguments.encode(encoder, &prompts, &decoder)?,
        (None, Some(files)) => read_inputs(files, &decoder.inputs().into_iter().cloned().collect_vec())?,
        (None, None) => {
            let lacking =
                decoder.required_inputs().into_iter().find(|input| input.name.starts_with("encoder_"));
            if let Some(ValueInfo { name, .. }) = lacking {
                bail!(WrongUsage(format!(
                    "the decoder takes `{name}`; name its encoder with --encoder and --start"
                )));
            }
            decoder.inputs_for(&prompts)?
        }
    };
    let mut options = GenerateOptions::new(arguments.tokens as usize);
    options.stop.clone_from(&arguments.stop);

    let mut transcript = Transcript::new(tokenizer, &options.stop, results.takes_standard_output());
    let mut generated = truexec_bench::generate(&mut decoder, &inputs, &options, arguments.profile, |ids| {
        transcript.push(ids);
        ControlFlow::Continue(())
    })?;
    transcript.finish()?;
    if arguments.dump_plan {
        console::print(decoder.dump_plan())?;
    }
    if let Some(path) = outputs {
        truexec_tensor::write_npz(path, [("tokens", &generated.tokens)])?;
    }
    generated.report.model = file_name(model);
    results.deliver(&generated.report, &[]).map(|()| Status::Done)
}

fn read_inputs(files: &str, wanted: &[ValueInfo]) -> Result<Feed> {
    let data = data_reader(wanted, &Shapes::default()).read(files)?;
    data.notes.iter().for_each(note);
    Ok(data.tensors)
}

fn read_images(files: &str, recipe: &str, graph: &Graph) -> Result<Feed> {
    let data_set = truexec_data::Decoder::Images(recipe.parse()?).data_set(files)?;
    let samples = data_set.with_context(|| format!("{files} is no JPEG or PNG file"))?.samples(graph)?;
    samples.exactly_one().ok().context(WrongUsage("give one image at a time".into()))?
}

impl Arguments {
    fn options(&self) -> Result<BuildOptions> {
        let mut options = BuildOptions::default();
        (options.precision, options.memory_limit) = (self.precision, self.memory_limit);
        (options.pins, options.dims) = (each_once("--pin", &self.pins)?, each_once("--dim", &self.dims)?);
        Ok(options)
    }

    fn open(&self, device: &Device) -> Result<Decoder> {
        let (mut state, path) = (StateOptions::default(), &self.model);
        (state.pairs, state.capacity) = (each_once("--state", &self.state)?, self.capacity);
        if !EngineFile::is_engine(path) {
            return Decoder::new(self.functions.load(path)?, device, &self.options()?, &state);
        }
        let file = EngineFile::open(path)?.within(self.memory_limit)?;
        check_agreement(&self.options()?, &file.options()?)?;
        self.functions.note_unused(path);
        Decoder::from_file(&file, device, &state).with_context(|| format!("cannot load {}", path.display()))
    }

    fn prompt_ids(&self, tokenizer: Option<&Tokenizer>) -> Result<Vec<Vec<i64>>> {
        let Some(tokenizer) = tokenizer else { return Ok(Vec::new()) };
        let ids = |text: &String| {
            let ids = tokenizer.encode(text)?;
            ensure!(!ids.is_empty(), WrongUsage(format!("the prompt `{}` has no tokens", printable(text))));
            Ok(ids.into_iter().map(i64::from).collect())
        };
        self.prompts.iter().map(ids).collect()
    }

    /// Runs the encoder at `path` once, and returns the decoder's inputs.
    fn encode(&self, path: &Path, prompts: &[Vec<i64>], decoder: &Decoder) -> Result<Feed> {
        let (model, mut asked) = (self.functions.load(path)?, Options::default());
        let options = &mut asked.engine;
        options.inputs = match (&self.inputs, &self.preprocess) {
            (Some(files), Some(recipe)) => read_images(files, recipe, &model.graph)?,
            (Some(files), None) => read_inputs(files, &model.graph.inputs)?,
            (None, _) => model.graph.inputs.iter().map(|input| padded(input, prompts)).collect(),
        };
        (options.precision, options.skips_tuning) = (self.precision, true);
        // This pins what would overflow FP16 on these inputs.
        let Built { engine: encoder, notes, .. } =
            build(model, decoder.device(), &asked).with_context(|| format!("in {}", path.display()))?;
        notes.iter().for_each(console::relay);
        let options = asked.engine;
        let (mut context, started) = (encoder.context()?, Instant::now());
        let (_, hidden) = context.run(&options.inputs)?.swap_remove(0);
        let ms = 1e3 * started.elapsed().as_secs_f64();
        note(format!("the encoder took {ms:.1} ms, untuned; the time to the first token leaves that out"));

        let mut inputs =
            decoder.inputs_for(&vec![&self.start; hidden.shape().first().copied().unwrap_or(1)])?;
        let of_encoder = |wanted: &ValueInfo| {
            let own = options.inputs.iter().find(|(name, _)| wanted.name == format!("encoder_{name}"));
            let is_hidden = wanted.dtype == Some(hidden.dtype());
            Some((
                wanted.name.clone(),
                own.map(|(_, tensor)| tensor).or(is_hidden.then_some(&hidden))?.clone(),
            ))
        };
        let lacking =
            decoder.inputs().into_iter().filter(|wanted| inputs.iter().all(|(name, _)| *name != wanted.name));
        inputs.extend(lacking.filter_map(of_encoder).collect_vec());
        Ok(inputs)
    }
}

/// An encoder's ids or their mask, padded at the end.
fn padded(input: &ValueInfo, prompts: &[Vec<i64>]) -> (String, Tensor) {
    let width = prompts.iter().map(Vec::len).max().unwrap_or(0);
    let element = |position: usize| match prompts[position / width].get(position % width) {
        Some(_) if input.name.contains("mask") => 1.into(),
        id => id.copied().unwrap_or(0).into(),
    };
    (input.name.clone(), Tensor::from_fn(input.dtype.unwrap_or(DType::I64), [prompts.len(), width], element))
}

/// Shows the new tokens as text or as ids: those of one sequence as they come, and several at the end.
struct Transcript<'a> {
    tokenizer: Option<Tokenizer>,
    stop: &'a [i64],
    /// Nothing is shown where a file goes to standard output.
    is_silent: bool,
    sequences: Vec<Vec<u32>>,
    /// The tokens of a lone sequence that are shown, and the first of those that give the next ones their context.
    shown: usize,
    context: usize,
}

impl<'a> Transcript<'a> {
    fn new(tokenizer: Option<Tokenizer>, stop: &'a [i64], is_silent: bool) -> Self {
        Self { tokenizer, stop, is_silent, sequences: Vec::new(), shown: 0, context: 0 }
    }

    fn push(&mut self, ids: &[i64]) {
        self.sequences.resize(ids.len(), Vec::new());
        for (sequence, id) in self.sequences.iter_mut().zip(ids).filter(|(_, id)| !self.stop.contains(id)) {
            sequence.push(*id as u32);
        }
        // A character may take several tokens, and a failure shows again at the end.
        if let Some(Ok(text)) = (ids.len() == 1 && !self.is_silent).then(|| self.unshown(&self.sequences[0]))
            && !text.ends_with(char::REPLACEMENT_CHARACTER)
        {
            console::clear_progress();
            let mut output = std::io::stdout().lock();
            _ = output.write_all(text.as_bytes()).and_then(|()| output.flush());
            (self.context, self.shown) = (self.shown, self.sequences[0].len());
        }
    }

    fn finish(self) -> Result<()> {
        let mut sequences = self.sequences.iter().filter(|_| !self.is_silent);
        sequences.try_for_each(|ids| console::print(self.unshown(ids)?))
    }

    fn unshown(&self, ids: &[u32]) -> Result<String> {
        let text = |ids: &[u32]| match &self.tokenizer {
            Some(tokenizer) => tokenizer.decode(ids),
            None => Ok(ids.iter().join(" ")),
        };
        let (before, all) = (text(&ids[self.context..self.shown])?, text(&ids[self.context..])?);
        let new = all.strip_prefix(&before).unwrap_or(&all);
        Ok(new.split('\n').map(printable).join("\n"))
    }
}

//! `truexec verify`: an engine's outputs beside FP32 on the CPU, or beside the user's own.

use crate::Status;
use crate::console::{WrongUsage, note, print};
use crate::measure::{prepare, sizes_to_run};
use crate::open::ModelArgs;
use crate::results::{check_targets, write};
use anyhow::{Context, Result, ensure};
use clap::Args;
use itertools::Itertools;
use std::path::PathBuf;
use truexec_bench::{Deviation, Verification, usual_error, verify};
use truexec_build::{PrecisionChoice, data_reader};
use truexec_engine::{BuildOptions, Device, Engine, EngineFile, Model, Precision, Tensor};
use truexec_report::{printable, to_json};

const INVENTS_NONE: &str = "--expected needs all the inputs that gave those outputs";

type Tensors = Vec<(String, Tensor)>;

#[derive(Args)]
pub struct Arguments {
    /// An ONNX file or an engine
    model: PathBuf,
    /// The inputs [default: generated, and valid for the model]
    #[arg(long, value_name = "DATA")]
    inputs: Option<String>,
    /// The right outputs for --inputs [default: those of the model in FP32 on the CPU]
    #[arg(long, value_name = "DATA", conflicts_with = "reference")]
    expected: Option<String>,
    /// The model whose outputs in FP32 are right, such as the float one that MODEL was quantized from
    #[arg(long, value_name = "ONNX")]
    reference: Option<PathBuf>,
    /// Write the result as JSON. - is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    #[command(flatten)]
    build: ModelArgs,
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    let Arguments { model: path, inputs, expected, reference, json, build } = arguments;
    let models = [path.as_path(), reference.as_ref().unwrap_or(path)];
    check_targets(json.as_deref(), &build.sources(&models, &[inputs, expected]))?;
    let budget = build.max_error.filter(|_| build.precision == Some(PrecisionChoice::Best));
    let needs_all_inputs = expected.as_ref().map(|_| INVENTS_NONE);
    let opened =
        ModelArgs { max_error: budget, needs_all_inputs, ..build.clone() }.open(path, inputs.as_deref())?;
    let (engine, given) = (opened.engine.clone(), opened.inputs.len());
    ensure!(
        expected.is_none() || given == engine.inputs().len(),
        WrongUsage(format!("{INVENTS_NONE}; name them with --inputs"))
    );
    let wanted = sizes_to_run(&opened, &build.sizes)?;
    let bench = prepare(path, opened, wanted)?;
    if given < engine.inputs().len() {
        note("inputs were generated; errors on real data, which --inputs gives, may differ");
    }

    let (right, source) = match expected {
        Some(source) => (read_expected(source, &engine, bench.outputs())?, source.clone()),
        None => {
            let (model, source) = reference_model(arguments, &engine)?;
            (outputs_in_fp32(model, bench.inputs())?, format!("{} in FP32 on the CPU", source.display()))
        }
    };
    for (name, _) in bench.outputs().iter().filter(|(name, _)| right.iter().all(|(known, _)| known != name)) {
        note(format!("`{name}` has no reference, and is not checked"));
    }
    let max_error = build.max_error.unwrap_or_else(|| usual_error(engine.summary()));
    let verification = verify(&mut engine.context()?, bench.inputs(), &right, max_error)?;

    if json.as_deref().is_none_or(|json| json != "-") {
        print(text(&verification, &engine, &source))?;
    }
    if let Some(json) = json {
        let mut document = serde_json::to_value(&verification)?;
        (document["schema"], document["reference"]) = (1.into(), source.into());
        document["synthetic_scales"] = engine.summary().synthetic_scales.into();
        write(json, &to_json(&document)?)?;
    }
    Ok(if verification.passed { Status::Done } else { Status::CheckFailed })
}

fn read_expected(source: &str, engine: &Engine, outputs: &[(String, Tensor)]) -> Result<Tensors> {
    let shapes = outputs.iter().map(|(name, tensor)| (name, tensor.shape())).collect();
    let mut declared = engine.outputs().to_vec();
    declared.iter_mut().zip(outputs).for_each(|(output, (_, tensor))| output.dtype = Some(tensor.dtype()));
    let data = data_reader(&declared, &shapes).keeping_types().read(source)?;
    data.notes.iter().for_each(note);
    Ok(data.tensors)
}

/// The model that defines the right outputs, and its file.
fn reference_model(arguments: &Arguments, engine: &Engine) -> Result<(Model, PathBuf)> {
    let path = arguments.reference.as_ref().unwrap_or(&arguments.model);
    if arguments.reference.is_some() || !EngineFile::is_engine(path) {
        ensure!(!EngineFile::is_engine(path), WrongUsage("--reference needs an ONNX file".into()));
        return Ok((arguments.build.functions.load(path)?, path.clone()));
    }
    if let Some(model) = engine.model() {
        return Ok((model.clone(), path.clone()));
    }
    let file = EngineFile::open(path)?;
    let (origin, functions) = (file.origin(), file.model()?.functions);
    let mut source = origin.source.clone().and_then(|source| Some((Model::load(&source).ok()?, source)));
    // They may have come from files of their own.
    source.iter_mut().for_each(|(model, _)| model.functions.clone_from(&functions));
    source.filter(|(model, _)| origin.is_of(model).unwrap_or(false)).context(
        "the engine holds its weights only in a narrower type, and the very model that it was built from is \
         not where it was; give the float model with --reference, or the right outputs with --expected",
    )
}

fn outputs_in_fp32(model: Model, inputs: &[(String, Tensor)]) -> Result<Tensors> {
    let mut options = BuildOptions::default();
    (options.precision, options.inputs) = (Some(Precision::Fp32), inputs.into());
    let run = || Engine::build(model, &Device::cpu(), &options)?.context()?.run(inputs);
    run().context("cannot run the reference")
}

fn text(verification: &Verification, engine: &Engine, source: &str) -> String {
    let Verification { outputs, faults, culprit, max_error, .. } = verification;
    let width = outputs.iter().map(|output| output.name.chars().count()).fold("output".len(), usize::max);
    let mut lines = vec![
        format!("Outputs on {}, beside {source}", engine.device()),
        format!(
            "  {:width$}      error      max difference     cosine   top-1  not finite  worst channel",
            "output"
        ),
    ];
    lines.extend(outputs.iter().map(|output| row(output, width)));
    if engine.summary().synthetic_scales {
        lines.push("The 8-bit scales are made up: the engine is good for timing only.".into());
    }
    lines.extend(faults.iter().map(|fault| format!("FAILED: {fault}.")));
    lines.push(match culprit {
        _ if faults.is_empty() => format!("PASSED: every output is within a relative error of {max_error}."),
        Some(culprit) => format!(
            "The first kernel to go wrong is {} ({}), for {}: {}.",
            culprit.kernel,
            culprit.tactic,
            culprit.nodes.iter().map(|node| format!("`{node}`")).join(", "),
            culprit.fault
        ),
        None => "Each kernel is right on its own inputs, so the cause is the precision, the scales or the \
                 reference. `--precision best` finds the layers that need more bits."
            .into(),
    });
    lines.iter().map(|line| printable(line)).join("\n")
}

fn row(output: &Deviation, width: usize) -> String {
    let Deviation { name, relative_error, largest_difference, cosine, not_finite, .. } = output;
    let top1 = output.top1_agreement.map_or("-".into(), |share| format!("{:.1}%", 100.0 * share));
    let channel = output.channels.as_ref().map_or("-".into(), |channels| {
        format!("{:.2e} at {} of axis {}", channels.worst_error, channels.worst, channels.axis)
    });
    format!(
        "  {name:width$}  {relative_error:>9.2e}  {largest_difference:>18.2e}  {cosine:>9.6}  {top1:>6}  {not_finite:>10}  {channel}"
    )
}

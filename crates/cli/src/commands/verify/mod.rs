//! `truexec verify`: an engine's outputs beside FP32 on the CPU, or beside the user's own.

mod cause;
mod page;
mod reference;

use crate::Status;
use crate::console::{WrongUsage, note, print};
use crate::gates::error_of_rounded_weights;
use crate::measure::{prepare, sizes_to_run};
use crate::open::ModelArgs;
use crate::results::{check_targets, write};
use anyhow::{Context, Result, ensure};
use cause::{Cause, Difference, Suspect};
use clap::Args;
use reference::{Expected, Reference};
use serde::Serialize;
use std::path::PathBuf;
use truexec_bench::{Verification, Verifier, usual_error};
use truexec_engine::{Engine, EngineFile, Model};
use truexec_quant::Batch;
use truexec_report::to_json;

const INVENTS_NONE: &str = "--expected needs all the inputs that gave those outputs";

#[derive(Args)]
pub struct Arguments {
    /// An ONNX file or an engine
    model: PathBuf,
    /// The inputs, or a data set [default: generated, and valid for the model]
    #[arg(long, value_name = "DATA")]
    inputs: Option<String>,
    /// The right outputs for --inputs, and any inner tensors; for a data set, a folder of files of the same names [default: those of the model in FP32 on the CPU]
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

/// All that the command found out.
#[derive(Serialize)]
struct Outcome {
    schema: u32,
    reference: String,
    synthetic_scales: bool,
    #[serde(flatten)]
    verification: Verification,
    /// After an error that is too large and is no kernel's fault.
    cause: Option<Cause>,
    /// The first of the expected inner tensors that is not as expected.
    first_difference: Option<Difference>,
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    let Arguments { model: path, inputs, expected, reference, json, build } = arguments;
    let models = [path.as_path(), reference.as_ref().unwrap_or(path)];
    check_targets(json.as_deref(), &build.sources(&models, &[inputs, expected]))?;
    let (gates, needs_all_inputs) = (build.gates.gates()?, expected.as_ref().map(|_| INVENTS_NONE));
    let mut opened = ModelArgs { needs_all_inputs, cuts_stacks: true, ..build.leaving_gates() }
        .open(path, inputs.as_deref())?;
    let (engine, data, are_given) =
        (opened.engine.clone(), opened.data.take(), opened.inputs.len() == opened.engine.inputs().len());
    ensure!(expected.is_none() || are_given, WrongUsage(format!("{INVENTS_NONE}; name them with --inputs")));
    ensure!(
        gates.labels.is_none() || are_given,
        WrongUsage("--labels needs the samples that they are of; name them with --inputs".into())
    );
    let wanted = sizes_to_run(&opened, &build.sizes)?;
    let bench = prepare(path, opened, wanted)?;
    if !are_given {
        note("inputs were generated; errors on real data, which --inputs gives, may differ");
    }

    let (runner, mut usual) = (reference::in_fp32(), usual_error(engine.summary()));
    let (mut right, source) = match expected {
        Some(source) => {
            (Reference::Expected(Expected::new(source, inputs.as_deref(), &bench).into()), source.clone())
        }
        None => {
            let (model, source) = reference_model(arguments, &engine)?;
            if reference.is_some() {
                usual = error_of_rounded_weights([engine.graph(), &model.graph]).unwrap_or(usual);
            }
            (Reference::of_model(&runner, model)?, format!("{} in FP32 on the CPU", source.display()))
        }
    };
    let (max_error, mut context) = (build.gates.max_error.unwrap_or(usual), engine.context()?);
    let mut verifier = Verifier::new(&mut context, max_error, &gates);
    let mut check = |batch: Batch| {
        let mut references = right.outputs(&batch)?;
        engine.zero_masked_tokens(&batch.feed, &mut references)?;
        verifier.add(&batch, &references)
    };
    match &data {
        Some(data) => data.for_each(&engine, check)?,
        None => check(Batch::whole(bench.inputs().into()))?,
    }
    let (batch, references) = verifier.worst().context("there are no samples")?;
    let mut verification = verifier.finish()?;
    for output in
        engine.outputs().iter().filter(|own| verification.outputs.iter().all(|known| known.name != own.name))
    {
        note(format!("`{}` has no reference, and is not checked", output.name));
    }

    let suspect = Suspect { arguments, engine: &engine, batch, references, max_error };
    let has_large_error = verification.outputs.iter().any(|output| output.fault(max_error).is_some());
    let cause = has_large_error.then(|| suspect.cause());
    // Where FP32 fails too, a scale that fits badly is beside the point.
    let are_finite = verification.outputs.iter().all(|output| output.not_finite == 0);
    verification.culprit.take_if(|_| cause == Some(Cause::Reference) && are_finite && suspect.is_quantized());
    let outcome = Outcome {
        schema: 1,
        reference: source,
        synthetic_scales: engine.summary().synthetic_scales,
        cause: cause.filter(|_| verification.culprit.is_none()),
        first_difference: suspect.first_difference()?,
        verification,
    };
    if json.as_deref().is_none_or(|json| json != "-") {
        print(page::text(&outcome, &engine))?;
    }
    json.iter().try_for_each(|json| write(json, &to_json(&outcome)?))?;
    Ok(if outcome.verification.passed { Status::Done } else { Status::CheckFailed })
}

/// The model that defines the right outputs, and its file.
fn reference_model(arguments: &Arguments, engine: &Engine) -> Result<(Model, PathBuf)> {
    let Some(path) = &arguments.reference else { return own_model(arguments, engine) };
    ensure!(!EngineFile::is_engine(path), WrongUsage("--reference needs an ONNX file".into()));
    Ok((arguments.build.functions.load(path)?, path.clone()))
}

/// The model that the engine was built from, and its file.
fn own_model(arguments: &Arguments, engine: &Engine) -> Result<(Model, PathBuf)> {
    let path = &arguments.model;
    if !EngineFile::is_engine(path) {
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

//! `truexec run`: one inference or a data set, from files to a file.

use crate::Status;
use crate::console::{WrongUsage, note, print};
use crate::data::Fitted;
use crate::open::{ModelArgs, Opened};
use crate::results::check_output;
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use itertools::Itertools;
use std::path::{Path, PathBuf};
use truexec_engine::{Engine, ValueInfo};
use truexec_quant::{Feed, slice_of};
use truexec_report::printable;
use truexec_tensor::{Tensor, fold_names, write_npy, write_npz};

const INVENTS_NONE: &str = "`truexec bench` can invent inputs";

#[derive(Args)]
pub struct Arguments {
    /// An ONNX file or an engine
    model: PathBuf,
    /// An .npz file, a folder of NAME.npy files, a lone file for a lone input, name:FILE,..., or a data set
    #[arg(long, value_name = "DATA")]
    inputs: Option<String>,
    /// The .npz file to write, with an array named after each output; or an .npy file for a lone output
    #[arg(long, value_name = "OUT.npz")]
    outputs: Option<PathBuf>,
    #[command(flatten)]
    build: ModelArgs,
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    if let Some(path) = &arguments.outputs {
        check_output(path, &arguments.build.sources(&[&arguments.model], &[&arguments.inputs]))?;
    }
    let build = ModelArgs { needs_all_inputs: Some(INVENTS_NONE), ..arguments.build.clone() };
    let Opened { engine, inputs, data, .. } = build.open(&arguments.model, arguments.inputs.as_deref())?;
    // An engine may lack some: those that were bound when it was built.
    let lacks_inputs = arguments.inputs.is_none() && !engine.inputs().is_empty();
    ensure!(!lacks_inputs, WrongUsage(format!("give the model's inputs with --inputs; {INVENTS_NONE}")));
    super::build::note_missing_scales(engine.summary());
    let outputs = match data {
        Some(data) => run_all(&engine, &data)?,
        None => engine.context()?.run(&inputs)?,
    };
    if let Some(path) = &arguments.outputs {
        save(path, &outputs)?;
    }
    for family in fold_names(outputs.iter().map(|(name, tensor)| (name, format!("{tensor:?}")))) {
        print(format!("{}: {}", printable(&family.to_string()), family.detail))?;
    }
    let faults = truexec_bench::non_finite_values(&outputs);
    if !faults.is_empty() {
        note(format!("{faults}; `truexec verify` finds where they arise"));
    }
    Ok(Status::Done)
}

/// The outputs of all samples, in their order along the first axis.
fn run_all(engine: &Engine, data: &Fitted) -> Result<Feed> {
    let (mut context, mut samples) = (engine.context()?, Vec::new());
    data.for_each(engine, |batch| {
        let outputs = context.run(&batch.feed)?;
        for (position, sample) in batch.samples.iter().enumerate() {
            let own = |(name, tensor): &(String, Tensor)| match slice_of(tensor, position, batch.size) {
                None if batch.size == 1 => tensor.reshape([&[1], tensor.shape()].concat()),
                own => own.with_context(|| {
                    format!("the first axis of `{name}` is not the batch; use a batch of 1")
                }),
            };
            samples.push((sample.index, outputs.iter().map(own).collect::<Result<Vec<_>>>()?));
        }
        Ok(())
    })?;
    samples.sort_by_key(|(index, _)| *index);
    let stack = |(position, output): (usize, &ValueInfo)| {
        let each = samples.iter().map(|(_, outputs)| &outputs[position]).collect_vec();
        Ok((output.name.clone(), stacked(&output.name, &each)?))
    };
    engine.outputs().iter().enumerate().map(stack).collect()
}

/// Tensors whose first size is one, joined along that axis. Smaller ones are padded with zeros.
fn stacked(name: &str, each: &[&Tensor]) -> Result<Tensor> {
    let (dtype, rank) = (each[0].dtype(), each.iter().map(|tensor| tensor.shape().len()).max().unwrap_or(1));
    let shapes = each
        .iter()
        .map(|tensor| [&vec![1; rank - tensor.shape().len()], tensor.shape()].concat())
        .collect_vec();
    let mut shape = (0..rank).map(|axis| shapes.iter().map(|own| own[axis]).max().unwrap_or(0)).collect_vec();
    if !shapes.iter().all_equal() {
        note(format!("the samples' `{name}` differ in shape, so the smaller ones are padded with zeros"));
    }
    let mut bytes = vec![0; each.len() * shape.iter().product::<usize>() * dtype.size()];
    for (sample, (tensor, own)) in
        each.iter().zip(&shapes).enumerate().filter(|(_, (tensor, _))| !tensor.is_empty())
    {
        let rows = own[..rank - 1].iter().map(|&size| 0..size).multi_cartesian_product();
        for (place, row) in rows.zip(tensor.bytes().chunks(own[rank - 1] * dtype.size())) {
            let before = place.iter().zip(&shape).fold(sample, |before, (at, size)| before * size + at);
            bytes[before * shape[rank - 1] * dtype.size()..][..row.len()].copy_from_slice(row);
        }
    }
    shape[0] = each.len();
    Tensor::from_bytes(dtype, shape, bytes)
}

fn save(path: &Path, outputs: &[(String, Tensor)]) -> Result<()> {
    match (path.extension().is_some_and(|end| end.eq_ignore_ascii_case("npy")), outputs) {
        (false, _) => write_npz(path, outputs.iter().map(|(name, tensor)| (name.as_str(), tensor))),
        (true, [(_, tensor)]) => write_npy(path, tensor),
        (true, _) => bail!(WrongUsage(format!(
            "an .npy file holds one array, and the model has {} outputs; name an .npz file",
            outputs.len()
        ))),
    }
}

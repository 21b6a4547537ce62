//! Calibrating and quantizing a model.

use crate::dlpack::Borrowed;
use crate::engine::on_host;
use crate::without_lock;
use anyhow::{Result, bail, ensure};
use pyo3::prelude::*;
use pyo3::types::PyIterator;
use std::path::PathBuf;
use truexec_bench::Untuned;
use truexec_engine::{Device, Model, Precision};
use truexec_quant::{Calibration, Feed, Format, Options, Samples};
use truexec_tensor::names_file;

#[derive(FromPyObject)]
pub enum Data {
    /// As `--calib` takes it.
    Files(String),
    /// All samples of each input.
    Arrays(Vec<Borrowed>),
    /// Gives the inputs of one inference at a time.
    Feeds(Py<PyIterator>),
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Request {
    data: Data,
    precision: String,
    device: String,
    calibrator: Option<String>,
    include: Vec<String>,
    exclude: Vec<String>,
}

/// Each layer's name, with the reason if it stays in float; and the notes.
type Outcome = (Vec<(String, Option<&'static str>)>, Vec<String>);

fn next_feed(feeds: &Py<PyIterator>) -> Option<Result<Feed>> {
    let borrowed = Python::attach(|py| {
        Some(feeds.bind(py).clone().next()?.and_then(|feed| feed.extract::<Vec<Borrowed>>()))
    })?;
    Some(borrowed.map_err(anyhow::Error::from).and_then(|borrowed| on_host(&borrowed)))
}

#[pyfunction]
pub fn quantize(py: Python, source: PathBuf, target: PathBuf, request: Request) -> PyResult<Outcome> {
    let quantize = || {
        let mut options = Options::new(match request.precision.parse()? {
            Precision::Int8 => Format::Int8,
            Precision::Fp8 => Format::Fp8,
            other => bail!("quantize writes int8 or fp8; {other} needs only build()"),
        });
        options.calibrator = request.calibrator.as_deref().map(str::parse).transpose()?;
        (options.include, options.exclude) = (request.include, request.exclude);
        let (model, runner) = (Model::load(&source)?, Untuned::new(&Device::open(request.device.parse()?)?));
        ensure!(
            !model.files().iter().any(|file| names_file(file.path(), &target)),
            "the output would replace the float model"
        );
        ensure!(
            !matches!(&request.data, Data::Files(files) if names_file(files.as_ref(), &target)),
            "the output would replace the samples"
        );
        truexec_tensor::check_writable(&target)?;
        let measure = |mut samples: Samples| {
            anyhow::Ok((Calibration::measure(&model, &mut samples, &runner)?, samples.notes()))
        };
        let (calibration, notes) = match &request.data {
            Data::Files(files) => measure(Samples::open(&model, files)?)?,
            Data::Arrays(arrays) => measure(Samples::from_arrays(&model, &on_host(arrays)?)?)?,
            Data::Feeds(feeds) => {
                (Calibration::measure(&model, std::iter::from_fn(|| next_feed(feeds)), &runner)?, Vec::new())
            }
        };
        let quantized = calibration.quantize(&options)?;
        quantized.model.save(target)?;
        let layers = quantized.layers.into_iter().map(|layer| (layer.name, layer.float_because));
        Ok((layers.collect(), [notes, quantized.notes].concat()))
    };
    without_lock(py, quantize)
}

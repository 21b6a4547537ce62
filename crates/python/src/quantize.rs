//! Calibrating and quantizing a model.

use crate::options::Settings;
use crate::without_lock;
use anyhow::Context;
use pyo3::prelude::*;
use std::path::PathBuf;
use truexec_build::{Calibrated, PackedModel, Sources, calibrate, format_of, pack_weights};
use truexec_engine::{Device, Model};
use truexec_error::ErrorKind;

/// Each layer's name, with the reason if it stays in float; and the notes.
type Outcome = (Vec<(String, Option<&'static str>)>, Vec<String>);

#[pyfunction]
pub fn quantize(
    py: Python,
    source: PathBuf,
    target: PathBuf,
    device: &str,
    settings: Settings,
    int4_block_size: Option<usize>,
) -> PyResult<Outcome> {
    without_lock(py, || {
        let mut options = settings.options()?;
        if int4_block_size.is_none() {
            options.quantization.format =
                options.engine.precision.and_then(format_of).with_context(|| {
                    ErrorKind::BadOption
                        .error("quantize writes int8 or fp8, or int4; other precisions need only build()")
                })?;
        }
        options.check()?;
        let model = Model::load(&source)?.with_functions(&options.functions)?;
        Sources::of_build(&source, &options)
            .check(&target)
            .context("the output would replace the samples or the float model")?;
        truexec_tensor::check_writable(&target)?;

        let device = Device::open(device.parse()?)?;
        if int4_block_size.is_some() {
            let PackedModel { packed, notes, .. } = pack_weights(&model, &device, &options, int4_block_size)?;
            packed.model.save(target)?;
            return Ok((
                packed.layers.into_iter().map(|layer| (layer.name, layer.float_because)).collect(),
                notes,
            ));
        }
        let Calibrated { calibration, notes, .. } = calibrate(&model, &device, &options)?;
        let quantized = calibration.quantize(&options.quantization)?;
        quantized.model.save(target)?;
        let layers = quantized.layers.into_iter().map(|layer| (layer.name, layer.float_because));
        Ok((layers.collect(), [notes, quantized.notes].concat()))
    })
}

//! Gives a float model 4-bit weights, for `quantize`.

use crate::build::settle_from_samples;
use crate::{Options, Untuned};
use anyhow::{Result, ensure};
use truexec_engine::{Device, Dim, Model, Settled};
use truexec_error::{ErrorKind, Opt};
use truexec_quant::{BlockOptions, Importance, Packed, Smoothing};

/// A model with 4-bit weights, and how it was made.
pub struct PackedModel {
    /// The model and its layers.
    pub packed: Packed,
    /// The samples that it was fitted to, in words.
    pub origin: Option<String>,
    /// What the user should be told about them.
    pub notes: Vec<String>,
}

/// Packs the weights of `model` in blocks, by default of 32. Any samples of `options` tell which weights matter.
pub fn pack_weights(
    model: &Model,
    device: &Device,
    options: &Options,
    block_size: Option<usize>,
) -> Result<PackedModel> {
    let truexec_quant::Options { include, exclude, calibrator, smoothing, .. } = options.quantization.clone();
    ensure!(
        options.calib.is_some() == options.samples().is_some()
            && calibrator.is_none()
            && !matches!(smoothing, Smoothing::Strength(_)),
        ErrorKind::BadOption
            .error("int4 quantizes only weights, so it has no use for the ranges of activations")
            .remedy(
                "give {} samples or nothing, and leave out {}, {} and {}",
                [Opt::Calib, Opt::Calibrator, Opt::Smoothing, Opt::SyntheticScales]
            )
    );
    let (mut blocks, mut options) = (BlockOptions::default(), options.clone());
    (blocks.block_size, blocks.include, blocks.exclude) =
        (block_size.unwrap_or(blocks.block_size), include, exclude);
    let (mut importance, mut origin, mut notes) = (Importance::default(), None, Vec::new());
    if let Some(calib) = options.samples() {
        let mut pass = calib.pass(model)?;
        let feeds = (1..).zip(pass.by_ref()).map(|(number, feed)| {
            device.announce(&format!("Calibrating, inference {number}"));
            feed
        });
        importance = Importance::measure(model, feeds, &Untuned::new(device))?;
        (origin, notes) = (Some(pass.describe()), pass.notes());
    }
    device.announce("Packing weights");
    settle_from_samples(model, &mut options)?;
    let pack = |settled: Settled| truexec_quant::pack(model, &settled.shapes.0, &importance, &blocks);
    // Sizes serve only to find the layers, so the user is asked for them only if the model refuses a guess.
    let packed = match options.engine.settle_shapes(model) {
        Ok(settled) => pack(settled),
        Err(error) => {
            let dims = model.graph.inputs.iter().flat_map(|input| input.shape.iter().flatten());
            let named = dims.filter(|dim| matches!(dim, Dim::Named(_)));
            options.engine.dims = named.map(|dim| (dim.to_string(), 2)).collect();
            options.engine.settle_shapes(model).and_then(pack).map_err(|_| error)
        }
    };
    Ok(PackedModel { packed: packed?, origin, notes })
}

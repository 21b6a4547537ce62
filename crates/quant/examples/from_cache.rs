//! Turns a float model and TensorRT's calibration cache into a Q/DQ model.
//!
//! `cargo run -p truexec-quant --example from_cache -- model.onnx calibration.cache quantized.onnx`

use anyhow::{Result, bail};
use truexec_onnx::Model;
use truexec_quant::{Cache, Calibration, Options};

fn main() -> Result<()> {
    let [model, cache, output] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        bail!("give a model with fixed shapes, its calibration cache, and the file to write");
    };
    let calibration =
        Calibration::from_cache(&Model::load(model)?, &Default::default(), &Cache::load(cache)?)?;
    let quantized = calibration.quantize(&Options::default())?;
    for layer in &quantized.layers {
        println!("{}: {}", layer.name, layer.float_because.unwrap_or("int8"));
    }
    quantized.model.save(output)
}

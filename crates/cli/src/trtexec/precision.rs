//! The precision flags. trtexec's only permit a type; here the narrowest one given is what runs.

use super::line::Line;
use super::log::{info, warn};
use super::values;
use anyhow::{Result, ensure};
use truexec_engine::{BuildOptions, DType, Device, Model, Precision};

/// The flags that ask for each precision, the narrowest first.
const FLAGS: [(&str, Precision); 5] = [
    ("fp8", Precision::Fp8),
    ("int8", Precision::Int8),
    ("best", Precision::Int8),
    ("fp16", Precision::Fp16),
    ("bf16", Precision::Bf16),
];

pub fn apply(line: &Line, device: &Device, model: &mut Model, options: &mut BuildOptions) -> Result<()> {
    ensure!(!(line.has("fp8") && line.has("int8")), "--fp8 and --int8 contradict each other; leave one out");
    let mut asked = FLAGS.into_iter().find(|(flag, _)| line.has(flag));
    if let Some((flag, _)) = asked.take_if(|_| line.has("stronglyTyped")) {
        ensure!(!line.has("best"), "--best and --stronglyTyped contradict each other; leave one out");
        warn(format!("--{flag} has no effect here: --stronglyTyped keeps the model's own types."));
    }
    let has_scales =
        model.graph.nodes.iter().any(|node| node.is("QuantizeLinear") || node.is("DequantizeLinear"));
    let takes_tf32 = !line.has("noTF32") && device.summary().index.is_some() && !has_scales && is_fp32(model);
    options.precision = asked.map(|(_, precision)| precision).or(takes_tf32.then_some(Precision::Tf32));
    info(format!(
        "Precision: {}",
        options.precision.map_or("the model's own types".into(), |precision| precision.name().to_uppercase())
    ))?;

    for (node, name) in line.text("layerPrecisions").map(values::pairs).transpose()?.unwrap_or_default() {
        match name {
            "int32" | "int64" | "bool" => warn(format!(
                "Pinning `{node}` to {name} has no effect here: integers keep the model's types."
            )),
            _ => _ = options.pins.insert(node.into(), name.parse()?),
        }
    }
    if line.has("calib") && (has_scales || options.precision != Some(Precision::Int8)) {
        warn("--calib has no effect here: it is for --int8, on a model without Q/DQ nodes.");
    }
    Ok(())
}

/// Whether the model leaves the choice of a narrower type to us.
fn is_fp32(model: &Model) -> bool {
    let weights = model.graph.initializers.values().map(|weight| weight.dtype());
    let inputs = model.graph.inputs.iter().filter_map(|input| input.dtype);
    let casts = model
        .graph
        .nodes
        .iter()
        .filter(|node| node.is("Cast"))
        .filter_map(|node| truexec_onnx::dtype_from_code(node.int("to")?));
    !weights.chain(inputs).chain(casts).any(|dtype| matches!(dtype, DType::F16 | DType::Bf16))
}

//! The precision flags. trtexec's only permit a type; here the narrowest one given is what runs.

use super::line::Line;
use super::log::warn;
use super::values;
use anyhow::{Result, ensure};
use truexec_build::{Calib, Options};
use truexec_engine::{Model, Precision};

/// The flags that ask for each precision, the narrowest first.
const FLAGS: [(&str, Precision); 5] = [
    ("fp8", Precision::Fp8),
    ("int8", Precision::Int8),
    ("best", Precision::Int8),
    ("fp16", Precision::Fp16),
    ("bf16", Precision::Bf16),
];

/// Sets the precision, the pins and the source of 8-bit scales.
pub fn set_in(options: &mut Options, line: &Line, model: &Model) -> Result<()> {
    ensure!(!(line.has("fp8") && line.has("int8")), "--fp8 and --int8 contradict each other; leave one out");
    let mut asked = FLAGS.into_iter().find(|(flag, _)| line.has(flag));
    if let Some((flag, _)) = asked.take_if(|_| line.has("stronglyTyped")) {
        ensure!(!line.has("best"), "--best and --stronglyTyped contradict each other; leave one out");
        warn(format!("--{flag} has no effect here: --stronglyTyped keeps the model's own types."));
    }
    options.engine.precision = asked.map(|(_, precision)| precision);
    options.defaults_to_tf32 = !line.has("noTF32");

    for (node, name) in line.text("layerPrecisions").map(values::pairs).transpose()?.unwrap_or_default() {
        let reason = match name {
            "int32" | "int64" | "bool" => "integers keep the model's types",
            "int8" | "fp8" => "a layer runs in 8 bits wherever it has scales",
            _ => {
                options.engine.pins.insert(node.into(), name.parse()?);
                continue;
            }
        };
        warn(format!("Pinning `{node}` to {name} has no effect here: {reason}."));
    }

    // People use `--int8` alone for timing. So the scales are then invented, and a model that takes none still runs.
    let needs_scales = options.engine.precision.is_some_and(Precision::is_quantized) && !model.is_quantized();
    let mut path = line.path("calib");
    // Scripts pass the same flags in every precision, and name a cache that INT8 has yet to write.
    if let Some(unused) = path
        .take_if(|path| !needs_scales && !path.metadata().is_ok_and(|file| file.is_dir() || file.len() > 0))
    {
        warn(format!(
            "--calib has no effect here: {} holds nothing, and no scales are needed.",
            unused.display()
        ));
    }
    let files = path.map(|path| Calib::Files(path.display().to_string()));
    options.engine.allows_missing_scales = files.is_none();
    options.calib = files.or(needs_scales.then_some(Calib::Synthetic));
    Ok(())
}

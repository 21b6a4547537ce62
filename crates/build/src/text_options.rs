//! Options as text, under the names that `truexec build` has for them.

use crate::{Calib, Options};
use anyhow::{Context, Result, anyhow, bail};
use std::fmt::Display;
use std::str::FromStr;
use truexec_cuda::Architecture;
use truexec_error::{ErrorKind, OrKind};

impl Options {
    /// Sets one option of `truexec build`, such as `precision` or `max_shapes`, from the text that it takes.
    ///
    /// A switch takes `true` or `false`. `dims`, `pins`, `prepare`, `functions`, `include` and `exclude` add
    /// to what they hold.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let outcome = self.parse_into(&name.replace('-', "_"), value);
        outcome.with_context(|| format!("cannot set {name} to `{value}`")).or_kind(ErrorKind::BadOption)
    }

    fn parse_into(&mut self, name: &str, value: &str) -> Result<()> {
        let Self { engine, quantization, .. } = self;
        match name {
            "precision" => self.set_precision(value.parse()?),
            "max_error" => self.max_error = Some(parse_positive(value)?),
            "min_top1" => self.gates.min_top1 = Some(parse_share(value)?),
            "max_drop" => self.gates.max_drop = Some(parse_share(value)?),
            "labels" => self.gates.load_labels(value)?,
            "shapes" => engine.shapes = value.parse()?,
            "min_shapes" => engine.min_shapes = value.parse()?,
            "max_shapes" => engine.max_shapes = value.parse()?,
            "prepare" => engine.prepared_shapes.push(value.parse()?),
            "pad" => engine.pad_to_prepared = parse_switch(value)?,
            "skip_padding" => engine.skips_padding = parse_switch(value)?,
            "dim" | "dims" => {
                engine.dims.extend(value.split(',').map(parse_assignment).collect::<Result<Vec<_>>>()?)
            }
            "pin" | "pins" => engine.pins.extend([parse_assignment(value)?]),
            "architecture" => engine.architecture = Some(value.parse::<Architecture>()?.0),
            "memory_limit" => engine.memory_limit = Some(parse_bytes(value)?),
            "functions" => self.functions.push(value.into()),
            "inputs" => self.input_files = Some(value.into()),
            "calib" | "synthetic_scales" => {
                let calib = match name {
                    "calib" => Calib::Files(value.into()),
                    _ if parse_switch(value)? => Calib::Synthetic,
                    _ => return Ok(()),
                };
                if self.calib.replace(calib).is_some() {
                    bail!("the scales have a source already; give samples or make them up, not both");
                }
            }
            "calibrator" => quantization.calibrator = Some(value.parse()?),
            "smoothing" => quantization.smoothing = value.parse()?,
            "no_bias_correction" => quantization.corrects_bias = !parse_switch(value)?,
            "include" => quantization.include.push(value.into()),
            "exclude" => quantization.exclude.push(value.into()),
            "preprocess" | "tokenizer" => bail!("only the command reads photographs and text; give arrays"),
            _ => bail!("there is no such option; the help of `truexec build` lists them"),
        }
        Ok(())
    }
}

fn parse_switch(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => bail!("give true or false"),
    }
}

/// A finite number above zero.
pub fn parse_positive(text: &str) -> Result<f64> {
    text.parse()
        .ok()
        .filter(|&number: &f64| number > 0.0 && number.is_finite())
        .context("give a number above zero")
}

/// A share of the whole: `0.99`, or `99%`.
pub fn parse_share(text: &str) -> Result<f64> {
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let share = number.trim().parse().ok().map(|number: f64| number / whole);
    share
        .filter(|share| (0.0..=1.0).contains(share))
        .context("give a share from 0 to 1, such as 0.99, or write 99%")
}

/// `NAME=VALUE`. The name may hold `=` too.
pub fn parse_assignment<T: FromStr<Err: Display>>(text: &str) -> Result<(String, T)> {
    let (name, value) = text.rsplit_once('=').context("there is no `=` in it")?;
    Ok((name.trim().into(), value.trim().parse().map_err(|error| anyhow!("{error}"))?))
}

/// A number of bytes, such as `512M` or `2GiB`.
pub fn parse_bytes(text: &str) -> Result<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_uppercase();
    let power = ["", "K", "M", "G", "T"]
        .iter()
        .position(|known| *known == unit.trim_end_matches('B').trim_end_matches('I'));
    let number = number.trim().parse().ok().filter(|&number: &f64| number >= 0.0);
    number
        .zip(power)
        .map(|(number, power)| (number * 1024f64.powi(power as i32)) as u64)
        .context("write it like 512M")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_reaches_its_field_and_bad_text_is_a_bad_option() -> Result<()> {
        let mut options = Options::default();
        for (name, value) in [
            ("precision", "best"),
            ("max-shapes", "x:8x4"),
            ("dim", "a=1,b=2"),
            ("memory_limit", "2K"),
            ("calib", "data"),
        ] {
            options.set(name, value)?;
        }
        let engine = &options.engine;
        assert_eq!(
            (engine.max_shapes.to_string(), engine.dims["b"], engine.memory_limit),
            ("x:8x4".into(), 2, Some(2048))
        );
        assert!(options.searches_precision && options.check().is_err());
        for (name, value) in [
            ("precision", "fp7"),
            ("pad", "perhaps"),
            ("dims", "a"),
            ("speed", "1"),
            ("synthetic_scales", "1"),
        ] {
            assert_eq!(ErrorKind::of(&options.set(name, value).unwrap_err()), ErrorKind::BadOption, "{name}");
        }
        Ok(())
    }
}

//! The grammar of flags' values. It is trtexec's, except that nothing is read by its prefix or its last
//! letter: `10abc` is an error, and `1024MiB` is what it says.

use anyhow::{Context, Result, bail, ensure};
use truexec_engine::DType;
use truexec_tensor::parse_named_dims;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grammar {
    Switch,
    /// With a value or without.
    Any,
    Text(&'static str),
    OneOf(&'static str),
    File,
    Count,
    Integer,
    Number,
    /// A number, or -1.
    Duration,
    Percentiles,
    Size,
    Pools,
    Pairs,
    Shapes,
    Formats,
}

impl Grammar {
    /// How the help text shows a value.
    pub fn placeholder(self) -> Option<&'static str> {
        Some(match self {
            Self::Switch | Self::Any => return None,
            Self::Text(placeholder) | Self::OneOf(placeholder) => placeholder,
            Self::File => "FILE",
            Self::Count | Self::Integer | Self::Number | Self::Duration => "N",
            Self::Percentiles => "P,...",
            Self::Size => "SIZE",
            Self::Pools => "POOL:SIZE,...",
            Self::Pairs => "NAME:VALUE,...",
            Self::Shapes => "NAME:1x3x8x8,...",
            Self::Formats => "TYPE:chw,...",
        })
    }

    pub fn check(self, value: &str) -> Result<()> {
        let is_valid = match self {
            Self::Switch => {
                let is_on = ["", "1", "true", "on", "yes"].contains(&value.to_lowercase().as_str());
                ensure!(
                    is_on,
                    "it takes no value, and trtexec would turn it on even so; give it alone, or leave it out"
                );
                true
            }
            Self::Any => true,
            Self::Text(_) | Self::File => !value.is_empty(),
            Self::OneOf(choices) => choices.split('|').any(|choice| choice.eq_ignore_ascii_case(value)),
            Self::Count => value.parse::<u32>().is_ok(),
            Self::Integer => value.parse::<i64>().is_ok(),
            Self::Number => is_number_up_to(value, 1e15),
            Self::Duration => value.parse() == Ok(-1.0) || is_number_up_to(value, 1e15),
            Self::Percentiles => value.split(',').all(|percent| is_number_up_to(percent, 100.0)),
            Self::Size => mebibytes(value).is_ok(),
            Self::Pools => pools(value).map(|_| true)?,
            Self::Pairs => pairs(value).map(|_| true)?,
            Self::Shapes => shapes(value).map(|_| true)?,
            Self::Formats => formats(value).map(|_| true)?,
        };
        let wanted = match self {
            Self::Count => "a whole number from 0 up",
            Self::Integer => "a whole number",
            Self::Number | Self::Duration => "a number from 0 up, with no unit",
            Self::Percentiles => "numbers from 0 to 100",
            Self::Size => "a size, such as 1024 or 2G",
            _ => self.placeholder().unwrap_or_default(),
        };
        ensure!(is_valid, "it needs {wanted} after `=`");
        Ok(())
    }
}

fn is_number_up_to(text: &str, max: f64) -> bool {
    text.parse().is_ok_and(|number| (0.0..=max).contains(&number))
}

/// `name:value,...`. A name ends at the last colon, unless it is quoted.
pub fn pairs(text: &str) -> Result<Vec<(&str, &str)>> {
    let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    let pairs = entries.map(|entry| {
        let quoted = ["\\'", "'", "\""]
            .iter()
            .find_map(|quote| entry.strip_prefix(quote)?.split_once(&format!("{quote}:")));
        quoted.or(entry.rsplit_once(':')).with_context(|| format!("`{entry}` is not like NAME:VALUE"))
    });
    let pairs: Vec<_> = pairs.collect::<Result<_>>()?;
    ensure!(!pairs.is_empty(), "it needs NAME:VALUE after `=`");
    Ok(pairs)
}

pub fn shapes(text: &str) -> Result<Vec<(&str, Vec<usize>)>> {
    let shapes = parse_named_dims(text).ok().filter(|shapes| shapes.iter().all(|(name, _)| !name.is_empty()));
    shapes.context("write shapes like input:1x3x224x224,mask:1x128")
}

/// A bare number is in MiB.
fn mebibytes(text: &str) -> Result<f64> {
    let unit = text.trim_start_matches(|character: char| !character.is_alphabetic()).to_uppercase();
    let power = match unit.as_str() {
        "B" => -2,
        "K" | "KB" | "KIB" => -1,
        "" | "M" | "MB" | "MIB" => 0,
        "G" | "GB" | "GIB" => 1,
        _ => bail!("the unit of `{text}` is none of B, K, M and G"),
    };
    let number =
        text.trim_end_matches(char::is_alphabetic).trim().parse().ok().filter(|&number: &f64| number >= 0.0);
    Ok(number.with_context(|| format!("`{text}` is not a size"))? * 1024f64.powi(power))
}

/// Each memory pool with its size in MiB.
pub fn pools(text: &str) -> Result<Vec<(&str, f64)>> {
    let pools = pairs(text)?.into_iter().map(|(pool, size)| match pool {
        "workspace" | "tacticSharedMem" | "dlaSRAM" | "dlaLocalDRAM" | "dlaGlobalDRAM" => {
            Ok((pool, mebibytes(size)?))
        }
        _ => bail!("there is no pool `{pool}`; write it like workspace:1024"),
    });
    pools.collect()
}

/// The type of each entry. trtexec 11 gives none.
pub fn formats(text: &str) -> Result<Vec<Option<DType>>> {
    let format = |entry: &str| {
        let (name, layouts) =
            entry.split_once(':').map_or((None, entry), |(name, layouts)| (Some(name), layouts));
        ensure!(
            layouts.split('+').any(|layout| layout.eq_ignore_ascii_case("chw")),
            "inputs and outputs are always row-major here, so the layout must be chw and not `{layouts}`"
        );
        let dtype = |name: &str| match name {
            "fp32" => Ok(DType::F32),
            "fp16" => Ok(DType::F16),
            "bf16" => Ok(DType::Bf16),
            "int32" => Ok(DType::I32),
            "int64" => Ok(DType::I64),
            "uint8" => Ok(DType::U8),
            "bool" => Ok(DType::Bool),
            "int8" | "fp8" | "int4" => {
                bail!("{name} data needs a scale; give the model such an input or output itself")
            }
            _ => bail!("there is no type `{name}`; write it like fp16:chw"),
        };
        name.map(dtype).transpose()
    };
    text.split(',').map(format).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_means_what_it_says() {
        let sizes =
            ["1024", "1024MiB", "1G", "1gb", "1048576K", "1073741824B"].map(|size| mebibytes(size).unwrap());
        assert_eq!(sizes, [1024.0; 6]);
        assert!(["", "G", "1T", "-1", "1.5.2M", "1M2"].iter().all(|size| mebibytes(size).is_err()));
    }

    #[test]
    fn a_name_ends_at_the_last_colon_unless_it_is_quoted() {
        let read = pairs(r"input:0:1x3,'a':C:\in.bin,\'b:1\':2").unwrap();
        assert_eq!(read, [("input:0", "1x3"), ("a", r"C:\in.bin"), ("b:1", "2")]);
        assert_eq!(shapes("a:,b:scalar,c:2x0").unwrap(), [("a", vec![]), ("b", vec![]), ("c", vec![2, 0])]);
    }
}

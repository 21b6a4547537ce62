//! TensorRT's calibration cache: a header line, and `NAME: BITS` for each tensor, where the hexadecimal
//! bits are those of its INT8 scale as a 32-bit float.

use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;
use truexec_error::{ErrorKind, OrKind};

/// TensorRT takes a cache whose algorithm is its calibrator's, and this is trtexec's.
const HEADER: &str = "TRT-8601-EntropyCalibration2";
const BYTE_ORDER_MARK: char = '\u{feff}';

/// The ranges of a model's tensors. It parses from, and displays as, the text of TensorRT's cache.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Cache {
    /// For each tensor, the real value of one INT8 step. For a mask it may be infinite or NaN.
    pub scales: BTreeMap<String, f32>,
}

/// The text in `bytes`, which Windows' shells write as UTF-16.
fn decode(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into()
}

fn has_header(text: &str) -> bool {
    text.trim_start_matches(BYTE_ORDER_MARK).trim_start().starts_with("TRT-")
}

/// `name` as a line can hold it. The format has no way to quote a line break, or a space at the start.
fn on_one_line(name: &str) -> String {
    name.replace('\n', "\\n").replace('\r', "\\r").trim_start().into()
}

/// TensorRT gives a tensor that holds infinities or the lowest float a scale too, which quantizes nothing.
pub(crate) fn is_usable(scale: f32) -> bool {
    scale < 1e30
}

impl Cache {
    pub(crate) fn scale(&self, name: &str) -> Option<f32> {
        self.scales.get(name).or_else(|| self.scales.get(&on_one_line(name))).copied()
    }

    /// Whether `path` is a file that starts like a cache.
    pub fn is_cache(path: impl AsRef<Path>) -> bool {
        let mut start = Vec::new();
        path.as_ref().is_file()
            && std::fs::File::open(path).and_then(|file| file.take(64).read_to_end(&mut start)).is_ok()
            && has_header(&decode(&start))
    }

    /// Reads a cache's file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let read = || decode(&std::fs::read(&path)?).parse();
        read()
            .with_context(|| format!("cannot read the calibration cache {}", path.as_ref().display()))
            .or_kind(ErrorKind::BadInput)
    }

    /// Writes the cache's file, or leaves what was there.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        truexec_tensor::write_atomically(path, |file| {
            Ok(std::io::Write::write_all(file, self.to_string().as_bytes())?)
        })
    }
}

impl FromStr for Cache {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(has_header(text), "it does not start with a line like {HEADER}");
        let lines = text.trim_start_matches(BYTE_ORDER_MARK).replace("\r\n", "\n");
        let lines = (1..).zip(lines.split(['\n', '\r']).map(str::trim)).filter(|(_, line)| !line.is_empty());
        let mut cache = Self::default();
        for (number, line) in lines.skip(1) {
            let entry = line.rsplit_once(':').and_then(|(name, bits)| {
                Some((name, f32::from_bits(u32::from_str_radix(bits.trim(), 16).ok()?)))
            });
            let (name, scale) =
                entry.with_context(|| format!("line {number} is not like `NAME: 3c010a14`"))?;
            // Fewer than seven digits give a subnormal number, and are what is left of a line that was cut.
            ensure!(
                scale == 0.0 || scale >= 1e-30 || scale.is_nan(),
                "line {number} gives `{name}` the scale {scale:e}; calibrate again"
            );
            let earlier = cache.scales.insert(name.into(), scale);
            ensure!(
                earlier.is_none_or(|earlier| earlier.to_bits() == scale.to_bits()),
                "line {number} gives `{name}` a second scale"
            );
        }
        let (name, scale) = cache.scales.first_key_value().context("it holds no scales; calibrate again")?;
        ensure!(
            cache.scales.values().copied().any(is_usable),
            "it gives `{name}` the scale {scale:e}, and has no better one; calibrate again"
        );
        Ok(cache)
    }
}

impl fmt::Display for Cache {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(formatter, "{HEADER}")?;
        self.scales.iter().try_for_each(|(name, scale)| {
            writeln!(formatter, "{}: {:08x}", on_one_line(name), scale.to_bits())
        })
    }
}

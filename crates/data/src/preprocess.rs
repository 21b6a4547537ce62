//! The recipes that turn a photograph into what a network was trained on: a resize, a crop and a normalization.

use anyhow::{Context, Result, bail, ensure};
use image::imageops::{self, FilterType};
use image::{DynamicImage, Rgb, RgbImage};
use serde::Deserialize;
use serde_json::{Map, Value};
use std::path::Path;
use std::str::FromStr;
use truexec_error::{ErrorKind, OrKind};

/// The share of the short side that ImageNet's crop keeps.
const CROP_SHARE: f64 = 224.0 / 256.0;
const LETTERBOX_GREY: Rgb<u8> = Rgb([114; 3]);
/// A strip of a few pixels would be enlarged to gigabytes.
const MAX_PIXELS: u64 = 1 << 27;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(crate) struct Size {
    pub height: u32,
    pub width: u32,
}

impl Size {
    fn square(side: u32) -> Self {
        Self { height: side, width: side }
    }

    pub fn of(image: &DynamicImage) -> Self {
        Self { height: image.height(), width: image.width() }
    }

    fn scaled(self, factor: f64, round: fn(f64) -> f64) -> Self {
        let [height, width] =
            [self.height, self.width].map(|side| (round(f64::from(side) * factor) as u32).max(1));
        Self { height, width }
    }

    /// The factors that would give it the height and the width of `other`, the smaller first.
    fn factors_to(self, other: Self) -> [f64; 2] {
        let [down, across] = [(other.height, self.height), (other.width, self.width)]
            .map(|(to, from)| f64::from(to) / f64::from(from));
        [down.min(across), down.max(across)]
    }
}

#[derive(Clone, Copy, Debug)]
enum Geometry {
    /// The image as it is.
    Keep,
    /// Stretched to a size, and perhaps cropped then.
    Stretch { size: Size, crop: Option<Size> },
    /// The short side to a length, unless the long one would pass its limit.
    ShortSide { length: u32, max_long: Option<u32> },
    /// Scaled until `share` of it covers a size, and cropped to that.
    Cover { size: Size, share: f64 },
    /// Scaled to fit inside a size, and padded with grey.
    Letterbox(Size),
}

/// How photographs become a model's input: `imagenet`, `clip`, `yolo`, or a `preprocessor_config.json`.
#[derive(Clone, Debug)]
pub struct Preprocess {
    geometry: Geometry,
    filter: FilterType,
    /// How half of an odd margin is rounded: to even in torchvision, and down in Hugging Face.
    round_margin: fn(f64) -> f64,
    scale: f32,
    mean: [f32; 3],
    deviation: [f32; 3],
    pub(crate) is_bgr: bool,
}

const IMAGENET: Preprocess = Preprocess {
    geometry: Geometry::Cover { size: Size { height: 224, width: 224 }, share: CROP_SHARE },
    filter: FilterType::Triangle,
    round_margin: f64::round_ties_even,
    scale: 1.0 / 255.0,
    mean: [0.485, 0.456, 0.406],
    deviation: [0.229, 0.224, 0.225],
    is_bgr: false,
};

impl FromStr for Preprocess {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.to_ascii_lowercase().as_str() {
            "imagenet" => IMAGENET,
            "clip" => Self {
                geometry: Geometry::Cover { size: Size::square(224), share: 1.0 },
                filter: FilterType::CatmullRom,
                mean: [0.481_454_66, 0.457_827_5, 0.408_210_73],
                deviation: [0.268_629_54, 0.261_302_6, 0.275_777_1],
                ..IMAGENET
            },
            "yolo" => Self {
                geometry: Geometry::Letterbox(Size::square(640)),
                mean: [0.0; 3],
                deviation: [1.0; 3],
                ..IMAGENET
            },
            _ if !Path::new(text).exists() => bail!(ErrorKind::BadOption.error(format!(
                "`{text}` is no way to preprocess; choose imagenet, clip, yolo or a preprocessor_config.json"
            ))),
            _ => Config::load(text)
                .and_then(Config::into_recipe)
                .with_context(|| format!("cannot preprocess as {text} says"))
                .or_kind(ErrorKind::BadInput)?,
        })
    }
}

impl Preprocess {
    /// The same recipe for a model that takes this size, if it takes only one.
    pub(crate) fn for_size(&self, size: Option<Size>) -> Self {
        let Some(size) = size else { return self.clone() };
        let geometry = match self.geometry {
            Geometry::Cover { share, .. } => Geometry::Cover { size, share },
            Geometry::Letterbox(_) => Geometry::Letterbox(size),
            Geometry::Stretch { size: whole, crop: Some(crop) } => Geometry::Stretch {
                size: whole.scaled(crop.factors_to(size)[1], f64::round),
                crop: Some(size),
            },
            Geometry::Keep | Geometry::Stretch { .. } | Geometry::ShortSide { .. } => {
                Geometry::Stretch { size, crop: None }
            }
        };
        Self { geometry, ..self.clone() }
    }

    /// The size of its results, if that is the same for every image.
    pub(crate) fn output_size(&self) -> Option<Size> {
        match self.geometry {
            Geometry::Keep | Geometry::ShortSide { .. } => None,
            Geometry::Stretch { size, crop } => Some(crop.unwrap_or(size)),
            Geometry::Cover { size, .. } | Geometry::Letterbox(size) => Some(size),
        }
    }

    pub(crate) fn normalized(&self, byte: f32, channel: usize) -> f32 {
        (byte * self.scale - self.mean[channel]) / self.deviation[channel]
    }

    /// Resizes and crops. Alpha is dropped, as Pillow's `convert("RGB")` drops it.
    pub(crate) fn apply(&self, image: DynamicImage) -> Result<DynamicImage> {
        let own = Size::of(&image);
        // A product such as 375 * (256 / 375) may fall just short of the whole number.
        let truncated = |side: f64| (side + 1e-6).floor();
        let resized = match self.geometry {
            Geometry::Keep => own,
            Geometry::Stretch { size, .. } => size,
            Geometry::ShortSide { length, max_long } => {
                let limit = max_long.map_or(f64::INFINITY, |long| own.factors_to(Size::square(long))[0]);
                own.scaled(own.factors_to(Size::square(length))[1].min(limit), truncated)
            }
            Geometry::Cover { size, share } => {
                own.scaled(own.factors_to(size.scaled(1.0 / share, truncated))[1], truncated)
            }
            Geometry::Letterbox(size) => size,
        };
        let Size { height, width } = resized;
        ensure!(
            u64::from(height.max(own.height)) * u64::from(width) <= MAX_PIXELS,
            "it would be resized to {width}x{height} pixels"
        );
        if let Geometry::Letterbox(size) = self.geometry {
            return Ok(letterbox(&image.into_rgb8(), own, size).into());
        }
        // Pillow rounds to bytes between its two passes, and across comes first.
        let across = DynamicImage::from(image.into_rgb8()).resize_exact(width, own.height, self.filter);
        let image = across.resize_exact(width, height, self.filter);
        let crop = self.output_size().unwrap_or(resized);
        ensure!(crop.height <= height && crop.width <= width, "the crop is larger than the resized image");
        let margin = |spare: u32| (self.round_margin)(f64::from(spare) / 2.0) as u32;
        Ok(image.crop_imm(margin(width - crop.width), margin(height - crop.height), crop.width, crop.height))
    }
}

/// As Ultralytics does it with OpenCV, whose bilinear filter does not smooth when it shrinks.
fn letterbox(image: &RgbImage, own: Size, size: Size) -> RgbImage {
    let inner = own.scaled(own.factors_to(size)[0], f64::round_ties_even);
    let source = |at: u32, outer: u32, inner: u32, own: u32| {
        let at = at.checked_sub((outer - inner) / 2).filter(|&at| at < inner)?;
        Some(((at as f32 + 0.5) * own as f32 / inner as f32 - 0.5).clamp(0.0, (own - 1) as f32))
    };
    RgbImage::from_fn(size.width, size.height, |x, y| {
        let place = source(x, size.width, inner.width, own.width).zip(source(
            y,
            size.height,
            inner.height,
            own.height,
        ));
        place.and_then(|(x, y)| imageops::interpolate_bilinear(image, x, y)).unwrap_or(LETTERBOX_GREY)
    })
}

/// Hugging Face's `preprocessor_config.json`.
#[derive(Deserialize)]
struct Config {
    #[serde(alias = "feature_extractor_type")]
    image_processor_type: Option<String>,
    do_resize: Option<bool>,
    size: Option<ConfigSize>,
    max_size: Option<u32>,
    resample: Option<u8>,
    crop_pct: Option<f64>,
    do_center_crop: Option<bool>,
    crop_size: Option<ConfigSize>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f32>,
    do_normalize: Option<bool>,
    image_mean: Option<PerChannel>,
    image_std: Option<PerChannel>,
    do_flip_channel_order: Option<bool>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "a size is a number, a height and a width, or a shortest_edge")]
enum ConfigSize {
    Number(u32),
    Exact(Size),
    Edges { shortest_edge: u32, longest_edge: Option<u32> },
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "a mean or a deviation is one number or three")]
enum PerChannel {
    All(f32),
    Grey([f32; 1]),
    Each([f32; 3]),
}

impl PerChannel {
    fn values(self) -> [f32; 3] {
        match self {
            Self::All(value) | Self::Grey([value]) => [value; 3],
            Self::Each(values) => values,
        }
    }
}

impl Config {
    /// Steps that change nothing for one image on its own.
    const HARMLESS: [&str; 4] = ["do_convert_rgb", "do_convert_annotations", "do_reduce_labels", "do_pad"];
    /// Settings that would change the result, besides the other `do_...` steps.
    const UNKNOWN: [&str; 5] =
        ["keep_aspect_ratio", "pad_size", "rescale_offset", "size_divisor", "size_divisibility"];
    /// The processors for which a bare number is the short side, and not both sides.
    const BY_SHORT_SIDE: [&str; 6] = ["CLIP", "Bit", "ConvNext", "Detr", "Mobile", "Yolos"];

    fn load(path: &str) -> Result<Self> {
        let mut config: Map<String, Value> = serde_json::from_str(&crate::text::read_whole(path)?)?;
        // Some files name their processor in both the old way and the new.
        if config.contains_key("image_processor_type") {
            config.remove("feature_extractor_type");
        }
        Ok(serde_json::from_value(config.into())?)
    }

    fn into_recipe(self) -> Result<Preprocess> {
        for (key, _) in self.rest.iter().filter(|(_, value)| !value.is_null() && **value != false) {
            let is_step = key.starts_with("do_") && !Self::HARMLESS.contains(&&**key);
            ensure!(
                !is_step && !Self::UNKNOWN.contains(&&**key),
                "`{key}` is not supported; preprocess the images in Python, and save them as .npy files"
            );
        }
        ensure!(self.size.is_some() || self.image_mean.is_some(), "it has neither `size` nor `image_mean`");
        let (mean, deviation) = match self.image_mean.zip(self.image_std) {
            Some((mean, deviation)) if self.do_normalize != Some(false) => {
                (mean.values(), deviation.values())
            }
            None if self.do_normalize == Some(true) => {
                bail!("it normalizes, but lacks `image_mean` or `image_std`")
            }
            _ => ([0.0; 3], [1.0; 3]),
        };
        Ok(Preprocess {
            geometry: self.geometry()?,
            filter: match self.resample {
                Some(0) => FilterType::Nearest,
                Some(1) => FilterType::Lanczos3,
                Some(2) | None => FilterType::Triangle,
                Some(3) => FilterType::CatmullRom,
                Some(other) => bail!("the filter {other} is not supported; set `resample` to 0, 1, 2 or 3"),
            },
            round_margin: f64::floor,
            scale: if self.do_rescale == Some(false) {
                1.0
            } else {
                self.rescale_factor.unwrap_or(IMAGENET.scale)
            },
            mean,
            deviation,
            is_bgr: self.do_flip_channel_order == Some(true),
        })
    }

    fn geometry(&self) -> Result<Geometry> {
        let crop = self.crop_size.filter(|_| self.do_center_crop != Some(false)).map(|size| match size {
            ConfigSize::Exact(size) => size,
            ConfigSize::Number(side) | ConfigSize::Edges { shortest_edge: side, .. } => Size::square(side),
        });
        let processor = self.image_processor_type.as_deref().unwrap_or_default();
        let is_short_side =
            self.crop_pct.is_some() || Self::BY_SHORT_SIDE.iter().any(|name| processor.contains(name));
        let (length, max_long) = match self.size.filter(|_| self.do_resize != Some(false)) {
            None if crop.is_some() => bail!("a crop without a resize is not supported"),
            None => return Ok(Geometry::Keep),
            Some(ConfigSize::Exact(size)) => return Ok(Geometry::Stretch { size, crop }),
            Some(ConfigSize::Number(side)) if !is_short_side => {
                return Ok(Geometry::Stretch { size: Size::square(side), crop });
            }
            Some(ConfigSize::Number(side)) => (side, self.max_size),
            Some(ConfigSize::Edges { shortest_edge, longest_edge }) => (shortest_edge, longest_edge),
        };
        Ok(match (self.crop_pct, crop) {
            // ConvNeXt's processor, which ResNets use too, does not crop large sizes.
            (Some(_), None) if length >= 384 => Geometry::Stretch { size: Size::square(length), crop: None },
            (Some(share), _) => Geometry::Cover { size: crop.unwrap_or(Size::square(length)), share },
            (None, Some(size)) => {
                Geometry::Cover { size, share: f64::from(size.height.max(size.width)) / f64::from(length) }
            }
            (None, None) => Geometry::ShortSide { length, max_long },
        })
    }
}

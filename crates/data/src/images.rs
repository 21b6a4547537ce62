//! Finds photographs, and gives each the size, layout and type that a model takes.

use crate::has_ending;
use crate::preprocess::{Preprocess, Size};
use anyhow::{Context, Result, bail, ensure};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};
use itertools::{Itertools, iproduct};
use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use truexec_error::{ErrorKind, OrKind};
use truexec_import::is_mask;
use truexec_onnx::{Dim, ValueInfo};
use truexec_quant::{DataSet, Feed, Part, Samples, in_order};
use truexec_tensor::{DType, Tensor};
use walkdir::{DirEntry, WalkDir};

pub fn is_image(path: &Path) -> bool {
    has_ending(path, &["jpg", "jpeg", "jpe", "jfif", "png"])
}

/// The files in `folder` and below it, but for hidden ones, such as those that macOS adds.
pub fn files_under(folder: &Path) -> impl Iterator<Item = walkdir::Result<PathBuf>> {
    let is_shown =
        |entry: &DirEntry| entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.');
    let entries = WalkDir::new(folder).follow_links(true).into_iter().filter_entry(is_shown);
    entries.filter_ok(|entry| entry.file_type().is_file()).map_ok(DirEntry::into_path)
}

#[derive(Default)]
pub struct Found {
    images: Vec<String>,
    others: Vec<PathBuf>,
}

/// The images of a folder, or of `FILE,...`, which may start with an input's name and a colon.
pub fn find(source: &str) -> Result<Found> {
    let mut spellings =
        std::iter::once(source).chain(source.match_indices(':').map(|(at, _)| &source[at + 1..]));
    let exists = |path: &str| Path::new(path).exists();
    let source =
        spellings.find(|paths| exists(paths) || paths.split(',').all(exists)).with_context(|| {
            ErrorKind::Io.error(format!(
                "{} does not exist",
                source.split(',').find(|path| !exists(path)).unwrap_or(source)
            ))
        })?;
    let mut found = Found::default();
    for path in if exists(source) { vec![source] } else { source.split(',').collect() } {
        let files: Vec<_> =
            files_under(Path::new(path)).try_collect().with_context(|| format!("cannot list {path}"))?;
        let (images, others): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| is_image(file));
        found.images.extend(in_order(images.iter().map(|file| file.to_string_lossy().into()).collect()));
        found.others.extend(others.into_iter().sorted());
    }
    if found.images.is_empty() {
        let example = found.others.first().map(|file| format!("; convert files such as {}", file.display()));
        let none = format!("{source} holds no JPEG or PNG image{}", example.unwrap_or_default());
        bail!(ErrorKind::BadInput.error(none));
    }
    Ok(found)
}

pub fn data_set(source: &str, preprocess: &Preprocess) -> Result<DataSet> {
    let (Found { images, others }, preprocess) = (find(source)?, preprocess.clone());
    let images = Arc::new(images);
    Ok(DataSet::new(move |graph| {
        let target = Target::of(&graph.inputs).or_kind(ErrorKind::BadInput)?;
        let (images, preprocess) = (images.clone(), preprocess.for_size(target.size));
        let inputs = target.declared(&graph.inputs, preprocess.output_size());
        let takes_bytes = target.dtype == DType::U8;
        let part = move |file: &String| {
            let feed = open(file).and_then(|image| target.feed(&preprocess.apply(image)?, &preprocess));
            Ok(Part::new(file, feed.with_context(|| format!("cannot read the image {file}"))?))
        };
        let mut samples = Samples::from_parts(&inputs, (0..images.len()).map(move |at| part(&images[at])));
        if let Some(first) = others.first() {
            let count = others.len();
            samples.note(format!(
                "passed over what is no JPEG or PNG file: {count} in all, such as {}",
                first.display()
            ));
        }
        if takes_bytes {
            samples.note("the model takes bytes, so the pixels are resized and not normalized".into());
        }
        Ok(samples)
    }))
}

/// The image as a viewer shows it. Its content tells its format, whatever its name says.
fn open(file: &str) -> Result<DynamicImage> {
    let bytes = std::fs::read(file)?;
    let reader = ImageReader::new(Cursor::new(&bytes)).with_guessed_format()?;
    ensure!(reader.format().is_some(), "it is no JPEG or PNG image, whatever its name says");
    ensure!(
        reader.format() != Some(ImageFormat::Jpeg) || has_jpeg_end(&bytes),
        "it is cut short; copy it again"
    );
    let mut decoder = reader.into_decoder()?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// The decoder would fill what is missing with grey. The headers are skipped, since a thumbnail has an end too.
fn has_jpeg_end(bytes: &[u8]) -> bool {
    let mut rest = &bytes[2..];
    while let [0xff, 0xe0..=0xfe, high, low, ..] = *rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.windows(2).rev().any(|marker| marker == [0xff, 0xd9])
}

/// How a model takes an image.
struct Target {
    name: String,
    dtype: DType,
    channels: usize,
    is_channels_last: bool,
    size: Option<Size>,
    /// Inputs that mark the real pixels, as DETR's `pixel_mask` does. Here all are real.
    masks: Vec<ValueInfo>,
}

impl Target {
    fn of(inputs: &[ValueInfo]) -> Result<Self> {
        let (masks, others): (Vec<_>, Vec<_>) =
            inputs.iter().cloned().partition(|input| is_mask(&input.name));
        let [input] = &others[..] else {
            let names = inputs.iter().map(|input| &input.name).join("`, `");
            bail!(
                "an image gives one input, and the model takes `{names}`; save samples of them all as .npz files"
            );
        };
        let (name, dims) = (&input.name, input.shape.as_deref().unwrap_or_default());
        let Some(sizes) = dims.iter().map(Dim::size).collect_array::<4>() else {
            bail!("`{name}` is {}, and images are NxCxHxW or NxHxWxC", dims.iter().join(" x "));
        };
        let (channels, is_channels_last, height, width) = match sizes {
            [_, Some(channels @ (1 | 3)), height, width] => (channels, false, height, width),
            [_, height, width, Some(channels @ (1 | 3))] => (channels, true, height, width),
            [_, None, height, width] => (3, false, height, width),
            _ => bail!("`{name}` is {}, and an image has one channel or three", dims.iter().join(" x ")),
        };
        let dtype = input.dtype.filter(|&dtype| dtype.is_float() || dtype == DType::U8);
        let dtype = dtype
            .with_context(|| format!("`{name}` is {}, and pixels are floats or uint8", input.type_name()))?;
        let side = |size: usize| {
            u32::try_from(size).ok().filter(|&side| side > 0).context("the image's size is out of range")
        };
        let size = match height.or(width).zip(width.or(height)) {
            Some((height, width)) => Some(Size { height: side(height)?, width: side(width)? }),
            None => None,
        };
        Ok(Self { name: name.clone(), dtype, channels, is_channels_last, size, masks })
    }

    fn shape(&self, size: Size) -> [usize; 4] {
        let (height, width) = (size.height as usize, size.width as usize);
        if self.is_channels_last {
            [1, height, width, self.channels]
        } else {
            [1, self.channels, height, width]
        }
    }

    /// `inputs`, with the sizes that every image will have.
    fn declared(&self, inputs: &[ValueInfo], size: Option<Size>) -> Vec<ValueInfo> {
        let mut inputs = inputs.to_vec();
        if let Some(size) = size {
            let own = inputs.iter_mut().filter(|input| input.name == self.name);
            let dims = own.flat_map(|input| input.shape.iter_mut().flatten());
            dims.zip(self.shape(size)).skip(1).for_each(|(dim, size)| *dim = size.into());
        }
        inputs
    }

    fn feed(&self, image: &DynamicImage, preprocess: &Preprocess) -> Result<Feed> {
        let size = Size::of(image);
        let bytes = if self.channels == 1 { image.to_luma8().into_raw() } else { image.to_rgb8().into_raw() };
        let value = |pixel: usize, channel: usize| {
            let stored = if preprocess.is_bgr { self.channels - 1 - channel } else { channel };
            let byte = f32::from(bytes[pixel * self.channels + stored]);
            if self.dtype == DType::U8 { byte } else { preprocess.normalized(byte, stored) }
        };
        let (pixels, channels) = (0..bytes.len() / self.channels, 0..self.channels);
        let values = match self.is_channels_last {
            true => iproduct!(pixels, channels).map(|(pixel, channel)| value(pixel, channel)).collect(),
            false => iproduct!(channels, pixels).map(|(channel, pixel)| value(pixel, channel)).collect(),
        };
        let mut feed = vec![(self.name.clone(), Tensor::new(self.shape(size), values)?.cast(self.dtype))];
        for mask in &self.masks {
            let (name, dims) = (&mask.name, mask.shape.as_deref().unwrap_or_default());
            ensure!(dims.len() == 3, "`{name}` is no mask of pixels, which is NxHxW");
            let shape = [
                1,
                dims[1].size().unwrap_or(size.height as usize),
                dims[2].size().unwrap_or(size.width as usize),
            ];
            feed.push((
                name.clone(),
                Tensor::from_fn(mask.dtype.unwrap_or(DType::I64), shape, |_| 1i64.into()),
            ));
        }
        Ok(feed)
    }
}

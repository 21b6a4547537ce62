//! Convolutions of any rank. The transposed ones become plain ones, and so run on the same kernels.

use super::pooling::spatial_axes;
use super::window::{self, Placements, span};
use super::{Operator, one};
use crate::call::{Call, size, sizes};
use crate::expr::Expr;
use crate::known::Deferred;
use crate::live::Size;
use anyhow::{Result, ensure};
use itertools::{Itertools, izip};
use truexec_ir::{Index, ReduceOp, WindowAxis};
use truexec_tensor::Dims;

pub const OPERATORS: &[Operator] =
    &[one("Col2Im", columns_to_image).batched(&[0]), one("Conv", conv), one("ConvTranspose", conv_transpose)];

/// The spatial sizes of `weights`, with which `kernel_shape` must agree.
pub fn kernel_shape(op: Call, weights: Expr) -> Result<Vec<usize>> {
    let taps = weights.shape_of_at_least(3)?.split_off(2);
    let stated = op.ints("kernel_shape").map_or(Ok(taps.clone()), |stated| sizes(&stated))?;
    ensure!(stated == taps, "its kernel_shape is {}, but its weights have {}", Dims(&stated), Dims(&taps));
    Ok(taps)
}

/// Convolves `x` with `weights`, as the node's attributes say.
pub fn convolve<'a>(op: Call<'a>, x: Expr<'a>, weights: Expr<'a>) -> Result<Expr<'a>> {
    let window = window::over(op, x, &kernel_shape(op, weights)?)?;
    x.conv(weights, op.count("group", Some(1))?, &window)
}

/// Adds a number to each channel of `x[N, C, ..]`.
pub fn with_bias<'a>(x: Expr<'a>, bias: Option<Expr<'a>>) -> Result<Expr<'a>> {
    Ok(x.plus(bias.map(|bias| bias.along(1, x.rank())?.broadcast(&x.sizes())).transpose()?))
}

pub fn conv(op: Call) -> Result<Expr> {
    with_bias(convolve(op, op.input(0)?, op.input(1)?)?, op.optional(2)?)
}

/// The part of one axis of a transposed convolution's full result that is kept.
struct Crop {
    start: i64,
    size: usize,
}

fn crops(op: Call, image: &[usize], taps: &[usize], window: &[WindowAxis]) -> Result<Vec<Crop>> {
    let (extra, mode) = (window::per_axis(op, "output_padding", image.len(), 0)?, window::auto_pad(op)?);
    let stated = op.ints("output_shape").unwrap_or_default();
    // Some exporters put the batch and the channels in front.
    let stated = sizes(&stated[stated.len().saturating_sub(image.len())..])?;
    ensure!(stated.is_empty() || stated.len() == image.len(), "its output_shape has too few axes");
    let crop = |k: usize| {
        let (axis, length) = (window[k], size(image[k] as i64)? as i64);
        let full = (length - 1) * axis.stride as i64 + (span(axis, taps[k]) + extra[k]) as i64;
        let wanted = match (stated.get(k), mode) {
            (Some(&stated), _) => stated as i64,
            (None, "SAME_UPPER" | "SAME_LOWER") => length * axis.stride as i64,
            (None, "VALID") => full,
            _ => {
                let [before, after] = axis.padding.map(|pad| pad as i64);
                return Ok(Crop { start: before, size: size(full - before - after)? });
            }
        };
        let total = (full - wanted).max(0);
        let start = if mode == "SAME_UPPER" { total / 2 } else { total - total / 2 };
        Ok(Crop { start, size: size(wanted)? })
    };
    (0..image.len()).map(crop).collect()
}

/// Outputs that lie a stride apart use the same taps. Each such phase is a plain convolution, all
/// phases are the channels of one, and a view interleaves them. No multiplication is spent on zeros between pixels.
fn conv_transpose(op: Call) -> Result<Expr> {
    let ([x, weights], groups) = (op.inputs()?, op.count("group", Some(1))?);
    let (image, filter, taps) = (x.bounds(), weights.shape(), kernel_shape(op, weights)?);
    let fits = image.len() == filter.len() && image[1] == filter[0] && filter[0] % groups == 0;
    ensure!(
        fits,
        "the input {} and the weights {} do not match in {groups} groups",
        Dims(&image),
        Dims(&filter)
    );
    let window = window::explicit(op, &taps)?;
    let crops = crops(op, &image[2..], &taps, &window)?;
    let strides = window.iter().map(|axis| axis.stride).collect_vec();
    let reach =
        izip!(&window, &taps).map(|(axis, &taps)| span(*axis, taps).div_ceil(axis.stride)).collect_vec();
    let (inputs, outputs, rank) = (filter[0] / groups, filter[1], taps.len());

    // As `[group, phase.., output, input, tap..]`.
    let by_phase =
        weights.padded(&[&[groups], &strides[..], &[outputs, inputs], &reach].concat(), 0, |at| {
            let spatial = (0..rank).map(|k| {
                let back = Index::from(reach[k] as i64 - 1) - at[rank + 3 + k].clone();
                let offset = back * strides[k] as i64 + at[1 + k].clone();
                // An offset between two dilated taps is sent outside the filter.
                offset.floor_div(window[k].dilation) + offset.modulo(window[k].dilation) * taps[k] as i64
            });
            [at[0].clone() * inputs as i64 + at[rank + 2].clone(), at[rank + 1].clone()]
                .into_iter()
                .chain(spatial)
                .collect()
        })?;
    let channels = [&[groups], &strides[..], &[outputs]].concat();
    let filter = by_phase.reshape(&[&[channels.iter().product(), inputs], &reach[..]].concat())?;
    let full =
        reach.iter().map(|reach| WindowAxis { padding: [reach - 1; 2], ..WindowAxis::DENSE }).collect_vec();
    let phases = x.masked(&spatial_axes(x), 0)?.conv(filter, groups, &full)?;

    // Each position that an axis lacks of its bound shortens the result by a stride.
    let sizes = x.sizes();
    ensure!(op.ints("output_shape").is_none() || !sizes[2..].iter().any(|size| size.is_live()), Deferred);
    let length =
        |k: usize| (Size::from(crops[k].size) + (sizes[2 + k] - image[2 + k]) * strides[k]).as_extent();
    let shape = [vec![sizes[0], (groups * outputs).into()], (0..rank).map(length).try_collect()?].concat();
    let interleaved = phases.padded(&shape, 0, |at| {
        let places = izip!(&at[2..], &crops).map(|(index, crop)| index.clone() + crop.start).collect_vec();
        let phase = izip!(&places, &strides).map(|(place, &stride)| place.modulo(stride));
        let channel =
            [at[1].floor_div(outputs)].into_iter().chain(phase).chain([at[1].modulo(outputs)]).collect_vec();
        let spatial = izip!(&places, &strides).map(|(place, &stride)| place.floor_div(stride));
        [at[0].clone(), Index::flatten(&channel, &channels)].into_iter().chain(spatial).collect()
    })?;
    with_bias(interleaved, op.optional(2)?)
}

/// Each pixel sums what the taps that reach it have read there.
fn columns_to_image(op: Call) -> Result<Expr> {
    let (columns, image, taps) = (op.input(0)?, sizes(&op.input(1)?.ints()?)?, sizes(&op.input(2)?.ints()?)?);
    let placements = Placements::new(window::window(op, &image, &taps)?, &image, &taps, false)?;
    let [batch, depth, _] = columns.dims()?;
    let (rank, channels) = (taps.len(), taps.iter().fold(depth, |depth, taps| depth / taps));
    let blocks = columns.reshape(&[&[batch, channels], &taps[..], &placements.counts].concat())?;
    let contributions = blocks.padded(&[&[batch, channels], &image[..], &taps].concat(), 0, |at| {
        let places = izip!(&placements.window, &placements.counts, &at[2..], &at[2 + rank..]).map(
            |(axis, &count, pixel, tap)| {
                let start = pixel.clone() - axis.coordinate(Index::default(), tap.clone());
                // A start between two strides is sent far outside.
                start.floor_div(axis.stride)
                    + start.modulo(axis.stride) * (count as i64 - start.range().0.min(0))
            },
        );
        at[..2].iter().chain(&at[2 + rank..]).cloned().chain(places).collect()
    })?;
    contributions.reduce_away(ReduceOp::Sum, &placements.tap_axes())
}

//! Operators that read an image at places that another tensor gives.

use super::arithmetic::{floored_remainder, sign};
use super::convolution::{kernel_shape, with_bias};
use super::window::{self, Placements};
use super::{Operator, wide};
use crate::call::{Call, size, sizes};
use crate::expr::Expr;
use crate::limits::MAX_SIZE;
use crate::live::Size;
use anyhow::{Result, bail, ensure};
use itertools::{Itertools, izip};
use truexec_ir::{Index, ReduceOp};
use truexec_tensor::{DType, Dims};

pub const OPERATORS: &[Operator] = &[
    wide("AffineGrid", affine_grid),
    wide("DeformConv", deformable_conv),
    wide("GridSample", grid_sample),
    wide("MaxRoiPool", max_roi_pool),
    wide("RoiAlign", roi_align),
    wide("com.microsoft.GridSample", grid_sample),
];

/// Sampling reads this many neighbours to the power of the spatial axes.
const MAX_SPATIAL_AXES: usize = 3;

/// The samples along each side of a bin that RoiAlign has room for at first, if the regions decide their number.
const USUAL_STEPS: usize = 4;

/// A whole position on one axis, as a float, and how much it counts.
#[derive(Clone, Copy)]
struct Tap<'a> {
    place: Expr<'a>,
    weight: Expr<'a>,
}

impl Tap<'_> {
    fn zero_outside(self, size: usize) -> Self {
        Self { weight: self.weight.when(self.place.ge(0.0) & self.place.lt(size as f64), 0.0), ..self }
    }
}

fn linear_taps(place: Expr) -> Vec<Tap> {
    let (below, fraction) = (place.floor(), place - place.floor());
    vec![Tap { place: below, weight: 1.0 - fraction }, Tap { place: below + 1.0, weight: fraction }]
}

fn cubic_taps(place: Expr) -> Vec<Tap> {
    const A: f64 = -0.75;
    let tap = |step: f64| {
        let distance = (place - place.floor() - step).abs();
        let near = ((A + 2.0) * distance - (A + 3.0)) * distance * distance + 1.0;
        let far = A * (((distance - 5.0) * distance + 8.0) * distance - 4.0);
        Tap { place: place.floor() + step, weight: if step == 0.0 || step == 1.0 { near } else { far } }
    };
    [-1.0, 0.0, 1.0, 2.0].map(tap).into()
}

/// The weighted neighbours of each sample of `shape`, for the `taps` of each spatial axis of `image`.
/// `images` chooses on axis 0 if it is given, and otherwise the sample's own coordinate does.
fn neighbours<'a>(
    image: Expr<'a>,
    shape: &[impl Into<Size<'a>> + Copy],
    images: Option<Expr<'a>>,
    taps: &[Vec<Tap<'a>>],
) -> Result<Vec<Expr<'a>>> {
    let sizes = spatial_sizes(image)?;
    let neighbour = |corner: Vec<&Tap<'a>>| {
        let within = |(k, tap): (usize, &&Tap<'a>)| {
            (2 + k, tap.place.cast(DType::I64).clamp(0.0, sizes[k] as f64 - 1.0))
        };
        let subscripts =
            images.map(|images| (0, images)).into_iter().chain(corner.iter().enumerate().map(within));
        let pixels = image
            .gather(shape, &subscripts.collect_vec(), |at| at[usize::from(images.is_some())..2].to_vec())?;
        Ok(pixels * corner.iter().fold(image.number(1), |weight, tap| weight * tap.weight))
    };
    taps.iter().map(|axis| axis.iter()).multi_cartesian_product().map(neighbour).collect()
}

fn total(terms: Vec<Expr>) -> Expr {
    terms[1..].iter().fold(terms[0], |total, &term| total + term)
}

/// The spatial sizes of `image`.
fn spatial_sizes(image: Expr) -> Result<Vec<usize>> {
    let sizes: Vec<_> =
        (2..image.sizes_of_at_least(3)?.len()).map(|axis| image.length(axis)).try_collect()?;
    ensure!(
        sizes.len() <= MAX_SPATIAL_AXES,
        "it has {} spatial axes, and the limit is {MAX_SPATIAL_AXES}",
        sizes.len()
    );
    Ok(sizes)
}

fn affine_grid(op: Call) -> Result<Expr> {
    let (theta, shape, aligns) =
        (op.input(0)?, sizes(&op.input(1)?.ints()?)?, op.flag("align_corners", false));
    let [batch, rank, _] = theta.dims()?;
    ensure!(
        shape.len() == rank + 2,
        "its theta of {} does not fit the size {}",
        Dims(&theta.shape()),
        Dims(&shape)
    );
    let column = |k| theta.at(2, k)?.reshape(&[&[batch], &vec![1; rank][..], &[rank]].concat());
    // The grid's coordinates start with the innermost axis.
    (0..rank).try_fold(column(rank)?, |grid, k| {
        let count = shape[rank + 1 - k] as f64;
        let place = |i: usize| {
            if aligns { 2.0 * i as f64 / (count - 1.0).max(1.0) } else { (2.0 * i as f64 + 1.0) / count }
        };
        let places = op.table(theta.dtype(), &[count as usize], |i| place(i) - 1.0)?;
        Ok(grid + column(k)? * places.along(rank - k, rank + 2)?)
    })
}

fn grid_sample<'a>(op: Call<'a>) -> Result<Expr<'a>> {
    let (image, grid) = (op.input(0)?.as_float(), op.input(1)?);
    let (sizes, aligns) = (spatial_sizes(image)?, op.flag("align_corners", false));
    let grid = grid.fitted(0, image.size(0)?)?;
    let (rank, mut shape) = (sizes.len(), grid.sizes());
    let fits = shape.len() == rank + 2 && shape.pop() == Some(rank.into()) && shape[0] == image.size(0)?;
    ensure!(fits, "the grid {} does not fit the input {}", Dims(&grid.bounds()), Dims(&image.bounds()));
    shape.insert(1, image.size(1)?);
    let mode = op.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])?;
    let padding = op.choice("padding_mode", &["zeros", "border", "reflection"])?;

    let taps_on = |(k, &size): (usize, &usize)| {
        let (start, span) = if aligns { (0.0, size as f64 - 1.0) } else { (-0.5, size as f64) };
        let place =
            (grid.cast(image.dtype()).at(rank + 1, rank - 1 - k)?.unsqueeze(1)? + 1.0) * (span / 2.0) + start;
        let brought_in = |place: Expr<'a>| match padding {
            "reflection" if span > 0.0 => {
                span - (floored_remainder(place - start, place.number(2.0 * span)) - span).abs() + start
            }
            _ => place,
        };
        let taps = match mode {
            "nearest" => vec![Tap { place: brought_in(place).round(), weight: place.number(1) }],
            "cubic" | "bicubic" => cubic_taps(place),
            _ => linear_taps(place),
        };
        let padded = |tap: Tap<'a>| {
            if padding == "zeros" {
                tap.zero_outside(size)
            } else {
                Tap { place: brought_in(tap.place).round(), ..tap }
            }
        };
        Ok(taps.into_iter().map(padded).collect())
    };
    let taps = sizes.iter().enumerate().map(taps_on).collect::<Result<Vec<_>>>()?;
    Ok(total(neighbours(image, &shape, None, &taps)?))
}

/// Samples what each tap reads, then multiplies by the weights as a convolution of one tap.
fn deformable_conv<'a>(op: Call<'a>) -> Result<Expr<'a>> {
    let [x, weights, offsets] = op.inputs()?;
    let (sizes, taps, offset_groups) =
        (spatial_sizes(x)?, kernel_shape(op, weights)?, op.count("offset_group", Some(1))?);
    let Placements { window, counts, .. } =
        Placements::new(window::window(op, &sizes, &taps)?, &sizes, &taps, false)?;
    let (batch, channels, tap_count) = (x.shape()[0], x.shape()[1], taps.iter().product());
    ensure!(channels % offset_groups == 0, "{channels} channels do not make {offset_groups} offset groups");
    let shaped = |second: usize, inner: &[usize]| [&[batch, second], inner, &counts].concat();
    let by_channel =
        |x: Expr<'a>| x.remap(1, channels, 0, |channel| channel.floor_div(channels / offset_groups));
    let offsets = by_channel(offsets.reshape(&shaped(offset_groups, &[tap_count, sizes.len()]))?)?;
    let shape = shaped(channels, &[tap_count]);

    let taps_on = |(k, axis): (usize, &truexec_ir::WindowAxis)| {
        let own_tap = |at: Vec<Index>| vec![at[2].unflatten(&taps).remove(k)];
        let regular = op.positions(&shape, 3 + k)? * axis.stride as f64
            + op.iota(taps[k])?.view(&shape, own_tap)? * axis.dilation as f64;
        let place = regular.cast(x.dtype()) - axis.padding[0] as f64 + offsets.at(3, k)?;
        Ok(linear_taps(place).into_iter().map(|tap| tap.zero_outside(sizes[k])).collect())
    };
    let mut samples = total(neighbours(
        x,
        &shape,
        None,
        &window.iter().enumerate().map(taps_on).collect::<Result<Vec<_>>>()?,
    )?);
    if let Some(mask) = op.optional(4)? {
        samples = samples * by_channel(mask.reshape(&shaped(offset_groups, &[tap_count]))?)?;
    }
    let filter = weights.reshape(
        &[&[weights.shape()[0], weights.shape()[1] * tap_count], &vec![1; taps.len()][..]].concat(),
    )?;
    let dense = vec![truexec_ir::WindowAxis::DENSE; taps.len()];
    let sums = samples.reshape(&shaped(channels * tap_count, &[]))?.conv(
        filter,
        op.count("group", Some(1))?,
        &dense,
    )?;
    with_bias(sums, op.optional(3)?)
}

/// Takes the maximum over each bin's rows, and then over its columns.
fn max_roi_pool(op: Call) -> Result<Expr> {
    let ([image, regions], scale) = (op.inputs()?, op.float("spatial_scale").unwrap_or(1.0));
    let [rows, columns] = sizes(&op.ints("pooled_shape").unwrap_or_default())?[..] else {
        bail!("`pooled_shape` must have 2 values")
    };
    let ([_, _, height, width], [_, 5]) = (image.dims()?, regions.dims()?) else {
        bail!("a region must have 5 numbers")
    };
    let corners = sign(regions) * ((regions * scale).abs() + 0.5).floor();
    let mut pooled = image.take(0, regions.at(1, 0)?.cast(DType::I64))?;
    for (axis, bins, extent) in [(2, rows, height), (3, columns, width)] {
        let corner = |column| corners.at(1, column)?.along(0, 5);
        let counter = |count, axis| op.iota(count)?.cast(image.dtype()).along(axis, 5);
        let (start, end) = (corner(4 - axis)?, corner(6 - axis)?);
        let (length, bin) = ((end - start + 1.0).max(1.0) / bins as f64, counter(bins, axis)?);
        let place = counter(extent, axis + 1)? - start;
        let is_inside = place.ge((bin * length).floor()) & place.lt(((bin + 1.0) * length).ceil());
        pooled = pooled
            .unsqueeze(axis)?
            .when(is_inside, f64::NEG_INFINITY)
            .reduce_away(ReduceOp::Max, &[axis + 1])?;
    }
    Ok(pooled.unless(pooled.equals(f64::NEG_INFINITY), 0.0))
}

/// Takes samples as `[region, channel, row, column, row within bin, column within bin]`.
fn roi_align<'a>(op: Call<'a>) -> Result<Expr<'a>> {
    let [image, regions, images] = op.inputs()?;
    let ([_, channels, ..], [count, _]) = (image.sizes_of::<4>()?, regions.sizes_of()?);
    let rules = if op.opset() < 16 {
        ["output_half_pixel", "half_pixel"]
    } else {
        ["half_pixel", "output_half_pixel"]
    };
    let is_aligned = op.choice("coordinate_transformation_mode", &rules)? == "half_pixel";
    let corners = regions * op.float("spatial_scale").unwrap_or(1.0) - if is_aligned { 0.5 } else { 0.0 };
    let (bins, ratio) = (
        [op.count("output_height", Some(1))?, op.count("output_width", Some(1))?],
        size(op.int("sampling_ratio").unwrap_or(0))?,
    );

    let mut shape = vec![count, channels, bins[0].into(), bins[1].into()];
    let (mut taps, mut samples, mut is_taken) = (Vec::new(), image.number(1), op.scalar(DType::Bool, true));
    for (k, extent) in izip!(0.., spatial_sizes(image)?) {
        let corner = |column| corners.at(1, column)?.along(0, 6);
        let (start, length) = (corner(1 - k)?, corner(3 - k)? - corner(1 - k)?);
        let bin = if is_aligned { length } else { length.max(1.0) } / bins[k] as f64;
        let steps = if ratio > 0 { bin.number(ratio as i64) } else { bin.ceil().max(0.0) };
        let longest = steps.cast(DType::I64).flattened()?.reduce(ReduceOp::Max, &[0])?.max(1.0);
        let max_steps = op.counted(longest, MAX_SIZE)?.capped(USUAL_STEPS).as_extent()?.bound();
        let counter = |count, axis| anyhow::Ok(op.iota(count)?.cast(image.dtype()).along(axis, 6)?);
        let step = counter(max_steps, 4 + k)?;
        let place = start + (counter(bins[k], 2 + k)? + (step + 0.5) / steps.max(1.0)) * bin;
        let is_near = place.ge(-1.0) & place.le(extent as f64);
        let faded = |tap: Tap<'a>| Tap { weight: tap.weight.when(is_near, 0.0), ..tap };
        taps.push(linear_taps(place.clamp(0.0, extent as f64 - 1.0)).into_iter().map(faded).collect());
        (samples, is_taken) = (samples * steps, is_taken & step.lt(steps));
        shape.push(max_steps.into());
    }
    let terms = neighbours(image, &shape, Some(images.along(0, 6)?), &taps)?;
    let pooled = match op.choice("mode", &["avg", "max"])? {
        "avg" => total(terms).when(is_taken, 0.0).sum(&[4, 5])? / samples.max(1.0),
        _ => {
            let max = terms[1..].iter().fold(terms[0], |max, &term| max.max(term));
            max.when(is_taken, f64::NEG_INFINITY).reduce(ReduceOp::Max, &[4, 5])?.when(samples.gt(0.0), 0.0)
        }
    };
    pooled.reshape(&shape[..4])
}

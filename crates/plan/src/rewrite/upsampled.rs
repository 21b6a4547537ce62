//! Convolves an image before it is upsampled, not after.
//!
//! Nearest-neighbour upsampling repeats each pixel, so the taps that meet the same one can be added up beforehand.
//! Each phase of the result is then a convolution of the small image: after doubling, 2x2 taps do the work of 3x3.

use super::Pass;
use anyhow::Result;
use itertools::{Itertools, izip};
use truexec_ir::{Builder, Index, Op, ReduceOp, Value, WindowAxis};

/// A smaller convolution is bound by its launch, and by weights that this makes more of.
const MIN_PIXELS: usize = 1 << 12;
/// With other widths the phases could not be interleaved by the epilogue's vector stores.
const CHANNEL_UNIT: usize = 8;

/// One spatial axis.
struct Phases {
    count: usize,
    /// The taps of each.
    reach: usize,
    /// The small image's padding at its start.
    padding: usize,
    /// Where the result starts among the interleaved phases.
    start: usize,
}

pub fn convolve_phases(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    let Op::Conv { groups: 1, window } = &node.op else { return Ok(None) };
    let (upsampled, filter) = (&old[node.inputs[0]], &old[node.inputs[1]]);
    let Op::View { coordinates, fill: None } = &upsampled.op else { return Ok(None) };
    let small = &old[upsampled.inputs[0]].shape;
    let factors = izip!(&upsampled.shape, small).map(|(large, small)| large / small).collect_vec();
    let repeated =
        izip!(Index::axes(&upsampled.shape), &factors).map(|(at, &factor)| at.floor_div(factor.max(1)));
    let applies = small.len() == node.shape.len()
        && izip!(&upsampled.shape, small, &factors).all(|(&large, small, factor)| large == small * factor)
        && factors[..2] == [1, 1]
        && repeated.eq(coordinates.iter().cloned())
        && window.iter().all(|axis| axis.stride == 1 && axis.dilation == 1)
        // Sums of 8-bit weights do not fit their type.
        && filter.is_constant
        && filter.dtype.size() > 1
        && node.shape[1].is_multiple_of(CHANNEL_UNIT)
        && node.elements() / node.shape[1] >= MIN_PIXELS;
    if !applies {
        return Ok(None);
    }
    let phases = |(axis, &count, &taps): (&WindowAxis, &usize, &usize)| {
        let padding = axis.padding[0].div_ceil(count);
        Phases {
            count,
            reach: (count + taps - 2) / count + 1,
            padding,
            start: padding * count - axis.padding[0],
        }
    };
    let axes = izip!(window, &factors[2..], &filter.shape[2..]).map(phases).collect_vec();
    let padded = |(axis, &size, &small): (&Phases, &usize, &usize)| {
        let needed = (axis.start + size).div_ceil(axis.count) + axis.reach - 1;
        WindowAxis {
            padding: [axis.padding, needed.saturating_sub(axis.padding + small)],
            ..WindowAxis::DENSE
        }
    };
    let window = izip!(&axes, &node.shape[2..], &small[2..]).map(padded).collect_vec();

    let (x, weights) = (pass.copy(upsampled.inputs[0])?, pass.copy(node.inputs[1])?);
    pass.stand_for(&[value, node.inputs[0]]);
    let weights = phase_weights(&mut pass.builder, weights, &axes)?;
    let all = pass.builder.conv(x, weights, 1, &window)?;
    let at = Index::axes(&node.shape);
    let places = izip!(&at[2..], &axes).map(|(index, axis)| index.clone() + axis.start as i64).collect_vec();
    let phase = izip!(&places, &axes).map(|(place, axis)| place.modulo(axis.count)).collect_vec();
    let channel = Index::flatten(&phase, &factors[2..]) * node.shape[1] as i64 + at[1].clone();
    let pixel = izip!(&places, &axes).map(|(place, axis)| place.floor_div(axis.count));
    pass.builder.view(all, &node.shape, [at[0].clone(), channel].into_iter().chain(pixel).collect()).map(Some)
}

/// `[phases * outputs, inputs, reach..]`.
fn phase_weights(builder: &mut Builder, weights: Value, axes: &[Phases]) -> Result<Value> {
    let (filter, rank) = (builder.shape(weights).to_vec(), axes.len());
    let (counts, reach): (Vec<_>, Vec<_>) = axes.iter().map(|axis| (axis.count, axis.reach)).unzip();
    let shape = [&counts[..], &filter[..2], &reach, &counts].concat();
    let at = Index::axes(&shape);
    let taps = izip!(&counts, &at[..rank], &at[rank + 2..], &at[2 * rank + 2..])
        .map(|(&count, phase, tap, repeat)| tap.clone() * count as i64 + repeat.clone() - phase.clone());
    let terms =
        builder.padded_view(weights, &shape, at[rank..rank + 2].iter().cloned().chain(taps).collect(), 0)?;
    let sums = builder.reduce(ReduceOp::Sum, terms, &(2 * rank + 2..shape.len()).collect_vec(), false)?;
    builder.reshape(sums, &[&[counts.iter().product::<usize>() * filter[0], filter[1]], &reach[..]].concat())
}

//! The attributes that convolutions and pools share: strides, dilations and padding.

use crate::call::{Call, sizes};
use crate::expr::Expr;
use crate::known::Deferred;
use crate::live::{bounds, to_sizes};
use anyhow::{Context, Result, ensure};
use itertools::{Itertools, izip};
use truexec_ir::{Index, WindowAxis};
use truexec_tensor::{Dims, Scalar};

/// A list of `count` sizes, each `default` if the attribute is absent.
pub fn per_axis(op: Call, name: &'static str, count: usize, default: usize) -> Result<Vec<usize>> {
    let values = op
        .ints(name)
        .filter(|values| !values.is_empty())
        .map_or(Ok(vec![default; count]), |values| sizes(&values));
    let values = values.with_context(|| format!("in `{name}`"))?;
    ensure!(values.len() == count, "`{name}` must have {count} values, but it has {}", values.len());
    Ok(values)
}

/// The strides, dilations and explicit pads of a window of `taps`.
pub fn explicit(op: Call, taps: &[usize]) -> Result<Vec<WindowAxis>> {
    let rank = taps.len();
    let (strides, dilations) = (per_axis(op, "strides", rank, 1)?, per_axis(op, "dilations", rank, 1)?);
    let is_positive = strides.iter().chain(&dilations).chain(taps).all(|&size| size > 0);
    ensure!(is_positive, "its kernel shape, strides and dilations must be positive");
    let pads = per_axis(op, "pads", 2 * rank, 0)?;
    let axis = |k: usize| WindowAxis {
        stride: strides[k],
        dilation: dilations[k],
        padding: [pads[k], pads[rank + k]],
    };
    let window = (0..rank).map(axis).collect_vec();
    sizes(&izip!(&window, taps).map(|(axis, &taps)| span(*axis, taps) as i64).collect_vec())
        .context("in its window")?;
    Ok(window)
}

pub fn auto_pad(op: Call) -> Result<&'static str> {
    op.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
}

/// From a window's first tap to its last.
pub fn span(axis: WindowAxis, taps: usize) -> usize {
    (taps - 1).saturating_mul(axis.dilation).saturating_add(1)
}

/// How a window of `taps` moves over an `image` of these spatial sizes.
pub fn window(op: Call, image: &[usize], taps: &[usize]) -> Result<Vec<WindowAxis>> {
    ensure!(image.len() == taps.len(), "a kernel of {} does not fit an image of {}", Dims(taps), Dims(image));
    let (mut window, mode) = (explicit(op, taps)?, auto_pad(op)?);
    for (axis, &size, &taps) in izip!(&mut window, image, taps) {
        let total =
            (size.saturating_sub(1) / axis.stride * axis.stride + span(*axis, taps)).saturating_sub(size);
        axis.padding = match mode {
            "VALID" => [0, 0],
            "SAME_UPPER" => [total / 2, total - total / 2],
            "SAME_LOWER" => [total - total / 2, total / 2],
            _ => axis.padding,
        };
    }
    Ok(window)
}

/// How a window of `taps` moves over `x[N, C, spatial..]`, whose axes may be live.
pub fn over(op: Call, x: Expr, taps: &[usize]) -> Result<Vec<WindowAxis>> {
    let image = x.sizes_of_at_least(3)?.split_off(2);
    let window = window(op, &bounds(&image), taps)?;
    // With a stride, these pads depend on the size.
    let is_sized = izip!(&image, &window).any(|(size, axis)| size.is_live() && axis.stride > 1);
    ensure!(!is_sized || !auto_pad(op)?.starts_with("SAME"), Deferred);
    Ok(window)
}

/// The places that a window takes on an image.
pub struct Placements {
    pub window: Vec<WindowAxis>,
    pub taps: Vec<usize>,
    /// How many there are along each spatial axis.
    pub counts: Vec<usize>,
}

impl Placements {
    /// With `overhangs`, the last window may reach past the padding, provided that it starts before it.
    pub fn new(window: Vec<WindowAxis>, image: &[usize], taps: &[usize], overhangs: bool) -> Result<Self> {
        let count = |(&axis, &size, &taps): (&WindowAxis, &usize, &usize)| {
            let slack = if overhangs { axis.stride - 1 } else { 0 };
            let count = axis.positions(size + slack, taps)?;
            Some(count - usize::from(overhangs && (count - 1) * axis.stride >= size + axis.padding[0]))
        };
        let counts = izip!(&window, image, taps).map(count).collect::<Option<_>>().with_context(|| {
            format!("a window of {} does not fit an image of {}; use a larger input", Dims(taps), Dims(image))
        })?;
        Ok(Self { window, taps: taps.to_vec(), counts })
    }

    /// The same placements on `axis`, with the other axes of `image` left as they are.
    pub fn along(&self, axis: usize, image: &[usize]) -> Self {
        let rank = image.len();
        let mut line =
            Self { window: vec![WindowAxis::DENSE; rank], taps: vec![1; rank], counts: image.to_vec() };
        (line.window[axis], line.taps[axis], line.counts[axis]) =
            (self.window[axis], self.taps[axis], self.counts[axis]);
        line
    }

    /// What each tap of each window reads of `x[N, C, spatial..]`, as `[N, C, counts.., taps..]`.
    pub fn patches<'a>(&self, x: Expr<'a>, fill: impl Into<Scalar>) -> Result<Expr<'a>> {
        let (mut sizes, fill) = (x.sizes(), fill.into());
        for (size, &axis, &taps, &count) in izip!(&mut sizes[2..], &self.window, &self.taps, &self.counts) {
            *size = if size.is_live() { size.windows(axis, taps)? } else { count.into() };
        }
        let x = x.masked(&(2..sizes.len()).collect_vec(), fill)?;
        x.padded(&[sizes, to_sizes(&self.taps)].concat(), fill, |at| {
            let (places, taps) = at[2..].split_at(self.taps.len());
            let spatial = izip!(&self.window, places, taps)
                .map(|(axis, place, tap)| axis.coordinate(place.clone(), tap.clone()));
            at[..2].iter().cloned().chain(spatial).collect::<Vec<Index>>()
        })
    }

    /// The axes of [`Placements::patches`] that count taps.
    pub fn tap_axes(&self) -> Vec<usize> {
        (2 + self.taps.len()..2 + 2 * self.taps.len()).collect()
    }
}

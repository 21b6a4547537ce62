//! Resizing, one axis at a time. Where the source positions follow a rule, they are views and no gather.

use super::shape::axes_or_first;
use super::{Operator, one};
use crate::call::{Call, check_foldable, size};
use crate::expr::Expr;
use crate::known::Deferred;
use crate::live::Size;
use anyhow::{Context, Result, bail, ensure};
use itertools::{Itertools, izip};
use truexec_ir::ReduceOp;
use truexec_tensor::DType;

pub const OPERATORS: &[Operator] = &[one("Resize", resize), one("Upsample", resize)];

/// Up to this many taps are added one by one, and more are summed by a reduction.
const MAX_UNROLLED_TAPS: usize = 4;

/// What happens to one axis.
struct Stretch<'a> {
    axis: usize,
    from: usize,
    to: usize,
    /// The size of the result, of which `to` is the bound.
    size: Size<'a>,
    scale: f64,
    /// The part of the axis that is kept, from 0 to 1.
    region: [f64; 2],
}

/// How an output is made of its neighbours in the input.
struct Filter {
    mode: &'static str,
    rounding: &'static str,
    cubic_coefficient: f64,
    antialiases: bool,
    excludes_outside: bool,
}

fn resize(op: Call) -> Result<Expr> {
    let is_early = op.opset() < 11 || op.node.op_type == "Upsample";
    let rules = [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ];
    let rule = if is_early { "asymmetric" } else { op.choice("coordinate_transformation_mode", &rules)? };
    let roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"];
    let filter = Filter {
        mode: op.choice("mode", &["nearest", "linear", "bilinear", "cubic"])?,
        rounding: if is_early { "early" } else { op.choice("nearest_mode", &roundings)? },
        cubic_coefficient: op.float("cubic_coeff_a").unwrap_or(-0.75),
        antialiases: op.flag("antialias", false),
        excludes_outside: op.flag("exclude_outside", false),
    };
    let (input, outside) = (op.input(0)?, op.float("extrapolation_value").unwrap_or(0.0));
    let mut x = if filter.mode == "nearest" { input } else { input.as_float() };
    let mut is_inside = op.scalar(DType::Bool, true);
    for stretch in stretches(op, input, is_early, rule == "tf_crop_and_resize")? {
        ensure!(
            stretch.from > 0 || stretch.to == 0,
            "axis {} is empty, and cannot be stretched",
            stretch.axis
        );
        check_foldable(&[stretch.to, MAX_UNROLLED_TAPS])?;
        let sources = (0..stretch.to).map(|position| stretch.source(rule, position as f64)).collect_vec();
        ensure!(sources.iter().all(|source| source.abs() < 1e12), "its region is not finite");
        if stretch.from == stretch.to && (stretch.scale == 1.0 && rule != "tf_crop_and_resize") {
            continue;
        }
        if stretch.size.is_live() {
            // These rules place an output whatever the size is, which then matters only where the edge is repeated.
            let is_sizeless =
                ["asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn"].contains(&rule);
            ensure!(is_sizeless && !filter.excludes_outside, Deferred);
            if rule == "pytorch_half_pixel" {
                stretch.size.equals(1).assume_false()?;
            }
            let size = x.size(stretch.axis)?;
            // An empty axis has no edge to repeat.
            let source = if size.range().min == 0 { x.masked(&[stretch.axis], 0)? } else { x };
            x = source.take(stretch.axis, op.iota(stretch.from)?.min((size - 1).max(0)))?;
        }
        x = filter.apply(op, x, &stretch, &sources)?.with_size(stretch.axis, stretch.size)?;
        if rule == "tf_crop_and_resize" {
            let inside = |position: usize| (0.0..=stretch.from as f64 - 1.0).contains(&sources[position]);
            is_inside =
                is_inside & op.table(DType::Bool, &[stretch.to], inside)?.along(stretch.axis, x.rank())?;
        }
    }
    let x = x.when(is_inside, outside);
    Ok(if x.dtype().is_float() && input.dtype().is_integer() {
        x.quantize(input.dtype())
    } else {
        x.cast(input.dtype())
    })
}

fn stretches<'a>(op: Call<'a>, input: Expr<'a>, is_early: bool, crops: bool) -> Result<Vec<Stretch<'a>>> {
    let given = |position| anyhow::Ok(op.optional(position)?.filter(|list| list.elements() > 0));
    let scales = given(if is_early { 1 } else { 2 })?.map(Expr::floats).transpose()?.or(op.floats("scales"));
    let stated = given(3)?.map(Expr::to_sizes).transpose()?;
    let bound = |size: &Size| size.as_extent().map(Size::bound);
    let wanted: Option<Vec<_>> =
        stated.as_ref().map(|sizes| sizes.iter().map(bound).try_collect()).transpose()?;
    let (sizes, shape) = (input.sizes(), input.bounds());
    let count = scales.as_ref().map(Vec::len).xor(wanted.as_ref().map(Vec::len));
    let count = count.context("it needs either scales or sizes")?;
    let listed = op.ints("axes");
    ensure!(
        listed.is_some() || count == shape.len(),
        "it has {count} scales or sizes for {} axes",
        shape.len()
    );
    let axes = axes_or_first(listed, count, shape.len())?;
    let region = given(1)?.filter(|_| crops).map(Expr::floats).transpose()?;
    let region = region.unwrap_or([vec![0.0; count], vec![1.0; count]].concat());
    ensure!(region.len() == 2 * count, "its region has {} values for {count} axes", region.len());

    let from = axes.iter().map(|&axis| shape[axis] as f64).collect_vec();
    let ratios =
        izip!(wanted.iter().flatten(), &from).map(|(&to, from)| to as f64 / from.max(1.0)).collect_vec();
    let common = match op.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])? {
        "not_larger" => ratios.iter().copied().reduce(f64::min),
        "not_smaller" => ratios.iter().copied().reduce(f64::max),
        _ => None,
    };
    let stretch = |k: usize| {
        let (scale, to) = match (&scales, common) {
            // The product is rounded as a 32-bit float, in which 10 times 0.7 is 7.
            (Some(scales), _) if scales[k] > 0.0 => {
                (scales[k], f64::from((from[k] * scales[k]) as f32).floor())
            }
            (Some(scales), _) => bail!("its scales {scales:?} must be positive"),
            (None, common) => (common.unwrap_or(ratios[k]), (from[k] * common.unwrap_or(ratios[k])).round()),
        };
        let to =
            wanted.as_ref().filter(|_| common.is_none()).map_or(size(to as i64), |wanted| Ok(wanted[k]))?;
        let (axis, own) = (axes[k], sizes[axes[k]]);
        let size = match &stated {
            Some(stated) if own.is_live() || stated[k].is_live() => {
                ensure!(stated[k] * shape[axis] == own * to && common.is_none() && !crops, Deferred);
                stated[k]
            }
            None if own.is_live() => scaled(op, own, scale, to)?,
            _ => to.into(),
        };
        Ok(Stretch { axis, from: shape[axis], to, size, scale, region: [region[k], region[count + k]] })
    };
    (0..count).map(stretch).collect()
}

/// The live `size` times `scale`, rounded down. That is at most `bound`.
fn scaled<'a>(op: Call<'a>, size: Size<'a>, scale: f64, bound: usize) -> Result<Size<'a>> {
    if size.bound() * scale as usize == bound && scale.fract() == 0.0 {
        return Ok(size * scale as usize);
    }
    op.counted((size.scalar(op.session).cast(DType::F32) * scale).floor().cast(DType::I64), bound)
}

impl Stretch<'_> {
    /// The place in the input that the output at `position` stands for.
    fn source(&self, rule: &str, position: f64) -> f64 {
        let (from, exact) = (self.from as f64, self.from as f64 * self.scale);
        let fraction = position / (self.to as f64 - 1.0);
        let [start, end] = self.region;
        let place = match rule {
            "asymmetric" => position / self.scale,
            "tf_half_pixel_for_nn" => (position + 0.5) / self.scale,
            "align_corners" | "pytorch_half_pixel" if self.to == 1 => 0.0,
            "align_corners" => fraction * (from - 1.0),
            "tf_crop_and_resize" if self.to == 1 => (start + end) / 2.0 * (from - 1.0),
            "tf_crop_and_resize" => (start + fraction * (end - start)) * (from - 1.0),
            "half_pixel_symmetric" => {
                from / 2.0 * (1.0 - self.to as f64 / exact) + (position + 0.5) / self.scale - 0.5
            }
            _ => (position + 0.5) / self.scale - 0.5,
        };
        // A scale such as 1/3 is not exact, and must not tip a position that is.
        let nearest_half = (2.0 * place).round() / 2.0;
        if (place - nearest_half).abs() < 1e-7 * place.abs().max(1.0) { nearest_half } else { place }
    }

    /// The elements of `x` at `positions` of the axis, which are brought within it.
    fn pick<'a>(&self, op: Call<'a>, x: Expr<'a>, positions: &[i64]) -> Result<Expr<'a>> {
        let (from, to) = (self.from as i64, self.to as i64);
        let within = |position: i64| position.min(from - 1).max(0);
        // Looks for a line of a plausible slope that, rounded down, passes through every position.
        for (rise, run) in
            [(from, to), (from - 1, to - 1)].into_iter().filter(|&(_, run)| run > 0 && from < 1 << 31)
        {
            let offsets = positions.iter().zip(0..).filter(|(position, _)| **position > 0);
            let offset =
                offsets.map(|(&position, k)| within(position) * run - k * rise).max().unwrap_or(-rise * to);
            if positions
                .iter()
                .zip(0..)
                .all(|(&position, k)| within((k * rise + offset).div_euclid(run)) == within(position))
            {
                let unit =
                    (1..=rise.min(run)).rev().find(|unit| rise % unit == 0 && run % unit == 0).unwrap_or(1);
                let line = |k: truexec_ir::Index| {
                    (k * (rise / unit) + offset.div_euclid(unit)).floor_div((run / unit) as usize)
                };
                return x.remap(self.axis, self.to, 0, |k| line(k).clamped(self.from));
            }
        }
        x.take(self.axis, op.table(DType::I64, &[self.to], |k| within(positions[k]))?)
    }
}

impl Filter {
    fn apply<'a>(
        &self,
        op: Call<'a>,
        x: Expr<'a>,
        stretch: &Stretch<'a>,
        sources: &[f64],
    ) -> Result<Expr<'a>> {
        if self.mode == "nearest" || sources.is_empty() {
            return stretch.pick(
                op,
                x,
                &sources.iter().map(|&source| self.round(source, stretch.scale)).collect_vec(),
            );
        }
        let narrowing = if self.antialiases { stretch.scale.min(1.0) } else { 1.0 };
        let reach = ((if self.mode == "cubic" { 2.0 } else { 1.0 }) / narrowing).ceil() as usize;
        let (axis, to, taps) = (stretch.axis, stretch.to, reach.saturating_mul(2));
        check_foldable(&[to, taps])?;
        let place = |k: usize, tap: usize| sources[k].floor() as i64 + tap as i64 + 1 - reach as i64;
        let raw_weight = |k: usize, tap| {
            let is_excluded = self.excludes_outside && !(0..stretch.from as i64).contains(&place(k, tap));
            if is_excluded { 0.0 } else { self.weight((place(k, tap) as f64 - sources[k]).abs() * narrowing) }
        };
        let totals = (0..to).map(|k| (0..taps).map(|tap| raw_weight(k, tap)).sum::<f64>()).collect_vec();
        let weight = |k: usize, tap| if totals[k] == 0.0 { 0.0 } else { raw_weight(k, tap) / totals[k] };
        if taps > MAX_UNROLLED_TAPS {
            let places = op.table(DType::I64, &[to, taps], |i| {
                place(i / taps, i % taps).clamp(0, stretch.from as i64 - 1)
            })?;
            let spread = [&[to, taps][..], &vec![1; x.rank() - axis - 1]].concat();
            let weights = op.table(x.dtype(), &spread, |i| weight(i / taps, i % taps))?;
            return (x.take(axis, places)? * weights).reduce_away(ReduceOp::Sum, &[axis + 1]);
        }
        (0..taps).try_fold(x.number(0), |total, tap| {
            let neighbours = stretch.pick(op, x, &(0..to).map(|k| place(k, tap)).collect_vec())?;
            Ok(total + neighbours * op.table(x.dtype(), &[to], |k| weight(k, tap))?.along(axis, x.rank())?)
        })
    }

    fn round(&self, source: f64, scale: f64) -> i64 {
        (match self.rounding {
            "round_prefer_floor" => (source - 0.5).ceil(),
            "round_prefer_ceil" => (source + 0.5).floor(),
            "ceil" => source.ceil(),
            "early" if scale < 1.0 => source.ceil(),
            _ => source.floor(),
        }) as i64
    }

    fn weight(&self, distance: f64) -> f64 {
        let a = self.cubic_coefficient;
        match distance {
            _ if self.mode != "cubic" => (1.0 - distance).max(0.0),
            ..=1.0 => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
            ..2.0 => a * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
            _ => 0.0,
        }
    }
}

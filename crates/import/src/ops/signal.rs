//! Fourier transforms, as products with a table of the waves, and the windows and filters that go with them.

use super::{Operator, one, wide};
use crate::call::{Call, axis, check_foldable, size};
use crate::expr::Expr;
use crate::live::to_sizes;
use anyhow::{Result, ensure};
use itertools::Itertools;
use std::f64::consts::TAU;
use truexec_ir::WindowAxis;
use truexec_tensor::{DType, Dims};

pub const OPERATORS: &[Operator] = &[
    one("BlackmanWindow", |op| cosine_window(op, [0.42, 0.5, 0.08])),
    wide("DFT", dft).note("a matmul, for lengths up to 4,096"),
    one("HammingWindow", hamming_window),
    one("HannWindow", |op| cosine_window(op, [0.5, 0.5, 0.0])),
    one("MelWeightMatrix", mel_weights),
    wide("STFT", stft).note("a matmul, for frames up to 4,096"),
];

fn output_type(op: Call) -> Result<DType> {
    Ok(op.dtype("output_datatype")?.unwrap_or(DType::F32))
}

fn cosine_window(op: Call, [a, b, c]: [f64; 3]) -> Result<Expr> {
    let length = size(op.input(0)?.int()?)?;
    let period = length as f64 - if op.flag("periodic", true) { 0.0 } else { 1.0 };
    op.table(output_type(op)?, &[length], |position| {
        let angle = TAU * position as f64 / period;
        a - b * angle.cos() + c * (2.0 * angle).cos()
    })
}

fn hamming_window(op: Call) -> Result<Expr> {
    let [alpha, beta] = if op.opset() < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [0.54, 0.46] };
    cosine_window(op, [op.float("alpha").unwrap_or(alpha), op.float("beta").unwrap_or(beta), 0.0])
}

fn mel_weights(op: Call) -> Result<Expr> {
    let [bands, length, rate, lowest, highest] = op.inputs()?;
    let (bands, length, rate) = (size(bands.int()?)?, size(length.int()?)?, rate.float()?);
    check_foldable(&[length / 2 + 1, bands])?;
    let [lowest, highest] = [lowest.float()?, highest.float()?].map(|hertz| (hertz / 700.0).ln_1p());
    let hertz =
        |edge: usize| 700.0 * (lowest + (highest - lowest) * edge as f64 / (bands + 2) as f64).exp_m1();
    let edges = (0..bands + 2).map(|edge| ((length + 1) as f64 * hertz(edge) / rate).floor()).collect_vec();
    op.table(output_type(op)?, &[length / 2 + 1, bands], |position| {
        let (bin, band) = ((position / bands) as f64, position % bands);
        let foot = if bin < edges[band + 1] { edges[band] } else { edges[band + 2] };
        if bin == edges[band + 1] {
            1.0
        } else {
            (1.0 - ((bin - edges[band + 1]) / (foot - edges[band + 1])).abs()).max(0.0)
        }
    })
}

/// Transforms `x[.., samples, 1 or 2]` at a period of `length`.
fn transform<'a>(
    op: Call<'a>,
    x: Expr<'a>,
    length: usize,
    is_inverse: bool,
    is_one_sided: bool,
) -> Result<Expr<'a>> {
    let (sizes, shape) = (x.sizes_of_at_least(2)?, x.bounds());
    let (batch, parts) = (&sizes[..sizes.len() - 2], x.length(sizes.len() - 1)?);
    ensure!(
        length > 0 && matches!(parts, 1 | 2),
        "it needs a positive length and a last axis of 1 or 2, but the shape is {}",
        Dims(&shape)
    );
    let (half, gives_real) = (length / 2 + 1, is_inverse && is_one_sided);
    let samples = x.length(batch.len())?.min(if gives_real { half } else { length });
    let result = [if is_one_sided && !is_inverse { half } else { length }, if gives_real { 1 } else { 2 }];
    let waves = op.table(x.dtype(), &[result[0] * result[1], samples * parts], |position| {
        let (row, column) = (position / (samples * parts), position % (samples * parts));
        let (sample, turns) =
            (column / parts, (row / result[1] * (column / parts) % length) as f64 / length as f64);
        // An imaginary part is a quarter turn ahead.
        let quarters = (column % parts) as f64 - (row % result[1]) as f64;
        let wave = (TAU * (if is_inverse { turns } else { -turns } + quarters / 4.0)).cos();
        let stands_for_two = gives_real && sample > 0 && 2 * sample != length;
        let weight =
            if is_inverse { (1.0 + f64::from(u8::from(stands_for_two))) / length as f64 } else { 1.0 };
        if wave.abs() < 1e-15 { 0.0 } else { wave * weight }
    })?;
    let rows = x.slice(batch.len(), 0, samples)?.reshape(&[batch, &[(samples * parts).into()]].concat())?;
    rows.matmul(waves.transpose(&[1, 0])?)?.reshape(&[batch, &to_sizes(&result)].concat())
}

fn dft(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    let last = x.sizes_of_at_least(2)?.len() - 2;
    let given = op.optional(2)?.map(Expr::int).transpose()?.or(op.int("axis"));
    let axis = axis(given.unwrap_or(if op.opset() < 20 { 1 } else { -2 }), x.rank())?;
    let (is_inverse, is_one_sided, samples) =
        (op.flag("inverse", false), op.flag("onesided", false), x.length(axis)? as i64);
    let default = if is_inverse && is_one_sided { 2 * (samples - 1) } else { samples };
    let length = size(op.optional(1)?.map_or(Ok(default), Expr::int)?)?;
    transform(op, x.move_axis(axis, last)?, length, is_inverse, is_one_sided)?.move_axis(last, axis)
}

fn stft(op: Call) -> Result<Expr> {
    let (signal, window) = (op.input(0)?, op.optional(2)?);
    let signal = if signal.rank() == 2 { signal.unsqueeze(2)? } else { signal };
    let ([batch, samples, parts], stride) = (signal.sizes_of()?, size(op.input(1)?.int()?)?);
    let unstated = || window.map_or_else(|| signal.length(1), |window| Ok(window.elements()));
    let length = op.optional(3)?.map_or_else(unstated, |length| size(length.int()?))?;
    let hop = WindowAxis { stride, ..WindowAxis::DENSE };
    let fits = hop.positions(samples.bound(), length).is_some();
    ensure!(fits, "frames of {length} at steps of {stride} do not fit a signal of {samples:?}");
    let whole = signal.with_size(1, samples.bound().into())?;
    let frames = whole.view(&[batch, samples.windows(hop, length)?, length.into(), parts], |at| {
        vec![at[0].clone(), hop.coordinate(at[1].clone(), at[2].clone()), at[3].clone()]
    })?;
    let frames = frames * window.unwrap_or(frames.number(1)).along(2, 4)?;
    transform(op, frames, length, false, op.flag("onesided", true))
}

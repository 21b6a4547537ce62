//! Converts runs of elements between types, with exactly the results of [`Scalar::cast`].

use crate::memory::Block;
use anyhow::Result;
use bytemuck::{Pod, cast_slice_mut};
use float8::F8E4M3;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;
use std::sync::LazyLock;
use truexec_tensor::{DType, Scalar, Tensor};

static E4M3_VALUES: LazyLock<[f32; 256]> =
    LazyLock::new(|| std::array::from_fn(|bits| F8E4M3::from_bits(bits as u8).to_f32()));

/// What [`Tensor::cast`] gives, at the speed of memory and on all cores.
pub fn cast(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    Tensor::from_bytes(dtype, tensor.shape(), converted(tensor.bytes(), tensor.dtype(), dtype)?)
}

/// An aligned copy of `source` in another type.
pub fn converted(source: &[u8], from: DType, to: DType) -> Result<Block> {
    const RUN: usize = 1 << 14;
    let mut block = Block::zeroed(source.len() / from.size() * to.size())?;
    let runs = source.par_chunks(RUN * from.size()).zip(block.as_mut().par_chunks_mut(RUN * to.size()));
    runs.for_each(|(source, target)| convert(from, source, to, target));
    Ok(block)
}

/// Fills `target`, which must be aligned, from the start of `source`, which need not be.
#[inline(always)]
pub fn convert(from: DType, source: &[u8], to: DType, target: &mut [u8]) {
    use DType::*;
    let source = &source[..target.len() / to.size() * from.size()];
    macro_rules! numeric {
        ($from:ty) => {
            match to {
                Bool => each(source, target, |x: $from| u8::from(x != 0 as $from)),
                U8 => each(source, target, |x: $from| x as u8),
                I8 => each(source, target, |x: $from| x as i8),
                I32 => each(source, target, |x: $from| x as i32),
                I64 => each(source, target, |x: $from| x as i64),
                F32 => each(source, target, |x: $from| x as f32),
                F64 => each(source, target, |x: $from| x as f64),
                _ => one_by_one(from, source, to, target),
            }
        };
    }
    match (from, to) {
        _ if from == to => target.copy_from_slice(source),
        (F32, F16) => match bytemuck::try_cast_slice(source) {
            Ok(source) => cast_slice_mut::<_, f16>(target).convert_from_f32_slice(source),
            Err(_) => {
                cast_slice_mut::<_, f16>(target)
                    .convert_from_f32_slice(&bytemuck::pod_collect_to_vec(source));
            }
        },
        (F16, F32) => match bytemuck::try_cast_slice::<_, f16>(source) {
            Ok(source) => source.convert_to_f32_slice(cast_slice_mut(target)),
            Err(_) => each(source, target, f16::to_f32),
        },
        (F32, Bf16) => each(source, target, bf16::from_f32),
        (Bf16, F32) => each(source, target, bf16::to_f32),
        (F32, F8E4M3) => each(source, target, to_e4m3),
        (F8E4M3, F32) => {
            let values = &*E4M3_VALUES;
            each(source, target, |bits: u8| values[usize::from(bits)]);
        }
        (Bool, F32) => each(source, target, |x: u8| f32::from(x != 0)),
        (U8, _) => numeric!(u8),
        (I8, _) => numeric!(i8),
        (I32, _) => numeric!(i32),
        (I64, _) => numeric!(i64),
        (F32, _) => numeric!(f32),
        (F64, _) => numeric!(f64),
        _ => one_by_one(from, source, to, target),
    }
}

#[inline(always)]
fn each<S: Pod, T: Pod>(source: &[u8], target: &mut [u8], function: impl Fn(S) -> T) {
    for (cell, bytes) in cast_slice_mut(target).iter_mut().zip(source.chunks_exact(size_of::<S>())) {
        *cell = function(bytemuck::pod_read_unaligned(bytes));
    }
}

fn one_by_one(from: DType, source: &[u8], to: DType, target: &mut [u8]) {
    for (cell, bytes) in target.chunks_exact_mut(to.size()).zip(source.chunks_exact(from.size())) {
        Scalar::read(from, bytes).write(to, cell);
    }
}

/// Rounds to nearest even and saturates, without the branches of the library's conversion.
#[inline(always)]
fn to_e4m3(x: f32) -> u8 {
    // The last place of this number is the least subnormal, 2^-9.
    const SUBNORMAL_ROUNDER: f32 = 16384.0;
    let size = x.abs().min(448.0);
    let subnormal = (size + SUBNORMAL_ROUNDER).to_bits() - SUBNORMAL_ROUNDER.to_bits();
    let rounded = (size.to_bits() + 0x7_ffff + (size.to_bits() >> 20 & 1)) >> 20;
    let bits = if size < 1.0 / 64.0 { subnormal } else { rounded.wrapping_sub((127 - 7) << 3) };
    if x.is_nan() { 0x7f } else { (bits | x.to_bits() >> 31 << 7) as u8 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use DType::*;

    #[test]
    fn fast_conversions_agree_with_the_definition() -> Result<()> {
        let halves =
            (0..=u16::MAX).step_by(4).map(|bits| f16::from_bits(bits).to_f32()).filter(|x| !x.is_nan());
        let values: Vec<_> = halves.collect();
        let floats = Tensor::new([values.len()], values)?;
        let types = [Bool, U8, I8, I16, I32, I64, F8E4M3, F16, Bf16, F32, F64];
        for (from, to) in itertools::iproduct!(types, types) {
            let source = floats.cast(from);
            let differs = |(a, b): (Scalar, Scalar)| a != b;
            assert!(
                !cast(&source, to)?.scalars().zip(source.cast(to).scalars()).any(differs),
                "{from} to {to}"
            );
        }
        Ok(())
    }
}

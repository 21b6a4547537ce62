//! The kernels that work on whole dense rows: scans, sorts and scatters.

use crate::memory::Memory;
use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;
use truexec_ir::resolve_subscript;
use truexec_plan::{Rows, Scan, Scatter, Sort};
use truexec_tensor::{DType, Scalar};

fn for_each_row(
    rows: &Rows,
    dtype: DType,
    memory: &Memory,
    result: impl Fn(&[u8]) -> Vec<u8> + Sync,
) -> Result<()> {
    let (input, output) = (memory[&rows.input].bytes(), memory[&rows.output]);
    input.par_chunks_exact(rows.length * dtype.size()).enumerate().for_each(|(position, row)| {
        let bytes = result(row);
        output.write(position * bytes.len(), &bytes);
    });
    Ok(())
}

pub fn scan(Scan { op, rows }: &Scan, dtype: DType, memory: &Memory) -> Result<()> {
    let wide = if dtype.is_float() { DType::F64 } else { dtype };
    for_each_row(rows, dtype, memory, |row| {
        let (mut result, mut total) = (row.to_vec(), op.identity(wide));
        for cell in result.chunks_exact_mut(dtype.size()) {
            total = op.step().apply(&[total, Scalar::read(dtype, cell)], wide);
            total.write(dtype, cell);
        }
        result
    })
}

pub fn sort(Sort { descending, rows }: &Sort, dtype: DType, memory: &Memory) -> Result<()> {
    let key = |bytes: &[u8]| {
        let rank = match Scalar::read(dtype, bytes) {
            Scalar::Float(x) if x.is_nan() => i128::MAX,
            // The bits of a magnitude are ordered as it is.
            Scalar::Float(x) => i128::from(x.abs().to_bits()) * if x < 0.0 { -1 } else { 1 },
            other => other.to_int(),
        };
        if *descending { -rank } else { rank }
    };
    for_each_row(rows, dtype, memory, |row| {
        let keyed = row.chunks_exact(dtype.size()).map(key).zip(0i64..);
        keyed.sorted_unstable().flat_map(|(_, position)| position.to_le_bytes()).collect()
    })
}

pub fn scatter(scatter: &Scatter, dtype: DType, memory: &Memory) -> Result<()> {
    let (Rows { count: height, length: width, input, output }, size) = (scatter.rows, dtype.size());
    let mut result = memory[&input].bytes().to_vec();
    let subscripts = memory[&scatter.subscripts].bytes().chunks_exact(size_of::<i64>());
    for (subscript, update) in subscripts.zip(memory[&scatter.updates].bytes().chunks_exact(width * size)) {
        let position = resolve_subscript(Scalar::read(DType::I64, subscript).to_int(), height)?;
        let row = &mut result[position * width * size..][..width * size];
        let Some(op) = scatter.op else {
            row.copy_from_slice(update);
            continue;
        };
        for (cell, element) in row.chunks_exact_mut(size).zip(update.chunks_exact(size)) {
            op.step()
                .apply(&[Scalar::read(dtype, cell), Scalar::read(dtype, element)], dtype)
                .write(dtype, cell);
        }
    }
    memory[&output].write(0, &result);
    Ok(())
}

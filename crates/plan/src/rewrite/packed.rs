//! Keeps weights packed where a matmul or a lookup reads them, and spells out their unpacking for any other reader.

use super::{Pass, has_weights};
use anyhow::Result;
use itertools::Itertools;
use truexec_ir::{Blocks, Graph, Index, Op, Value};

pub fn keep_for_matmuls(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    match pass.old[value].op {
        Op::Dequantize(blocks) => {
            let inputs = pass.inputs(value)?;
            pass.builder.unpack(blocks, &inputs).map(Some)
        }
        Op::MatMul if has_weights(pass.old, value) && pass.precisions().gemm(value).is_some() => {
            matmul(pass, value)
        }
        Op::Gather { .. } => lookup(pass, value),
        _ => Ok(None),
    }
}

/// Merged siblings have their codes and scales joined, and not their floats.
fn matmul(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, weights) = (pass.old, pass.old[value].inputs[1]);
    let parts = if old[weights].op == Op::Concat(0) { &old[weights].inputs[..] } else { &[weights] };
    let Ok(Some(Packing { blocks, operands })) =
        parts.iter().map(|&part| packing(old, part)).all_equal_value()
    else {
        return Ok(None);
    };
    let mut joined = Vec::new();
    for operand in 0..operands {
        let pieces: Vec<_> = parts.iter().map(|&part| pass.copy(old[part].inputs[operand])).try_collect()?;
        joined.push(pass.builder.concat(&pieces, 0)?);
    }
    let x = pass.copy(old[value].inputs[0])?;
    pass.stand_for(&[value]);
    let weights = pass.builder.dequantize(blocks, joined[0], joined[1], joined.get(2).copied())?;
    pass.builder.matmul_transposed(x, weights).map(Some)
}

/// What weights must have in common to be joined while they are packed.
#[derive(Clone, Copy, PartialEq)]
pub struct Packing {
    blocks: Blocks,
    /// Three with zero points, and else two.
    operands: usize,
}

/// How `weights` are packed, if the kernels take that.
pub fn packing(graph: &Graph, weights: Value) -> Option<Packing> {
    let Op::Dequantize(blocks) = graph[weights].op else { return None };
    let is_whole = graph[weights].shape.last()?.is_multiple_of(32);
    (is_whole && blocks.size >= 16 && blocks.size.is_power_of_two())
        .then_some(Packing { blocks, operands: graph[weights].inputs.len() })
}

/// Whole rows of a table are picked first, and only those unpacked.
fn lookup(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    let (table, rank) = (&old[node.inputs[0]], node.shape.len());
    let (Op::Gather { coordinates, sizes }, &Op::Dequantize(blocks), &[rows, width]) =
        (&node.op, &table.op, &table.shape[..])
    else {
        return Ok(None);
    };
    let picks_rows = *sizes == [rows]
        && node.shape.last() == Some(&width)
        && *coordinates == [Index::var(rank, rows), Index::var(rank - 1, width)];
    let ids = pass.copy(node.inputs[1])?;
    if !picks_rows || pass.builder.varies_along(ids, rank - 1) {
        return Ok(None);
    }
    let (tables, leading) = (pass.inputs(node.inputs[0])?, &node.shape[..rank - 1]);
    pass.stand_for(&[value]);
    let ids = pass.builder.view(ids, leading, Index::axes(&[leading, &[1]].concat()))?;
    let picked: Vec<_> = tables.into_iter().map(|table| pass.builder.take(table, 0, ids)).try_collect()?;
    pass.builder.unpack(blocks, &picked).map(Some)
}

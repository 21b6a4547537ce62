//! Splits the matmul of a gated MLP whose value and gate are the two halves of one result, as in GEGLU.
//!
//! The gating then joins the epilogue of the second half, and needs neither a kernel nor the whole result in memory.

use super::{Pass, has_weights, is_per_column};
use anyhow::Result;
use itertools::Itertools;
use truexec_ir::{Graph, Index, Op, Value};

/// With fewer rows the launch of a second matmul costs more than that of the gating.
const MIN_ROWS: usize = 256;

pub fn split_halves(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    let Some(start) = half_start(old, value) else { return Ok(None) };
    let (whole, last) = (node.inputs[0], node.shape.len() - 1);
    let is_gated = |&half: &Value| {
        half_start(old, half).is_some()
            && pass.users[half.0].iter().any(|&user| matches!(old[user].op, Op::Map(_)))
    };
    // From the result back to the matmul, through its bias and scales.
    let before = |&step: &Value| {
        let varying = old[step].inputs.iter().copied().filter(|&input| !is_per_column(old, input));
        let input = varying.exactly_one().ok().filter(|_| matches!(old[step].op, Op::Map(_)))?;
        pass.only_user(input).map(|_| input)
    };
    let mut steps = std::iter::successors(Some(whole), before).collect_vec();
    let matmul = steps.pop().filter(|&matmul| has_weights(old, matmul) && !pass.keeps_weights(matmul));
    let applies = node.elements() / node.shape[last] >= MIN_ROWS
        && !pass.is_output[whole.0]
        && pass.users[whole.0].iter().all(is_gated);
    let Some(matmul) = matmul.filter(|_| applies) else { return Ok(None) };

    let (operands, width) = (pass.inputs(matmul)?, node.shape[last]);
    pass.stand_for(&[matmul]);
    let weights = pass.builder.slice(operands[1], 0, start, width, 1)?;
    let mut half = pass.builder.matmul_transposed(operands[0], weights)?;
    for &step in steps.iter().rev() {
        let inputs = pass.inputs(step)?;
        pass.stand_for(&[step]);
        let halved =
            inputs.iter().zip(&old[step].inputs).map(|(&input, &was)| match is_per_column(old, was) {
                true => pass.builder.slice(input, last, start, width, 1),
                false => Ok(half),
            });
        let halved: Vec<_> = halved.try_collect()?;
        half = pass.builder.copy(&old[step], &halved)?;
    }
    Ok(Some(half))
}

/// Where `value` starts on the last axis of its source, if it is one half of that.
fn half_start(graph: &Graph, value: Value) -> Option<usize> {
    let node = &graph[value];
    let Op::View { coordinates, fill: None } = &node.op else { return None };
    let ((&width, rows), source) = (node.shape.split_last()?, &graph[node.inputs[0]]);
    let (mut wanted, start) = (Index::axes(&node.shape), coordinates.last()?.offset());
    wanted[rows.len()] = wanted[rows.len()].clone() + start;
    let is_half = *coordinates == wanted && source.shape == [rows, &[2 * width]].concat();
    (is_half && !node.is_constant && (start as usize).is_multiple_of(width)).then_some(start as usize)
}

//! Runs the sum of two pointwise convolutions, as in a residual block with a projection, as one with both their Ks.
//!
//! Their inputs are written side by side in place, and neither result is stored. A batch norm goes into the weights.

use super::{Pass, is_vector_along};
use anyhow::Result;
use itertools::Itertools;
use truexec_ir::{Index, Op, ScalarOp, Value, WindowAxis};

/// Each input starts at a whole vector of an epilogue.
const CHANNEL_UNIT: usize = 8;
/// A bias and a batch norm.
const MAX_STEPS: usize = 4;

/// One term of the sum.
struct Term {
    conv: Value,
    /// What follows the convolution, in order: each multiplies, adds or subtracts a value for each channel.
    steps: Vec<Value>,
}

/// A term as a dense convolution and a bias, in the new graph.
struct Folded {
    input: Value,
    weights: Value,
    bias: Value,
}

pub fn merge(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let node = &pass.old[value];
    let (Op::Map(ScalarOp::Add), &[a, b]) = (&node.op, &node.inputs[..]) else { return Ok(None) };
    let (Some(a), Some(b)) = (Term::ending_at(pass, a), Term::ending_at(pass, b)) else { return Ok(None) };
    if a.conv == b.conv || pass.precisions().gemm(a.conv) != pass.precisions().gemm(b.conv) {
        return Ok(None);
    }
    let (first, second) = (a.fold(pass)?, b.fold(pass)?);
    pass.stand_for(&[vec![a.conv, b.conv], a.steps, b.steps, vec![value]].concat());
    let builder = &mut pass.builder;
    let input = builder.concat(&[first.input, second.input], 1)?;
    let weights = builder.concat(&[first.weights, second.weights], 1)?;
    let sum = builder.conv(input, weights, 1, &vec![WindowAxis::DENSE; node.shape.len() - 2])?;
    let bias = builder.map(ScalarOp::Add, &[first.bias, second.bias])?;
    builder.map(ScalarOp::Add, &[sum, bias]).map(Some)
}

impl Term {
    fn ending_at(pass: &Pass, end: Value) -> Option<Self> {
        let old = pass.old;
        let before = |&step: &Value| match (&old[step].op, &old[step].inputs[..]) {
            (Op::Map(ScalarOp::Add | ScalarOp::Sub | ScalarOp::Mul), &[x, vector])
                if old[step].shape.len() > 2 =>
            {
                is_vector_along(old, vector, 1).then_some(x)
            }
            _ => None,
        };
        let mut steps = std::iter::successors(Some(end), before).take(MAX_STEPS + 1).collect_vec();
        let is_private =
            |&part: &Value| pass.only_user(part).is_some() && pass.options.pin(&old[part]).is_none();
        steps.iter().all(is_private).then_some(())?;
        let conv = steps.pop()?;
        steps.reverse();
        let Op::Conv { groups: 1, window } = &old[conv].op else { return None };
        let [input, filter] = [0, 1].map(|operand| &old[old[conv].inputs[operand]]);
        let is_pointwise = filter.shape[2..].iter().all(|&taps| taps == 1)
            && window.iter().all(|axis| axis.padding == [0, 0]);
        // Two 8-bit terms have scales of their own, which their weights cannot take.
        let can_merge = is_pointwise
            && filter.is_constant
            && !input.is_constant
            && filter.shape[1].is_multiple_of(CHANNEL_UNIT)
            && filter.dtype == old[conv].dtype;
        can_merge.then_some(Self { conv, steps })
    }

    fn fold(&self, pass: &mut Pass) -> Result<Folded> {
        let (old, conv) = (pass.old, &pass.old[self.conv]);
        let (mut weights, mut bias) = (pass.copy(conv.inputs[1])?, pass.builder.scalar(conv.dtype, 0.0));
        for &step in &self.steps {
            let Op::Map(op) = old[step].op else { unreachable!("a step is elementwise") };
            let vector = old[step].inputs[1];
            let (spread, channels) = (pass.copy(vector)?, pass.vector_along(vector, 1)?);
            pass.stand_for(&[step]);
            let builder = &mut pass.builder;
            bias = builder.map(op, &[bias, spread])?;
            if op == ScalarOp::Mul {
                let filter = &old[conv.inputs[1]].shape;
                let scales = builder.view(channels, filter, vec![Index::var(0, filter[0])])?;
                weights = builder.map(op, &[weights, scales])?;
            }
        }
        Ok(Folded { input: self.sampled_input(pass)?, weights, bias })
    }

    /// The pixels that the convolution reads.
    fn sampled_input(&self, pass: &mut Pass) -> Result<Value> {
        let conv = &pass.old[self.conv];
        let Op::Conv { window, .. } = &conv.op else { unreachable!("a term is a convolution") };
        let (input, mut shape) = (pass.copy(conv.inputs[0])?, conv.shape.clone());
        shape[1] = pass.builder.shape(input)[1];
        let steps = [1, 1].into_iter().chain(window.iter().map(|axis| axis.stride));
        let at = Index::axes(&shape).into_iter().zip(steps).map(|(index, step)| index * step as i64);
        pass.stand_for(&[]);
        pass.builder.view(input, &shape, at.collect())
    }
}

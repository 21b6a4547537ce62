//! Runs the GEMMs that share an input as one: a layer's queries, keys and values, or the branches of a CSP block.

use super::packed::packing;
use super::{Pass, has_weights, is_vector_along};
use anyhow::Result;
use itertools::Itertools;
use truexec_ir::{Graph, Op, ScalarOp, Value};

/// Each slice names all of its siblings, so merging takes time with the square of their number.
const MAX_READERS: usize = 64;
const MAX_STEPS: usize = 24;
/// A convolution reads a slice of this many channels in place, in any precision.
const CHANNEL_UNIT: usize = 16;

/// The siblings, and how far their results go on alike.
struct Siblings {
    /// The axis of their columns.
    axis: usize,
    widths: Vec<usize>,
    /// The GEMMs, and then elementwise steps.
    steps: Vec<Step>,
}

/// What the merged result goes through next.
struct Step {
    /// The node that the step is copied from.
    leader: Value,
    /// Each sibling's result after it. One that lacks a scale or a bias keeps the result that it had.
    results: Vec<Value>,
    /// For each operand of the leader.
    operands: Vec<Operand>,
}

enum Operand {
    Step(usize),
    /// A constant of each sibling that takes the step.
    PerColumn(Vec<Option<Value>>),
}

pub fn merge(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let Some(mut siblings) = Siblings::led_by(pass, value) else { return Ok(None) };
    while let Some(step) = siblings.next_step(pass).filter(|_| siblings.steps.len() < MAX_STEPS) {
        siblings.steps.push(step);
    }
    if siblings.slices_suffice(pass) {
        siblings.build(pass)?;
    }
    Ok(pass.copies[value.0])
}

/// The axis of the columns of `value`, if that is a GEMM with constant weights.
fn column_axis(graph: &Graph, value: Value) -> Option<usize> {
    let node = &graph[value];
    match node.op {
        Op::Conv { groups: 1, .. } => {
            let has_weights = !node.is_constant && graph[node.inputs[1]].is_constant;
            (has_weights && node.shape[1].is_multiple_of(CHANNEL_UNIT)).then_some(1)
        }
        _ => has_weights(graph, value).then(|| node.shape.len() - 1),
    }
}

impl Siblings {
    fn led_by(pass: &Pass, first: Value) -> Option<Self> {
        let (old, axis) = (pass.old, column_axis(pass.old, first)?);
        let readers = &pass.users[old[first].inputs[0].0];
        let filter = |gemm: Value| &old[old[gemm].inputs[1]].shape[1..];
        let is_alike = |&other: &Value| {
            old[other].op == old[first].op
                && column_axis(old, other).is_some()
                && filter(other) == filter(first)
                && packing(old, old[other].inputs[1]) == packing(old, old[first].inputs[1])
                && pass.options.pin(&old[other]).is_none()
                && (other == first || pass.precisions().gemm(other) == pass.precisions().gemm(first))
        };
        let results = (readers.len() <= MAX_READERS).then(|| readers.iter().copied().filter(is_alike))?;
        let results = results.collect_vec();
        let widths = results.iter().map(|&gemm| old[gemm].shape[axis]).collect();
        (results.len() > 1 && results[0] == first).then(|| Self {
            axis,
            widths,
            steps: vec![Step { leader: first, results, operands: Vec::new() }],
        })
    }

    fn next_step(&self, pass: &Pass) -> Option<Step> {
        let results = self.steps.iter().flat_map(|step| step.results.iter().enumerate());
        let users = results
            .flat_map(|(sibling, result)| pass.users[result.0].iter().map(move |&user| (sibling, user)));
        let mut new = users.filter(|&(_, user)| matches!(pass.old[user].op, Op::Map(_)) && !self.has(user));
        new.find_map(|(sibling, leader)| self.step_like(pass, sibling, leader))
    }

    /// The step in which the other siblings do what `leader` does in `sibling`.
    fn step_like(&self, pass: &Pass, sibling: usize, leader: Value) -> Option<Step> {
        let (old, node) = (pass.old, &pass.old[leader]);
        let step_of = |input: &Value| self.steps.iter().rposition(|step| step.results[sibling] == *input);
        let sources = node.inputs.iter().map(step_of).collect_vec();
        let before = &self.steps[sources.iter().find_map(|&source| source)?].results;
        let twin_of = |other: usize| {
            pass.users[before[other].0].iter().copied().find(|&user| {
                let is_alike = |(&input, source): (&Value, &Option<usize>)| match *source {
                    Some(step) => self.steps[step].results[other] == input,
                    None => is_vector_along(old, input, self.axis),
                };
                (&old[user].op, old[user].dtype) == (&node.op, node.dtype)
                    && !self.has(user)
                    && old[user].inputs.iter().zip(&sources).all(is_alike)
            })
        };
        let twins = (0..before.len()).map(twin_of).collect_vec();
        // A sibling without a scale or a bias is given one that changes nothing.
        let has_identity =
            matches!(node.op, Op::Map(ScalarOp::Add | ScalarOp::Mul)) && sources.contains(&None);
        (twins[sibling].is_some() && (has_identity || !twins.contains(&None))).then_some(())?;
        let operand = |(position, source): (usize, &Option<usize>)| match *source {
            Some(step) => Operand::Step(step),
            None => {
                Operand::PerColumn(twins.iter().map(|twin| Some(old[(*twin)?].inputs[position])).collect())
            }
        };
        Some(Step {
            leader,
            results: twins.iter().zip(before).map(|(twin, &before)| twin.unwrap_or(before)).collect(),
            operands: sources.iter().enumerate().map(operand).collect(),
        })
    }

    fn has(&self, value: Value) -> bool {
        self.steps.iter().any(|step| step.results.contains(&value))
    }

    /// A slice of the merged result has no epilogue of its own, so other work on it would need a kernel. And each
    /// step that is read from outside is stored in full.
    fn slices_suffice(&self, pass: &Pass) -> bool {
        let (old, last) = (pass.old, &self.steps[self.steps.len() - 1]);
        let is_conv = matches!(old[self.steps[0].leader].op, Op::Conv { .. });
        let takes_a_slice = |user: Value| match old[user].op {
            Op::Conv { .. } | Op::Concat(_) => is_conv,
            Op::View { .. } | Op::MatMul => !is_conv,
            _ => false,
        };
        self.steps.iter().flat_map(|step| &step.results).all(|result| {
            let is_served =
                |&user: &Value| self.has(user) || last.results.contains(result) && takes_a_slice(user);
            !pass.is_output[result.0] && pass.users[result.0].iter().all(is_served)
        })
    }

    fn build(&self, pass: &mut Pass) -> Result<()> {
        let (old, mut merged, mut covered) = (pass.old, Vec::new(), Vec::new());
        for Step { leader, results, operands } in &self.steps {
            let (node, mut inputs) = (&old[*leader], Vec::new());
            let own = results.iter().copied().filter(|result| !covered.contains(result)).collect_vec();
            for operand in operands {
                inputs.push(match operand {
                    Operand::Step(step) => merged[*step],
                    Operand::PerColumn(constants) => self.joined(pass, *leader, constants)?,
                });
            }
            if operands.is_empty() {
                let weights: Vec<_> = own.iter().map(|&gemm| pass.copy(old[gemm].inputs[1])).try_collect()?;
                inputs.push(pass.copy(node.inputs[0])?);
                pass.stand_for(&own);
                inputs.push(pass.builder.concat(&weights, 0)?);
            }
            pass.stand_for(&own);
            merged.push(match &node.op {
                Op::MatMul => pass.builder.matmul_transposed(inputs[0], inputs[1])?,
                Op::Conv { window, .. } => pass.builder.conv(inputs[0], inputs[1], 1, window)?,
                _ => pass.builder.copy(node, &inputs)?,
            });
            covered.extend(own);
        }
        let (last, mut start) = (self.steps.len() - 1, 0);
        for (result, &width) in self.steps[last].results.iter().zip(&self.widths) {
            pass.copies[result.0] = Some(pass.builder.slice(merged[last], self.axis, start, width, 1)?);
            start += width;
        }
        Ok(())
    }

    /// The siblings' operands of the step `leader` side by side, ready to be broadcast.
    fn joined(&self, pass: &mut Pass, leader: Value, constants: &[Option<Value>]) -> Result<Value> {
        let (old, node) = (pass.old, &pass.old[leader]);
        let dtype = constants.iter().flatten().next().map_or(node.dtype, |&constant| old[constant].dtype);
        if let Ok(Some(number)) =
            constants.iter().map(|constant| old.uniform_value((*constant)?)).all_equal_value()
        {
            return Ok(pass.builder.scalar(dtype, number));
        }
        let mut parts = Vec::new();
        for (constant, &width) in constants.iter().zip(&self.widths) {
            parts.push(match *constant {
                Some(constant) => pass.vector_along(constant, self.axis)?,
                None => pass.builder.full(dtype, &[width], i64::from(node.op == Op::Map(ScalarOp::Mul)))?,
            });
        }
        pass.stand_for(&[leader]);
        let (columns, mut shape) = (pass.builder.concat(&parts, 0)?, vec![1; node.shape.len() - self.axis]);
        shape[0] = self.widths.iter().sum();
        pass.builder.reshape(columns, &shape)
    }
}

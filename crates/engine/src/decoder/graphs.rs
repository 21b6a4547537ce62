//! Closes a decoder's loop on the device: its graphs choose the next token, and a step takes it from there.
//!
//! So a step needs nothing from the host, which can queue the next while one runs.

use super::prompt::LAST;
use crate::state::roles::Role;
use crate::state::wiring::{LENGTH, Stateful, Wired, copy_graph, named};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use std::collections::HashMap;
use truexec_import::Liveness;
use truexec_ir::{Builder, Graph, Index, Op, ScalarOp, Value};
use truexec_tensor::{DType, Dims};

/// The state that has each sample's latest token.
const TOKEN: &str = "latest token";
/// The state that counts the steps.
const STEPS: &str = "steps taken";
/// The states that a decoder has besides the model's.
pub const STATES: [&str; 2] = [TOKEN, STEPS];

/// What the output has in the place of a token whose logit is not finite.
pub const NOT_FINITE: i64 = -1;

/// A graph whose outputs are the next token of each sample, and any counts that the host must check.
pub struct Choosing {
    pub graph: Graph,
    /// Whether each sample's last token may lie anywhere. Otherwise the model itself picks the last position.
    pub takes_padding: bool,
}

pub fn choosing(
    model: &Stateful,
    Wired { graph: wired, live, .. }: &Wired,
    is_step: bool,
) -> Result<Choosing> {
    let mut builder = Builder::default();
    let as_input = |(name, value): &(String, Value)| {
        (*value, builder.input(name, wired[*value].dtype, &wired[*value].shape))
    };
    let mut inputs: HashMap<_, _> = wired.inputs.iter().map(as_input).collect();
    let tokens = model.input(Role::Tokens).context("the model takes no tokens")?;
    let sizes = wired[named(&wired.inputs, &tokens.info.name)?].shape.clone();
    let (token, steps) =
        (builder.input(TOKEN, DType::I64, &sizes[..1]), builder.input(STEPS, DType::I64, &[]));
    let last = (!is_step).then(|| builder.input(LAST, DType::I64, &sizes[..1]));
    if is_step {
        let length = builder.map(ScalarOp::Add, &[inputs[&named(&wired.inputs, LENGTH)?], steps])?;
        for input in &model.inputs {
            let old = named(&wired.inputs, &input.info.name)?;
            let role = if input.grows() && model.has_cache() { Role::Given } else { input.role };
            inputs
                .insert(old, advanced(&mut builder, role, inputs[&old], Counters { token, steps, length })?);
        }
        inputs.insert(named(&wired.inputs, LENGTH)?, length);
    }
    let copies = copy_graph(&mut builder, wired, |_, value| Ok(inputs.get(&value).copied()))?;

    let is_state = |name: &str| model.pairs.iter().any(|pair| pair.input.name == name);
    let (states, others): (Vec<_>, Vec<_>) = wired
        .outputs
        .iter()
        .map(|(name, value)| (name.clone(), copies[value.0]))
        .partition(|(name, _)| is_state(name));
    let (name, logits) = others
        .iter()
        .find(|(name, _)| name == "logits")
        .or(others.first())
        .context("the model has no logits")?;
    let position = model.source.model.graph.outputs.iter().position(|output| output.name == *name);
    ensure!(position.is_some_and(|own| !live.is_counted(own)), "the data decides the shape of `{name}`");
    let takes_padding = builder.shape(*logits).iter().rev().skip(1).product::<usize>() > sizes[0];
    let logits = last_logits(&mut builder, *logits, &sizes, last)
        .with_context(|| format!("in the output `{name}`"))?;
    let best = builder.sort_order(logits, 1, 1, true)?;
    let best = builder.reshape(best, &sizes[..1])?;
    let checked = unless_not_finite(&mut builder, logits, best)?;
    let counted = is_step.then(|| builder.map_scalar(ScalarOp::Add, steps, 1)).transpose()?;
    let counts = others.iter().find(|(name, _)| name == Liveness::COUNTS).filter(|_| live.checks_counts());
    let own = [
        ("token", Some(checked)),
        (Liveness::COUNTS, counts.map(|&(_, value)| value)),
        (TOKEN, Some(best)),
        (STEPS, counted),
    ];
    let own = own.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
    Ok(Choosing { graph: builder.finish(own.chain(states)), takes_padding })
}

/// `best`, or [`NOT_FINITE`] where its logit is. NaN sorts as the greatest.
fn unless_not_finite(builder: &mut Builder, logits: Value, best: Value) -> Result<Value> {
    let (batch, vocabulary) = (builder.shape(logits)[0], builder.shape(logits)[1]);
    let logit = builder.gather(logits, &[batch], Index::axes(&[batch, vocabulary]), &[(best, vocabulary)])?;
    let magnitude = builder.map(ScalarOp::Abs, &[logit])?;
    let is_finite = builder.map_scalar(ScalarOp::Less, magnitude, f64::INFINITY)?;
    let mark = builder.scalar(DType::I64, NOT_FINITE);
    builder.map(ScalarOp::Select, &[is_finite, best, mark])
}

/// What changes from step to step.
#[derive(Clone, Copy)]
struct Counters {
    token: Value,
    steps: Value,
    /// The positions that are cached.
    length: Value,
}

/// An input of the first step, as it is in the present one.
fn advanced(builder: &mut Builder, role: Role, first: Value, counters: Counters) -> Result<Value> {
    let (dtype, shape) = (builder.dtype(first), builder.shape(first).to_vec());
    match role {
        Role::Tokens => builder.reshape(counters.token, &shape).and_then(|token| builder.cast(token, dtype)),
        Role::Positions | Role::Start | Role::Total | Role::Last => {
            let steps = builder.cast(counters.steps, dtype)?;
            builder.map(ScalarOp::Add, &[first, steps])
        }
        // One of a fixed width hides what is still to come.
        Role::Mask => {
            let (positions, hidden) = (builder.iota(shape[1])?, builder.scalar(dtype, 0));
            let is_written = builder.map(ScalarOp::LessEqual, &[positions, counters.length])?;
            builder.map(ScalarOp::Select, &[is_written, first, hidden])
        }
        Role::UsesCache | Role::Given => Ok(first),
    }
}

/// The logits of each sample's `last` position, as samples x vocabulary. `sizes` are the samples and the tokens.
fn last_logits(builder: &mut Builder, logits: Value, sizes: &[usize], last: Option<Value>) -> Result<Value> {
    let (shape, batch) = (builder.shape(logits).to_vec(), sizes[0]);
    let (vocabulary, rows) =
        shape.split_last().map_or((0, 0), |(&vocabulary, rows)| (vocabulary, rows.iter().product()));
    ensure!(
        builder.dtype(logits).is_float() && vocabulary > 0 && (rows == batch || rows == batch * sizes[1]),
        "logits are floats of batch x tokens x vocabulary, but these are {} {}",
        builder.dtype(logits),
        Dims(&shape)
    );
    let Some(last) = last.filter(|_| rows > batch) else {
        return builder.reshape(logits, &[batch, vocabulary]);
    };
    let samples = builder.iota(batch)?;
    let firsts = builder.map_scalar(ScalarOp::Mul, samples, sizes[1] as i64)?;
    let rows = builder.map(ScalarOp::Add, &[firsts, last])?;
    Rows { rows, known: HashMap::new() }.of(builder, logits)
}

/// Picks some rows before the last matmul and not after it, which spares the largest GEMM all others.
struct Rows {
    rows: Value,
    known: HashMap<Value, Value>,
}

impl Rows {
    /// Bounds the recursion. A head has a bias, a scale and a cap at most.
    const MAX_NODES: usize = 32;

    fn of(&mut self, builder: &mut Builder, value: Value) -> Result<Value> {
        if let Some(&known) = self.known.get(&value) {
            return Ok(known);
        }
        self.known.insert(value, value);
        let (node, count) = (builder.graph()[value].clone(), builder.shape(self.rows)[0]);
        let (&width, leading) = node.shape.split_last().context("a row has an axis")?;
        let is_reshape = |builder: &Builder, coordinates: &[Index]| {
            let source = &builder.graph()[node.inputs[0]];
            let in_order = Index::flatten(&Index::axes(&node.shape), &node.shape);
            (source.shape.last(), source.elements()) == (Some(&width), node.elements())
                && Index::flatten(coordinates, &source.shape) == in_order
        };
        let picked = match &node.op {
            _ if (0..leading.len()).all(|axis| !builder.varies_along(value, axis)) => {
                let first_row = [vec![Index::default(); leading.len()], vec![Index::var(1, width)]].concat();
                builder.view(value, &[count, width], first_row)?
            }
            Op::View { coordinates, fill: None } if is_reshape(builder, coordinates) => {
                self.of(builder, node.inputs[0])?
            }
            Op::Map(_) if self.known.len() < Self::MAX_NODES => {
                let inputs: Vec<_> =
                    node.inputs.iter().map(|&input| self.of(builder, input)).try_collect()?;
                builder.set_origins(node.origins.iter().cloned());
                builder.copy(&node, &inputs)?
            }
            Op::MatMul if builder.shape(node.inputs[1]).len() == 2 => {
                builder.set_origins(node.origins.iter().cloned());
                let hidden = self.taken(builder, node.inputs[0])?;
                builder.matmul_transposed(hidden, node.inputs[1])?
            }
            _ => self.taken(builder, value)?,
        };
        self.known.insert(value, picked);
        Ok(picked)
    }

    fn taken(&self, builder: &mut Builder, value: Value) -> Result<Value> {
        let (shape, count) = (builder.shape(value).to_vec(), builder.shape(self.rows)[0]);
        let (&width, leading) = shape.split_last().context("a row has an axis")?;
        let (all, rows) = (leading.iter().product(), builder.reshape(self.rows, &[count, 1])?);
        let coordinates = [Index::var(2, all).unflatten(leading), vec![Index::var(1, width)]].concat();
        builder.gather(value, &[count, width], coordinates, &[(rows, all)])
    }
}

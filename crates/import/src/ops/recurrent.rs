//! Recurrent layers, unrolled. The inputs of all steps go through one matmul.

use super::activation::{elu, hard_sigmoid, leaky_relu, softplus, softsign, thresholded_relu};
use super::control::check_steps;
use super::indexing::reversed_within;
use super::{Operator, many};
use crate::call::Call;
use crate::expr::Expr;
use anyhow::{Result, bail, ensure};
use itertools::{Itertools, izip};
use truexec_tensor::{DType, Dims};

pub const OPERATORS: &[Operator] = &[
    many("GRU", |op| recur(op, op.inputs()?, 3, &["Sigmoid", "Tanh"], 1, gru_step)),
    many("LSTM", |op| lstm(op, op.inputs()?)),
    many("RNN", |op| recur(op, op.inputs()?, 1, &["Tanh"], 1, rnn_step)),
];

type Activation = Box<dyn Fn(Expr) -> Expr>;

/// One direction of a layer.
struct Cell<'a, 'f> {
    op: Call<'a>,
    direction: usize,
    /// `[gates * hidden, hidden]`.
    recurrence: Expr<'a>,
    recurrence_bias: Expr<'a>,
    activations: &'f [Activation],
}

/// From a step's projected input and the states before it, the states after it. The first is the output.
type Step = for<'a> fn(&Cell<'a, '_>, Expr<'a>, &[Expr<'a>]) -> Result<Vec<Expr<'a>>>;

impl<'a> Cell<'a, '_> {
    fn recurrent(&self, hidden: Expr<'a>) -> Result<Expr<'a>> {
        Ok(hidden.matmul_transposed(self.recurrence)? + self.recurrence_bias)
    }

    fn gate(&self, activation: usize, x: Expr<'a>) -> Expr<'a> {
        self.activations[activation](self.op.float("clip").map_or(x, |limit| x.clamp(-limit, limit)))
    }
}

pub fn lstm<'a>(op: Call<'a>, operands: [Expr<'a>; 3]) -> Result<Vec<Expr<'a>>> {
    recur(op, operands, 4, &["Sigmoid", "Tanh", "Tanh"], 2, lstm_step)
}

fn rnn_step<'a>(cell: &Cell<'a, '_>, x: Expr<'a>, states: &[Expr<'a>]) -> Result<Vec<Expr<'a>>> {
    Ok(vec![cell.gate(0, x + cell.recurrent(states[0])?)])
}

fn gru_step<'a>(cell: &Cell<'a, '_>, x: Expr<'a>, states: &[Expr<'a>]) -> Result<Vec<Expr<'a>>> {
    let (hidden, [update, reset, candidate]) = (states[0], x.chunks(1)?);
    let old: [_; 3] = cell.recurrent(hidden)?.chunks(1)?;
    let (update, reset) = (cell.gate(0, update + old[0]), cell.gate(0, reset + old[1]));
    let recalled = match cell.op.flag("linear_before_reset", false) {
        true => reset * old[2],
        false => {
            (reset * hidden).matmul_transposed(cell.recurrence.chunks::<3>(0)?[2])?
                + cell.recurrence_bias.chunks::<3>(0)?[2]
        }
    };
    Ok(vec![(1.0 - update) * cell.gate(1, candidate + recalled) + update * hidden])
}

fn lstm_step<'a>(cell: &Cell<'a, '_>, x: Expr<'a>, states: &[Expr<'a>]) -> Result<Vec<Expr<'a>>> {
    let [input, output, forget, candidate] = (x + cell.recurrent(states[0])?).chunks(1)?;
    let peepholes = cell.op.optional(7)?.map(|all| all.at(0, cell.direction)?.chunks::<3>(0)).transpose()?;
    let peeped =
        |gate: Expr<'a>, k: usize, memory| cell.gate(0, gate.plus(peepholes.map(|holes| holes[k] * memory)));
    let input = peeped(input, 0, states[1]);
    let forget = if cell.op.flag("input_forget", false) { 1.0 - input } else { peeped(forget, 2, states[1]) };
    let memory = forget * states[1] + input * cell.gate(1, candidate);
    Ok(vec![peeped(output, 1, memory) * cell.activations[2](memory), memory])
}

/// The functions of all directions. Each takes the next alpha and beta, if it has a use for them.
fn activations(op: Call, defaults: &[&str], directions: usize) -> Result<Vec<Activation>> {
    let count = defaults.len() * directions;
    let names = op
        .texts("activations")
        .map_or(defaults.repeat(directions), |names| names.iter().map(String::as_str).collect());
    ensure!(names.len() >= count, "it needs {count} activations, but it names {}", names.len());
    let [mut alphas, mut betas] =
        ["activation_alpha", "activation_beta"].map(|name| op.floats(name).unwrap_or_default().into_iter());
    let activation = |name: &&str| -> Result<Activation> {
        let name = name.to_lowercase();
        let takes_beta = matches!(&*name, "affine" | "scaledtanh" | "hardsigmoid");
        let alpha = (takes_beta || matches!(&*name, "leakyrelu" | "thresholdedrelu" | "elu"))
            .then(|| alphas.next())
            .flatten();
        let beta = takes_beta.then(|| betas.next()).flatten();
        Ok(match &*name {
            "relu" => Box::new(|x| x.max(0.0)),
            "tanh" => Box::new(|x| x.tanh()),
            "sigmoid" => Box::new(|x| x.sigmoid()),
            "softsign" => Box::new(softsign),
            "softplus" => Box::new(softplus),
            "affine" => Box::new(move |x| x * alpha.unwrap_or(1.0) + beta.unwrap_or(0.0)),
            "scaledtanh" => Box::new(move |x| (x * beta.unwrap_or(1.0)).tanh() * alpha.unwrap_or(1.0)),
            "hardsigmoid" => Box::new(move |x| hard_sigmoid(x, alpha, beta)),
            "leakyrelu" => Box::new(move |x| leaky_relu(x, alpha)),
            "thresholdedrelu" => Box::new(move |x| thresholded_relu(x, alpha)),
            "elu" => Box::new(move |x| elu(x, alpha.unwrap_or(1.0))),
            _ => bail!("the activation `{name}` is not supported"),
        })
    };
    names[..count].iter().map(activation).collect()
}

fn recur<'a>(
    op: Call<'a>,
    [x, weights, recurrences]: [Expr<'a>; 3],
    gates: usize,
    defaults: &[&str],
    state_count: usize,
    step: Step,
) -> Result<Vec<Expr<'a>>> {
    op.ignore(&["output_sequence"]);
    let is_batch_first = op.flag("layout", false);
    let batch_second = |x: Expr<'a>| if is_batch_first { x.move_axis(0, 1) } else { Ok(x) };
    let (x, order) = (batch_second(x)?, op.choice("direction", &["forward", "reverse", "bidirectional"])?);
    let ([length, batch, _], directions) = (x.dims()?, if order == "bidirectional" { 2 } else { 1 });
    let hidden = op.count("hidden_size", Some(recurrences.dims::<3>()?[2]))?;
    let wanted = [directions, gates * hidden, hidden];
    ensure!(
        recurrences.shape() == wanted,
        "R must be {}, but it is {}",
        Dims(&wanted),
        Dims(&recurrences.shape())
    );
    ensure!(length > 0, "its sequence is empty");
    check_steps(length)?;

    let activations = activations(op, defaults, directions)?;
    let biases = op.optional(3)?.unwrap_or(op.full(x.dtype(), &[directions, 2 * gates * hidden], 0)?);
    let lengths = op.optional(4)?.map(|lengths| lengths.cast(DType::I64).reshape(&[batch, 1])).transpose()?;
    let mut outputs = vec![Vec::new(); 1 + state_count];
    for (direction, activations) in activations.chunks(defaults.len()).enumerate() {
        let oriented = |x: Expr<'a>| match lengths {
            _ if direction == 0 && order != "reverse" => Ok(x),
            Some(lengths) => reversed_within(op, x, 0, lengths),
            None => x.reversed(0),
        };
        let [input_bias, recurrence_bias] = biases.at(0, direction)?.chunks(0)?;
        let cell =
            Cell { op, direction, recurrence: recurrences.at(0, direction)?, recurrence_bias, activations };
        let projected = oriented(x)?.matmul_transposed(weights.at(0, direction)?)? + input_bias;
        let initial = |k: usize| match op.optional(5 + k)? {
            Some(given) => batch_second(given)?.at(0, direction)?.reshape(&[batch, hidden]),
            None => op.full(x.dtype(), &[batch, hidden], 0),
        };
        let (mut states, mut history): (Vec<_>, _) =
            ((0..state_count).map(initial).try_collect()?, Vec::new());
        for time in 0..length {
            let next = step(&cell, projected.at(0, time)?, &states)?;
            let is_running = lengths.map_or(op.scalar(DType::Bool, true), |lengths| lengths.gt(time as f64));
            history.push(next[0].when(is_running, 0.0));
            states = izip!(next, states).map(|(next, old)| next.when(is_running, old)).collect();
        }
        states.insert(0, oriented(Expr::stack(&history, 0)?)?);
        izip!(&mut outputs, states).for_each(|(output, part)| output.push(part));
    }
    // The directions lie just before the batch, unless the batch comes first.
    let joined = |parts: &Vec<Expr<'a>>| {
        let axis = parts[0].rank().saturating_sub(2);
        Expr::stack(parts, axis)?.move_axis(axis + 1, if is_batch_first { 0 } else { axis + 1 })
    };
    outputs.iter().map(joined).collect()
}

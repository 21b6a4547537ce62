//! Recurrent layers. The inputs of all steps go through one matmul. The usual cells then become one node, and the
//! others are unrolled.

use super::activation::{elu, hard_sigmoid, leaky_relu, softplus, softsign, thresholded_relu};
use super::{Operator, many};
use crate::call::Call;
use crate::expr::Expr;
use crate::limits::check_steps;
use anyhow::{Result, bail, ensure};
use itertools::{Itertools, izip};
use truexec_ir::{Cell, Recurrence};
use truexec_tensor::{DType, Dims};

pub const OPERATORS: &[Operator] = &[
    many("GRU", |op| recur(op, op.inputs()?, Cell::Gru)),
    many("LSTM", |op| lstm(op, op.inputs()?)),
    many("RNN", |op| recur(op, op.inputs()?, Cell::Rnn)),
];

type Activation = Box<dyn Fn(Expr) -> Expr>;

/// One direction of a layer.
struct Direction<'a, 'f> {
    op: Call<'a>,
    direction: usize,
    /// `[gates * hidden, hidden]`.
    recurrence: Expr<'a>,
    recurrence_bias: Expr<'a>,
    activations: &'f [Activation],
}

/// From a step's projected input and the states before it, the states after it. The first is the output.
type Step = for<'a> fn(&Direction<'a, '_>, Expr<'a>, &[Expr<'a>]) -> Result<Vec<Expr<'a>>>;

impl<'a> Direction<'a, '_> {
    fn recurrent(&self, hidden: Expr<'a>) -> Result<Expr<'a>> {
        Ok(hidden.matmul_transposed(self.recurrence)? + self.recurrence_bias)
    }

    fn gate(&self, activation: usize, x: Expr<'a>) -> Expr<'a> {
        self.activations[activation](self.op.float("clip").map_or(x, |limit| x.clamp(-limit, limit)))
    }
}

pub fn lstm<'a>(op: Call<'a>, operands: [Expr<'a>; 3]) -> Result<Vec<Expr<'a>>> {
    recur(op, operands, Cell::Lstm)
}

fn rnn_step<'a>(cell: &Direction<'a, '_>, x: Expr<'a>, states: &[Expr<'a>]) -> Result<Vec<Expr<'a>>> {
    Ok(vec![cell.gate(0, x + cell.recurrent(states[0])?)])
}

fn gru_step<'a>(cell: &Direction<'a, '_>, x: Expr<'a>, states: &[Expr<'a>]) -> Result<Vec<Expr<'a>>> {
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

fn lstm_step<'a>(cell: &Direction<'a, '_>, x: Expr<'a>, states: &[Expr<'a>]) -> Result<Vec<Expr<'a>>> {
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

/// A layer's operands, with the time first and the batch second.
struct Layer<'a> {
    op: Call<'a>,
    recurrence: Recurrence,
    /// `[T, B, D, gates * H]`, with its bias.
    projected: Expr<'a>,
    /// `[D, gates * H, H]`.
    weights: Expr<'a>,
    /// `[D, gates * H]`.
    bias: Expr<'a>,
    /// Each is `[D, B, H]`.
    initial: Vec<Expr<'a>>,
    /// `[B]`.
    lengths: Option<Expr<'a>>,
}

fn recur<'a>(op: Call<'a>, [x, input_weights, weights]: [Expr<'a>; 3], cell: Cell) -> Result<Vec<Expr<'a>>> {
    op.ignore(&["output_sequence"]);
    let is_batch_first = op.flag("layout", false);
    let batch_second = |x: Expr<'a>| if is_batch_first { x.move_axis(0, 1) } else { Ok(x) };
    let (x, order) = (batch_second(x)?, op.choice("direction", &["forward", "reverse", "bidirectional"])?);
    let [steps, samples, _] = x.sizes_of()?;
    // The layer runs at the bounds, with lengths that end where the live steps and samples do.
    let within = |x: Expr<'a>, axis| x.fitted(axis, samples)?.masked(&[axis], 0);
    let x = x.at_bound();
    let ([length, batch, inputs], directions) = (x.dims()?, if order == "bidirectional" { 2 } else { 1 });
    let hidden = op.count("hidden_size", Some(weights.dims::<3>()?[2]))?;
    let width = cell.gates() * hidden;
    for (name, operand, columns) in [("W", input_weights, inputs), ("R", weights, hidden)] {
        let (found, wanted) = (operand.shape(), [directions, width, columns]);
        ensure!(found == wanted, "{name} must be {}, but it is {}", Dims(&wanted), Dims(&found));
    }
    ensure!(length > 0, "its sequence is empty");

    let biases = op.optional(3)?.unwrap_or(op.full(x.dtype(), &[directions, 2 * width], 0)?);
    let [input_bias, bias] = biases.chunks(1)?;
    let projected = x.matmul_transposed(input_weights.reshape(&[directions * width, inputs])?)?
        + input_bias.flattened()?;
    let initial = |state: usize| match op.optional(5 + state)? {
        Some(given) => within(batch_second(given)?, 1)?.reshape(&[directions, batch, hidden]),
        None => op.full(x.dtype(), &[directions, batch, hidden], 0),
    };
    let given = op.optional(4)?.map(|lengths| lengths.cast(DType::I64).reshape(&[samples])).transpose()?;
    let lengths = match steps.is_live() {
        true => Some(given.map_or(steps.scalar(op.session), |given| given.min(steps)).broadcast(&[samples])?),
        false => given,
    };
    let layer = Layer {
        op,
        recurrence: Recurrence { cell, first_reversed: usize::from(order != "reverse") },
        projected: projected.reshape(&[length, batch, directions, width])?,
        weights,
        bias,
        initial: (0..cell.states()).map(initial).try_collect()?,
        lengths: lengths.map(|lengths| within(lengths, 0)).transpose()?,
    };
    let outputs = if layer.is_usual()? { layer.as_one_node()? } else { layer.unrolled()? };
    // The directions lie just before the batch, unless the batch comes first.
    let arranged = |output: Expr<'a>| {
        let batch = output.rank() - 2;
        let output = if output.rank() == 4 { output.with_size(0, steps)? } else { output };
        output.with_size(batch, samples)?.move_axis(batch, if is_batch_first { 0 } else { batch })
    };
    outputs.into_iter().map(arranged).collect()
}

impl<'a> Layer<'a> {
    fn default_activations(&self) -> &'static [&'static str] {
        match self.recurrence.cell {
            Cell::Rnn => &["Tanh"],
            Cell::Gru => &["Sigmoid", "Tanh"],
            Cell::Lstm => &["Sigmoid", "Tanh", "Tanh"],
        }
    }

    /// Whether [`Cell::step`] is its step.
    fn is_usual(&self) -> Result<bool> {
        let (op, defaults) = (self.op, self.default_activations().repeat(self.weights.shape()[0]));
        let has_defaults =
            op.texts("activations").is_none_or(|names| names.iter().take(defaults.len()).eq(&defaults));
        let is_plain = match self.recurrence.cell {
            Cell::Rnn => true,
            Cell::Gru => op.flag("linear_before_reset", false),
            Cell::Lstm => !op.flag("input_forget", false) && op.optional(7)?.is_none(),
        };
        let has_kernel = matches!(self.projected.dtype(), DType::F32 | DType::F16 | DType::Bf16)
            && self.projected.elements() > 0;
        Ok(has_defaults && is_plain && has_kernel && op.float("clip").is_none())
    }

    /// The outputs as `[T, D, B, H]`, and then each state as `[D, B, H]`.
    fn as_one_node(&self) -> Result<Vec<Expr<'a>>> {
        // The default activations have no use for these.
        self.op.ignore(&["activation_alpha", "activation_beta"]);
        let [length, batch, ..] = self.projected.dims::<4>()?;
        let lengths = self.lengths.unwrap_or(self.op.full(DType::I64, &[batch], length as i64)?);
        let initial = Expr::stack(&self.initial, 0)?.move_axis(1, 2)?;
        let result =
            self.projected.recurrent(self.recurrence, [self.weights, self.bias, initial, lengths])?;
        let result = result.move_axis(1, 2)?;
        let states = (length..length + self.initial.len()).map(|state| result.at(0, state));
        [result.slice(0, 0, length)].into_iter().chain(states).collect()
    }

    /// The same, for any cell.
    fn unrolled(&self) -> Result<Vec<Expr<'a>>> {
        let (op, [length, batch, directions, _]) = (self.op, self.projected.dims()?);
        check_steps(length)?;
        let step: Step = match self.recurrence.cell {
            Cell::Rnn => rnn_step,
            Cell::Gru => gru_step,
            Cell::Lstm => lstm_step,
        };
        let lengths = self.lengths.map(|lengths| lengths.reshape(&[batch, 1])).transpose()?;
        let (defaults, mut outputs) = (self.default_activations(), vec![Vec::new(); 1 + self.initial.len()]);
        for (direction, activations) in
            activations(op, defaults, directions)?.chunks(defaults.len()).enumerate()
        {
            let (recurrence, recurrence_bias) = (self.weights.at(0, direction)?, self.bias.at(0, direction)?);
            let cell = Direction { op, direction, recurrence, recurrence_bias, activations };
            let mut states: Vec<_> = self.initial.iter().map(|state| state.at(0, direction)).try_collect()?;
            let mut history = vec![states[0]; length];
            for time in (0..length).map(|step| self.recurrence.time(direction, step, length)) {
                let next = step(&cell, self.projected.at(2, direction)?.at(0, time)?, &states)?;
                let is_running =
                    lengths.map_or(op.scalar(DType::Bool, true), |lengths| lengths.gt(time as f64));
                history[time] = next[0].when(is_running, 0.0);
                states = izip!(next, states).map(|(next, old)| next.when(is_running, old)).collect();
            }
            states.insert(0, Expr::stack(&history, 0)?);
            izip!(&mut outputs, states).for_each(|(output, part)| output.push(part));
        }
        outputs.iter().map(|parts| Expr::stack(parts, parts[0].rank() - 2)).collect()
    }
}

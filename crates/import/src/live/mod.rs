//! Sizes that only a run knows: those of inputs that were declared live, and counts such as NonZero's.
//!
//! Each has a static bound, which the graph's shapes are made of, and a live extent, which is a scalar of the graph.
//! [`Liveness`] says how those scalars enter and leave it.

mod ledger;
mod polynomial;
mod size;
mod trace;

pub(crate) use ledger::Ledger;
pub(crate) use polynomial::Interval;
pub(crate) use size::{Size, bounds, to_sizes};

use crate::expr::Expr;
use crate::known::{cut, reads_data};
use crate::session::Session;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use truexec_ir::{Graph, Value, evaluate};
use truexec_tensor::{DType, Scalar, Tensor};

/// A size that axes of the inputs share, and that each request may choose.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// What tells it from others.
    pub name: String,
    /// The least value that it takes.
    pub min: usize,
    /// The greatest: the least bound of its axes.
    pub max: usize,
    /// The axes that have this size.
    pub axes: Vec<InputAxis>,
}

/// An axis of an input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InputAxis {
    /// The input's name.
    pub input: String,
    /// Which of its axes.
    pub axis: usize,
    /// By how much it is longer than its symbol.
    pub excess: usize,
}

/// The error of an import whose live input axes reach a node that cannot take them.
#[derive(Clone, Debug)]
pub struct NoRule {
    /// The node's label.
    pub node: String,
    /// Its operator.
    pub operator: String,
}

/// The error of a run whose sizes are not as a node of the graph assumed. The graph's results then mean nothing.
#[derive(Clone, Debug)]
pub struct BrokenAssumption {
    /// The node's label.
    pub node: String,
    /// If the node was only short of room: the least capacity that would do. See [`crate::Bindings::capacities`].
    pub needed: Option<usize>,
}

impl fmt::Display for NoRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "node `{}` ({}) needs sizes that are known before the model runs",
            self.node, self.operator
        )
    }
}

impl fmt::Display for BrokenAssumption {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.needed {
            Some(size) => write!(formatter, "node `{}` needs room for a size of {size}", self.node),
            None => write!(
                formatter,
                "the sizes at node `{}` are not of the kind that it was built for",
                self.node
            ),
        }
    }
}

impl std::error::Error for NoRule {}
impl std::error::Error for BrokenAssumption {}

/// How live extents enter and leave a graph. For a model of static shapes it is empty.
///
/// Tensors are laid out at their bounds, but an output whose shape depends on data is dense: the start of its buffer.
#[derive(Clone, Debug, Default)]
pub struct Liveness {
    /// The elements of the input [`Liveness::EXTENTS`].
    pub symbols: Vec<Symbol>,
    /// Whether the graph's last input is [`Liveness::SEED`].
    pub has_seed: bool,
    /// Whether the graph's last output is [`Liveness::COUNTS`].
    pub has_counts: bool,
    /// From the extents to the numbers that depend on nothing else.
    computed: Graph,
    /// The shape of each of the model's outputs, unless a tail computes them.
    outputs: Vec<Vec<Number>>,
    checks: Vec<Check>,
}

/// A size that the host needs.
#[derive(Clone, Copy, Debug)]
struct Number {
    bound: usize,
    source: Source,
}

#[derive(Clone, Copy, Debug)]
enum Source {
    /// It is the bound.
    Fixed,
    /// This output of [`Liveness::computed`].
    Computed(usize),
    /// This one of the counts.
    Counted(usize),
}

impl Number {
    fn is_counted(&self) -> bool {
        matches!(self.source, Source::Counted(_))
    }

    /// Its value, if that is among those that are known.
    fn read(&self, computed: &[i64], counts: &[i64]) -> Option<usize> {
        let value = match self.source {
            Source::Fixed => return Some(self.bound),
            Source::Computed(position) => computed.get(position),
            Source::Counted(position) => counts.get(position),
        };
        value.map(|&value| value.max(0) as usize)
    }
}

#[derive(Clone, Debug)]
struct Check {
    node: Arc<str>,
    /// It must be within its bound.
    number: Number,
    is_capacity: bool,
}

/// What follows from the shapes of a request.
/// Without symbols, the default will do.
#[derive(Clone, Debug, Default)]
pub struct Resolved {
    /// The elements of the input [`Liveness::EXTENTS`].
    pub extents: Vec<i64>,
    /// The shape of each of the model's outputs, or `None` if it depends on data.
    pub outputs: Vec<Option<Vec<usize>>>,
    computed: Vec<i64>,
}

impl Liveness {
    /// The input after the model's own, if there are symbols: an `I64` for each.
    pub const EXTENTS: &str = "live extents";
    /// The last input, if the model draws random numbers: a `U64` of rank zero, which should differ from run to run.
    pub const SEED: &str = "random seed";
    /// The last output, if sizes depend on data: `I64`s for [`Liveness::output_shapes`].
    pub const COUNTS: &str = "live counts";

    /// Works out all that the input `shapes` decide. Fails with [`BrokenAssumption`] if the graph cannot take them.
    pub fn resolve(&self, shapes: &BTreeMap<String, Vec<usize>>) -> Result<Resolved> {
        let extent = |symbol: &Symbol| {
            let sizes =
                symbol.axes.iter().map(|at| shapes.get(&at.input)?.get(at.axis)?.checked_sub(at.excess));
            let size = sizes.dedup().exactly_one().ok().flatten();
            let size = size.filter(|size| (symbol.min..=symbol.max).contains(size));
            size.map(|size| size as i64)
                .ok_or_else(|| BrokenAssumption { node: symbol.axes[0].input.clone(), needed: None })
        };
        let extents: Vec<_> = self.symbols.iter().map(extent).try_collect()?;
        let computed = evaluate(&self.computed, &vec![vector(&extents); self.computed.inputs.len()])?;
        let computed = computed.iter().map(|scalar| scalar.get(0).to_int() as i64).collect_vec();
        let outputs = self.checked_shapes(&computed, &[])?;
        Ok(Resolved { extents, outputs, computed })
    }

    /// The graph's inputs after the model's own: any extents, and any seed, which is new at each call.
    pub fn extra_inputs(&self, resolved: &Resolved) -> Vec<Tensor> {
        let seed = self.has_seed.then(|| Tensor::scalar(DType::U64, Scalar::Int(fastrand::u64(..).into())));
        (!self.symbols.is_empty()).then(|| vector(&resolved.extents)).into_iter().chain(seed).collect()
    }

    /// The shapes of the model's outputs in a run that gave these `counts`. Fails with [`BrokenAssumption`] if that
    /// run is void.
    pub fn output_shapes(&self, resolved: &Resolved, counts: Option<&Tensor>) -> Result<Vec<Vec<usize>>> {
        let shapes = self.checked_shapes(
            &resolved.computed,
            &counts.map(Tensor::values).transpose()?.unwrap_or_default(),
        )?;
        shapes.into_iter().collect::<Option<_>>().context("a count is missing")
    }

    /// Fails with [`BrokenAssumption`] if the run that gave these `counts` is void.
    pub fn check_counts(&self, counts: &Tensor) -> Result<()> {
        self.check(&[], &counts.values()?)
    }

    /// The greatest shapes that the model's outputs can have, unless a tail computes them.
    pub fn output_bounds(&self) -> Vec<Vec<usize>> {
        self.outputs.iter().map(|numbers| numbers.iter().map(|number| number.bound).collect()).collect()
    }

    /// The same with `None` for each size that only a run knows.
    pub fn fixed_sizes(&self) -> Vec<Vec<Option<usize>>> {
        self.outputs
            .iter()
            .map(|numbers| numbers.iter().map(|number| number.read(&[], &[])).collect())
            .collect()
    }

    /// Whether the data decides the shape of the model's output at `position`.
    pub fn is_counted(&self, position: usize) -> bool {
        self.outputs[position].iter().any(Number::is_counted)
    }

    /// Whether a run may turn out to be void, which only its counts show.
    pub fn checks_counts(&self) -> bool {
        self.checks.iter().any(|check| check.number.is_counted())
    }

    /// The nodes whose sizes nothing bounds, with the room that each has.
    pub fn capacities(&self) -> impl Iterator<Item = (&str, usize)> {
        self.checks.iter().filter(|check| check.is_capacity).map(|check| (&*check.node, check.number.bound))
    }

    fn checked_shapes(&self, computed: &[i64], counts: &[i64]) -> Result<Vec<Option<Vec<usize>>>> {
        self.check(computed, counts)?;
        let shape =
            |numbers: &Vec<Number>| numbers.iter().map(|number| number.read(computed, counts)).collect();
        Ok(self.outputs.iter().map(shape).collect())
    }

    fn check(&self, computed: &[i64], counts: &[i64]) -> Result<()> {
        for Check { node, number, is_capacity } in &self.checks {
            let excess = number.read(computed, counts).filter(|&value| value > number.bound);
            ensure!(
                excess.is_none(),
                BrokenAssumption { node: node.to_string(), needed: excess.filter(|_| *is_capacity) }
            );
        }
        Ok(())
    }

    /// Describes the import of `session`. Its `outputs` become dense where data decides their shape, and gain
    /// the counts.
    pub(crate) fn conclude<'a>(session: &'a Session<'a>, outputs: &[Expr<'a>]) -> Result<Concluded> {
        let (mut computed, mut counted) = (Vec::new(), Vec::new());
        let is_computed = |graph: &Graph, value| !graph[value].is_constant && !reads_data(graph, value);
        let mut number =
            |value: Value, bound: usize| match is_computed(session.builder.borrow().graph(), value) {
                false => Number { bound, source: Source::Counted(position_in(&mut counted, value)) },
                true => Number { bound, source: Source::Computed(position_in(&mut computed, value)) },
            };
        let (mut values, mut axes, mut shapes) = (Vec::new(), Vec::new(), Vec::new());
        for &output in outputs {
            let numbers = output.sizes().into_iter().map(|size| match size {
                Size::Fixed(_) => Number { bound: size.bound(), source: Source::Fixed },
                Size::Live(_, value) => number(value, size.bound()),
            });
            let numbers = numbers.collect_vec();
            let is_counted = numbers.iter().any(Number::is_counted);
            let is_strided = output.live_axes().iter().any(|live| live.axis > 0);
            let output = if is_counted && is_strided { output.flattened()? } else { output };
            values.push(output.at_bound().value());
            axes.push(output.live_axes());
            shapes.push(numbers);
        }
        let assumptions = std::mem::take(&mut session.live.borrow_mut().assumptions);
        let checks = assumptions.into_iter().map(|assumed| Check {
            number: number(assumed.value, assumed.limit),
            node: assumed.node,
            is_capacity: assumed.capped.is_some(),
        });
        let checks = checks.collect();
        let scalars = counted.iter().map(|&value| Expr::new(session, value).cast(DType::I64)).collect_vec();
        let counts = (!scalars.is_empty()).then(|| Expr::stack(&scalars, 0).map(Expr::value)).transpose()?;

        let (mut builder, ledger) = (session.builder.borrow_mut(), session.live.take());
        ledger.agreed.into_iter().for_each(|(value, axes)| builder.declare_live(value, axes));
        let graph = builder.graph();
        let (computed, _) =
            cut(graph, &computed, |value| matches!(graph[value].op, truexec_ir::Op::Input(_)))?;
        let (has_seed, has_counts) = (ledger.seed.is_some(), counts.is_some());
        let liveness =
            Self { symbols: ledger.symbols, has_seed, has_counts, computed, outputs: shapes, checks };
        Ok(Concluded { liveness, outputs: values, axes, counts })
    }
}

pub(crate) struct Concluded {
    pub liveness: Liveness,
    pub outputs: Vec<Value>,
    /// For each of those, its live axes.
    pub axes: Vec<Vec<truexec_ir::LiveAxis>>,
    pub counts: Option<Value>,
}

fn vector(numbers: &[i64]) -> Tensor {
    Tensor::from_fn(DType::I64, [numbers.len()], |position| numbers[position].into())
}

/// Where `value` is in `list`, which gains it if need be.
fn position_in(list: &mut Vec<Value>, value: Value) -> usize {
    list.iter().position(|&known| known == value).unwrap_or_else(|| {
        list.push(value);
        list.len() - 1
    })
}

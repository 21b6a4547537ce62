//! Sequences and optionals. They are lists of tensors while importing, and leave no trace in the graph.

use super::{Operator, items, one};
use crate::call::{Call, axis, missing, size};
use crate::expr::Expr;
use crate::known::Deferred;
use crate::limits::check_steps;
use crate::live::Size;
use crate::session::Item;
use anyhow::{Context, Result, bail, ensure};
use itertools::{Itertools, izip};
use truexec_tensor::DType;

pub const OPERATORS: &[Operator] = &[
    one("ConcatFromSequence", concat),
    items("Optional", |op| {
        op.ignore(&["type"]);
        Ok(vec![op.item(0)])
    }),
    items("OptionalGetElement", |op| Ok(vec![content(op)?.context("the optional is empty")?])),
    one("OptionalHasElement", |op| Ok(op.scalar(DType::Bool, content(op)?.is_some()))),
    one("SequenceAt", element),
    items("SequenceConstruct", |op| Ok(vec![pack(op.all_inputs()?)])),
    items("SequenceEmpty", |op| op.dtype("dtype").map(|_| vec![pack([])])),
    items("SequenceErase", erase),
    items("SequenceInsert", insert),
    one("SequenceLength", |op| Ok(op.scalar(DType::I64, sequence(op)?.len() as i64))),
    items("SequenceMap", map),
    items("SplitToSequence", split),
];

fn content(op: Call) -> Result<Option<Item>> {
    match op.item(0) {
        Item::Absent => Ok(None),
        Item::Later { .. } => Err(Deferred.into()),
        item => Ok(Some(item)),
    }
}

/// The tensors of the first input.
fn sequence(op: Call) -> Result<Vec<Expr>> {
    match content(op)? {
        Some(Item::Sequence(items)) => items.iter().map(|item| op.tensor_of(item)).collect(),
        _ => bail!("a sequence is needed, but input 0 is {}", op.item(0).kind()),
    }
}

fn pack<'a>(tensors: impl IntoIterator<Item = Expr<'a>>) -> Item {
    Item::Sequence(tensors.into_iter().map(Item::from).collect())
}

/// Resolves a position among `length` tensors, which may count from the end and must be below `end`.
fn position(given: i64, length: usize, end: usize) -> Result<usize> {
    let position = if given < 0 { given + length as i64 } else { given };
    ensure!((0..end as i64).contains(&position), "there is no position {given} in a sequence of {length}");
    Ok(position as usize)
}

fn concat(op: Call) -> Result<Expr> {
    let (parts, adds_axis) = (sequence(op)?, op.flag("new_axis", false));
    let rank = parts.first().context("the sequence is empty")?.rank() + usize::from(adds_axis);
    let axis = axis(op.int("axis").with_context(|| missing("axis"))?, rank)?;
    if adds_axis { Expr::stack(&parts, axis) } else { Expr::concat(&parts, axis) }
}

fn element(op: Call) -> Result<Expr> {
    let tensors = sequence(op)?;
    Ok(tensors[position(op.input(1)?.int()?, tensors.len(), tensors.len())?])
}

fn erase(op: Call) -> Result<Vec<Item>> {
    let mut tensors = sequence(op)?;
    tensors.remove(position(op.optional(1)?.map_or(Ok(-1), Expr::int)?, tensors.len(), tensors.len())?);
    Ok(vec![pack(tensors)])
}

fn insert(op: Call) -> Result<Vec<Item>> {
    let mut tensors = sequence(op)?;
    let given = op.optional(2)?.map_or(Ok(tensors.len() as i64), Expr::int)?;
    tensors.insert(position(given, tensors.len(), tensors.len() + 1)?, op.input(1)?);
    Ok(vec![pack(tensors)])
}

fn map(op: Call) -> Result<Vec<Item>> {
    let (body, length, inputs) = (op.graph("body")?, sequence(op)?.len(), op.items_from(0));
    let mut results = vec![Vec::new(); body.outputs.len()];
    for step in 0..length {
        let arguments = inputs.iter().map(|input| match input {
            Item::Sequence(items) if items.len() == length => Ok(items[step].clone()),
            Item::Sequence(_) => bail!("its sequences differ in length"),
            tensor => op.tensor_of(tensor).map(Item::from),
        });
        for (result, output) in izip!(&mut results, op.run(body, arguments.try_collect()?)?) {
            result.push(op.tensor_of(&output)?);
        }
    }
    Ok(results.into_iter().map(pack).collect())
}

fn split(op: Call) -> Result<Vec<Item>> {
    let (x, given) = (op.input(0)?, op.optional(1)?);
    let (axis, keeps_axis) = (op.axis(0, x.rank())?, op.flag("keepdims", true) || given.is_some());
    let lengths = match given {
        Some(lengths) if lengths.rank() > 0 => {
            lengths.to_sizes()?.into_iter().map(Size::as_extent).try_collect()?
        }
        _ => {
            let (whole, longest) = (x.length(axis)?, size(given.map_or(Ok(1), Expr::int)?)?);
            ensure!(longest > 0, "it cannot split into parts of length zero");
            check_steps(whole / longest)?;
            (0..whole).step_by(longest).map(|start| Size::from(longest.min(whole - start))).collect_vec()
        }
    };
    let parts =
        x.split(axis, &lengths)?.into_iter().map(|part| if keeps_axis { Ok(part) } else { part.at(axis, 0) });
    Ok(vec![pack(parts.collect::<Result<Vec<_>>>()?)])
}

//! Spells a rotary embedding's `concat(-x[half..], x[..half])` as a view, which needs no kernel of its own.

use super::Pass;
use anyhow::Result;
use itertools::{Itertools, izip};
use truexec_ir::{Graph, Index, Op, ScalarOp, Value};

/// Applies to two equal parts that view one tensor, either of them negated. That covers interleaved pairs too.
pub fn swap_halves_by_view(pass: &mut Pass, value: Value) -> Result<Option<Value>> {
    let (old, node) = (pass.old, &pass.old[value]);
    let (&Op::Concat(axis), &[first, second]) = (&node.op, &node.inputs[..]) else { return Ok(None) };
    let [Some(a), Some(b)] = [first, second].map(|part| SignedView::of(old, part)) else { return Ok(None) };
    if node.is_constant || a.source != b.source || a.sign == b.sign || old[first].shape != old[second].shape {
        return Ok(None);
    }
    let half = old[first].shape[axis];
    let mut at = Index::axes(&node.shape);
    let side = at[axis].floor_div(half);
    at[axis] = at[axis].modulo(half);
    let coordinate =
        |(a, b): (&Index, &Index)| Some(a.at(&at) + side.clone() * (b.clone() - a.clone()).as_constant()?);
    let coordinates = izip!(&a.coordinates, &b.coordinates).map(coordinate).collect::<Option<Vec<_>>>();
    let is_within = |coordinates: &Vec<Index>| {
        izip!(coordinates, &old[a.source].shape).all(|(at, &size)| at.is_within(size))
    };
    let Some(coordinates) = coordinates.filter(is_within) else { return Ok(None) };

    let source = pass.copy(a.source)?;
    pass.stand_for(&[first, second, value]);
    let builder = &mut pass.builder;
    let swapped = builder.view(source, &node.shape, coordinates)?;
    let signs = [a.sign, b.sign].map(|sign| builder.full(node.dtype, &[half], sign));
    let signs: Vec<_> = signs.into_iter().try_collect()?;
    let signs = builder.concat(&signs, 0)?;
    let signs = builder.view(signs, &node.shape, vec![Index::var(axis, 2 * half)])?;
    builder.map(ScalarOp::Mul, &[swapped, signs]).map(Some)
}

/// `sign` times the elements of `source` at `coordinates`.
struct SignedView {
    source: Value,
    coordinates: Vec<Index>,
    sign: i64,
}

impl SignedView {
    /// A view, or a negated one. Interleaved pairs are viewed once more, to get the axis that they are stacked along.
    fn of(graph: &Graph, part: Value) -> Option<Self> {
        let viewed = |value: Value| match &graph[value].op {
            Op::View { coordinates, fill: None } => Some((graph[value].inputs[0], coordinates.clone())),
            _ => None,
        };
        let (inner, at) = viewed(part).unwrap_or((part, Index::axes(&graph[part].shape)));
        if graph[inner].op != Op::Map(ScalarOp::Neg) || !graph[inner].dtype.is_float() {
            return Some(Self { source: inner, coordinates: at, sign: 1 });
        }
        let (source, coordinates) = viewed(graph[inner].inputs[0])?;
        Some(Self { source, coordinates: coordinates.iter().map(|index| index.at(&at)).collect(), sign: -1 })
    }
}

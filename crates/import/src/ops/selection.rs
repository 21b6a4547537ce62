//! Operators whose results' sizes depend on data. Those that only filter stay in the graph, with a live axis.

use super::{Operator, many, one};
use crate::call::{Call, axis, check_foldable, size, sizes};
use crate::expr::Expr;
use crate::live::Size;
use anyhow::{Result, ensure};
use itertools::Itertools;
use std::cmp::Ordering;
use std::collections::HashMap;
use truexec_tensor::{DType, Scalar, Tensor};

pub const OPERATORS: &[Operator] = &[
    one("Compress", compress),
    one("NonZero", non_zero),
    one("TfIdfVectorizer", count_phrases).note("of integers, in the CPU segment"),
    many("Unique", unique).note("in the CPU segment"),
];

fn index_vector<'a>(op: Call<'a>, positions: &[usize]) -> Result<Expr<'a>> {
    Ok(op.constant(Tensor::new(
        [positions.len()],
        positions.iter().map(|&position| position as i64).collect(),
    )?))
}

/// The row-major positions at which `mask` is not zero.
pub fn true_positions<'a>(op: Call<'a>, mask: Expr<'a>) -> Result<Expr<'a>> {
    let flags = mask.cast(DType::Bool).flattened()?.filled(false)?;
    let (found, length) = (flags.non_zero()?, flags.elements());
    let count = op.counted(found.at(0, length)?, length)?;
    Ok(found.with_size(0, count)?.cast(DType::I64))
}

/// The first input and the node's axis, or without one the input as a vector.
fn input_and_axis(op: Call) -> Result<(Expr, usize)> {
    let x = op.input(0)?;
    op.int("axis").map_or(Ok((x.flattened()?, 0)), |given| Ok((x, axis(given, x.rank())?)))
}

fn compress(op: Call) -> Result<Expr> {
    let (x, axis) = input_and_axis(op)?;
    let flags = op.input(1)?.flattened()?;
    x.take(axis, true_positions(op, flags.window(0, 0.into(), flags.count().min(x.size(axis)?), 1)?)?)
}

fn non_zero(op: Call) -> Result<Expr> {
    let mask = op.input(0)?.cast(DType::Bool);
    let (sizes, found) = (mask.sizes(), true_positions(op, mask)?);
    let coordinate = |axis: usize| {
        let outer = found / sizes[axis + 1..].iter().copied().product::<Size>();
        if sizes[..axis].iter().all(|size| *size == 1) { outer } else { outer.remainder(sizes[axis]) }
    };
    if sizes.is_empty() {
        return op.full(DType::I64, &[0.into(), found.count()], 0);
    }
    let coordinates = Expr::stack(&(0..sizes.len()).map(coordinate).collect_vec(), 0)?;
    let (listed, mask) = (coordinates.transpose(&[1, 0])?.at_bound().value(), mask.into());
    op.session.live.borrow_mut().masks.insert(listed, mask);
    Ok(coordinates)
}

/// An order in which NaN is greatest, and equal to itself.
fn compare(a: Scalar, b: Scalar) -> Ordering {
    match (a, b) {
        (Scalar::Float(a), Scalar::Float(b)) => a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan())),
        _ => a.to_int().cmp(&b.to_int()),
    }
}

fn unique(op: Call) -> Result<Vec<Expr>> {
    let (x, axis) = input_and_axis(op)?;
    let (slices, count) = (x.move_axis(axis, 0)?.data()?, x.shape()[axis]);
    ensure!(count <= crate::limits::MAX_FOLDED_ELEMENTS, "axis {axis} is too long to sort");
    let width = slices.len() / count.max(1);
    let order = |a: &usize, b: &usize| {
        let orders = (0..width).map(|k| compare(slices.get(a * width + k), slices.get(b * width + k)));
        orders.into_iter().find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    };
    let sorted = (0..count).sorted_by(order).collect_vec();
    let mut groups = sorted.chunk_by(|a, b| order(a, b).is_eq()).collect_vec();
    if !op.flag("sorted", true) {
        groups.sort_by_key(|group| group[0]);
    }
    let mut inverse = vec![0; count];
    for (number, group) in groups.iter().enumerate() {
        group.iter().for_each(|&position| inverse[position] = number);
    }
    let firsts = index_vector(op, &groups.iter().map(|group| group[0]).collect_vec())?;
    let counts = index_vector(op, &groups.iter().map(|group| group.len()).collect_vec())?;
    Ok(vec![x.take(axis, firsts)?, firsts, index_vector(op, &inverse)?, counts])
}

/// Counts the known phrases in each row. The words of a phrase lie evenly apart.
fn count_phrases(op: Call) -> Result<Expr> {
    let list = |name| op.ints(name).unwrap_or_default();
    let (pool, starts, columns) =
        (list("pool_int64s"), sizes(&list("ngram_counts"))?, sizes(&list("ngram_indexes"))?);
    let bounds = starts.iter().copied().chain([pool.len()]).tuple_windows().zip(1..);
    let phrases =
        bounds.flat_map(|((start, end), words)| pool.get(start..end).unwrap_or_default().chunks_exact(words));
    let known: HashMap<_, _> = phrases.zip(&columns).collect();
    let lengths = op.count("min_gram_length", None)?..=op.count("max_gram_length", None)?.min(starts.len());
    let (x, max_skipped) = (op.input(0)?, size(op.int("max_skip_count").unwrap_or(0))?);
    let mut shape = x.shape_of_at_least(1)?;
    let width = columns.iter().max().map_or(0, |last| last + 1);
    let length = std::mem::replace(&mut shape[x.rank() - 1], width);

    let (mut counts, words) = (vec![0f32; check_foldable(&shape)?], x.cast(DType::I64).data()?);
    for (row, words) in words.values::<i64>()?.chunks(length.max(1)).enumerate() {
        for (count, start, step) in
            itertools::iproduct!(lengths.clone(), 0..length, 1..=length.min(max_skipped + 1))
        {
            let phrase = words[start..].iter().copied().step_by(step).take(count).collect_vec();
            if let Some(&column) =
                known.get(&phrase[..]).filter(|_| phrase.len() == count && (count > 1 || step == 1))
            {
                counts[row * width + column] += 1.0;
            }
        }
    }
    let (counts, weights) =
        (op.constant(Tensor::new(shape, counts)?), op.floats("weights").unwrap_or_default());
    let weights = op.table(DType::F32, &[width], |column| weights.get(column).copied().unwrap_or(1.0))?;
    Ok(match op.choice("mode", &["TF", "IDF", "TFIDF"])? {
        "TF" => counts,
        "IDF" => counts.min(1.0) * weights,
        _ => counts * weights,
    })
}

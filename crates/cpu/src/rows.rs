//! The kernels that work on whole dense rows: scans, sorts and scatters.

use crate::convert::{convert, converted};
use crate::interpreter::combine;
use crate::memory::{Block, Memory};
use anyhow::Result;
use bytemuck::{Pod, cast_slice_mut};
use rayon::prelude::*;
use truexec_ir::{ReduceOp, resolve_subscript};
use truexec_plan::{BufferId, Order, Plan, Rows, Scan, Scatter, Sort, register_type};
use truexec_tensor::{DType, Scalar};

/// The element types of a kernel's rows.
#[derive(Clone, Copy)]
pub struct Types {
    input: DType,
    output: DType,
}

impl Types {
    pub fn of(plan: &Plan, rows: &Rows) -> Self {
        Self { input: plan[rows.input].dtype, output: plan[rows.output].dtype }
    }
}

pub fn scan(Scan { op, rows, .. }: &Scan, types: Types, memory: &Memory) -> Result<()> {
    let wide = if types.input.is_float() { DType::F64 } else { types.input };
    let (input, output) = (memory[&rows.input].bytes(), memory[&rows.output]);
    let (row_bytes, result_bytes) = (rows.length * types.input.size(), rows.length * types.output.size());
    let of_row = |totals: &mut Vec<u64>, (number, row): (usize, &[u8])| {
        let totals = &mut cast_slice_mut(totals)[..rows.length * wide.size()];
        convert(types.input, row, wide, totals);
        match (op, wide) {
            (ReduceOp::Sum, DType::F64) => accumulate(totals, |x: f64, y| x + y),
            (ReduceOp::Sum, DType::I64) => accumulate(totals, i64::wrapping_add),
            (ReduceOp::Sum, DType::I32) => accumulate(totals, i32::wrapping_add),
            _ => {
                let mut total = op.identity(wide);
                for cell in totals.chunks_exact_mut(wide.size()) {
                    total = op.step().apply(&[total, Scalar::read(wide, cell)], wide);
                    total.write(wide, cell);
                }
            }
        }
        convert(wide, totals, types.output, output.part(number * result_bytes, result_bytes).bytes_mut());
    };
    input.par_chunks_exact(row_bytes).enumerate().for_each_init(|| vec![0; rows.length], of_row);
    Ok(())
}

fn accumulate<T: Pod>(row: &mut [u8], step: impl Fn(T, T) -> T) {
    let mut total = T::zeroed();
    for cell in cast_slice_mut(row) {
        total = step(total, *cell);
        *cell = total;
    }
}

pub fn sort(sort: &Sort, types: Types, memory: &Memory) -> Result<()> {
    let (keys, size) = (memory[&sort.rows.input].bytes(), types.input.size());
    let (length, parts) = (sort.rows.length, sort.part_count());
    let positions = sort.positions.map(|buffer| memory[&buffer]);
    (0..sort.rows.count * parts).into_par_iter().try_for_each(|number| {
        let (row, first) = (number / parts, number % parts * sort.part);
        let part = &keys[(row * length + first) * size..][..sort.part.min(length - first) * size];
        let ranks = match size {
            1 => ranks::<1>(part, types.input, sort.order),
            2 => ranks::<2>(part, types.input, sort.order),
            4 => ranks::<4>(part, types.input, sort.order),
            _ => ranks::<8>(part, types.input, sort.order),
        };
        let entries = least(&ranks?, sort);
        let write = |buffer: BufferId, dtype: DType, number_of: &dyn Fn(Entry) -> u64| {
            let (span, size) = (memory[&buffer], dtype.size());
            for (slot, &entry) in (row * sort.output_length() + number % parts * sort.kept..).zip(&entries) {
                span.write(slot * size, &number_of(entry).to_le_bytes()[..size]);
            }
        };
        write(sort.rows.output, types.output, &|Entry { index, .. }| match positions {
            Some(positions) => u32::from_le_bytes(positions.get(row * length + first + index)).into(),
            None => (first + index) as u64,
        });
        if let Some(ranks) = sort.ranks {
            write(ranks, sort.order.rank_type(types.input), &|entry| entry.rank);
        }
        Ok(())
    })
}

/// A key of a part. No two are equal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    rank: u64,
    index: usize,
}

/// The same numbers as a GPU's, so that a pass of either can follow a pass of the other.
fn ranks<const SIZE: usize>(keys: &[u8], dtype: DType, order: Order) -> Result<Vec<u64>> {
    let bits_of = |key: &[u8; SIZE]| {
        let mut bytes = [0; 8];
        bytes[..SIZE].copy_from_slice(key);
        u64::from_le_bytes(bytes)
    };
    let keys = keys.as_chunks().0.iter().map(bits_of);
    let (sign, max) = (1 << (8 * SIZE - 1), u64::MAX >> (64 - 8 * SIZE));
    let flipped = match order {
        Order::Ascending => 0,
        Order::Descending => max,
        Order::Subscripts(size) => {
            return keys.map(|bits| Ok(resolve_subscript((bits as i64).into(), size)? as u64)).collect();
        }
    };
    if !dtype.is_float() {
        let is_signed = dtype.integer_range().is_some_and(|(min, _)| min < 0);
        let flipped = if is_signed { flipped ^ sign } else { flipped };
        return Ok(keys.map(|bits| bits ^ flipped).collect());
    }
    let mut infinity = [0; SIZE];
    Scalar::Float(f64::INFINITY).write(dtype, &mut infinity);
    let infinity = bits_of(&infinity);
    let rank = |bits: u64| {
        let magnitude = bits & !sign;
        let signed = if bits == magnitude { sign + magnitude } else { sign - magnitude };
        flipped ^ if magnitude > infinity { max } else { signed }
    };
    Ok(keys.map(rank).collect())
}

/// The entries that `sort` keeps of one part, in order.
fn least(ranks: &[u64], sort: &Sort) -> Vec<Entry> {
    let (mut entries, mut bound) = (Vec::with_capacity(ranks.len().min(2 * sort.kept)), None);
    for (index, &rank) in ranks.iter().enumerate() {
        if bound.is_none_or(|bound| rank < bound) {
            entries.push(Entry { rank, index });
            if entries.len() == 2 * sort.kept {
                bound = Some(entries.select_nth_unstable(sort.kept - 1).1.rank);
                entries.truncate(sort.kept);
            }
        }
    }
    // The stable sort finds the runs, and only merges them.
    match sort.run {
        Some(_) => entries.sort_by_key(|&entry| entry),
        None => entries.sort_unstable(),
    }
    entries.truncate(sort.kept);
    entries
}

/// The element types of a scatter's other operands.
#[derive(Clone, Copy)]
pub struct UpdateTypes {
    pub subscripts: DType,
    pub updates: DType,
}

pub fn scatter(scatter: &Scatter, types: Types, given: UpdateTypes, memory: &Memory) -> Result<()> {
    let Rows { count: height, length: width, input, output } = scatter.rows;
    // Combined rows are rounded to a narrow output only at the end.
    let held = if scatter.op.is_some() { register_type(types.output) } else { types.output };
    let mut result = converted(memory[&input].bytes(), types.input, held)?;
    let updates = converted(memory[&scatter.updates].bytes(), given.updates, held)?;
    let mut combined = Block::zeroed(width * held.size())?;
    let (positions, row_bytes) = (scatter.positions.map(|buffer| memory[&buffer]), width * held.size());
    let subscripts = memory[&scatter.subscripts].bytes().chunks_exact(given.subscripts.size());
    for (number, subscript) in subscripts.enumerate() {
        let row = resolve_subscript(Scalar::read(given.subscripts, subscript).to_int(), height)?;
        let number = positions.map_or(number, |positions| u32::from_le_bytes(positions.get(number)) as usize);
        let row = &mut result.as_mut()[row * row_bytes..][..row_bytes];
        let mut update = &updates.as_ref()[number * row_bytes..][..row_bytes];
        if let Some(op) = scatter.op {
            combine(op.step(), held, [row, update], combined.as_mut());
            update = combined.as_ref();
        }
        row.copy_from_slice(update);
    }
    convert(held, result.as_ref(), types.output, memory[&output].bytes_mut());
    Ok(())
}

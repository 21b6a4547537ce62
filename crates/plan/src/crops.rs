//! Lets a view that leaves out a border join the kernel of its source, as a transposed convolution's crop does.
//!
//! The kernel goes on computing at the points of the border, on the nearest coordinates, and stores nothing there.
//! A slice, even a strided one, is stored likewise.

use crate::COLUMN;
use itertools::{Itertools, izip};
use truexec_ir::{Atom, Index};

/// An epilogue stores vectors of up to this many columns, whole or not at all.
const MAX_VECTOR: usize = 8;

/// A point of a kernel's domain has an element only where `index` lies in `0..size`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Guard {
    pub index: Index,
    pub size: usize,
}

/// The coordinates of the element of a view that reads its source `at` some coordinates. The view has `shape`, and
/// reads at `coordinates`. Where there is no such element is added to `guards`.
pub fn invert(
    shape: &[usize],
    coordinates: &[Index],
    at: &[Index],
    guards: &mut Vec<Guard>,
) -> Option<Vec<Index>> {
    let axes =
        shape.iter().enumerate().map(|(axis, &size)| WholeAxis::of(coordinates, axis, size)).collect_vec();
    let whole_shape = axes.iter().map(|axis| axis.size).collect_vec();
    let moved = |shape: &[usize], sign: i64| {
        izip!(Index::axes(shape), &axes).map(|(index, axis)| index + sign * axis.start).collect_vec()
    };
    let (back, forth) = (moved(&whole_shape, -1), moved(shape, 1));
    let whole = coordinates.iter().map(|index| index.at(&back)).collect_vec();
    izip!(&whole, coordinates).all(|(whole, index)| whole.at(&forth) == *index).then_some(())?;

    // The uncropped view reads a box of the source, once.
    let starts = whole.iter().map(|index| index.range().0).collect_vec();
    let sizes =
        izip!(&whole, &starts).map(|(index, start)| (index.range().1 - start + 1) as usize).collect_vec();
    (sizes.iter().product::<usize>() == whole_shape.iter().product()).then_some(())?;
    let in_box = |at: &[Index]| izip!(at, &starts).map(|(index, start)| index.clone() + -start).collect_vec();
    let wanted = Index::flatten(&guarded(in_box(at), &sizes, guards)?, &sizes);
    let point = Index::flatten(&in_box(&whole), &sizes).solve(&whole_shape, &wanted)?;
    guarded(izip!(point, &axes).map(|(index, axis)| index + -axis.start).collect(), shape, guards)
}

/// As [`invert`], for a view that takes evenly spaced positions of each axis. Where the guards fail, the
/// coordinates lie outside of `shape`, so they serve only for stores.
pub fn invert_slice(
    shape: &[usize],
    coordinates: &[Index],
    at: &[Index],
    guards: &mut Vec<Guard>,
) -> Option<Vec<Index>> {
    (shape.len() == coordinates.len()).then_some(())?;
    let invert = |(axis, (&size, index, at)): (usize, (&usize, &Index, &Index))| {
        let (start, step) = (index.offset() as usize, usize::try_from(index.stride(axis)?).ok()?.max(1));
        (*index == Index::var(axis, size) * step as i64 + start as i64).then_some(())?;
        let skipped = start.div_ceil(step);
        let aligned = at.clone() + (skipped * step - start) as i64;
        let (steps, is_in_vectors) =
            (aligned.floor_div(step), skipped % MAX_VECTOR == 0 && size % MAX_VECTOR == 0);
        let unit = if is_in_vectors && steps.uses(COLUMN) { MAX_VECTOR } else { 1 };
        let within = Guard { index: steps.floor_div(unit) + -((skipped / unit) as i64), size: size / unit };
        for guard in [Guard { index: aligned.modulo(step), size: 1 }, within] {
            if !guard.index.is_within(guard.size) {
                is_alike_in_vectors(&guard.index).then_some(())?;
                guards.push(guard);
            }
        }
        Some(steps + -(skipped as i64))
    };
    izip!(shape, coordinates, at).enumerate().map(invert).collect()
}

/// An axis before it was cropped. One that interleaves phases then held all of them equally often.
struct WholeAxis {
    /// Where the cropped axis starts.
    start: i64,
    size: usize,
}

impl WholeAxis {
    fn of(coordinates: &[Index], axis: usize, size: usize) -> Self {
        let interleaved = |(atom, _): &(Atom, i64)| match atom {
            Atom::Div(inner, phases) if inner.terms() == Index::var(axis, size).terms() => {
                let start = inner.offset();
                Some(Self { start, size: (size + start as usize).next_multiple_of(*phases as usize) })
            }
            _ => None,
        };
        coordinates.iter().flat_map(Index::terms).find_map(interleaved).unwrap_or(Self { start: 0, size })
    }
}

/// Brings `at` within `shape`, unless that would tear a vector apart.
fn guarded(at: Vec<Index>, shape: &[usize], guards: &mut Vec<Guard>) -> Option<Vec<Index>> {
    let within = |(index, &size): (Index, &usize)| {
        if !index.is_within(size) {
            is_alike_in_vectors(&index).then_some(())?;
            guards.push(Guard { index: index.clone(), size });
        }
        Some(index.clamped(size))
    };
    izip!(at, shape).map(within).collect()
}

fn is_alike_in_vectors(index: &Index) -> bool {
    let at_lane = |lane: usize| {
        index.substitute(&|var| match var.id {
            COLUMN => Index::var(COLUMN, var.extent.div_ceil(MAX_VECTOR)) * MAX_VECTOR as i64 + lane as i64,
            _ => Index::var(var.id, var.extent),
        })
    };
    (0..MAX_VECTOR).map(at_lane).all_equal()
}

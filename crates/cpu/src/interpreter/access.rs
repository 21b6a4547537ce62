//! Moves the elements of a block, whatever their type, between buffers and slots.

use super::step::Axes;
use crate::memory::Span;

/// Fewer elements are moved one by one, which costs less than a call of `memcpy`.
pub const MIN_COPIED_RUN: usize = 8;

/// How an address goes on from the start of its row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// By this much with each column.
    Linear(i64),
    /// By the elements of a second operand.
    Table,
}

/// The addresses of a block.
pub struct Rows<'a> {
    pub address: Address,
    /// One for each row, or one for all.
    pub starts: &'a [i64],
    /// One for each column, or one for each point.
    pub table: &'a [i64],
    pub shape: [usize; 2],
}

impl Rows<'_> {
    #[inline(always)]
    pub fn start(&self, row: usize) -> i64 {
        self.starts[row.min(self.starts.len() - 1)]
    }

    /// The length of the runs that are contiguous both in the buffer and in the block, if rows are.
    #[inline(always)]
    pub fn contiguous_run(&self) -> Option<usize> {
        if self.address != Address::Linear(1) {
            return None;
        }
        let [height, width] = self.shape;
        let are_adjacent =
            self.starts.len() == height && self.starts.windows(2).all(|two| two[1] == two[0] + width as i64);
        Some(if are_adjacent { height * width } else { width })
    }

    /// Calls `visit` with each lane and its address, in the order that keeps to a cache line the longest.
    #[inline(always)]
    fn for_each(&self, mut visit: impl FnMut(usize, usize)) {
        let [height, width] = self.shape;
        let is_transposed = self.starts.len() > 1 && self.starts[1] == self.starts[0] + 1;
        match self.address {
            Address::Linear(stride)
                if is_transposed || width < MIN_COPIED_RUN && self.starts.len() == height =>
            {
                for column in 0..width {
                    for (row, start) in self.starts.iter().enumerate() {
                        visit(row * width + column, (start + column as i64 * stride) as usize);
                    }
                }
            }
            Address::Linear(stride) => {
                for row in 0..height {
                    let start = self.start(row);
                    for column in 0..width {
                        visit(row * width + column, (start + column as i64 * stride) as usize);
                    }
                }
            }
            Address::Table => {
                for (row, offsets) in (0..height).zip(self.table.chunks_exact(width).cycle()) {
                    let start = self.start(row);
                    for (column, offset) in offsets.iter().enumerate() {
                        visit(row * width + column, (start + offset) as usize);
                    }
                }
            }
        }
    }
}

#[inline(always)]
pub fn load<const N: usize>(rows: &Rows, buffer: Span, target: &mut [u8]) {
    let Some(run) = rows.contiguous_run().filter(|&run| run >= MIN_COPIED_RUN) else {
        let (cells, _) = target.as_chunks_mut::<N>();
        return rows.for_each(|lane, address| cells[lane] = buffer.get(address));
    };
    for (row, cells) in target.chunks_exact_mut(run * N).enumerate() {
        cells.copy_from_slice(buffer.part(rows.start(row) as usize * N, run * N).bytes());
    }
}

#[inline(always)]
pub fn store<const N: usize>(rows: &Rows, buffer: Span, source: &[u8]) {
    let Some(run) = rows.contiguous_run().filter(|&run| run >= MIN_COPIED_RUN) else {
        let (cells, _) = source.as_chunks::<N>();
        return rows.for_each(|lane, address| buffer.set(address, cells[lane]));
    };
    for (row, cells) in source.chunks_exact(run * N).enumerate() {
        buffer.write(rows.start(row) as usize * N, cells);
    }
}

pub fn store_where<const N: usize>(rows: &Rows, buffer: Span, source: &[u8], condition: &[u8]) {
    let ((cells, _), [_, width]) = (source.as_chunks::<N>(), rows.shape);
    if rows.address == Address::Linear(1) {
        for (row, (cells, condition)) in
            cells.chunks_exact(width).zip(condition.chunks_exact(width)).enumerate()
        {
            let mut column = 0;
            for run in condition.chunk_by(u8::eq) {
                if run[0] != 0 {
                    let address = (rows.start(row) + column as i64) as usize;
                    buffer.write(address * N, cells[column..][..run.len()].as_flattened());
                }
                column += run.len();
            }
        }
        return;
    }
    rows.for_each(|lane, address| {
        if condition[lane] != 0 {
            buffer.set(address, cells[lane]);
        }
    });
}

/// Fills rows of `width` from `source`, which changes along `axes` only.
#[inline(always)]
pub fn spread<const N: usize>(target: &mut [u8], width: usize, source: &[u8], axes: Axes) {
    let ((cells, _), (source, _)) = (target.as_chunks_mut::<N>(), source.as_chunks::<N>());
    match axes {
        Axes::NONE => cells.fill(source[0]),
        Axes::ROWS => cells.chunks_exact_mut(width).zip(source).for_each(|(row, &element)| row.fill(element)),
        _ => cells.chunks_exact_mut(width).for_each(|row| row.copy_from_slice(source)),
    }
}

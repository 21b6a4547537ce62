//! A GEMM's weights, packed a tile of columns at a time.

use crate::interpreter::{even_share, nth_run, runs};
use crate::memory::Span;
use crate::microkernel::Packed;
use crate::operand::{Operand, with_scratch};
use crate::winograd;
use anyhow::Result;
use rayon::prelude::*;
use std::ops::Range;
use truexec_plan::{Gemm, Matrix, Precision};

/// With this many columns, a tile's accumulators are still in the cache when its epilogue runs.
const TILE_COLUMNS: usize = 128;
/// A sum of this many products of 8-bit integers is exact in `f32`.
pub const EXACT_K: usize = 1024;

/// All that packing `b` depends on. It leaves out the rows, so that engines for several shapes share it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Packing {
    precision: Precision,
    batches: usize,
    columns: usize,
    taps: usize,
    channels: usize,
    offset: usize,
    batch_stride: usize,
    row_stride: usize,
    is_winograd: bool,
}

/// `b`, packed: for each batch and tile of columns, the slices of K, or Winograd's points.
pub struct Panels {
    packing: Packing,
    tiles: Vec<Vec<Packed>>,
}

impl Packing {
    pub fn of(gemm: &Gemm) -> Self {
        let &Gemm { precision, batches, n: columns, channels, b, .. } = gemm;
        let (Matrix { offset, batch_stride, row_stride, .. }, is_winograd) = (b, winograd::suits(gemm));
        Self {
            precision,
            batches,
            columns,
            taps: gemm.taps(),
            channels,
            offset,
            batch_stride,
            row_stride,
            is_winograd,
        }
    }

    fn tile_columns(&self) -> usize {
        even_share(self.columns, TILE_COLUMNS, 32)
    }

    fn column_tiles(&self) -> usize {
        self.columns.div_ceil(self.tile_columns())
    }

    pub fn pack(self, span: Span) -> Result<Panels> {
        let (Self { offset, batch_stride, row_stride, .. }, k) = (self, self.taps * self.channels);
        let operand = Operand { span, precision: self.precision };
        let pack_tile = |tile: usize| {
            let columns = nth_run(self.columns, self.tile_columns(), tile % self.column_tiles());
            let start =
                offset + tile / self.column_tiles() * batch_stride + columns.start * self.taps * row_stride;
            with_scratch([columns.len() * k, 0, 0], |[dense, ..]| {
                operand.read_rows(start, row_stride, self.channels, dense);
                if self.is_winograd {
                    return winograd::pack(dense, self.channels);
                }
                runs(0..k, if self.precision == Precision::Int8 { EXACT_K } else { k })
                    .map(|part| Packed::new(&dense[part.start..], [part.len(), columns.len()], [1, k]))
                    .collect()
            })
        };
        let tiles = (0..self.batches * self.column_tiles()).into_par_iter().map(pack_tile);
        Ok(Panels { packing: self, tiles: tiles.collect::<Result<_>>()? })
    }
}

impl Panels {
    /// The most columns that a tile has.
    pub fn widest(&self) -> usize {
        self.packing.tile_columns()
    }

    /// The columns and the matrices of each tile.
    pub fn of_batch(&self, batch: usize) -> impl ExactSizeIterator<Item = (Range<usize>, &[Packed])> {
        let (columns, across) = (self.packing.columns, self.packing.column_tiles());
        (0..across)
            .map(move |tile| (nth_run(columns, self.widest(), tile), &self.tiles[batch * across + tile][..]))
    }
}

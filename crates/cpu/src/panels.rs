//! A product's weights, packed a tile of columns at a time.

use crate::gemm::Packed;
use crate::interpreter::{even_share, nth_run, runs};
use crate::memory::Span;
use crate::operand::{Operand, with_scratch};
use crate::winograd;
use anyhow::Result;
use rayon::prelude::*;
use std::ops::Range;
use truexec_plan::{Precision, Product};

/// With this many columns, a tile's sums are still in the cache when its epilogue runs.
const TILE_COLUMNS: usize = 128;
/// A sum of this many products of 8-bit integers is exact in `f32`.
pub const EXACT_DEPTH: usize = 1024;

/// All that packing `b` depends on. It leaves out the rows, so that engines for several shapes share it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Packing {
    precision: Precision,
    batches: usize,
    columns: usize,
    taps: usize,
    channels: usize,
    /// The offset, the batch stride and the row stride.
    strides: [usize; 3],
    is_winograd: bool,
}

/// `b`, packed: for each batch and tile of columns, the parts of the sum, or Winograd's points.
pub struct Panels {
    packing: Packing,
    tiles: Vec<Vec<Packed>>,
}

impl Packing {
    pub fn of(product: &Product) -> Self {
        let &Product { precision, domain: [batches, _, columns], channels, b, .. } = product;
        let (strides, is_winograd) = ([b.offset, b.batch_stride, b.row_stride], winograd::suits(product));
        Self { precision, batches, columns, taps: product.taps(), channels, strides, is_winograd }
    }

    fn tile_columns(&self) -> usize {
        even_share(self.columns, TILE_COLUMNS, 32)
    }

    fn column_tiles(&self) -> usize {
        self.columns.div_ceil(self.tile_columns())
    }

    pub fn pack(self, span: Span) -> Result<Panels> {
        let ([offset, batch_stride, row_stride], depth) = (self.strides, self.taps * self.channels);
        let operand = Operand { span, precision: self.precision };
        let pack_tile = |tile: usize| {
            let columns = nth_run(self.columns, self.tile_columns(), tile % self.column_tiles());
            let start =
                offset + tile / self.column_tiles() * batch_stride + columns.start * self.taps * row_stride;
            with_scratch([columns.len() * depth, 0, 0], |[dense, ..]| {
                operand.read_rows(start, row_stride, self.channels, dense);
                if self.is_winograd {
                    return winograd::pack(dense, self.channels);
                }
                runs(0..depth, if self.precision == Precision::Int8 { EXACT_DEPTH } else { depth })
                    .map(|part| Packed::new(&dense[part.start..], [part.len(), columns.len()], [1, depth]))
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

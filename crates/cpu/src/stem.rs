//! A first convolution as a GEMM whose taps are whole lines of the filter.
//!
//! The input is written out with its channels innermost and its lines padded, so the pixels under one line of the
//! filter are one run.

use crate::gemm;
use crate::interpreter::{Routine, Sweep};
use crate::memory::{Block, Memory, Span};
use crate::panels::Packing;
use anyhow::Result;
use truexec_ir::{Index, WindowAxis};
use truexec_plan::{Action, BATCH, BufferId, Domain, Fused, Gemm, Instruction, Matrix, Plan, Problem};
use truexec_plan::{ROW, Stem, Window};

pub struct Steps {
    stem: Stem,
    image: Sweep,
    gemm: Gemm,
    epilogue: Routine,
}

impl Steps {
    pub fn new(plan: &Plan, stem: Stem) -> Self {
        let Window { mut input, output, mut taps, mut axes } = stem.window;
        let (x, run) = (axes[2], taps[2] * stem.channels);
        input[2] += x.padding[0] + x.padding[1];
        (taps[2], axes[2]) = (1, WindowAxis { padding: [0, 0], ..x });
        let matrix =
            |buffer, row_stride| Matrix { buffer: BufferId(buffer), offset: 0, batch_stride: 0, row_stride };
        let (a, b) = (matrix(plan.buffers.len(), stem.channels), matrix(stem.weights.buffer.0, run));
        let gemm = Gemm {
            precision: stem.precision,
            batches: 1,
            m: stem.domain().rows,
            n: stem.n,
            channels: run,
            window: Some(Window { input, output, taps, axes }),
            a,
            b,
            packed: None,
            epilogue: stem.epilogue.clone(),
        };
        let image = Sweep::new(&padded_image(&stem, a.buffer, input[2]), stem.pixel_domain().rows);
        Self { image, gemm, epilogue: Routine::epilogue(&stem.epilogue), stem }
    }

    pub fn run(&self, live: Domain, memory: &Memory) -> Result<()> {
        let (Self { stem, gemm, .. }, size) = (self, self.stem.precision.operand_type().size());
        let mut image = Block::zeroed(gemm.pixels() * stem.channels * size)?;
        let mut memory = memory.clone();
        memory.insert(gemm.a.buffer, Span::writable(image.as_mut()));
        let images = live.rows.div_ceil(gemm.m / stem.images);
        self.image.run(images * stem.pixel_domain().rows, &memory)?;

        let (Matrix { buffer, offset, row_stride, .. }, rows) =
            (stem.weights, gemm.n * gemm.k() / stem.channels);
        let tap = |row: usize| {
            memory[&buffer].part((offset + row * row_stride) * size, stem.channels * size).bytes()
        };
        let dense = (0..rows).map(tap).collect::<Vec<_>>().concat();
        gemm::run(gemm, live, &Packing::of(gemm).pack(Span::readable(&dense))?, &self.epilogue, &memory)
    }
}

/// The kernel that writes the input to `image`, in lines of `width` pixels.
fn padded_image(stem: &Stem, image: BufferId, width: usize) -> Fused {
    let (Domain { batches, rows, columns }, window) = (stem.pixel_domain(), stem.window);
    let [_, pixel, channel] = Domain::matrix(batches * rows, columns).variables();
    let mut program = stem.pixel.substitute(&|var| match var.id {
        BATCH => pixel.floor_div(rows),
        ROW => pixel.modulo(rows),
        id => Index::var(id, var.extent),
    });
    let (line, x) = (pixel.floor_div(window.input[2]), pixel.modulo(window.input[2]));
    let address =
        Index::dot(&[line, x + window.axes[2].padding[0] as i64, channel], &[width * columns, columns, 1]);
    let action = Action::Store(image, address, program.result());
    program.instructions.push(Instruction { action, dtype: stem.precision.operand_type() });
    Fused { rows: batches * rows, columns, program }
}

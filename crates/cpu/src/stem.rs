//! A first convolution: its input is written out, and then it is a GEMM like any other.

use crate::gemm;
use crate::interpreter::{Routine, Sweep};
use crate::memory::{Block, Memory, Span};
use crate::panels::Packing;
use anyhow::Result;
use truexec_plan::{BufferId, Domain, Gemm, Plan, Stem};

pub struct Steps {
    image: Sweep,
    image_bytes: usize,
    /// The rows of `image` and of the result that one sample has.
    per_sample: [usize; 2],
    gemm: Gemm,
    epilogue: Routine,
}

impl Steps {
    pub fn new(plan: &Plan, stem: &Stem) -> Self {
        let (image, gemm) = stem.through(BufferId(plan.buffers.len()));
        let image_bytes = stem.pixel_domain().points() * stem.precision.operand_type().size();
        let per_sample = [image.rows, gemm.m].map(|rows| rows / stem.images);
        Self {
            image: Sweep::new(&image, per_sample[0]),
            image_bytes,
            per_sample,
            epilogue: Routine::epilogue(&gemm.epilogue),
            gemm,
        }
    }

    pub fn run(&self, live: Domain, memory: &Memory) -> Result<()> {
        let (mut image, mut memory) = (Block::zeroed(self.image_bytes)?, memory.clone());
        memory.insert(self.gemm.a.buffer, Span::writable(image.as_mut()));
        self.image.run(live.rows.div_ceil(self.per_sample[1]) * self.per_sample[0], &memory)?;
        let panels = Packing::of(&self.gemm).pack(memory[&self.gemm.b.buffer])?;
        gemm::run(&self.gemm, live, &panels, &self.epilogue, &memory)
    }
}

//! What `truexec-serve` needs of an engine, to batch and pad requests outside it.

use crate::buckets::UNBOUNDED;
use crate::engine::Shared;
use crate::range::ANY_SIZE;
use crate::{Engine, Shapes};
use anyhow::{Context, Result};
use std::sync::Arc;
use truexec_import::Imported;

#[doc(hidden)]
impl Engine {
    /// The model's graph at these shapes. Nothing is compiled.
    pub fn import_at(&self, shapes: &Shapes) -> Result<Imported> {
        self.0.source.import(shapes, &self.0.prepared[0].bound)
    }

    /// The shapes that have plans of their own. The first are those that it was built for.
    pub fn prepared_shapes(&self) -> impl Iterator<Item = &Shapes> {
        self.0.prepared.iter().map(|prepared| &prepared.shapes)
    }

    /// Whether it was built to pad other shapes up to prepared ones.
    pub fn pads(&self) -> bool {
        self.0.source.options.pad_to_prepared
    }

    /// Whether values decide its shapes, so that a server cannot lay out its outputs beforehand.
    pub fn depends_on_values(&self) -> bool {
        self.0.prepared.iter().any(|prepared| prepared.depends_on_data() || !prepared.bound.is_empty())
    }

    /// Whether it has a CPU segment or a bound input, and so works on host tensors.
    pub fn needs_host_tensors(&self) -> bool {
        self.0.prepared.iter().any(|prepared| prepared.needs_host_tensors())
    }

    /// Whether its range is served by plans whose sizes a run decides, so that padding a request gains nothing.
    pub fn has_run_time_sizes(&self) -> bool {
        !self.0.buckets.is_empty()
    }

    /// Widens the range to all shapes that the model's inputs allow.
    pub fn accept_any_shapes(&mut self) -> Result<()> {
        let Shared { source, compiling, .. } = self.unshared()?;
        for input in &source.model.graph.inputs {
            let is_free = |axis: usize| input.shape.as_ref().is_none_or(|dims| dims[axis].size().is_none());
            for (end, size) in [(&mut source.range.min, 0), (&mut source.range.max, ANY_SIZE)] {
                let sizes = end.0.get_mut(&input.name).into_iter().flatten().enumerate();
                sizes.filter(|(axis, _)| is_free(*axis)).for_each(|(_, free)| *free = size);
            }
        }
        if source.range.is_unbounded() {
            *compiling = Some(UNBOUNDED.into());
        }
        Ok(())
    }

    fn unshared(&mut self) -> Result<&mut Shared> {
        Arc::get_mut(&mut self.0).context("an engine cannot change once it has a clone or a context")
    }
}

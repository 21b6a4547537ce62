//! An engine as a server uses it: which requests it may pad, to run them together or at a prepared shape.
//!
//! Nothing is padded without a proof that its outputs stay as they are. Each shape is proved against the max
//! shapes of the range. Two shapes that both agree with those agree with each other, so one proof serves for
//! all that a shape is padded to.

use crate::ports::{output_shapes, output_shapes_at};
use anyhow::{Result, ensure};
use itertools::{Itertools, izip};
use rayon::prelude::*;
use std::collections::HashMap;
use std::sync::{Arc, OnceLock, PoisonError, RwLock};
use truexec_engine::{Engine, Shapes};
use truexec_error::ErrorKind;
use truexec_ir::Graph;
use truexec_model::padding::{Filler, unchanged_outputs};

/// Longer lengths are proved at their first use, and not at the start.
const MAX_PROVED_LENGTH: usize = 1024;
/// Bounds the table of proofs, whose entries take a few hundred bytes.
const MAX_PROOFS: usize = 1 << 16;

/// The shapes that the outputs have without padding, or `None` if padding could not be proved right.
type Proof = Option<Arc<[Vec<usize>]>>;

/// What all [`Runner`](crate::Runner)s of one engine share.
pub struct Service {
    pub(crate) engine: Engine,
    /// Whether the first axis of every input and output counts samples that stay apart.
    pub(crate) merges: bool,
    pub(crate) pads: bool,
    at_max: OnceLock<Option<Graph>>,
    proofs: RwLock<HashMap<Shapes, Proof>>,
}

impl Service {
    /// Runs each request by itself, and pads it only if the engine was built to.
    pub fn new(engine: Engine) -> Self {
        let pads = engine.pads() && !engine.depends_on_values();
        Self { engine, merges: false, pads, at_max: OnceLock::new(), proofs: RwLock::default() }
    }

    /// With `max_batch` it merges requests. Where shapes would compile, it pads them to prepared ones if it can.
    pub fn batching(engine: Engine, max_batch: Option<usize>) -> Result<Self> {
        if engine.depends_on_values() {
            return Ok(Self::new(engine));
        }
        if let Some(max_batch) = max_batch {
            check_batch_axis(&engine, max_batch)?;
        }
        let pads = !engine.has_run_time_sizes();
        let service = Self { merges: max_batch.is_some(), pads, ..Self::new(engine) };
        if service.merges || service.pads {
            service.prove_lengths();
        }
        Ok(service)
    }

    /// The max batch of `engine`, if its first axis is proved to count samples that stay apart.
    pub fn provable_batch(engine: &Engine) -> Option<usize> {
        let (min, max) = engine.shape_range();
        let max_batch = batch_size(max).filter(|&size| size > 1 && batch_size(min) == Some(1))?;
        check_batch_axis(engine, max_batch).ok().filter(|()| !engine.depends_on_values())?;
        let [one, all] = [1, max_batch].map(|size| engine.import_at(&with_batch(max, size)).ok());
        let verdicts = unchanged_outputs(&one?.graph, &all?.graph, Filler::Anything).ok()?;
        verdicts.into_iter().all(|is_unchanged| is_unchanged).then_some(max_batch)
    }

    /// The engine.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Whether lengths vary, and no proof lets those that differ share an inference.
    pub fn keeps_lengths_apart(&self) -> bool {
        self.merges && self.max_length() > 0 && self.proof(self.engine.shape_range().0).is_none()
    }

    /// What is left of `shapes` once the number of samples is set aside.
    pub(crate) fn sample(&self, shapes: &Shapes) -> Shapes {
        match batch_size(self.engine.shape_range().0).filter(|_| self.merges) {
            Some(min_batch) => with_batch(shapes, min_batch),
            None => shapes.clone(),
        }
    }

    /// The outputs' shapes for the [`Service::sample`] of `shapes`, if that may be padded.
    pub(crate) fn proof(&self, shapes: &Shapes) -> Proof {
        let sample = self.sample(shapes);
        if let Some(known) = self.proofs.read().unwrap_or_else(PoisonError::into_inner).get(&sample) {
            return known.clone();
        }
        let proof = self.prove(&sample);
        let mut proofs = self.proofs.write().unwrap_or_else(PoisonError::into_inner);
        if proofs.len() < MAX_PROOFS {
            proofs.insert(sample, proof.clone());
        }
        proof
    }

    /// Shapes that the model does not take have no proof, and get their error when they are run as they are.
    fn prove(&self, sample: &Shapes) -> Proof {
        let import =
            |shapes| self.engine.import_at(shapes).ok().filter(|imported| !imported.depends_on_data());
        let max = self.sample(self.engine.shape_range().1);
        let padded = self.at_max.get_or_init(|| Some(import(&max)?.graph)).as_ref()?;
        if *sample == max {
            return Some(output_shapes(padded).into());
        }
        let exact = import(sample)?.graph;
        let verdicts = unchanged_outputs(&exact, padded, Filler::Zeros).ok()?;
        verdicts.into_iter().all(|is_unchanged| is_unchanged).then(|| output_shapes(&exact).into())
    }

    /// Proves every length now, so that no request waits for that.
    fn prove_lengths(&self) {
        if self.proof(&self.cut_to(self.max_length() / 2)).is_some() {
            let lengths = 1..=self.max_length().min(MAX_PROVED_LENGTH);
            lengths.into_par_iter().for_each(|length| drop(self.proof(&self.cut_to(length))));
        }
    }

    /// The greatest size that varies, other than the number of samples.
    fn max_length(&self) -> usize {
        let (min, max) = self.engine.shape_range();
        let max = self.sample(max);
        let ends = izip!(min.0.values().flatten(), max.0.values().flatten());
        ends.filter(|(min, max)| min != max).map(|(_, &max)| max).max().unwrap_or(0)
    }

    /// The sample whose sizes that vary are all as near to `length` as the range lets them be.
    fn cut_to(&self, length: usize) -> Shapes {
        let (min, max) = self.engine.shape_range();
        let mut shapes = self.sample(max);
        izip!(shapes.0.values_mut().flatten(), min.0.values().flatten())
            .for_each(|(size, &min)| *size = length.clamp(min, *size));
        shapes
    }
}

/// The size of the first axis, if all inputs have the same.
pub fn batch_size(shapes: &Shapes) -> Option<usize> {
    shapes.0.values().map(|shape| shape.first().copied()).all_equal_value().ok()?
}

pub fn with_batch(shapes: &Shapes, size: usize) -> Shapes {
    let mut shapes = shapes.clone();
    shapes.0.values_mut().filter_map(|shape| shape.first_mut()).for_each(|first| *first = size);
    shapes
}

fn check_batch_axis(engine: &Engine, max_batch: usize) -> Result<()> {
    let (min, max) = engine.shape_range();
    let refusal =
        |why: String| ErrorKind::BadOption.error(format!("cannot run batches of {max_batch}: {why}"));
    ensure!(
        batch_size(min).is_some() && batch_size(max).is_some_and(|size| size >= max_batch),
        refusal(format!("the first axis of each input must hold one, and the max shapes are {max}"))
    );
    for shapes in [min, max] {
        for (output, shape) in izip!(engine.outputs(), output_shapes_at(engine, shapes)?) {
            ensure!(
                shape.first().copied() == batch_size(shapes),
                refusal(format!("the first axis of the output `{}` is not the batch", output.name))
            );
        }
    }
    Ok(())
}

//! One plan, built for one GPU.

use crate::background::BackgroundTuner;
use crate::build::{Kernels, Timing, Uploaded};
use crate::context::Context;
use crate::library::{Library, Module};
use crate::saved::{Entry, Saved};
use crate::{Arena, Device, generic, weights};
use anyhow::Result;
use itertools::Itertools;
use prost::Message;
use std::sync::Arc;
use truexec_backend::{ArenaSize, Effort, Job, OnProgress, Progress, Session, State};
use truexec_codegen::Machine;
use truexec_plan::Precision;

/// A plan's weights and kernels on a GPU. Any number of contexts can run it at once.
pub struct Executable {
    pub(crate) uploaded: Arc<Uploaded>,
    first: Kernels,
    /// If the first kernels are generic, the tuned ones that take their place.
    pub(crate) tuner: Option<BackgroundTuner>,
    /// Keeps the generic kernels of an engine's range loaded.
    for_other_shapes: Vec<Arc<Module>>,
    has_compiled: bool,
}

impl Executable {
    /// Uploads the weights, and compiles and tunes what neither `job.saved` nor the cache has.
    pub fn build(device: &Arc<Device>, job: Job) -> Result<Self> {
        let Job { plan, effort, turn, progress, .. } = job;
        let (machine, target) = device.target(job.architecture)?;
        let sm_count = machine.sm_count.min(device.settings.max_sms.unwrap_or(usize::MAX));
        let machine = Machine { sm_count, ..machine };
        let saved = job.saved.map(|bytes| Saved::decode(bytes).unwrap_or_default());
        let mut library = Library::new(device, target);
        library.saved = saved.as_ref();
        progress(Progress::new("Preparing weights", 0, 0));
        let (weights, examples) = (weights::upload(device, &plan)?, job.examples.clone());
        let uploaded =
            Arc::new(Uploaded { device: device.clone(), machine, target, examples, weights, plan });

        let (mut first, tuner) = match effort {
            Effort::Tuned => (uploaded.specialized(&library, Timing::Kept, turn, progress)?, None),
            Effort::Untuned => (uploaded.specialized(&library, Timing::None, turn, progress)?, None),
            Effort::Immediate { tunes_in_background } => {
                (uploaded.generic(&library)?, Some(BackgroundTuner::new(&uploaded, tunes_in_background)))
            }
        };
        let for_other_shapes = match library.saved_generic().filter(|_| !first.is_stale) {
            Some(modules) => modules,
            None => generic::compile(&(job.samples)(), machine, &library, progress)?,
        };
        for (position, kernel) in first.list.iter().enumerate().filter(|_| device.settings.logs) {
            let (work, tiles) = (&uploaded.plan.kernels[position].work, kernel.tiles_per_cta());
            eprintln!("chosen\t{position}\t{work}\t{}\t{tiles} tiles/CTA", kernel.tactic);
        }
        first.notes.extend(device.cache.take_trouble());
        first.notes.extend(device.ptx_note.get().cloned());
        Ok(Self { uploaded, first, tuner, for_other_shapes, has_compiled: library.has_compiled() })
    }

    /// The best so far. Those before them stay loaded, since a context may still run them.
    pub(crate) fn kernels(&self) -> &Kernels {
        self.tuned().unwrap_or(&self.first)
    }

    /// The kernels that have taken the place of generic ones.
    pub(crate) fn tuned(&self) -> Option<&Kernels> {
        self.tuner.as_ref()?.kernels()
    }
}

impl truexec_backend::Executable for Executable {
    fn tactic(&self, position: usize) -> String {
        self.kernels().list[position].tactic.to_string()
    }

    fn executed_precision(&self, position: usize) -> Option<Precision> {
        let planned = self.uploaded.plan.kernels[position].precision?;
        // The GPU's own architecture decides, even where its driver compiles an older one's PTX.
        let gpu = self.uploaded.device.gpu.properties();
        Some(
            Machine::new(gpu.architecture.0, gpu.multiprocessors)
                .executed(self.kernels().list[position].tactic, planned),
        )
    }

    fn notes(&self) -> Vec<String> {
        self.kernels().notes.clone()
    }

    fn has_compiled(&self) -> bool {
        self.has_compiled
    }

    fn tune(&self, progress: OnProgress) -> Result<bool> {
        self.tuner.as_ref().map_or(Ok(false), |tuner| tuner.finish(progress))
    }

    fn save(&self) -> Vec<u8> {
        let (Kernels { list, choices, .. }, image) =
            (self.kernels(), |module: &Arc<Module>| Entry::new(&module.key, &module.image));
        let saved = Saved {
            gpu: self.uploaded.device.gpu.properties().name.clone(),
            choices: choices.iter().map(|(key, choice)| Entry::new(key, choice.as_bytes())).collect(),
            images: list
                .iter()
                .map(|kernel| &kernel.module)
                .unique_by(|module| module.key)
                .map(image)
                .collect(),
            generic: self.for_other_shapes.iter().map(image).collect(),
        };
        saved.encode_to_vec()
    }

    fn state(&self) -> Result<Arc<dyn State>> {
        Ok(Arc::new(crate::state::State::new(&self.uploaded.device.gpu, &self.uploaded.plan)?))
    }

    fn session_in(
        self: Arc<Self>,
        state: Arc<dyn State>,
        arena: Option<Arc<dyn truexec_backend::Arena>>,
    ) -> Result<Box<dyn Session>> {
        let arena = match arena {
            Some(shared) => shared.of_device()?,
            None => {
                Arc::new(Arena::new(&self.uploaded.device.gpu, ArenaSize::of(&self.uploaded.plan), None)?)
            }
        };
        Ok(Box::new(Context::new(self, state.of_device()?, arena)?))
    }
}

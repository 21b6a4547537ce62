//! An engine: a model, and its specializations: for the shapes that were prepared, for the buckets of its range, and
//! for other shapes that were lately used.

use crate::arena::GrowingArena;
use crate::backend::{ArenaSize, Effort};
use crate::buckets::Coverage;
use crate::compiled::{History, plan};
use crate::generated_inputs::generate;
use crate::padding::Proofs;
use crate::range::Range;
use crate::source::Source;
use crate::specialization::{Recipe, Specialization, Values};
use crate::variants::{Plans, lock, remembered};
use crate::{BuildOptions, Context, Device, EngineFile, GeneratedInput, Shapes, shapes};
use anyhow::{Context as _, Result, ensure};
use itertools::Itertools;
use std::collections::BTreeMap;
use std::fmt;
use std::panic::resume_unwind;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use truexec_error::{ErrorKind, Message, Opt, OrKind};
use truexec_onnx::{Graph, Model, ValueInfo};
use truexec_plan::ALIGNMENT;
use truexec_summary::PlanSummary;
use truexec_tensor::identity;

/// A model compiled for a device. Clones, and all contexts, share its weights.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Shared>);

pub struct Shared {
    pub source: Source,
    pub device: Device,
    /// The first is for the shapes that the engine was built for.
    pub prepared: Vec<Arc<Specialization>>,
    /// The smallest comes first.
    pub buckets: Vec<Arc<Specialization>>,
    /// Which shapes of the range compile at their first use, and why, if any do.
    pub compiling: Option<String>,
    /// What a context takes for any shapes of the range.
    pub arena: ArenaSize,
    /// Those for other shapes.
    recent: Plans,
    pub proofs: Proofs,
    compilations: AtomicUsize,
}

/// A specialization that an engine is to start with.
pub struct Wanted {
    pub shapes: Shapes,
    /// Examples of inputs, of which those that decide a shape are bound.
    pub values: Values,
    /// What the back end saved when it last built them.
    pub saved: Option<bytes::Bytes>,
}

/// What the back end saved of a bucket.
pub struct SavedBucket {
    pub bounds: Shapes,
    pub tokens: Option<usize>,
    pub saved: bytes::Bytes,
}

impl Engine {
    /// Compiles `model` exactly as `options` say, and on a GPU tunes its kernels.
    ///
    /// It never runs the model on data. So it does not calibrate, and in FP16 a tensor beyond 65504 becomes
    /// infinite unless [`BuildOptions::pins`] keep it wider. `truexec_build::build` works out such pins and
    /// scales and then calls this; it is what the command and Python use.
    pub fn build(model: Model, device: &Device, options: &BuildOptions) -> Result<Self> {
        options.check_scales(&model)?;
        options.check_pins(&model).or_kind(ErrorKind::BadOption)?;
        let settled = options.settle_shapes(&model).map_err(|error| {
            // Sizes are not worth asking for if the model cannot be built anyway.
            match truexec_import::unsupported(&model).iter().join("\n") {
                blockers if blockers.is_empty() => error,
                blockers => ErrorKind::UnsupportedModel
                    .error(blockers)
                    .remedy("define what is missing with {}", [Opt::Functions])
                    .into(),
            }
        })?;
        let (inputs, opt) = (&model.graph.inputs, &settled.shapes);
        let range = Range::new(inputs, options, opt).or_kind(ErrorKind::BadOption)?;
        let mut wanted = vec![opt.clone()];
        for given in &options.prepared_shapes {
            let shapes = shapes::complete(inputs, given, opt).or_kind(ErrorKind::BadOption)?;
            range.check(&shapes).with_context(|| format!("cannot prepare {given}"))?;
            if !wanted.contains(&shapes) {
                wanted.push(shapes);
            }
        }
        let values: Values = options.inputs.iter().cloned().collect();
        let mut source = Source { range, ..Source::of(model, options) };
        source.notes.extend(settled.notes().cloned());
        source.fit_capacities(opt, &values);
        source.check_ends_of_range(&values)?;
        let wanted = wanted.into_iter().map(|shapes| Wanted { shapes, values: values.clone(), saved: None });
        let conflict = settled.conflicts.into_iter().next();
        let engine = Self::assemble(source, device, wanted, &[])
            .map_err(|error| conflict.into_iter().fold(error, anyhow::Error::context))?;
        if options.pad_to_prepared {
            engine
                .check_padding()
                .context("the model's inputs cannot be padded")
                .or_kind(ErrorKind::UnsupportedModel)?;
        }
        Ok(engine)
    }

    /// Loads an engine's file. What it holds for another GPU or release is rebuilt, with a note.
    ///
    /// A large file stays open and mapped. It may be removed, renamed or replaced by renaming. Once it is
    /// rewritten in place, each call that would read it fails with [`ErrorKind::BadModel`].
    pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let path = path.as_ref();
        Self::from_file(&EngineFile::open(path)?, device)
            .with_context(|| format!("cannot load {}", path.display()))
    }

    /// Like [`Engine::load`], for a file that is open already.
    pub fn from_file(file: &EngineFile, device: &Device) -> Result<Self> {
        device.announce("Loading");
        file.verify()?;
        let mut source = file.source().or_kind(ErrorKind::BadModel)?;
        let built_on = &file.summary().device;
        if built_on.kind != device.summary().kind {
            source.notes.push(
                format!("the engine was built on {}, and was rebuilt for {device}", built_on.name).into(),
            );
        }
        Self::assemble(
            source,
            device,
            file.specializations().or_kind(ErrorKind::BadModel)?,
            &file.saved_buckets(),
        )
    }

    /// Writes the engine's file, or leaves what was there. Weights are stored as narrow as they run.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, source) = (path.as_ref(), &self.0.source);
        let origin = source.options.source.as_deref().filter(|origin| origin.is_file());
        let holds_model = source.model.files().iter().any(|file| file.is_at(path))
            || origin.is_some_and(|origin| identity(origin) == identity(path));
        ensure!(
            !holds_model,
            ErrorKind::BadOption.error(format!(
                "{} holds the engine's model; save the engine to another file",
                path.display()
            ))
        );
        source.check_files()?;
        self.0.device.announce("Saving");
        crate::file::save(&self.0, path)
    }

    fn assemble(
        source: Source,
        device: &Device,
        wanted: impl IntoIterator<Item = Wanted>,
        saved: &[SavedBucket],
    ) -> Result<Self> {
        let wanted = wanted.into_iter().collect_vec();
        let Wanted { shapes: opt, values: examples, .. } = &wanted[0];
        let Coverage { buckets, compiling } = Coverage::of(&source, device, opt, examples)?;
        let samples = || source.sample_plans(examples, device.backend.architecture());
        let mut prepared = Vec::new();
        for Wanted { shapes, values, saved } in &wanted {
            let history = History {
                saved: saved.clone(),
                shares_weights: !prepared.is_empty(),
                effort: source.effort(),
                samples: (prepared.is_empty() && buckets.is_empty()).then_some(&samples),
                turn: None,
            };
            let recipe = Recipe::exact(source.bindings(shapes, values));
            prepared.push(Specialization::from_recipe(&source, device, recipe, history)?);
        }
        let mut buckets = build_buckets(&source, device, buckets, saved)?;

        let sizes = prepared.iter().chain(&buckets).map(|one| ArenaSize::of(&one.compiled.plan));
        let mut arena = sizes.fold(ArenaSize::default(), ArenaSize::max);
        let has_max = !buckets.is_empty() || prepared.iter().any(|one| one.shapes == source.range.max);
        if !has_max && !source.range.is_unbounded() {
            let graph = source.import(&source.range.max, examples)?.graph;
            arena = arena.max(ArenaSize::of(&plan(&graph, &source.options, device.backend.architecture())?));
        }
        if !source.range.is_one_point() {
            prepared
                .iter_mut()
                .chain(&mut buckets)
                .for_each(|one| one.summary.arena_bytes = arena.bytes as u64);
        }
        let is_expected = source.options.pad_to_prepared || source.range.is_unbounded();
        if let Some(compiling) = compiling.as_ref().filter(|_| !is_expected) {
            prepared[0].summary.notes.push(compiling.clone());
            prepared[0].notes.push(Message::new(compiling));
        }
        let [prepared, buckets] = [prepared, buckets].map(|list| list.into_iter().map(Arc::new).collect());
        Ok(Self(Arc::new(Shared {
            source,
            device: device.clone(),
            prepared,
            buckets,
            compiling,
            arena,
            recent: Mutex::default(),
            proofs: Proofs::default(),
            compilations: AtomicUsize::new(0),
        })))
    }

    /// A new execution context, with memory of its own for one inference at any shapes of the range.
    pub fn context(&self) -> Result<Context> {
        let arena = match self.0.source.range.is_one_point() {
            // One plan lays out its own memory more tightly.
            true => GrowingArena::default(),
            // SAFETY: no memory is given.
            false => unsafe { GrowingArena::new(&self.0.device, self.0.arena, None) }?,
        };
        Context::new(self.clone(), arena)
    }

    /// The device memory that [`Engine::context_in`] needs.
    pub fn context_bytes(&self) -> usize {
        self.0.arena.bytes
    }

    /// A new execution context in `bytes` of the caller's memory on the engine's GPU, aligned to 256.
    ///
    /// Nothing in it outlasts an inference, so contexts that never run at once may share it. If the data needs more room
    /// than the engine was built with, the context moves to memory of its own.
    ///
    /// # Safety
    /// The memory must stay allocated until the context is dropped, and nothing else may use it during an inference.
    pub unsafe fn context_in(&self, address: u64, bytes: usize) -> Result<Context> {
        let (needed, refusal) = (self.context_bytes(), |why: String| ErrorKind::BadInput.error(why));
        ensure!(
            bytes >= needed,
            refusal(format!("a context needs {needed} bytes, and the memory has {bytes}"))
        );
        ensure!(
            address != 0 && address.is_multiple_of(ALIGNMENT as u64),
            refusal(format!("a context's memory must start at a multiple of {ALIGNMENT} other than zero"))
        );
        // SAFETY: the caller gives the same promise.
        Context::new(self.clone(), unsafe { GrowingArena::new(&self.0.device, self.0.arena, Some(address)) }?)
    }

    /// Which shapes of its range wait for a compiler at their first use, and why, if any do.
    pub fn compiling_shapes(&self) -> Option<&str> {
        self.0.compiling.as_deref()
    }

    /// What the engine executes at the shapes that it was built for.
    pub fn summary(&self) -> &PlanSummary {
        &self.0.prepared[0].summary
    }

    /// The summary's notes, whose remedies a front end can spell in its own way.
    pub fn notes(&self) -> &[Message] {
        &self.0.prepared[0].notes
    }

    /// The model's graph. Its weights may be narrowed, and must not be read.
    #[doc(hidden)]
    pub fn graph(&self) -> &Graph {
        &self.0.source.model.graph
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The model's inputs, as it declares them.
    pub fn inputs(&self) -> &[ValueInfo] {
        &self.0.source.model.graph.inputs
    }

    /// The model's outputs, as it declares them.
    pub fn outputs(&self) -> &[ValueInfo] {
        &self.0.source.model.graph.outputs
    }

    /// The model's keys and values for downstream code, such as class names.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.0.source.model.metadata
    }

    /// The min and the max shapes that it accepts.
    pub fn shape_range(&self) -> (&Shapes, &Shapes) {
        (&self.0.source.range.min, &self.0.source.range.max)
    }

    /// The model that it was built from, unless its file kept the weights only in a narrower type.
    pub fn model(&self) -> Option<&Model> {
        self.0.source.weight_types.is_empty().then_some(&self.0.source.model)
    }

    /// How many requests have had to wait for their shapes to be compiled.
    #[doc(hidden)]
    pub fn compilations(&self) -> usize {
        self.0.compilations.load(Ordering::Relaxed)
    }

    /// How many samples inputs of these shapes hold, before any padding.
    #[doc(hidden)]
    pub fn batch_of(&self, shapes: &Shapes) -> usize {
        shapes::batch(self.inputs(), shapes)
    }

    /// Valid inputs of the shapes that it was built for.
    pub fn generate_inputs(&self, seed: u64) -> Vec<GeneratedInput> {
        self.generated(&self.0.prepared[0].shapes, seed)
    }

    /// Valid inputs of other shapes of its range. Shapes that are left out follow from those given.
    pub fn generate_inputs_for(&self, shapes: &Shapes, seed: u64) -> Result<Vec<GeneratedInput>> {
        let shapes = shapes::complete(self.inputs(), shapes, &self.0.prepared[0].shapes)
            .or_kind(ErrorKind::BadInput)?;
        self.0.source.range.check(&shapes)?;
        Ok(self.generated(&shapes, seed))
    }

    fn generated(&self, shapes: &Shapes, seed: u64) -> Vec<GeneratedInput> {
        let Specialization { compiled, bound, integer_uses, .. } = &*self.0.prepared[0];
        let ports = compiled.plan.inputs.iter().zip(integer_uses).take(self.inputs().len());
        let input = |(port, &integer_use): (&truexec_plan::Port, _)| match bound.get(&port.name) {
            Some(tensor) => GeneratedInput {
                name: port.name.clone(),
                tensor: tensor.clone(),
                description: "as bound when it was built".into(),
            },
            None => generate(
                &truexec_plan::Port { shape: shapes.0[&port.name].clone(), ..port.clone() },
                integer_use,
                seed,
            ),
        };
        ports.map(input).collect()
    }

    /// The plans as text, for those who work on the compiler.
    #[doc(hidden)]
    pub fn dump_plan(&self) -> String {
        let bucket = |bucket: &Arc<Specialization>| {
            format!("bucket up to {}\n{}", bucket.shapes, bucket.compiled.plan)
        };
        self.0.prepared[0].compiled.plan.to_string() + &self.0.buckets.iter().map(bucket).join("")
    }
}

/// Plans them all at once. Unless all were saved, they then take turns, so that one compiles while another is tuned.
fn build_buckets(
    source: &Source,
    device: &Device,
    recipes: Vec<Recipe>,
    saved: &[SavedBucket],
) -> Result<Vec<Specialization>> {
    let turn = (saved.len() != recipes.len()).then(Mutex::default);
    let build = |recipe: Recipe| {
        let tokens = recipe.bucket.as_ref().and_then(|bucket| Some(bucket.packing.as_ref()?.tokens));
        let own =
            saved.iter().find(|saved| (&saved.bounds.0, saved.tokens) == (&recipe.bindings.shapes, tokens));
        let saved = own.map(|own| own.saved.clone());
        let history = History {
            saved,
            shares_weights: true,
            effort: source.effort(),
            samples: None,
            turn: turn.as_ref(),
        };
        Specialization::from_recipe(source, device, recipe, history)
    };
    std::thread::scope(|scope| {
        let builders = recipes.into_iter().map(|recipe| scope.spawn(move || build(recipe))).collect_vec();
        builders
            .into_iter()
            .map(|builder| builder.join().unwrap_or_else(|panic| resume_unwind(panic)))
            .collect()
    })
}

impl Shared {
    /// Those that are never compiled while a request waits.
    pub fn ready(&self) -> impl Iterator<Item = &Arc<Specialization>> {
        self.prepared.iter().chain(&self.buckets)
    }

    /// The one of those that takes these inputs, if any does.
    pub fn ready_for(&self, shapes: &Shapes, values: &Values) -> Result<Option<&Arc<Specialization>>> {
        if let Some(prepared) = self.prepared.iter().find(|known| known.serves(shapes, values)) {
            return Ok(Some(prepared));
        }
        self.source.range.check(shapes)?;
        Ok(self.buckets.iter().find(|bucket| bucket.holds(shapes, values, &self.source)))
    }

    /// The specialization for just these inputs, which is compiled unless it is cached.
    pub fn specialization(&self, shapes: &Shapes, values: &Values) -> Result<Arc<Specialization>> {
        if let Some(cached) = lock(&self.recent).select(|known| known.serves(shapes, values)) {
            return Ok(cached.clone());
        }
        // An input that the build took for data stays data, or each of its values would be planned for.
        let mut bound = values.clone();
        bound.retain(|name, _| self.prepared.iter().any(|prepared| prepared.bound.contains_key(name)));
        // The lock is not held meanwhile, so that other threads go on with the shapes that are ready.
        let built = self.build_for_a_request(Recipe::exact(self.source.bindings(shapes, &bound)))?;
        Ok(remembered(&self.recent, built))
    }

    /// Builds while a request waits.
    pub fn build_for_a_request(&self, recipe: Recipe) -> Result<Arc<Specialization>> {
        let effort = Effort::Immediate { tunes_in_background: self.source.options.memory_limit.is_none() };
        let history = History { shares_weights: true, effort, ..History::default() };
        let built = Specialization::from_recipe(&self.source, &self.device, recipe, history)?;
        self.compilations.fetch_add(built.compiled.executable.has_compiled().into(), Ordering::Relaxed);
        Ok(Arc::new(built))
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Engine for {} on {}", self.0.prepared[0].shapes, self.0.device)
    }
}

//! An engine: a model, and its specializations for the shapes that were prepared or lately used.

use crate::compiled::History;
use crate::generate::generate;
use crate::padding::Proofs;
use crate::range::Range;
use crate::source::Source;
use crate::specialization::{Recipe, Specialization, Values};
use crate::{BuildOptions, Context, Device, EngineFile, GeneratedInput, Shapes, shapes};
use anyhow::{Context as _, Result, ensure};
use itertools::Itertools;
use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use truexec_error::{ErrorKind, Message, Opt, OrKind};
use truexec_onnx::{Graph, Model, ValueInfo};
use truexec_summary::PlanSummary;
use truexec_tensor::identity;

/// How many shapes that were not prepared stay compiled, in an engine and in each of its contexts.
pub const CACHED_SHAPES: usize = 16;

/// A model compiled for a device. Clones, and all contexts, share its weights.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Shared>);

pub struct Shared {
    pub source: Source,
    pub device: Device,
    /// The first is for the shapes that the engine was built for.
    pub prepared: Vec<Arc<Specialization>>,
    /// The most recently used comes first.
    recent: Mutex<VecDeque<Arc<Specialization>>>,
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
        let engine = Self::assemble(source, device, wanted)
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
        Self::assemble(source, device, file.specializations().or_kind(ErrorKind::BadModel)?)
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

    fn assemble(source: Source, device: &Device, wanted: impl IntoIterator<Item = Wanted>) -> Result<Self> {
        let mut prepared = Vec::new();
        for Wanted { shapes, values, saved } in wanted {
            let history = History {
                saved,
                shares_weights: !prepared.is_empty(),
                is_urgent: source.options.skips_tuning,
            };
            prepared.push(Arc::new(Specialization::build(&source, device, shapes, values, history)?));
        }
        Ok(Self(Arc::new(Shared {
            source,
            device: device.clone(),
            prepared,
            recent: Mutex::default(),
            proofs: Proofs::default(),
            compilations: AtomicUsize::new(0),
        })))
    }

    /// A new execution context, with memory of its own for one inference.
    pub fn context(&self) -> Result<Context> {
        Context::new(self.clone())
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

    /// The plan as text, for those who work on the compiler.
    #[doc(hidden)]
    pub fn dump_plan(&self) -> String {
        self.0.prepared[0].compiled.plan.to_string()
    }

    /// The specialization for these inputs, which is compiled if it is neither prepared nor cached.
    pub(crate) fn specialization(&self, shapes: &Shapes, values: &Values) -> Result<Arc<Specialization>> {
        let Shared { source, prepared, recent, .. } = &*self.0;
        if let Some(found) = prepared.iter().find(|known| known.serves(shapes, values)) {
            return Ok(found.clone());
        }
        source.range.check(shapes)?;
        let recent = || recent.lock().unwrap_or_else(PoisonError::into_inner);
        let cached = recent().iter().find(|known| known.serves(shapes, values)).cloned();
        // The lock is not held meanwhile, so that other threads go on with the shapes that are ready.
        let build = || {
            self.0.build_for_a_request(Recipe { bindings: source.bindings(shapes, values), resumes: None })
        };
        let found = cached.map_or_else(build, Ok)?;
        let mut recent = recent();
        recent.retain(|known| !known.serves(shapes, values));
        recent.truncate(CACHED_SHAPES - 1);
        recent.push_front(found.clone());
        Ok(found)
    }
}

impl Shared {
    /// Compiles while a request waits.
    pub fn build_for_a_request(&self, recipe: Recipe) -> Result<Arc<Specialization>> {
        let history = History { saved: None, shares_weights: true, is_urgent: true };
        self.compilations.fetch_add(1, Ordering::Relaxed);
        Specialization::from_recipe(&self.source, &self.device, recipe, history).map(Arc::new)
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Engine for {} on {}", self.0.prepared[0].shapes, self.0.device)
    }
}

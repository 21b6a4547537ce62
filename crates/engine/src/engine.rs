//! An engine: a model, and its specializations for the shapes that were prepared or lately used.

use crate::compiled::History;
use crate::generate::generate;
use crate::range::Range;
use crate::source::Source;
use crate::specialization::{Specialization, Values};
use crate::{BuildOptions, Context, Device, EngineFile, GeneratedInput, Progress, Shapes, shapes};
use anyhow::{Context as _, Result, ensure};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use truexec_onnx::{Model, ValueInfo};
use truexec_report::PlanSummary;
use truexec_tensor::{SourceFile, names_file};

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
    /// The shapes of the outputs, for the input shapes that were padded.
    pub output_shapes: Mutex<HashMap<Shapes, Vec<Vec<usize>>>>,
}

impl Engine {
    /// Compiles `model`, and on a GPU tunes its kernels.
    pub fn build(model: Model, device: &Device, options: &BuildOptions) -> Result<Self> {
        options.check_scales(&model)?;
        options.check_pins(&model)?;
        let (usual, notes) = options.input_shapes(&model).map_err(|error| {
            // Sizes are not worth asking for if the model cannot be built anyway.
            let blockers = truexec_import::unsupported(&model)
                .iter()
                .map(|blocker| format!("\n{blocker}"))
                .collect::<String>();
            if blockers.is_empty() { error } else { anyhow::anyhow!("{error:#}{blockers}") }
        })?;
        let inputs = &model.graph.inputs;
        let range = Range::new(inputs, options, &usual)?;
        let mut wanted = vec![usual.clone()];
        for given in &options.prepared_shapes {
            let shapes = shapes::complete(inputs, given, &usual)?;
            range.check(&shapes).with_context(|| format!("cannot prepare {given}"))?;
            if !wanted.contains(&shapes) {
                wanted.push(shapes);
            }
        }
        let values: Values = options.inputs.iter().cloned().collect();
        let source = Source {
            notes: [&model.notes[..], &notes].concat(),
            files: model.files().to_vec(),
            model,
            weight_types: BTreeMap::new(),
            options: BuildOptions { inputs: Vec::new(), ..options.clone() },
            range,
            origin: None,
        };
        source.check_ends_of_range(&values)?;
        let conflict = notes.into_iter().find(|note| note.starts_with(shapes::CONFLICT));
        let built =
            Self::assemble(source, device, wanted.into_iter().map(|shapes| (shapes, values.clone(), None)));
        let engine = built.map_err(|error| conflict.into_iter().fold(error, anyhow::Error::context))?;
        if options.pad_to_prepared {
            engine.check_padding().context("the model's inputs cannot be padded")?;
        }
        Ok(engine)
    }

    /// Loads an engine's file. What it holds for another GPU or release is rebuilt, with a note.
    ///
    /// The file stays mapped. It may be removed or replaced by renaming; if it is rewritten, calls fail.
    pub fn load(path: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let path = path.as_ref();
        (device.progress)(Progress::new("Loading", 0, 0));
        let file = EngineFile::open(path)?;
        let load = || {
            file.verify()?;
            let (mut source, built_on) = (file.source()?, &file.summary().device);
            if built_on.kind != device.summary().kind {
                source
                    .notes
                    .push(format!("the engine was built on {}, and was rebuilt for {device}", built_on.name));
            }
            Self::assemble(source, device, file.specializations()?)
        };
        load().with_context(|| format!("cannot load {}", path.display()))
    }

    /// Writes the engine's file, or leaves what was there. Weights are stored as narrow as they run.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, source) = (path.as_ref(), &self.0.source);
        let origin = source.options.source.as_deref().filter(|origin| origin.is_file());
        let mut model_files = source.model.files().iter().map(SourceFile::path).chain(origin);
        ensure!(
            !model_files.any(|file| names_file(file, path)),
            "{} holds the engine's model; save the engine to another file",
            path.display()
        );
        source.check_files()?;
        (self.0.device.progress)(Progress::new("Saving", 0, 0));
        crate::file::save(&self.0, path)
    }

    fn assemble(
        source: Source,
        device: &Device,
        wanted: impl IntoIterator<Item = (Shapes, Values, Option<bytes::Bytes>)>,
    ) -> Result<Self> {
        let mut prepared = Vec::new();
        for (shapes, values, saved) in wanted {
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
            output_shapes: Mutex::default(),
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

    /// The least and the greatest shapes that it accepts.
    pub fn shape_range(&self) -> (&Shapes, &Shapes) {
        (&self.0.source.range.min, &self.0.source.range.max)
    }

    /// The model that it was built from, unless its file kept the weights only in a narrower type.
    pub fn model(&self) -> Option<&Model> {
        self.0.source.weight_types.is_empty().then_some(&self.0.source.model)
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
        let shapes = shapes::complete(self.inputs(), shapes, &self.0.prepared[0].shapes)?;
        self.0.source.range.check(&shapes)?;
        Ok(self.generated(&shapes, seed))
    }

    fn generated(&self, shapes: &Shapes, seed: u64) -> Vec<GeneratedInput> {
        let Specialization { compiled, bound, .. } = &*self.0.prepared[0];
        let ports = compiled.plan.inputs.iter().zip(&compiled.index_limits);
        let input = |(port, &limit): (&truexec_plan::Port, _)| match bound.get(&port.name) {
            Some(tensor) => GeneratedInput {
                name: port.name.clone(),
                tensor: tensor.clone(),
                description: "as bound when it was built".into(),
            },
            None => generate(
                &truexec_plan::Port { shape: shapes.0[&port.name].clone(), ..port.clone() },
                limit,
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
        let Shared { source, device, prepared, recent, .. } = &*self.0;
        if let Some(found) = prepared.iter().find(|known| known.serves(shapes, values)) {
            return Ok(found.clone());
        }
        source.range.check(shapes)?;
        let recent = || recent.lock().unwrap_or_else(PoisonError::into_inner);
        let cached = recent().iter().find(|known| known.serves(shapes, values)).cloned();
        // The lock is not held meanwhile, so that other threads go on with the shapes that are ready.
        let history = History { saved: None, shares_weights: true, is_urgent: true };
        let build =
            || Specialization::build(source, device, shapes.clone(), values.clone(), history).map(Arc::new);
        let found = cached.map_or_else(build, Ok)?;
        let mut recent = recent();
        recent.retain(|known| !known.serves(shapes, values));
        recent.truncate(CACHED_SHAPES - 1);
        recent.push_front(found.clone());
        Ok(found)
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Engine for {} on {}", self.0.prepared[0].shapes, self.0.device)
    }
}

//! One version of a model: its engine on each device that an instance uses.

use crate::api::{Level, log};
use crate::config::Config;
use anyhow::{Result, bail};
use itertools::Itertools;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use truexec_engine::{DeviceChoice, Dim, Engine, EngineFile, ErrorKind, ValueInfo};
use truexec_error::Opt;
use truexec_serve::{Port, Service, Settings};

pub struct Model {
    source: Source,
    pub max_batch: Option<usize>,
    services: Mutex<Vec<(DeviceChoice, Arc<Service>)>>,
}

/// What an engine is made from, on any device.
struct Source {
    name: String,
    file: PathBuf,
    settings: Settings,
}

impl Model {
    /// Opens the engine of the first instance, and completes `config` from it.
    pub fn open(config: &mut Config, folder: &Path) -> Result<Self> {
        let (file, mut settings) = (config.file(folder)?, config.settings(folder)?);
        if !EngineFile::is_engine(&file) {
            settle_range(&file, &mut settings, config.wanted_batch())?;
        }
        let device = settings.device.unwrap_or(config.first_device());
        let source = Source { name: config.name().into(), file, settings };
        let engine = source.engine(device)?;
        if config.leaves_batching_open() {
            Service::provable_batch(&engine).into_iter().for_each(|size| config.set_max_batch(size));
        }
        let (inputs, outputs, max_batch) =
            (Port::inputs(&engine), Port::outputs(&engine)?, config.max_batch());
        let service = source.serve(engine, max_batch)?;
        config.complete(&inputs, &outputs)?;
        Ok(Self { source, max_batch, services: Mutex::new(vec![(device, service)]) })
    }

    /// The service of an instance that Triton has put on `device`. The parameter of that name overrules it.
    pub fn service(&self, device: DeviceChoice) -> Result<Arc<Service>> {
        let device = self.source.settings.device.unwrap_or(device);
        let mut services = self.services.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, service)) = services.iter().find(|(known, _)| *known == device) {
            return Ok(service.clone());
        }
        let service = self.source.serve(self.source.engine(device)?, self.max_batch)?;
        services.push((device, service.clone()));
        Ok(service)
    }
}

impl Source {
    fn engine(&self, device: DeviceChoice) -> Result<Engine> {
        let mut settings = self.settings.clone();
        settings.device = Some(device);
        let opened = if EngineFile::is_engine(&self.file) {
            settings.load(&self.file)
        } else {
            settings.build(&self.file)
        }?;
        opened.notes.iter().for_each(|note| log(Level::Warning, &format!("{}: {note}", self.name)));
        Ok(opened.engine)
    }

    fn serve(&self, engine: Engine, max_batch: Option<usize>) -> Result<Arc<Service>> {
        log(Level::Info, &format!("{}: proving which requests may be batched and padded", self.name));
        let service = Service::batching(engine, max_batch)?;
        let (name, engine) = (&self.name, service.engine());
        let prepared = engine.prepared_shapes().join("; ");
        log(Level::Info, &format!("{name}: on {}, prepared for {prepared}", engine.device()));
        if service.keeps_lengths_apart() {
            let apart = "padding is not proved right, so only requests of equal shapes are batched";
            log(Level::Warning, &format!("{name}: {apart}"));
        }
        Ok(Arc::new(service))
    }
}

/// Gives an ONNX file's free batch axis the range from 1 to `batch`, unless the parameters give a range.
fn settle_range(file: &Path, settings: &mut Settings, batch: Option<usize>) -> Result<()> {
    let has_examples = settings.options.input_files.is_some() || settings.options.calib.is_some();
    let options = &mut settings.options.engine;
    if !options.max_shapes.0.is_empty() || !options.min_shapes.0.is_empty() {
        return Ok(());
    }
    let model = truexec_engine::Model::load(file)?;
    let inputs = &model.graph.inputs;
    let leaves_a_length_open = |input: &ValueInfo| {
        let is_open =
            |(axis, dim): (usize, &Dim)| dim.size().is_none() && axis != input.batch_axis().unwrap_or(0);
        input.shape.as_ref().is_none_or(|dims| dims.iter().enumerate().any(is_open))
    };
    let gives_sizes = has_examples || !options.shapes.0.is_empty() || !options.dims.is_empty();
    if !gives_sizes && inputs.iter().any(leaves_a_length_open) {
        let declared =
            inputs.iter().map(|input| format!("{}:{}", input.name, input.shape.iter().flatten().join(" x ")));
        let open =
            ErrorKind::BadOption.error(format!("the model leaves sizes open ({})", declared.format(", ")));
        bail!(open.remedy("bound them with {}", [Opt::MaxShapes]));
    }
    // The build either finds the sizes in the examples, or has a better message.
    let Ok((opt, _)) = options.input_shapes(&model) else { return Ok(()) };
    let has_free_batch =
        |input: &ValueInfo| input.shape.iter().flatten().next().is_some_and(|dim| dim.size().is_none());
    if let Some(batch) = batch.filter(|_| inputs.iter().all(has_free_batch)) {
        (options.min_shapes, options.max_shapes) = (opt.clone(), opt);
        options.min_shapes.0.values_mut().for_each(|shape| shape[0] = 1);
        options.max_shapes.0.values_mut().for_each(|shape| shape[0] = shape[0].max(batch));
    }
    Ok(())
}

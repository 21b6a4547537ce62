//! An engine from a file of either kind, which is never saved over what it came from.

use crate::Settings;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use std::path::Path;
use truexec_build::{Built, Options, Search, Sources, build_file};
use truexec_engine::{Device, Engine, EngineFile};
use truexec_error::{ErrorKind, Message};

/// An engine, and how it came to be.
pub struct Opened {
    /// The engine.
    pub engine: Engine,
    /// What the user should be told.
    pub notes: Vec<Message>,
    /// What was tried, if the precision was searched for.
    pub search: Option<Search>,
    sources: Sources,
}

impl Opened {
    /// Builds an ONNX file.
    pub fn build(path: &Path, device: &Device, options: &Options) -> Result<Self> {
        let Built { engine, notes, search, .. } = build_file(path, device, options)?;
        Ok(Self { engine, notes, search, sources: Sources::of_build(path, options) })
    }

    /// Loads an engine's file.
    pub fn load(path: &Path, device: &Device) -> Result<Self> {
        let file = EngineFile::open(path)?;
        let engine =
            Engine::from_file(&file, device).with_context(|| format!("cannot load {}", path.display()))?;
        let (notes, sources) = (engine.notes().to_vec(), Sources::new(file.origin().source));
        Ok(Self { engine, notes, search: None, sources })
    }

    /// Writes the engine's file.
    pub fn save(&self, path: &Path) -> Result<()> {
        self.sources.check(path).context("the file holds the engine's model or its data")?;
        self.engine.save(path)
    }
}

impl Settings {
    /// Builds an ONNX file. The notes say if the CPU had to be taken.
    pub fn build(&self, path: &Path) -> Result<Opened> {
        Opened::build(path, &self.open_device()?, &self.options).map(noting_fallback)
    }

    /// Loads an engine's file, which only `device` can apply to. The notes say if the CPU had to be taken.
    pub fn load(&self, path: &Path) -> Result<Opened> {
        ensure!(
            self.given.is_empty(),
            ErrorKind::BadOption.error(format!(
                "{} is built already, so {} can have no effect; leave that out, or give the ONNX file",
                path.display(),
                self.given.iter().unique().join(", ")
            ))
        );
        Opened::load(path, &self.open_device()?).map(noting_fallback)
    }
}

fn noting_fallback(mut opened: Opened) -> Opened {
    let why = opened.engine.device().why_no_gpu();
    opened.notes.extend(why.map(|why| Message::new(format!("the engine runs on the CPU: {why}"))));
    opened
}

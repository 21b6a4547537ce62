//! Turns CUDA text into loaded kernels: from memory, the engine file, the cache or NVRTC, in that order.

use crate::Device;
use crate::cache::{Key, key};
use crate::saved::Saved;
use anyhow::{Result, ensure};
use itertools::Itertools;
use rayon::prelude::*;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use truexec_backend::{OnProgress, Progress};
use truexec_codegen::KERNEL_NAME;
use truexec_cuda::{Function, Nvrtc, Target};

const KIND: &str = "kernels";

/// A loaded kernel, with its image for the engine file.
pub struct Module {
    pub key: Key,
    pub image: Vec<u8>,
    pub function: Function,
}

pub struct Library<'a> {
    pub device: &'a Device,
    pub target: Target,
    pub saved: Option<&'a Saved>,
    /// Once it is set, [`Library::get`] fails, and with it the build.
    pub is_cancelled: Option<&'a AtomicBool>,
    has_compiled: AtomicBool,
}

impl<'a> Library<'a> {
    pub fn new(device: &'a Device, target: Target) -> Self {
        Self { device, target, saved: None, is_cancelled: None, has_compiled: AtomicBool::new(false) }
    }

    /// Whether any kernel has had to be compiled.
    pub fn has_compiled(&self) -> bool {
        self.has_compiled.load(Relaxed)
    }

    pub fn key_of(&self, source: &str) -> Key {
        self.key(self.target, source)
    }

    /// The kernel of `source`, if some executable has it loaded.
    pub fn loaded(&self, source: &str) -> Option<Arc<Module>> {
        self.device.modules.get(&self.key_of(source))
    }

    /// The engine file's generic kernels, if it has some and the driver takes them.
    pub fn saved_generic(&self) -> Option<Vec<Arc<Module>>> {
        let load = |(key, image): (Key, &[u8])| {
            self.device.modules.get(&key).or_else(|| self.load(key, image.into()).ok())
        };
        self.saved?.generic().map(load).collect::<Option<Vec<_>>>().filter(|modules| !modules.is_empty())
    }

    /// Compiles in parallel.
    pub fn get_all(&self, sources: &[String], progress: OnProgress) -> Result<Vec<Arc<Module>>> {
        // The longest go first, so that no core is left with one at the end.
        let sources = sources.iter().unique().sorted_by_key(|source| !source.len()).collect_vec();
        let done = AtomicUsize::new(0);
        let get = |source: &&String| {
            progress(Progress::new("Compiling", done.fetch_add(1, Relaxed), sources.len()));
            self.get(source)
        };
        sources.iter().par_bridge().map(get).collect()
    }

    /// The kernel of `source`, if that takes no compiling.
    pub fn find(&self, source: &str) -> Option<Arc<Module>> {
        let key = self.key(self.target, source);
        let cached = |target| self.load(key, self.device.cache.get(KIND, &self.key(target, source))?).ok();
        // An image that this driver does not take, being from a newer NVRTC, is compiled again.
        (self.device.modules.get(&key))
            .or_else(|| self.load(key, self.saved?.image(&key)?.to_vec()).ok())
            .or_else(|| cached(self.target))
            .or_else(|| cached(self.fallback(Nvrtc::get().ok()?)?))
    }

    pub fn get(&self, source: &str) -> Result<Arc<Module>> {
        ensure!(!self.is_cancelled.is_some_and(|flag| flag.load(Relaxed)), "the tuning was cancelled");
        if let Some(module) = self.find(source) {
            return Ok(module);
        }
        self.has_compiled.store(true, Relaxed);
        let (nvrtc, bounded) = (Nvrtc::get()?, u8::from(self.device.settings.checks_all));
        let target = self.fallback(nvrtc).unwrap_or(self.target);
        let compiled = nvrtc.compile(&format!("#define BOUNDED_WAITS {bounded}\n{source}"), target)?;
        self.device.cache.put(KIND, &self.key(target, source), &compiled.image);
        self.load(self.key(self.target, source), compiled.image)
    }

    /// What was chosen for `key` when the engine file was made, or else when the cache's folder `kind` was.
    pub fn choice(&self, kind: &str, key: &Key) -> Option<String> {
        let choice = self
            .saved
            .and_then(|saved| saved.choice(key))
            .map(Vec::from)
            .or_else(|| self.device.cache.get(kind, key))?;
        String::from_utf8(choice).ok()
    }

    /// The PTX to compile to, if NVRTC is older than the GPU. It is cached under a key of its own, so that a
    /// newer NVRTC compiles again.
    fn fallback(&self, nvrtc: &Nvrtc) -> Option<Target> {
        _ = self.device.ptx_note.set(nvrtc.fallback_note(self.target)?);
        Some(nvrtc.nearest(self.target))
    }

    /// NVRTC's version is no part of it, so that an engine loads where there is no NVRTC.
    fn key(&self, target: Target, source: &str) -> Key {
        key(&[&format!("{target:?} {}", self.device.settings.checks_all), source])
    }

    fn load(&self, key: Key, image: Vec<u8>) -> Result<Arc<Module>> {
        // SAFETY: the image comes from NVRTC, at once or through a file whose checksum held.
        let function = unsafe { Function::load(&self.device.gpu, &image, KERNEL_NAME) }?;
        Ok(self.device.modules.insert(key, Module { key, image, function }))
    }
}

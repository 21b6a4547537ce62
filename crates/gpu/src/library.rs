//! Turns CUDA text into loaded kernels: from memory, the engine file, the cache or NVRTC, in that order.

use crate::Device;
use crate::cache::{Key, key};
use crate::saved::Saved;
use anyhow::Result;
use std::sync::Arc;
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
    pub saved: &'a Saved,
}

impl Library<'_> {
    /// The kernel of `source`, if that takes no compiling.
    pub fn find(&self, source: &str) -> Option<Arc<Module>> {
        let key = self.key(source);
        self.device.modules.get(&key).or_else(|| {
            // An image from a newer NVRTC than this driver takes is compiled again.
            let saved = self.saved.image(&key).and_then(|image| self.load(key, image.to_vec()).ok());
            saved.or_else(|| self.load(key, self.device.cache.get(KIND, &key)?).ok())
        })
    }

    pub fn get(&self, source: &str) -> Result<Arc<Module>> {
        if let Some(module) = self.find(source) {
            return Ok(module);
        }
        let (key, bounded) = (self.key(source), u8::from(self.device.settings.checks_all));
        let compiled =
            Nvrtc::get()?.compile(&format!("#define BOUNDED_WAITS {bounded}\n{source}"), self.target)?;
        self.device.cache.put(KIND, &key, &compiled.image);
        self.load(key, compiled.image)
    }

    /// What was chosen for `key` when the engine file was made, or else when the cache's folder `kind` was.
    pub fn choice(&self, kind: &str, key: &Key) -> Option<String> {
        let choice = self.saved.choice(key).map(Vec::from).or_else(|| self.device.cache.get(kind, key))?;
        String::from_utf8(choice).ok()
    }

    /// NVRTC's version is no part of it, so that an engine loads where there is no NVRTC.
    fn key(&self, source: &str) -> Key {
        key(&[&format!("{:?} {}", self.target, self.device.settings.checks_all), source])
    }

    fn load(&self, key: Key, image: Vec<u8>) -> Result<Arc<Module>> {
        // SAFETY: the image comes from NVRTC, at once or through a file whose checksum held.
        let function = unsafe { Function::load(&self.device.gpu, &image, KERNEL_NAME) }?;
        Ok(self.device.modules.insert(key, Module { key, image, function }))
    }
}

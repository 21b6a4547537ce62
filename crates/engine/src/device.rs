//! Choosing and opening the device that engines run on.

use crate::backend::{Backend, Cpu, Cuda};
use anyhow::{Context, Result};
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use truexec_backend::Progress;
use truexec_error::{ErrorKind, OrKind};
use truexec_summary::{DeviceSummary, Precision, Roofline};

/// Which device is wanted: `auto`, `cpu`, `cuda` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The first GPU if it can be used, and otherwise the CPU.
    #[default]
    Auto,
    /// The host's processor.
    Cpu,
    /// The GPU with this CUDA ordinal. It never falls back.
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.to_ascii_lowercase().as_str() {
            "auto" => Self::Auto,
            "cpu" => Self::Cpu,
            "cuda" => Self::Cuda(0),
            other => {
                let ordinal = other.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
                Self::Cuda(ordinal.with_context(|| {
                    ErrorKind::BadOption
                        .error(format!("unknown device `{text}`; choose auto, cpu, cuda or cuda:N"))
                })?)
            }
        })
    }
}

/// An open device. Clones refer to the same one.
#[derive(Clone)]
pub struct Device {
    pub(crate) backend: Arc<dyn Backend>,
    pub(crate) progress: Arc<dyn Fn(Progress) + Send + Sync>,
    no_gpu: Option<String>,
}

/// The folder for compiled kernels and timings: `TRUEXEC_CACHE`, or one in the user's cache folder.
pub fn cache_folder() -> Option<PathBuf> {
    let named = std::env::var_os("TRUEXEC_CACHE").filter(|folder| !folder.is_empty());
    named.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("truexec")))
}

impl Device {
    /// The host's processor.
    pub fn cpu() -> Self {
        Self { backend: Arc::new(Cpu::default()), progress: Arc::new(|_| ()), no_gpu: None }
    }

    /// Opens a device, with the default [`cache_folder`].
    pub fn open(choice: DeviceChoice) -> Result<Self> {
        Self::open_with_cache(choice, cache_folder().as_deref())
    }

    /// Opens a device that keeps compiled kernels and timings in `cache`, or nowhere.
    pub fn open_with_cache(choice: DeviceChoice, cache: Option<&Path>) -> Result<Self> {
        let gpu =
            |ordinal| Cuda::open(ordinal, cache).map(|gpu| Self { backend: Arc::new(gpu), ..Self::cpu() });
        match choice {
            DeviceChoice::Cpu => Ok(Self::cpu()),
            DeviceChoice::Cuda(ordinal) => gpu(ordinal)
                .with_context(|| format!("cannot use cuda:{ordinal}"))
                .or_kind(ErrorKind::DeviceUnavailable),
            DeviceChoice::Auto => {
                Ok(gpu(0).unwrap_or_else(|error| Self { no_gpu: Some(format!("{error:#}")), ..Self::cpu() }))
            }
        }
    }

    /// Has builds and loads on this device report their progress, from any thread.
    pub fn with_progress(self, report: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { progress: Arc::new(report), ..self }
    }

    /// Tells the listener of [`Device::with_progress`] that a stage has begun.
    #[doc(hidden)]
    pub fn announce(&self, stage: &str) {
        (self.progress)(Progress::new(stage, 0, 0));
    }

    /// The bytes of its memory that could still be taken, if that is known.
    pub fn free_bytes(&self) -> Option<u64> {
        self.backend.free_bytes()
    }

    /// Which device this is.
    pub fn summary(&self) -> DeviceSummary {
        self.backend.summary()
    }

    /// Why [`DeviceChoice::Auto`] took the CPU, if it did.
    pub fn why_no_gpu(&self) -> Option<&str> {
        self.no_gpu.as_deref()
    }

    /// Measures a GPU's peak rates in these precisions. The CPU has no roofline.
    pub fn roofline(&self, precisions: &[Precision]) -> Result<Option<Roofline>> {
        self.backend.roofline(precisions)
    }
}

impl fmt::Display for Device {
    /// As the command line names it, and then its product name: `cuda:0 (NVIDIA H200)`.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.summary() {
            DeviceSummary { index: Some(index), name, .. } => write!(formatter, "cuda:{index} ({name})"),
            DeviceSummary { name, .. } => write!(formatter, "cpu ({name})"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

//! An open GPU, and what all its executables share.

use crate::cache::{Cache, Key};
use crate::library::Module;
use crate::region::Block;
use crate::settings::Settings;
use anyhow::{Result, ensure};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use truexec_codegen::Machine;
use truexec_cpu::{Pool, WeightKey};
use truexec_cuda::{Architecture, Gpu, Target};
use truexec_error::{ErrorKind, Opt};

/// The oldest architecture that NVRTC 13 compiles for.
const MIN_ARCHITECTURE: u32 = 75;
const KNOWN_ARCHITECTURES: [u32; 11] = [75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121];

/// An open GPU.
pub struct Device {
    /// The driver's handle.
    pub gpu: Gpu,
    pub(crate) settings: Settings,
    pub(crate) cache: Cache,
    pub(crate) modules: Pool<Key, Module>,
    pub(crate) weights: Pool<WeightKey, Block>,
    /// Set once kernels have had to be PTX, because NVRTC is older than the GPU.
    pub(crate) ptx_note: OnceLock<String>,
    /// Whether a thread tunes in the background.
    pub(crate) is_tuning: AtomicBool,
    /// Held while something is timed, so that builds do not disturb each other.
    quiet: Mutex<()>,
}

impl Device {
    /// Opens the GPU with this number. Compiled kernels and timings are kept in `cache`.
    pub fn open(ordinal: usize, cache: Option<&Path>) -> Result<Arc<Self>> {
        let gpu = Gpu::open(ordinal)?;
        let (name, architecture) = (&gpu.properties().name, gpu.properties().architecture);
        ensure!(
            architecture.0 >= MIN_ARCHITECTURE,
            ErrorKind::DeviceUnavailable
                .error(format!("the {name} is {architecture}, and sm_{MIN_ARCHITECTURE} is needed"))
                .remedy("use {}", [Opt::Device.set_to("cpu")])
        );
        let (settings, cache) = (Settings::from_environment()?, Cache::new(cache));
        Ok(Arc::new(Self {
            gpu,
            settings,
            cache,
            modules: Pool::default(),
            weights: Pool::default(),
            ptx_note: OnceLock::new(),
            is_tuning: AtomicBool::new(false),
            quiet: Mutex::new(()),
        }))
    }

    /// What to generate and compile for, if the build is restricted to `architecture` or not at all.
    pub(crate) fn target(&self, architecture: Option<u32>) -> Result<(Machine, Target)> {
        let properties = self.gpu.properties();
        let (name, own) = (&properties.name, properties.architecture);
        let wanted = architecture.unwrap_or(own.0);
        // Hopper's own instructions have no PTX that a later GPU could run.
        let runs_here =
            wanted == own.0 || wanted < own.0 && wanted != 90 && KNOWN_ARCHITECTURES.contains(&wanted);
        ensure!(
            runs_here,
            ErrorKind::BadOption.error(format!(
                "the {name} is {own}, and cannot run code for sm_{wanted}; name an older architecture such as sm_80"
            ))
        );
        let machine = Machine::new(wanted, properties.multiprocessors);
        let machine = Machine { shared_bytes: machine.shared_bytes.min(properties.shared_bytes), ..machine };
        Ok((machine, if wanted == own.0 { Target::Cubin(own) } else { Target::Ptx(Architecture(wanted)) }))
    }

    pub(crate) fn quiet(&self) -> MutexGuard<'_, ()> {
        self.quiet.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

//! Finds NVRTC, and compiles CUDA text with it. That needs no GPU and no driver.

mod exit;
mod program;
mod search;

use crate::{Architecture, Version, driver_version};
use anyhow::{Context, Result, bail, ensure};
use libloading::Library;
use program::{Compiler, Program, check};
use search::{FOLDER_VARIABLE, candidates, folder_of, named_folder};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use truexec_error::ErrorKind;

/// The release of JetPack 6.0. That of CUDA 12.0 lacks an instruction, and aborts on some kernels.
const MIN_VERSION: Version = Version(12, 2);
/// The major release to look for on a machine without a driver.
const DEFAULT_MAJOR: u32 = 13;

/// The loaded compiler.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Nvrtc {
    /// Its CUDA release.
    pub version: Version,
    /// Where it was found, unless the system's loader knew it.
    pub folder: Option<PathBuf>,
    architectures: Vec<Architecture>,
    compiler: Compiler,
}

/// What to compile to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Target {
    /// Machine code for one architecture. Hopper's includes the instructions that only Hopper has.
    Cubin(Architecture),
    /// PTX with only this architecture's instructions, which the driver translates for any later GPU.
    Ptx(Architecture),
}

/// The result of a compilation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Compiled {
    /// What [`crate::Function::load`] takes.
    pub image: Vec<u8>,
    /// Warnings, and the assembler's account of registers and spills.
    pub log: String,
}

impl Nvrtc {
    /// Loads NVRTC from the folder that `TRUEXEC_NVRTC` names. Without that, it takes the first that suits the
    /// driver of: a pip wheel, the toolkit in `CUDA_HOME`, the loader's path, and `/usr/local/cuda`.
    pub fn get() -> Result<&'static Self> {
        static LOADED: LazyLock<Result<Nvrtc, String>> = LazyLock::new(Nvrtc::find);
        LOADED.as_ref().map_err(|message| ErrorKind::DeviceUnavailable.error(message.as_str()).into())
    }

    fn find() -> Result<Self, String> {
        let mut first_unfit = None;
        for path in candidates(max_major()) {
            // SAFETY: loading NVRTC runs only its own initializers.
            let outcome = match unsafe { Library::new(&path) } {
                Ok(library) => Self::adopt(library, folder_of(&path)),
                Err(_) if folder_of(&path).is_none() => continue,
                Err(error) => Err(error.into()),
            };
            match outcome {
                Ok(nvrtc) => return Ok(nvrtc),
                Err(error) => {
                    _ = first_unfit.get_or_insert(format!("cannot use {}: {error:#}", path.display()))
                }
            }
        }
        let cause = first_unfit.unwrap_or_else(|| match named_folder() {
            Some(folder) => format!(
                "{FOLDER_VARIABLE} names {}, which has no libnvrtc for CUDA {}",
                folder.display(),
                max_major()
            ),
            None => "NVRTC, which compiles the kernels, was not found".into(),
        });
        Err(format!("{cause}; {}", remedy()))
    }

    /// Keeps `library` open for good, if it is fit for use.
    fn adopt(library: Library, folder: Option<&Path>) -> Result<Self> {
        let compiler = Compiler::of(&library);
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: NVRTC writes two integers.
        check(unsafe { compiler.nvrtcVersion(&mut major, &mut minor) })?;
        let version = Version(major as u32, minor as u32);
        ensure!(version >= MIN_VERSION, "it is NVRTC {version}, and {MIN_VERSION} or later is needed");

        // SAFETY: NVRTC writes one integer.
        check(unsafe { compiler.nvrtcGetNumSupportedArchs(&mut count) })?;
        let mut numbers = vec![0; count as usize];
        // SAFETY: there is room for as many as it counted.
        check(unsafe { compiler.nvrtcGetSupportedArchs(numbers.as_mut_ptr()) })?;
        let architectures = numbers.into_iter().map(|number| Architecture(number as u32)).collect();

        if let Some(folder) = folder {
            // NVRTC opens its built-in functions by their bare name, which finds them once they are loaded.
            let name = format!("libnvrtc-builtins.so.{version}");
            // SAFETY: as for NVRTC itself.
            let builtins = unsafe { Library::new(folder.join(&name)) };
            std::mem::forget(builtins.ok().with_context(|| format!("{name} is not beside it"))?);
        }
        std::mem::forget(library);
        Ok(Self { version, folder: folder.map(Path::to_owned), architectures, compiler })
    }

    /// `target` if this release knows its architecture, and otherwise PTX for the newest one before it.
    pub fn nearest(&self, target: Target) -> Target {
        let (Target::Cubin(wanted) | Target::Ptx(wanted)) = target;
        match self.architectures.iter().copied().filter(|&known| known <= wanted).max() {
            Some(older) if older < wanted => Target::Ptx(older),
            _ => target,
        }
    }

    /// What a user should be told where [`Nvrtc::nearest`] is not `target` itself.
    pub fn fallback_note(&self, target: Target) -> Option<String> {
        let (Target::Cubin(wanted) | Target::Ptx(wanted)) = target;
        let (Target::Cubin(older) | Target::Ptx(older)) = self.nearest(target);
        (older != wanted).then(|| {
            format!(
                "NVRTC {} does not know {wanted}, so kernels are compiled to PTX for {older}, which the driver \
                 translates and which may run slower; {}",
                self.version,
                remedy()
            )
        })
    }

    /// Compiles C++17 that includes no header, and uses neither textures nor the device runtime. Functions
    /// without a qualifier are device functions.
    ///
    /// If a `static_assert` fails whose message starts with `NVRTC`, that message stands for the whole log.
    /// It is how a kernel says which release it needs.
    pub fn compile(&self, source: &str, target: Target) -> Result<Compiled> {
        let architecture = match target {
            Target::Cubin(Architecture(90)) => "sm_90a".into(),
            Target::Cubin(architecture) => architecture.to_string(),
            Target::Ptx(Architecture(number)) => format!("compute_{number}"),
        };
        let arch = format!("-arch={architecture}");
        let mut options = vec![&arch, "-std=c++17", "-default-device", "--ptxas-options=-v"];
        // Threads take turns in part of the compiler, and fewer built-in declarations shorten each turn.
        options.extend((self.version >= Version(12, 4)).then_some("--minimal"));

        let _exit = exit::postpone();
        let (program, version) = (Program::new(&self.compiler, source)?, self.version);
        let (outcome, log) = (program.compile(&options), program.log()?);
        if let Some(need) = needed_release(&log) {
            bail!(
                ErrorKind::DeviceUnavailable
                    .error(format!("NVRTC{need}, and this is {version}; {}", remedy()))
            );
        }
        outcome
            .with_context(|| format!("NVRTC {version} cannot compile a kernel for {architecture}:\n{log}"))?;
        let image = if matches!(target, Target::Cubin(_)) { program.cubin() } else { program.ptx() };
        Ok(Compiled { image: image?, log })
    }
}

/// What follows `NVRTC` in the message of a failed `static_assert`.
fn needed_release(log: &str) -> Option<&str> {
    log.split_once("static assertion failed with \"NVRTC")?.1.split('"').next()
}

/// Code from a newer major release than the driver's would not load.
fn max_major() -> u32 {
    driver_version().map_or(DEFAULT_MAJOR, |driver| driver.0)
}

/// How to get the newest NVRTC that suits the driver, and have it chosen.
fn remedy() -> String {
    let major = max_major();
    let wheel =
        if major == 12 { "nvidia-cuda-nvrtc-cu12".into() } else { format!("'nvidia-cuda-nvrtc=={major}.*'") };
    let unset = if named_folder().is_some() { "unset the variable and " } else { "" };
    format!(
        "name the lib folder of a recent CUDA {major} toolkit in {FOLDER_VARIABLE}, or {unset}run `pip install \
         --upgrade {wheel}`"
    )
}

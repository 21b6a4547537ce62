//! Finds NVRTC, and compiles CUDA text with it. That needs no GPU and no driver.

use crate::{Architecture, Version, driver_version};
use anyhow::{Context, Result, bail, ensure};
use cudarc::nvrtc::{result, sys};
use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use truexec_error::ErrorKind;

/// Names a folder to look in before all others.
const FOLDER_VARIABLE: &str = "TRUEXEC_NVRTC";

/// The release of JetPack 6.0. That of CUDA 12.0 lacks an instruction, and aborts on some kernels.
const OLDEST: Version = Version(12, 2);

/// The loaded compiler.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Nvrtc {
    /// Its CUDA release.
    pub version: Version,
    /// Where it was found, unless the system's loader knew it.
    pub folder: Option<PathBuf>,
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
    /// Loads NVRTC: from `TRUEXEC_NVRTC`, the loader's path, a pip wheel or a CUDA toolkit, in that order.
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Nvrtc, String>> = OnceLock::new();
        let loaded = LOADED.get_or_init(|| Self::load().map_err(|error| format!("{error:#}")));
        loaded.as_ref().map_err(|why| ErrorKind::DeviceUnavailable.error(why.as_str()).into())
    }

    fn load() -> Result<Self> {
        // Code from a newer major release than the driver's would not load.
        let newest = driver_version().map_or(13, |driver| driver.0.min(13));
        // SAFETY: loading NVRTC runs only its own initializers.
        let is_present = || unsafe { sys::is_culib_present() };
        let folder = match std::env::var_os(FOLDER_VARIABLE).map(PathBuf::from) {
            Some(folder) if preload(&folder, newest) => Some(folder),
            Some(folder) => {
                bail!("{FOLDER_VARIABLE} names {}, which has no usable libnvrtc", folder.display())
            }
            None if is_present() => None,
            None => likely_folders().into_iter().find(|folder| preload(folder, newest)),
        };
        let wheel = if newest >= 13 { "nvidia-cuda-nvrtc" } else { "nvidia-cuda-nvrtc-cu12" };
        let remedy =
            format!("run `pip install --upgrade {wheel}`, or set CUDA_HOME to a CUDA {newest} toolkit");
        ensure!(is_present(), "NVRTC, which compiles the kernels, was not found; {remedy}");
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the library is present, and writes two integers.
        unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result().context("cannot start NVRTC")?;
        let version = Version(major as u32, minor as u32);
        let fits_driver = driver_version().ok().is_none_or(|driver| version.0 <= driver.0);
        ensure!(
            version >= OLDEST && fits_driver,
            "NVRTC {version} was found, but one from {OLDEST} to {newest}.x is needed; {remedy}, and \
             name its folder in {FOLDER_VARIABLE}"
        );
        Ok(Self { version, folder })
    }

    /// Compiles C++17 that includes no header, and uses neither textures nor the device runtime. Functions
    /// without a qualifier are device functions.
    pub fn compile(&self, source: &str, target: Target) -> Result<Compiled> {
        type Size = unsafe fn(sys::nvrtcProgram, *mut usize) -> sys::nvrtcResult;
        type Read = unsafe fn(sys::nvrtcProgram, *mut c_char) -> sys::nvrtcResult;
        let (architecture, size, read): (_, Size, Read) = match target {
            Target::Cubin(Architecture(90)) => ("sm_90a".into(), sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN),
            Target::Cubin(architecture) => {
                (architecture.to_string(), sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)
            }
            Target::Ptx(Architecture(number)) => {
                (format!("compute_{number}"), sys::nvrtcGetPTXSize, sys::nvrtcGetPTX)
            }
        };
        let arch = format!("-arch={architecture}");
        let mut options = vec![&arch, "-std=c++17", "-default-device", "--ptxas-options=-v"];
        // Threads take turns in part of the compiler, and fewer built-in declarations shorten each turn.
        options.extend((self.version >= Version(12, 4)).then_some("--minimal"));
        let source = CString::new(source)?;
        let program = Program(result::create_program(&source, None)?);
        // SAFETY: the program and its source are alive.
        let compiled = unsafe { result::compile_program(program.0, &options) };
        let log = program.fetch(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        ensure!(
            compiled.is_ok(),
            "NVRTC {} cannot compile a kernel for {architecture}:\n{log}",
            self.version
        );
        Ok(Compiled { image: program.fetch(size, read)?, log })
    }
}

struct Program(sys::nvrtcProgram);

impl Program {
    fn fetch(
        &self,
        size: unsafe fn(sys::nvrtcProgram, *mut usize) -> sys::nvrtcResult,
        read: unsafe fn(sys::nvrtcProgram, *mut c_char) -> sys::nvrtcResult,
    ) -> Result<Vec<u8>> {
        let mut length = 0;
        // SAFETY: the program is alive, and NVRTC writes one size.
        unsafe { size(self.0, &mut length) }.result()?;
        let mut bytes = vec![0u8; length];
        // SAFETY: the buffer has the size that NVRTC asked for.
        unsafe { read(self.0, bytes.as_mut_ptr().cast()) }.result()?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours, and is destroyed once.
        _ = unsafe { result::destroy_program(self.0) };
    }
}

/// Opens NVRTC by its path for good, after which cudarc finds it by its bare name.
fn preload(folder: &Path, newest: u32) -> bool {
    // SAFETY: as in `Nvrtc::load`.
    let open = |path: &PathBuf| unsafe { libloading::Library::new(path) }.map(std::mem::forget).is_ok();
    (12..=newest).rev().any(|major| {
        // NVRTC opens its built-in functions by their bare name, too.
        let builtins = entries(folder, &format!("libnvrtc-builtins.so.{major}."));
        builtins.iter().any(open) && open(&folder.join(format!("libnvrtc.so.{major}")))
    })
}

fn likely_folders() -> Vec<PathBuf> {
    let named =
        |names: &[&str]| names.iter().filter_map(std::env::var_os).map(PathBuf::from).collect::<Vec<_>>();
    let mut prefixes = named(&["VIRTUAL_ENV", "CONDA_PREFIX"]);
    // A virtual environment's Python is a link, which only the name that it was started by does not follow.
    let programs = [std::env::args_os().next().map(PathBuf::from), std::env::current_exe().ok()];
    prefixes.extend(programs.iter().flatten().filter_map(|program| Some(program.parent()?.parent()?.into())));
    let path = std::env::var_os("PATH").unwrap_or_default();
    prefixes.extend(std::env::split_paths(&path).filter_map(|folder| Some(folder.parent()?.into())));
    prefixes.extend(std::env::home_dir().map(|home| home.join(".local")));

    let pythons = prefixes.iter().flat_map(|prefix| entries(&prefix.join("lib"), "python3"));
    let packages =
        pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    let wheels =
        packages.flat_map(|folder| ["cu13", "cuda_nvrtc"].map(|name| folder.join("nvidia").join(name)));
    let toolkits =
        named(&["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"]).into_iter().chain(["/usr/local/cuda".into()]);
    wheels.chain(toolkits).flat_map(|root| ["lib", "lib64"].map(|name| root.join(name))).collect()
}

fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    matching.map(|entry| entry.path()).collect()
}

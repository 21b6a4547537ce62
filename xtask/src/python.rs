//! Python environments under `target/`, made again whenever their requirements change.

use crate::process::{Run, in_target, root};
use anyhow::{Context, Result};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// A virtual environment that holds exactly what a requirements file pins.
pub struct Environment {
    folder: PathBuf,
}

impl Environment {
    pub fn for_tests() -> Result<Self> {
        Self::install("python", "tests/requirements.txt")
    }

    /// Kept apart from the tests' because PyTorch takes gigabytes.
    pub fn for_benchmarks() -> Result<Self> {
        Self::install("python-benchmarks", "benchmarks/requirements.txt")
    }

    /// What a user of the wheel has, with pytest and ONNX Runtime.
    pub fn for_wheel() -> Result<Self> {
        Self::install("python-wheel", "crates/python/tests/requirements.txt")
    }

    /// What builds the wheel and the archive for an older glibc.
    pub fn for_dist() -> Result<Self> {
        Self::install("python-dist", "xtask/requirements.txt")
    }

    /// Triton's server, from NVIDIA's wheel, whose Python half pins an old NumPy and is not used.
    pub fn triton_server() -> Result<PathBuf> {
        let environment = Self::install_with("python-triton", "tests/serving/triton.txt", &["--no-deps"])?;
        let find = "import sysconfig; print(sysconfig.get_path('platlib'))";
        let packages = PathBuf::from(environment.python()?.args(["-c", find]).read()?.trim());
        Ok(packages.join("pytriton/tritonserver/bin/tritonserver"))
    }

    fn install(name: &str, requirements: &str) -> Result<Self> {
        Self::install_with(name, requirements, &[])
    }

    fn install_with(name: &str, requirements: &str, flags: &[&str]) -> Result<Self> {
        let environment = Self { folder: in_target(name) };
        let requirements = root().join(requirements);
        // An environment cannot be moved, so its path is part of what it was made for.
        let made_for = format!("{}\n{}", environment.folder.display(), fs::read_to_string(&requirements)?);
        let stamp = environment.folder.join("made-for.txt");
        if fs::read_to_string(&stamp).ok().as_ref() != Some(&made_for) || !environment.interpreter().exists()
        {
            Command::new(env::var_os("PYTHON").unwrap_or("python3".into()))
                .args(["-m", "venv", "--clear"])
                .arg(&environment.folder)
                .run()
                .context(
                    "Python 3.11 or later is needed, with its venv module; PYTHON names the one to use",
                )?;
            let install = ["-m", "pip", "install", "--quiet", "--no-compile", "--requirement"];
            environment.python()?.args(install).arg(requirements).args(flags).run()?;
            fs::write(stamp, made_for)?;
        }
        Ok(environment)
    }

    fn interpreter(&self) -> PathBuf {
        self.folder.join("bin/python")
    }

    /// The environment's interpreter, in the workspace's folder.
    pub fn python(&self) -> Result<Command> {
        self.activate(Command::new(self.interpreter()))
    }

    /// Makes `command` run as after `source bin/activate`, which is how truexec finds NVRTC's wheel.
    pub fn activate(&self, mut command: Command) -> Result<Command> {
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path =
            env::join_paths([self.folder.join("bin")].into_iter().chain(env::split_paths(&inherited)))?;
        command
            .current_dir(root())
            .env("VIRTUAL_ENV", &self.folder)
            .env("PATH", path)
            .env_remove("PYTHONHOME");
        Ok(command)
    }
}

//! Packs the test suites into one archive that needs only Python with onnx, onnxruntime and pytest.

use crate::cargo;
use crate::fetch::Download;
use crate::process::{Run, in_target, root};
use crate::python::Environment;
use anyhow::Result;
use std::fs;
use std::path::Path;
use std::process::Command;

/// The programs of the bundle. Selecting the whole workspace for them builds no crate twice.
const BUILD: &str = "build --release --workspace --lib --bin truexec --example on_stream --example from_options \
                     --test backends --test conformance --test generated --test library";

/// Writes `target/gpu-tests.tar.gz`, and leaves its content in `target/gpu-tests`.
pub fn build(with_minilm: bool, with_package: bool) -> Result<()> {
    let folder = in_target("gpu-tests");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(folder.join("suites"))?;

    for program in cargo::executables(&BUILD.split(' ').collect::<Vec<_>>())? {
        let place = match program.name.as_str() {
            _ if program.source.starts_with(root().join("tests")) => folder.join("suites"),
            "truexec" => {
                crate::library::install(&program.path, &folder.join("prefix"))?;
                folder.clone()
            }
            "on_stream" | "from_options" if with_package => folder.clone(),
            _ => continue,
        };
        fs::copy(program.path, place.join(program.name))?;
    }
    fs::copy(root().join("xtask/bundle/run"), folder.join("run"))?;
    fs::copy(root().join("pyproject.toml"), folder.join("pyproject.toml"))?;
    for sources in ["tests", "benchmarks"] {
        copy_sources(&root().join(sources), &folder.join(sources))?;
    }
    if with_package {
        add_package(&folder)?;
    }
    if with_minilm && let Some(minilm) = Download::Minilm.fetch_if_online()? {
        let mut python = Environment::for_tests()?.python()?;
        python.arg("tests/portable_model.py").arg(minilm).arg(folder.join("minilm.npz")).run()?;
    }

    Command::new("tar").current_dir(in_target("")).args(["-czf", "gpu-tests.tar.gz", "gpu-tests"]).run()?;
    let archive = in_target("gpu-tests.tar.gz");
    println!("{} ({:.1} MB)", archive.display(), fs::metadata(&archive)?.len() as f64 / 1e6);
    println!("On the GPU machine: tar -xzf gpu-tests.tar.gz && gpu-tests/run");
    Ok(())
}

/// Adds the installed wheel, its tests, and the example that `benchmarks/deployed.py` times.
fn add_package(folder: &Path) -> Result<()> {
    let wheel = crate::dist::wheel(&Environment::for_tests()?, &["--release"], folder)?;
    let install = ["-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--no-compile", "--target"];
    Environment::for_tests()?.python()?.args(install).arg(folder.join("package")).arg(&wheel).run()?;
    fs::remove_file(wheel)?;
    for part in ["examples", "tests"] {
        copy_sources(&root().join("crates/python").join(part), &folder.join("crates/python").join(part))?;
    }
    Ok(())
}

fn copy_sources(from: &Path, to: &Path) -> Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (source, copy) = (entry.path(), to.join(entry.file_name()));
        if source.is_dir() {
            copy_sources(&source, &copy)?;
        } else if source.extension().is_some_and(|extension| extension == "py" || extension == "c")
            || from.parent().is_some_and(|parent| parent.ends_with("fixtures"))
        {
            fs::create_dir_all(to)?;
            fs::copy(source, copy)?;
        }
    }
    Ok(())
}

//! Calling Cargo, and finding what it built.

use crate::process::{Run, root};
use anyhow::{Context, Result};
use serde_json::Value;
use std::path::PathBuf;
use std::process::Command;

/// A program that Cargo built.
pub struct Executable {
    /// The name of its target.
    pub name: String,
    /// The root of its source.
    pub source: PathBuf,
    pub path: PathBuf,
}

/// Cargo, in the workspace's folder.
pub fn command<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    forget_xtask(&mut cargo);
    cargo.current_dir(root()).args(arguments);
    cargo
}

/// `cargo run` describes xtask in some variables, and build scripts that watch them would all run again.
pub fn forget_xtask(command: &mut Command) {
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
}

/// Runs a Cargo command that builds, and returns the programs among its products.
pub fn executables(arguments: &[&str]) -> Result<Vec<Executable>> {
    let messages =
        command(arguments.iter().copied()).arg("--message-format=json-render-diagnostics").read()?;
    let executable = |line| {
        let message: Value = serde_json::from_str(line).ok()?;
        let (name, path) = (message["target"]["name"].as_str()?, message["executable"].as_str()?);
        Some(Executable {
            name: name.into(),
            source: message["target"]["src_path"].as_str()?.into(),
            path: path.into(),
        })
    };
    Ok(messages.lines().filter_map(executable).collect())
}

/// Builds the `truexec` binary with this Cargo command.
pub fn truexec(arguments: &[&str]) -> Result<PathBuf> {
    let built = executables(&[arguments, &["--bin", "truexec"]].concat())?;
    Ok(built.into_iter().next().context("Cargo built no truexec binary")?.path)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A crate may depend only on those before it. docs/architecture.md says what each one owns.
    const LAYERS: &str = "error stats tensor onnx cuda ir import plan summary backend cpu codegen gpu model quant data report engine build serve triton ort capi bench cli python";

    /// Each of these libraries is an implementation detail of one crate.
    const CONFINED: [(&str, &str); 5] = [
        ("image", "data"),
        ("tokenizers", "data"),
        ("onnx-protobuf", "onnx"),
        ("protobuf", "onnx"),
        ("cudarc", "cuda"),
    ];

    fn layer(folder: &str) -> usize {
        let position = LAYERS.split(' ').position(|layer| layer == folder);
        position.unwrap_or_else(|| panic!("give crates/{folder} a place in LAYERS"))
    }

    #[test]
    fn each_crate_is_ready_to_be_published() -> Result<()> {
        let promised = std::fs::read_to_string(root().join("docs/compatibility.md"))?;
        for name in LAYERS.split(' ') {
            let folder = root().join("crates").join(name);
            let read = |file: &str| std::fs::read_to_string(folder.join(file)).unwrap_or_default();
            for licence in ["LICENSE-APACHE", "LICENSE-MIT"] {
                assert!(!read(licence).is_empty(), "link {licence} into crates/{name}");
            }
            let is_public = promised.contains(&format!("| `truexec-{name}` |"));
            let is_internal = read("Cargo.toml").contains(r#"description = "Internal"#);
            assert!(is_public != is_internal || ["cli", "python"].contains(&name), "is {name} public?");
            let is_shown = read("src/lib.rs").contains("//! ```") && folder.join("examples").is_dir();
            assert!(is_shown || !is_public, "{name} needs a doctest on its front page, and an example");
        }
        Ok(())
    }

    #[test]
    fn dependencies_point_one_way() -> Result<()> {
        let metadata: Value =
            serde_json::from_str(&command(["metadata", "--no-deps", "--format-version=1"]).read()?)?;
        let mut checked = 0;
        for package in metadata["packages"].as_array().context("no packages")? {
            let manifest = PathBuf::from(package["manifest_path"].as_str().context("no manifest")?);
            let Ok(inside) = manifest.strip_prefix(root().join("crates")) else { continue };
            let user = inside.parent().context("no folder")?.to_string_lossy();
            let dependencies = package["dependencies"].as_array().context("no dependencies")?;
            for dependency in dependencies.iter().filter(|dependency| dependency["kind"] != "dev") {
                let name = dependency["name"].as_str().context("no name")?;
                if let Some(used) = name.strip_prefix("truexec-") {
                    assert!(layer(used) < layer(&user), "{user} must not depend on {used}");
                    checked += 1;
                }
                if let Some((_, owner)) = CONFINED.iter().find(|(library, _)| *library == name) {
                    assert_eq!(user, *owner, "only {owner} may use {name}");
                }
            }
        }
        assert!(checked > 0, "no dependency between crates was found");
        Ok(())
    }
}

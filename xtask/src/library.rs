//! `libtruexec.so`: its header, and its place in a prefix.

use crate::cargo;
use crate::process::{Run, in_target, root};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::Path;
use std::process::Command;

const HEADER: &str = "crates/capi/include/truexec.h";

fn generated_header() -> Result<String> {
    let mut generator = cargo::command(["run", "--quiet", "--locked", "--manifest-path"]);
    generator.arg(root().join("xtask/header/Cargo.toml")).arg("--target-dir").arg(in_target("header"));
    generator.current_dir(root().join("crates/capi")).read()
}

pub fn write_header() -> Result<()> {
    Ok(fs::write(root().join(HEADER), generated_header()?)?)
}

pub fn check_header() -> Result<()> {
    let is_current = fs::read_to_string(root().join(HEADER))? == generated_header()?;
    ensure!(is_current, "{HEADER} is out of date; run `cargo xtask header`");
    Ok(())
}

/// Installs the library that was built beside `binary`, as the archive has it. The tests use the same layout.
pub fn install(binary: &Path, prefix: &Path) -> Result<()> {
    let (source, examples) = (root().join("crates/capi"), prefix.join("share/doc/truexec/examples"));
    for folder in ["include", "lib/pkgconfig", "lib/triton/truexec"].map(|folder| prefix.join(folder)) {
        fs::create_dir_all(folder)?;
    }
    let (built, library) = (binary.with_file_name("libtruexec.so"), prefix.join("lib/libtruexec.so"));
    fs::copy(&built, &library).with_context(|| format!("cannot copy {}", built.display()))?;
    // Unlike a symbolic link, this survives when its folder alone is copied into a container.
    fs::hard_link(library, prefix.join("lib/triton/truexec/libtriton_truexec.so"))?;
    fs::copy(root().join(HEADER), prefix.join("include/truexec.h"))?;
    let template = fs::read_to_string(source.join("truexec.pc.in"))?;
    fs::write(
        prefix.join("lib/pkgconfig/truexec.pc"),
        template.replace("@VERSION@", env!("CARGO_PKG_VERSION")),
    )?;
    fs::create_dir_all(&examples)?;
    for example in fs::read_dir(source.join("examples"))? {
        let example = example?;
        fs::copy(example.path(), examples.join(example.file_name()))?;
    }
    Ok(())
}

/// Whether NVIDIA's wheel of Triton runs here. It needs glibc 2.35.
pub fn has_triton_wheel() -> bool {
    let version = Command::new("getconf").arg("GNU_LIBC_VERSION").read().unwrap_or_default();
    version.trim().strip_prefix("glibc 2.").and_then(|minor| minor.parse::<u32>().ok()) >= Some(35)
}

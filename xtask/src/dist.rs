//! Makes what users install: the binary's archive, and the Python wheel.

use crate::process::{Run, in_target, root};
use crate::python::Environment;
use crate::{cargo, library};
use anyhow::{Context, Result, ensure};
use std::env::consts::{ARCH, OS};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The minor number of the oldest glibc 2 that they run on: that of RHEL 8. Zig links against it.
const GLIBC: u32 = 28;

/// Writes the archive and the wheel to `target/dist`.
pub fn build(profile: &str) -> Result<()> {
    ensure!(
        OS == "linux",
        "the archive and the wheel are made on Linux; elsewhere, install from the checkout"
    );
    let environment = Environment::for_dist()?;
    let (folder, name) = (emptied("dist")?, format!("truexec-{}-{ARCH}-{OS}", env!("CARGO_PKG_VERSION")));
    let (content, binary) = (folder.join(&name), build_for_old_glibc(&environment, profile)?);
    library::install(&binary, &content)?;
    let place = |path: &str| {
        let path = content.join(path);
        fs::create_dir_all(path.parent().unwrap_or(&content)).map(|()| path)
    };
    fs::copy(&binary, place("bin/truexec")?)?;
    let mut documents =
        ["README.md", "CONTRIBUTING.md", "LICENSE-APACHE", "LICENSE-MIT"].map(String::from).to_vec();
    for page in fs::read_dir(root().join("docs"))? {
        documents.push(format!("docs/{}", page?.file_name().display()));
    }
    for file in documents {
        fs::copy(root().join(&file), place(&format!("share/doc/truexec/{file}"))?)
            .with_context(|| format!("cannot copy {file}"))?;
    }
    for (shell, path) in [
        ("bash", "share/bash-completion/completions/truexec"),
        ("fish", "share/fish/vendor_completions.d/truexec.fish"),
        ("zsh", "share/zsh/site-functions/_truexec"),
    ] {
        fs::write(place(path)?, Command::new(&binary).args(["completions", shell]).read()?)?;
    }
    Command::new(&binary).arg("man-pages").arg(place("share/man/man1")?).run()?;
    ["bin/truexec", "lib/libtruexec.so"].iter().try_for_each(|file| check_glibc(&content.join(file)))?;
    let archive = folder.join(format!("{name}.tar.gz"));
    Command::new("tar").current_dir(&folder).arg("-czf").arg(&archive).arg(&name).run()?;
    fs::remove_dir_all(content)?;
    // Maturin checks the symbols' versions itself.
    let flags =
        ["--profile", profile, "--locked", "--zig", "--compatibility", &format!("manylinux_2_{GLIBC}")];
    println!("{}\n{}", archive.display(), wheel(&environment, &flags, &folder)?.display());
    Ok(())
}

/// Builds the command and the library, and returns the path of the first.
fn build_for_old_glibc(environment: &Environment, profile: &str) -> Result<PathBuf> {
    let target = format!("{ARCH}-unknown-linux-gnu");
    let mut cargo = environment.activate(cargo::command(["zigbuild", "--locked", "--profile", profile]))?;
    cargo.args(["--package", "truexec-cli", "--package", "truexec-capi"]);
    cargo.args(["--target", &format!("{target}.2.{GLIBC}")]).run()?;
    Ok(in_target(&target).join(if profile == "dev" { "debug" } else { profile }).join("truexec"))
}

fn check_glibc(file: &Path) -> Result<()> {
    let versions = Command::new("readelf").args(["--version-info", "--wide"]).arg(file).read()?;
    let minors = versions.split("Name: GLIBC_2.").skip(1);
    let needed = minors.filter_map(|rest| rest.split(['.', ' ']).next()?.parse::<u32>().ok()).max();
    let needed = needed.with_context(|| format!("{} names no version of glibc", file.display()))?;
    ensure!(needed <= GLIBC, "{} needs glibc 2.{needed}", file.display());
    Ok(())
}

/// Builds the wheel with these flags of maturin's, into a folder that has none yet.
pub fn wheel(environment: &Environment, flags: &[&str], folder: &Path) -> Result<PathBuf> {
    let mut maturin = environment.python()?;
    cargo::forget_xtask(&mut maturin);
    maturin.args(["-m", "maturin", "build", "--manifest-path", "crates/python/Cargo.toml"]);
    maturin.args(flags).arg("--out").arg(folder).run()?;
    let mut files = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    files
        .find(|path| path.extension().is_some_and(|extension| extension == "whl"))
        .context("maturin built no wheel")
}

/// Installs the wheel into an environment of its own, and runs its tests from outside the sources.
pub fn test_wheel() -> Result<()> {
    let (folder, environment) = (emptied("wheel")?, Environment::for_wheel()?);
    let install = ["-m", "pip", "install", "--quiet", "--force-reinstall", "--no-deps", "--no-index"];
    let wheel = wheel(&Environment::for_tests()?, &["--profile", "dev"], &folder)?;
    environment.python()?.args(install).arg(wheel).run()?;
    environment.python()?.args(["-m", "pip", "check"]).run()?;
    let example = cargo::executables(&["build", "--workspace", "--example", "from_options"])?;
    let mut pytest = environment.python()?;
    pytest.env("TRUEXEC_TEST_FROM_OPTIONS", &example.first().context("Cargo built no example")?.path);
    pytest.current_dir(folder).args(["-m", "pytest", "-q", "-ra", "-p", "no:cacheprovider"]);
    pytest.arg(root().join("crates/python/tests")).run()
}

pub fn emptied(name: &str) -> Result<PathBuf> {
    let folder = in_target(name);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

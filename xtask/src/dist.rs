//! Makes what users install: the binary's archive, and the Python wheel.

use crate::cargo;
use crate::process::{Run, in_target, root};
use crate::python::Environment;
use anyhow::{Context, Result};
use std::env::consts::{ARCH, OS};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Writes the archive and the wheel to `target/dist`.
pub fn build() -> Result<()> {
    let (folder, name) = (emptied("dist")?, format!("truexec-{}-{ARCH}-{OS}", env!("CARGO_PKG_VERSION")));
    let (content, binary) =
        (folder.join(&name), cargo::truexec(&["build", "--release", "--locked", "--workspace"])?);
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
    let archive = folder.join(format!("{name}.tar.gz"));
    Command::new("tar").current_dir(&folder).arg("-czf").arg(&archive).arg(&name).run()?;
    fs::remove_dir_all(content)?;
    println!("{}\n{}", archive.display(), wheel("release", &folder)?.display());
    Ok(())
}

/// Builds the wheel in this Cargo profile, into a folder that has none yet.
pub fn wheel(profile: &str, folder: &Path) -> Result<PathBuf> {
    let mut maturin = Environment::for_tests()?.python()?;
    cargo::forget_xtask(&mut maturin);
    maturin.args(["-m", "maturin", "build", "--manifest-path", "crates/python/Cargo.toml"]);
    maturin.args(["--profile", profile, "--out"]).arg(folder).run()?;
    let mut files = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    files
        .find(|path| path.extension().is_some_and(|extension| extension == "whl"))
        .context("maturin built no wheel")
}

/// Installs the wheel into an environment of its own, and runs its tests from outside the sources.
pub fn test_wheel() -> Result<()> {
    let (folder, environment) = (emptied("wheel")?, Environment::for_wheel()?);
    let install = ["-m", "pip", "install", "--quiet", "--force-reinstall", "--no-deps", "--no-index"];
    environment.python()?.args(install).arg(wheel("dev", &folder)?).run()?;
    environment.python()?.args(["-m", "pip", "check"]).run()?;
    let example = cargo::executables(&["build", "--workspace", "--example", "from_options"])?;
    let mut pytest = environment.python()?;
    pytest.env("TRUEXEC_TEST_FROM_OPTIONS", &example.first().context("Cargo built no example")?.path);
    pytest.current_dir(folder).args(["-m", "pytest", "-q", "-ra", "-p", "no:cacheprovider"]);
    pytest.arg(root().join("crates/python/tests")).run()
}

fn emptied(name: &str) -> Result<PathBuf> {
    let folder = in_target(name);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

//! Checks the public crates against the last release, with cargo-semver-checks.

use crate::cargo;
use crate::process::{Run, in_target, root};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The commit of release 0.1.0.
const RELEASE: &str = "df2d69c";
/// The tool's exit status when it ran to its end, and a lint failed.
const FOUND_BREAKS: i32 = 100;
/// What the tool itself gives rustdoc. JSON is unstable, so it also takes `RUSTC_BOOTSTRAP`.
const JSON_FLAGS: &str = "-Z unstable-options --output-format=json --document-private-items --document-hidden-items --cap-lints=allow";
const PROMISES: &str = "docs/compatibility.md";
const MOVED: &str = "crates/bench/tests/moved.rs";

pub fn check() -> Result<()> {
    let version = cargo::command(["semver-checks", "--version"]).run();
    version.context("it is installed by `cargo install --locked cargo-semver-checks`")?;
    let release = check_out_release().context("the release is needed, so a shallow clone will not do")?;
    let promises = fs::read_to_string(release.join(PROMISES))?;
    let crates: Vec<_> = public_crates(&promises).collect();
    let (baseline, current) = (document(&release, &crates)?, document(root(), &crates)?);
    let moved = fs::read_to_string(root().join(MOVED))?;

    let (mut excused, mut breaks) = (0, Vec::new());
    for name in crates {
        let file = format!("{}.json", name.replace('-', "_"));
        let report = compare(&baseline.join(&file), &current.join(&file))?;
        let (at_old_paths, broken): (Vec<_>, Vec<_>) =
            failures(&report).partition(|failure| is_moved(failure, &moved));
        excused += at_old_paths.len();
        if !broken.is_empty() {
            println!("{report}");
        }
        breaks.extend(broken.into_iter().map(str::to_owned));
    }
    ensure!(breaks.is_empty(), "these break what {PROMISES} promises:\n{}", breaks.join("\n"));
    println!("Nothing breaks. {excused} items have moved to other crates, and {MOVED} has their old paths.");
    Ok(())
}

/// The release's source, in a folder that is kept with what is built there.
fn check_out_release() -> Result<PathBuf> {
    let folder = in_target("semver").join(RELEASE);
    if !folder.join(PROMISES).exists() {
        fs::create_dir_all(&folder)?;
        let archive = folder.with_extension("tar");
        Command::new("git").current_dir(root()).args(["archive", RELEASE, "--output"]).arg(&archive).run()?;
        Command::new("tar").current_dir(&folder).arg("-xf").arg(&archive).run()?;
    }
    Ok(folder)
}

/// Writes rustdoc's JSON for `crates`, and returns its folder. Left to itself, the tool would build the
/// dependencies anew for each crate.
fn document(workspace: &Path, crates: &[&str]) -> Result<PathBuf> {
    let target = workspace.join("target/semver/rustdoc");
    let mut rustdoc = cargo::command(["doc", "--lib", "--no-deps", "--locked"]);
    rustdoc.args(crates.iter().flat_map(|name| ["--package", name])).arg("--target-dir").arg(&target);
    rustdoc.current_dir(workspace).env("RUSTC_BOOTSTRAP", "1").env("RUSTDOCFLAGS", JSON_FLAGS).run()?;
    Ok(target.join("doc"))
}

/// The tool's report on one crate, which lists what breaks.
fn compare(baseline: &Path, current: &Path) -> Result<String> {
    // Whatever the version numbers say, things may be added and nothing may break.
    let mut tool = cargo::command(["semver-checks", "--release-type", "minor", "--color", "never"]);
    tool.arg("--baseline-rustdoc").arg(baseline).arg("--current-rustdoc").arg(current);
    let output = tool.stderr(Stdio::inherit()).output()?;
    let report = String::from_utf8(output.stdout)?;
    let found_breaks = output.status.code() == Some(FOUND_BREAKS) && failures(&report).next().is_some();
    ensure!(
        output.status.success() || found_breaks,
        "cargo-semver-checks failed ({})\n{report}",
        output.status
    );
    Ok(report)
}

/// The crates in the table of the page on compatibility.
fn public_crates(promises: &str) -> impl Iterator<Item = &str> {
    let first_cells = promises.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    first_cells.filter(|name| name.starts_with("truexec-"))
}

/// The tool's line for each item that fails one of its lints.
fn failures(report: &str) -> impl Iterator<Item = &str> {
    let lists = report.split("Failed in:\n").skip(1);
    lists.flat_map(|list| list.lines().map_while(|line| line.strip_prefix("  ")))
}

fn is_moved(failure: &str, moved: &str) -> bool {
    let missing = failure.split_once(", previously in file").and_then(|(item, _)| item.split_once(' '));
    missing.is_some_and(|(_, path)| moved.contains(&format!("use {path};")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_item_that_is_listed_as_moved_is_excused() {
        let report = "--- failure struct_missing: pub struct removed or renamed ---\n\nFailed in:\n  \
                      struct a::Moved, previously in file a.rs:1\n  struct a::Gone, previously in file a.rs:2\n\n\
                      --- failure struct_pub_field_missing ---\n\nFailed in:\n  \
                      field x of struct Moved, previously in file a.rs:3\n";
        let excused: Vec<_> = failures(report).map(|failure| is_moved(failure, "use a::Moved;\n")).collect();
        assert_eq!(excused, [true, false, false]);
    }
}

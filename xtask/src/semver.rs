//! Checks the public crates against the last release, with cargo-semver-checks.

use crate::cargo;
use crate::process::{Run, root};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::process::{Command, Stdio};

/// The commit of release 0.1.0.
const RELEASE: &str = "df2d69c";
/// The tool's exit status when it ran to its end, and a lint failed.
const FOUND_BREAKS: i32 = 100;
const PROMISES: &str = "docs/compatibility.md";
const MOVED: &str = "crates/bench/tests/moved.rs";

pub fn check() -> Result<()> {
    let version = cargo::command(["semver-checks", "--version"]).run();
    version.context("it is installed by `cargo install --locked cargo-semver-checks`")?;
    let promises =
        Command::new("git").current_dir(root()).arg("show").arg(format!("{RELEASE}:{PROMISES}")).read();
    let promises = promises.context("the release is needed, so a shallow clone will not do")?;

    let mut tool = cargo::command(["semver-checks", "--baseline-rev", RELEASE]);
    // Whatever the version numbers say, things may be added and nothing may break.
    tool.args(["--release-type", "minor", "--color", "never"]);
    tool.args(public_crates(&promises).flat_map(|name| ["--package", name]));
    let output = tool.stderr(Stdio::inherit()).output()?;
    let (report, moved) = (String::from_utf8(output.stdout)?, fs::read_to_string(root().join(MOVED))?);
    let (excused, breaks): (Vec<_>, Vec<_>) =
        failures(&report).partition(|failure| is_moved(failure, &moved));
    ensure!(breaks.is_empty(), "{report}\nthese break what {PROMISES} promises:\n{}", breaks.join("\n"));
    let has_only_findings = output.status.code() == Some(FOUND_BREAKS) && !excused.is_empty();
    ensure!(
        output.status.success() || has_only_findings,
        "cargo-semver-checks failed ({})\n{report}",
        output.status
    );
    println!(
        "Nothing breaks. {} items have moved to other crates, and {MOVED} has their old paths.",
        excused.len()
    );
    Ok(())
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

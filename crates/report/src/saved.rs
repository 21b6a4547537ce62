//! The runs in saved files, which are told apart by content: our reports and sweeps, and trtexec's logs
//! and exports. A file that gives no run gives the reason.

use serde::de::DeserializeOwned;
use std::fs::File;
use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use serde_json::Value;

use crate::json::SCHEMA;
use crate::report::Report;
use crate::sweep::Sweep;
use crate::text;
use crate::trtexec::{self, Content, Export, Piece};

const REMEDY: &str =
    "give a report from `truexec bench MODEL --json FILE`, or trtexec's log or --exportTimes file";

/// Measurements read back from files, and analysed afresh.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Saved {
    /// The runs, in the order read. An export of trtexec's is part of the run that it belongs to.
    pub runs: Vec<Report>,
    /// What `sweep` wrote.
    pub sweeps: Vec<Sweep>,
    /// What was passed over, and why: a log's runs that have no times, and a folder's other files.
    pub skipped: Vec<String>,
    pieces: Vec<Piece>,
}

impl Saved {
    /// Reads files, and the files in folders.
    pub fn read(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let mut saved = Self::default();
        saved.add_paths(paths)?;
        Ok(saved)
    }

    /// Adds a file, or the files in a folder.
    pub fn add_path(&mut self, path: &Path) -> Result<()> {
        self.add_paths([path])
    }

    /// Adds files, and the files in folders.
    pub fn add_paths(&mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<()> {
        let outcome = paths.into_iter().try_for_each(|path| self.read_path(path.as_ref()));
        self.runs = trtexec::join(&self.pieces);
        outcome
    }

    fn read_path(&mut self, path: &Path) -> Result<()> {
        let name = path.display().to_string();
        if !path.is_dir() {
            return self.read_source(&name, File::open(path).with_context(|| format!("cannot open {name}"))?);
        }
        let entries = path.read_dir().and_then(|entries| entries.map_ok(|entry| entry.path()).try_collect());
        let files: Vec<PathBuf> = entries.with_context(|| format!("cannot list {name}"))?;
        let (pieces, sweeps) = (self.pieces.len(), self.sweeps.len());
        for file in files.iter().filter(|file| file.is_file()).sorted() {
            if let Err(error) = self.read_path(file) {
                self.skipped.push(format!("{error:#}"));
            }
        }
        self.pieces[pieces..].iter_mut().for_each(|piece| piece.is_named = false);
        ensure!(
            self.pieces.len() > pieces || self.sweeps.len() > sweeps,
            "no file in {name} holds a run; {REMEDY}"
        );
        Ok(())
    }

    /// Adds what `source` holds. A log is read in constant memory.
    pub fn add(&mut self, name: &str, source: impl Read) -> Result<()> {
        self.read_source(name, source)?;
        self.runs = trtexec::join(&self.pieces);
        Ok(())
    }

    fn read_source(&mut self, name: &str, source: impl Read) -> Result<()> {
        self.add_text(name, source).with_context(|| format!("cannot read a run from {name}"))
    }

    /// Whether a file that starts with these bytes is text, and so no model or engine.
    pub fn recognizes(start: &[u8]) -> bool {
        text::decoded(start).is_ok_and(|mut text| text.fill_buf().is_ok_and(|start| !is_binary(start)))
    }

    fn add_text(&mut self, name: &str, source: impl Read) -> Result<()> {
        let (mut text, mut start) = (text::decoded(source)?, Vec::new());
        text.by_ref().take(4096).read_to_end(&mut start)?;
        let content = without_wrapping(&start);
        let opening: Vec<u8> = content.bytes().filter(|byte| !byte.is_ascii_whitespace()).take(2).collect();
        match opening[..] {
            [] if start.len() < 4096 => bail!("it is empty; {REMEDY}"),
            _ if start.starts_with(b"\x1f\x8b") || start.starts_with(b"PK\x03") => {
                bail!("it is compressed; unpack it first")
            }
            _ if is_binary(&start) => {
                bail!("it is not text; {REMEDY}. To measure a model, use `truexec bench`")
            }
            [b'{', b'"' | b'}'] | [b'[', b'{' | b']'] => {
                text.read_to_end(&mut start)?;
                self.add_json(name, &without_wrapping(&start))
            }
            _ => self.add_log(name, start.as_slice().chain(text)),
        }
    }

    fn add_log(&mut self, name: &str, text: impl BufRead) -> Result<()> {
        let outcomes = trtexec::read_log(text)?;
        if !outcomes.iter().any(Result::is_ok) {
            match outcomes.last() {
                Some(Err(reason)) => bail!("this log has no times: {reason}"),
                _ => bail!("nothing in it is trtexec's output; {REMEDY}"),
            }
        }
        let has_several = outcomes.len() > 1;
        for (number, outcome) in (1..).zip(outcomes) {
            match outcome {
                Ok(run) => self.push(name, has_several.then_some(number), Content::Log(run.into())),
                Err(reason) => self.skipped.push(format!("{name}, run {number} has no times: {reason}")),
            }
        }
        Ok(())
    }

    fn add_json(&mut self, name: &str, text: &str) -> Result<()> {
        let mut document: Value = match serde_json::from_str(text) {
            Ok(document) => document,
            Err(error) if error.is_eof() => bail!("it is cut short at line {}; copy it again", error.line()),
            Err(error) => bail!("it is not valid JSON ({error})"),
        };
        restore_integers(&mut document);
        if let Some(export) = Export::parse(&document)? {
            self.push(name, None, Content::Export(export));
            return Ok(());
        }
        match document["schema"].as_u64() {
            Some(SCHEMA) => {}
            Some(other) => bail!("it has schema {other}, and this version reads {SCHEMA}; upgrade truexec"),
            None => bail!("it is JSON, but no report; {REMEDY}"),
        }
        if document.get("points").is_some() {
            let mut sweep: Sweep = parse(&document, text)?;
            sweep.points.iter().flat_map(|point| &point.report).try_for_each(validate)?;
            sweep.analyze();
            self.sweeps.push(sweep);
        } else {
            ensure!(document.get("compute_ms").is_some(), "it holds no run of its own; {REMEDY}");
            let mut run: Report = parse(&document, text)?;
            validate(&run)?;
            run.analyze();
            self.push(name, None, Content::Report(run.into()));
        }
        Ok(())
    }

    fn push(&mut self, source: &str, number: Option<usize>, content: Content) {
        self.pieces.push(Piece { source: source.into(), number, is_named: true, content });
    }
}

/// JSON has one kind of number, and some tools write 1 as `1.0`.
fn restore_integers(value: &mut Value) {
    const MAX_EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    let is_whole = |number: &f64| number.fract() == 0.0 && number.is_sign_positive() && *number <= MAX_EXACT;
    match value {
        Value::Array(items) => items.iter_mut().for_each(restore_integers),
        Value::Object(entries) => entries.values_mut().for_each(restore_integers),
        _ => value.as_f64().filter(is_whole).into_iter().for_each(|whole| *value = (whole as u64).into()),
    }
}

/// Reads `document`. If that fails, so does its `text`, whose error has a line number.
fn parse<T: DeserializeOwned>(document: &Value, text: &str) -> Result<T> {
    Ok(T::deserialize(document).or_else(|_| serde_json::from_str(text))?)
}

/// The text with the code fences and comments of a paste blanked, so that line numbers still hold.
fn without_wrapping(bytes: &[u8]) -> String {
    let is_wrapping = |line: &str| ["```", "//"].iter().any(|mark| line.trim_start().starts_with(mark));
    String::from_utf8_lossy(bytes).lines().map(|line| if is_wrapping(line) { "" } else { line }).join("\n")
}

/// Protobuf opens with a field's tag and archives with a magic number; text has no such bytes so early.
fn is_binary(start: &[u8]) -> bool {
    start.iter().take(16).any(|&byte| byte < b' ' && !byte.is_ascii_whitespace() && byte != 0x1b)
}

fn validate(report: &Report) -> Result<()> {
    let count = report.samples.len();
    for (name, column) in report.samples.columns() {
        ensure!(column.len() == count, "samples.{name} has {} values for {count} samples", column.len());
        ensure!(column.iter().all(|&time| time >= 0.0), "samples.{name} holds a negative time");
    }
    Ok(())
}

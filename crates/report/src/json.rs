//! Reports as JSON. What is written reads back to the same bits, however an editor or a shell
//! re-encoded the file, and a file that is no report is told apart from a damaged one.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::ser::{Formatter, Serializer};

use crate::report::Report;
use crate::sweep::Sweep;

const SCHEMA: u64 = 1;

/// The `"schema": 1` of every document.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Schema(u64);

impl Default for Schema {
    fn default() -> Self {
        Self(SCHEMA)
    }
}

/// The measurements in a saved file, analysed afresh.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Saved {
    /// What `bench` wrote.
    Run(Box<Report>),
    /// What `sweep` wrote.
    Sweep(Box<Sweep>),
}

impl Saved {
    /// Reads a file that `bench` or `sweep` wrote with `--json`.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(&std::fs::read(path)?);
        read().with_context(|| format!("cannot read a report from {}", path.display()))
    }

    /// Whether a file's first bytes are those of a JSON object, in any encoding that [`Self::parse`] reads.
    pub fn recognizes(start: &[u8]) -> bool {
        decode(start).trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'))
    }

    /// Parses JSON in UTF-8 or UTF-16, with or without a byte-order mark.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        const REMEDY: &str = "write one with `truexec bench MODEL --json FILE`";
        let text = decode(bytes);
        ensure!(!text.trim().is_empty(), "it is empty; {REMEDY}");
        let document: Value = match serde_json::from_str(&text) {
            Ok(document) => document,
            Err(error) if error.is_eof() => bail!("it is cut short at line {}; copy it again", error.line()),
            Err(error) => bail!("it is not JSON ({error}); {REMEDY}"),
        };
        match document.get("schema").and_then(Value::as_u64) {
            Some(SCHEMA) => {}
            Some(other) => bail!("it has schema {other}, and this version reads {SCHEMA}; upgrade truexec"),
            None => bail!("it is JSON, but no truexec report; {REMEDY}"),
        }
        // Parsed from the text again, so that an error has a line number.
        if document.get("points").is_some() {
            let mut sweep: Sweep = serde_json::from_str(&text)?;
            sweep.points.iter().flat_map(|point| &point.report).try_for_each(validate)?;
            sweep.analyze();
            return Ok(Self::Sweep(Box::new(sweep)));
        }
        ensure!(document.get("compute_ms").is_some(), "it holds no timings; {REMEDY}");
        let mut report: Report = serde_json::from_str(&text)?;
        validate(&report)?;
        report.analyze();
        Ok(Self::Run(Box::new(report)))
    }
}

fn validate(report: &Report) -> Result<()> {
    let count = report.samples.len();
    for (name, column) in report.samples.columns() {
        ensure!(column.len() == count, "samples.{name} has {} values for {count} samples", column.len());
        ensure!(column.iter().all(|&time| time >= 0.0), "samples.{name} holds a negative time");
    }
    Ok(())
}

/// PowerShell's `>` writes UTF-16, and Notepad a byte-order mark.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.trim_start_matches('\u{feff}').to_owned()
}

/// JSON with a key on each line, and each list of numbers or names on one.
pub fn to_json(document: &impl Serialize) -> Result<String> {
    let mut bytes = Vec::new();
    document.serialize(&mut Serializer::with_formatter(&mut bytes, KeyPerLine::default()))?;
    Ok(String::from_utf8(bytes)? + "\n")
}

#[derive(Default)]
struct KeyPerLine {
    depth: usize,
    has_keys: bool,
}

impl KeyPerLine {
    fn new_line<W: Write + ?Sized>(&self, writer: &mut W) -> io::Result<()> {
        write!(writer, "\n{:1$}", "", 2 * self.depth)
    }
}

impl Formatter for KeyPerLine {
    fn begin_object<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        (self.depth, self.has_keys) = (self.depth + 1, false);
        writer.write_all(b"{")
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b"," })?;
        self.new_line(writer)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }

    fn end_object_value<W: Write + ?Sized>(&mut self, _: &mut W) -> io::Result<()> {
        self.has_keys = true;
        Ok(())
    }

    fn end_object<W: Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        self.depth -= 1;
        if self.has_keys {
            self.new_line(writer)?;
        }
        writer.write_all(b"}")
    }
}

//! CSV as RFC 4180 has it. Numbers keep every digit, and a spreadsheet never takes a name for a formula.

use std::fmt::Display;

use itertools::Itertools;

use crate::words::printable;

/// A cell, ready to be written.
pub(super) struct Cell(String);

/// A number; an empty cell if it is unknown.
pub(super) fn number(value: Option<impl Display>) -> Cell {
    Cell(value.map_or_else(String::new, |value| value.to_string()))
}

pub(super) fn text(value: impl Display) -> Cell {
    let mut text = printable(&value.to_string());
    if text.trim_start().starts_with(['=', '+', '-', '@']) {
        text.insert(0, '\'');
    }
    Cell(if text.contains([',', ';', '"']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text })
}

pub(crate) struct Sheet(String);

impl Sheet {
    pub(super) fn new<Row: IntoIterator<Item = Cell>>(
        header: &str,
        rows: impl IntoIterator<Item = Row>,
    ) -> Self {
        let lines = rows.into_iter().map(|row| row.into_iter().map(|cell| cell.0).join(",") + "\n");
        Self(std::iter::once(format!("{header}\n")).chain(lines).collect())
    }

    pub(super) fn finish(self) -> String {
        self.0
    }
}

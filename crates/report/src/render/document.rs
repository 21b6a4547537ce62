//! What is shown, apart from how. Every string in a document is plain, unescaped text.

use super::chart::Chart;
use super::csv::Sheet;
use crate::findings::Finding;

/// How a result arranges itself.
pub(crate) trait Layout {
    fn document(&self) -> Document;
    fn sheet(&self) -> Sheet;
}

pub(crate) struct Document {
    pub(super) title: String,
    pub(super) blocks: Vec<Block>,
}

pub(super) enum Block {
    /// The answer: each figure with the words that go with it.
    Answer(Vec<(String, String)>),
    Heading(String),
    Paragraph(String),
    /// Labelled lines.
    Facts(Vec<(&'static str, String)>),
    Table(Table),
    Findings(Vec<Finding>),
    /// A histogram that fits a line. The page has a chart instead.
    Sparkline {
        counts: Vec<usize>,
        left: String,
        right: String,
    },
    /// On the page only.
    Chart(Box<Chart>),
    /// On the page only, folded away under a summary.
    Details(String, Box<Block>),
}

impl From<Chart> for Block {
    fn from(chart: Chart) -> Self {
        Self::Chart(Box::new(chart))
    }
}

pub(super) struct Table {
    pub(super) columns: Vec<Column>,
    pub(super) rows: Vec<Vec<String>>,
    /// For the page: a bar beside each row, from 0 to 1, with the name of its colour.
    pub(super) bars: Vec<(f64, &'static str)>,
}

#[derive(Clone, Copy)]
pub(super) enum Column {
    Text(&'static str),
    Number(&'static str),
}

impl Column {
    pub(super) fn title(self) -> &'static str {
        let (Self::Text(title) | Self::Number(title)) = self;
        title
    }
}

impl Table {
    /// A table without the columns that are empty in every row.
    pub(super) fn new<const N: usize>(
        columns: [Column; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Self {
        let rows: Vec<_> = rows.into_iter().collect();
        let used: Vec<_> = (0..N).filter(|&column| rows.iter().any(|row| !row[column].is_empty())).collect();
        Self {
            columns: used.iter().map(|&column| columns[column]).collect(),
            rows: rows.iter().map(|row| used.iter().map(|&column| row[column].clone()).collect()).collect(),
            bars: Vec::new(),
        }
    }
}

/// A cell, which is empty if its value is unknown.
pub(super) fn cell<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(String::new, show)
}

/// The parts that are known, as one line; `None` if none is.
pub(super) fn line(parts: impl IntoIterator<Item = Option<String>>, separator: &str) -> Option<String> {
    let known: Vec<String> = parts.into_iter().flatten().filter(|part| !part.is_empty()).collect();
    (!known.is_empty()).then(|| known.join(separator))
}

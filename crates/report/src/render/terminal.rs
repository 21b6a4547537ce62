//! A document as plain text. Prose wraps; tables keep their rows whole, so that they can be searched.

use itertools::Itertools;

use super::document::{Block, Column, Document, Table};
use crate::findings::Finding;
use crate::words::printable;

const WIDTH: usize = 100;

pub(super) fn render(document: &Document) -> String {
    let blocks = document.blocks.iter().map(block).filter(|text| !text.is_empty());
    std::iter::once(printable(&document.title) + "\n").chain(blocks).join("\n")
}

fn block(block: &Block) -> String {
    match block {
        Block::Answer(figures) => {
            figures.iter().map(|(figure, words)| wrap("  ", &format!("{figure} {words}"))).collect()
        }
        Block::Heading(text) | Block::Paragraph(text) => wrap("", text),
        Block::Facts(facts) => {
            facts.iter().map(|(label, text)| wrap(&format!("  {label:<12}"), text)).collect()
        }
        Block::Table(rows) => table(rows),
        Block::Findings(findings) if findings.is_empty() => "No findings.\n".to_owned(),
        Block::Findings(findings) => findings.iter().map(finding).join("\n"),
        Block::Sparkline { counts, left, right } => format!("  {left} {} {right}\n", sparkline(counts)),
        Block::Chart(_) | Block::Details(..) => String::new(),
    }
}

fn finding(finding: &Finding) -> String {
    wrap("! ", &format!("{}: {}", finding.code, finding.message))
        + &wrap("  ", &finding.evidence)
        + &wrap("  > ", &finding.advice)
}

/// Wraps `text` after `prefix`, with later lines indented as far.
fn wrap(prefix: &str, text: &str) -> String {
    let indent = width(prefix);
    let mut lines: Vec<String> = Vec::new();
    for word in printable(text).split_whitespace() {
        match lines.last_mut() {
            Some(line) if width(line) + 1 + width(word) <= WIDTH => line.extend([" ", word]),
            Some(_) => lines.push(format!("{:indent$}{word}", "")),
            None => lines.push(format!("{prefix}{word}")),
        }
    }
    lines.into_iter().map(|line| line + "\n").collect()
}

fn width(text: &str) -> usize {
    text.chars().count()
}

fn table(table: &Table) -> String {
    if table.rows.is_empty() {
        return String::new();
    }
    let titles = table.columns.iter().map(|column| column.title().to_owned()).collect_vec();
    let cells = table.rows.iter().map(|row| row.iter().map(|cell| printable(cell)).collect_vec());
    let rows = std::iter::once(titles).chain(cells).collect_vec();
    let widest = |column: usize| rows.iter().map(|row| width(&row[column])).max().unwrap_or(0);
    let widths = (0..table.columns.len()).map(widest).collect_vec();
    let lay_out = |row: &Vec<String>| {
        let mut line = String::new();
        for ((cell, column), &width) in row.iter().zip(&table.columns).zip(&widths) {
            let padding = " ".repeat(width - self::width(cell));
            match column {
                Column::Text(_) => line.extend(["  ", cell, &padding]),
                Column::Number(_) => line.extend(["  ", &padding, cell]),
            }
        }
        line.trim_end().to_owned() + "\n"
    };
    rows.iter().map(lay_out).collect()
}

/// Any count above zero gets a mark, so that a lone slow sample shows.
fn sparkline(counts: &[usize]) -> String {
    const MARKS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let highest = counts.iter().copied().max().unwrap_or(0).max(1);
    counts.iter().map(|count| MARKS[(8 * count).div_ceil(highest)]).collect()
}

//! A document as one self-contained page. All text passes through [`escape`], and the page's policy
//! forbids scripts and requests besides.

use itertools::Itertools;

use super::document::{Block, Column, Document, Table};
use crate::findings::Finding;
use crate::words::printable;

pub(super) fn render(document: &Document) -> String {
    let (title, style) = (escape(&document.title), include_str!("page.css"));
    let body = document.blocks.iter().map(block).join("\n");
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
{style}</style>
<h1>{title}</h1>
{body}
</html>
"#
    )
}

pub(super) fn escape(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn block(block: &Block) -> String {
    match block {
        Block::Answer(figures) => {
            let mut cards = figures
                .iter()
                .map(|(figure, words)| format!("<p><b>{}</b> {}</p>", escape(figure), escape(words)));
            format!(r#"<div class="answer">{}</div>"#, cards.join(""))
        }
        Block::Heading(text) => format!("<h2>{}</h2>", escape(text)),
        Block::Paragraph(text) => format!("<p>{}</p>", escape(text)),
        Block::Facts(facts) => {
            let mut items =
                facts.iter().map(|(label, text)| format!("<dt>{label}</dt><dd>{}</dd>", escape(text)));
            format!("<dl>{}</dl>", items.join("\n"))
        }
        Block::Table(rows) => table(rows),
        Block::Findings(findings) if findings.is_empty() => "<p>No findings.</p>".to_owned(),
        Block::Findings(findings) => findings.iter().map(finding).join("\n"),
        Block::Sparkline { .. } => String::new(),
        Block::Chart(chart) => chart.figure(),
        Block::Details(summary, inner) => {
            format!("<details><summary>{}</summary>{}</details>", escape(summary), self::block(inner))
        }
    }
}

fn finding(finding: &Finding) -> String {
    let [message, evidence, advice] =
        [&finding.message, &finding.evidence, &finding.advice].map(|text| escape(text));
    let code = finding.code;
    format!(
        "<div class=\"finding\"><p><code>{code}</code> <b>{message}</b></p>\
         <p>{evidence}</p><p class=\"advice\">{advice}</p></div>"
    )
}

fn table(table: &Table) -> String {
    let cell = |tag: &str, column: &Column, text: &str| {
        let class = if matches!(column, Column::Number(_)) { r#" class="number""# } else { "" };
        format!("<{tag}{class}>{}</{tag}>", escape(text))
    };
    let above_bars = if table.bars.is_empty() { "" } else { "<th></th>" };
    let titles = table.columns.iter().map(|column| cell("th", column, column.title())).join("");
    let mut rows = table.rows.iter().enumerate().map(|(position, row)| {
        let bar = table.bars.get(position).map_or(String::new(), |(length, colour)| {
            format!(r#"<td class="bar {colour}"><div style="width:{:.1}%"></div></td>"#, 100.0 * length)
        });
        let cells = table.columns.iter().zip(row).map(|(column, text)| cell("td", column, text)).join("");
        format!("<tr>{bar}{cells}</tr>")
    });
    format!("<div class=\"table\"><table><tr>{above_bars}{titles}</tr>\n{}</table></div>", rows.join("\n"))
}

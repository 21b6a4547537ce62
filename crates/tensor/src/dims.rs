//! Shapes as users write them: `1x3x224x224`, and `NAME:1x384,...` for several.

use anyhow::{Result, ensure};
use std::fmt;
use truexec_error::ErrorKind;

/// Shows a shape as the command line spells it: `1x3x224x224`, or `scalar`.
#[derive(Clone, Copy, Debug)]
pub struct Dims<'a>(pub &'a [usize]);

impl fmt::Display for Dims<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.0.iter().map(usize::to_string).collect();
        formatter.pad(&if sizes.is_empty() { "scalar".into() } else { sizes.join("x") })
    }
}

fn unquoted(text: &str) -> &str {
    let text = text.trim();
    let quotes = ["\\'", "\\\"", "'", "\""];
    quotes.iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}

/// Reads what [`Dims`] shows. As in trtexec, no sizes at all are a scalar too.
pub fn parse_dims(text: &str) -> Option<Vec<usize>> {
    match unquoted(text) {
        "" | "scalar" => Some(Vec::new()),
        sizes => sizes.split(['x', 'X', '×']).map(|size| size.trim().parse().ok()).collect(),
    }
}

/// Reads `NAME:DIMS,...`, in the order given. A name may hold colons and commas, and may be quoted.
/// A lone shape needs none, and then has the empty one.
pub fn parse_named_dims(text: &str) -> Result<Vec<(&str, Vec<usize>)>> {
    let (mut shapes, mut start) = (Vec::new(), 0);
    let text = text.trim().trim_end_matches(',');
    for end in text.match_indices(',').map(|(comma, _)| comma).chain([text.len()]) {
        let entry = &text[start..end];
        let (name, sizes) = entry.rsplit_once(':').unwrap_or(("", entry));
        let is_lone = entry == text && !sizes.is_empty();
        if let Some(sizes) = parse_dims(sizes).filter(|_| !name.is_empty() || is_lone) {
            shapes.push((unquoted(name), sizes));
            start = end + 1;
        }
    }
    ensure!(
        start > text.len(),
        ErrorKind::BadOption
            .error(format!("`{}` is not a shape; write it like NAME:1x3x224x224", &text[start..]))
    );
    Ok(shapes)
}

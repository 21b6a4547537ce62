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

/// A tensor, or many that differ only by a number in their names, as the caches of a decoder's layers do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Family<T> {
    /// Its name, or what theirs start with and a `*`.
    pub name: String,
    /// What they have in common, such as a shape.
    pub detail: T,
    /// How many they are.
    pub count: usize,
}

impl<T> fmt::Display for Family<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.count {
            1 => formatter.write_str(&self.name),
            count => write!(formatter, "{} ({count} tensors)", self.name),
        }
    }
}

/// Folds the tensors that are many and alike into one entry each, for a message or a table.
pub fn fold_names<T: PartialEq>(tensors: impl IntoIterator<Item = (impl AsRef<str>, T)>) -> Vec<Family<T>> {
    const MAX_UNFOLDED: usize = 7;
    let tensors =
        tensors.into_iter().map(|(name, detail)| (name.as_ref().to_owned(), detail)).collect::<Vec<_>>();
    let stem = |name: &str| {
        name.find(|letter: char| letter.is_ascii_digit()).map(|end| format!("{}*", &name[..end]))
    };
    let mut sizes = std::collections::HashMap::<_, usize>::new();
    tensors.iter().for_each(|(name, _)| *sizes.entry(stem(name)).or_default() += 1);
    let mut families: Vec<Family<T>> = Vec::new();
    let mut firsts = Vec::new();
    for (name, detail) in tensors {
        let shared = stem(&name).filter(|shared| sizes[&Some(shared.clone())] > MAX_UNFOLDED);
        let is_own = |family: &Family<T>| Some(&family.name) == shared.as_ref() && family.detail == detail;
        match shared.as_ref().and_then(|_| families.iter().position(is_own)) {
            Some(known) => families[known].count += 1,
            None => {
                families.push(Family { name: shared.unwrap_or(name.clone()), detail, count: 1 });
                firsts.push(name);
            }
        }
    }
    let alone = families.iter_mut().zip(firsts).filter(|(family, _)| family.count == 1);
    alone.for_each(|(family, name)| family.name = name);
    families
}

/// The `names`, quoted and [folded](fold_names).
pub fn quoted_names(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let quoted = |family: Family<()>| Family { name: format!("`{}`", family.name), ..family }.to_string();
    fold_names(names.into_iter().map(|name| (name, ())))
        .into_iter()
        .map(quoted)
        .collect::<Vec<_>>()
        .join(", ")
}

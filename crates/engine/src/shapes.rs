//! Reads shapes as users write them, and settles every input's shape from the few that are given.

use crate::BuildOptions;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use truexec_onnx::{Dim, Model, ValueInfo};
use truexec_tensor::Dims;

/// Starts the note that one name was given two sizes, which may be why a build then fails.
pub const CONFLICT: &str = "the dimension";

/// Shapes by the names of inputs, written `a:1x384,b:1x384`.
///
/// A name may hold colons and commas, and may be quoted. A model's only input needs no name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shapes(pub BTreeMap<String, Vec<usize>>);

fn unquoted(text: &str) -> &str {
    let text = text.trim();
    let quotes = ["\\'", "\\\"", "'", "\""];
    quotes.iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}

fn parse_sizes(text: &str) -> Option<Vec<usize>> {
    match unquoted(text) {
        "scalar" => Some(Vec::new()),
        sizes => sizes.split(['x', 'X', '×']).map(|size| size.trim().parse().ok()).collect(),
    }
}

impl FromStr for Shapes {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (mut shapes, mut start) = (BTreeMap::new(), 0);
        let text = text.trim().trim_end_matches(',');
        for end in text.match_indices(',').map(|(comma, _)| comma).chain([text.len()]) {
            let entry = &text[start..end];
            let (name, sizes) = entry.rsplit_once(':').unwrap_or(("", entry));
            let Some(sizes) = parse_sizes(sizes).filter(|_| !name.is_empty() || entry == text) else {
                continue;
            };
            ensure!(shapes.insert(unquoted(name).to_owned(), sizes).is_none(), "`{name}` is given twice");
            start = end + 1;
        }
        ensure!(start > text.len(), "`{}` is not a shape; write it like NAME:1x3x224x224", &text[start..]);
        Ok(Self(shapes))
    }
}

impl<Name: Into<String>, Shape: Into<Vec<usize>>> FromIterator<(Name, Shape)> for Shapes {
    fn from_iter<Pairs: IntoIterator<Item = (Name, Shape)>>(pairs: Pairs) -> Self {
        Self(pairs.into_iter().map(|(name, shape)| (name.into(), shape.into())).collect())
    }
}

impl fmt::Display for Shapes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0.iter().map(|(name, shape)| format!("{name}:{}", Dims(shape))).join(","))
    }
}

impl BuildOptions {
    /// The shape of every input of `model` under these options, with notes on what was assumed.
    pub fn input_shapes(&self, model: &Model) -> Result<(Shapes, Vec<String>)> {
        let inputs = &model.graph.inputs;
        let only_range = self.shapes.0.is_empty() && self.dims.is_empty() && self.inputs.is_empty();
        let range_end = if self.max_shapes.0.is_empty() { &self.min_shapes } else { &self.max_shapes };
        let mut given = named(inputs, if only_range { range_end } else { &self.shapes })?;
        for (name, tensor) in &self.inputs {
            find(inputs, name)?;
            given.0.entry(name.clone()).or_insert_with(|| tensor.shape().to_vec());
        }
        let mut sizes = Sizes::learn(inputs, &given, &self.dims)?;
        let shapes = sizes.complete(inputs, &given, None)?;
        Ok((shapes, sizes.notes))
    }
}

/// All inputs' shapes, from those `given`. What they leave open is as in `usual`.
pub fn complete(inputs: &[ValueInfo], given: &Shapes, usual: &Shapes) -> Result<Shapes> {
    let given = named(inputs, given)?;
    Sizes::learn(inputs, &given, &BTreeMap::new())?.complete(inputs, &given, Some(usual))
}

pub fn find<'a>(inputs: &'a [ValueInfo], name: &str) -> Result<&'a ValueInfo> {
    let names = || inputs.iter().map(|input| format!("`{}`", input.name)).join(", ");
    match inputs {
        [only] if name.is_empty() => Ok(only),
        [] => bail!("the model has no inputs"),
        _ if name.is_empty() => {
            bail!("a shape needs its input's name, as in NAME:1x384; the inputs are {}", names())
        }
        _ => (inputs.iter().find(|input| input.name == name))
            .with_context(|| format!("the model has no input `{name}`; its inputs are {}", names())),
    }
}

fn named(inputs: &[ValueInfo], shapes: &Shapes) -> Result<Shapes> {
    shapes.0.iter().map(|(name, shape)| Ok((&find(inputs, name)?.name, shape.clone()))).collect()
}

/// The axis that is named as a batch, or else the first if its size is free.
fn free_batch_axis(input: &ValueInfo) -> Option<usize> {
    let first = input.shape.as_ref()?.first()?;
    input.batch_axis().or(first.size().is_none().then_some(0))
}

/// How many samples inputs of these shapes hold.
pub fn batch(inputs: &[ValueInfo], shapes: &Shapes) -> usize {
    let shaped = || inputs.iter().filter_map(|input| Some((input, shapes.0.get(&input.name)?)));
    let named = shaped().find_map(|(input, shape)| shape.get(input.batch_axis()?));
    // A vector is more often one sample than many, and a fixed input beside a free one is shared by all.
    let matrices = shaped().filter(|(_, shape)| shape.len() > 1);
    let first =
        matrices.min_by_key(|(input, _)| free_batch_axis(input).is_none()).map(|(_, shape)| &shape[0]);
    named.or(first).copied().unwrap_or(1)
}

/// What is known of a model's free sizes.
struct Sizes {
    /// `None` for a name that was given several sizes.
    by_name: BTreeMap<String, Option<usize>>,
    batch: Option<usize>,
    notes: Vec<String>,
}

impl Sizes {
    fn learn(inputs: &[ValueInfo], given: &Shapes, dims: &BTreeMap<String, usize>) -> Result<Self> {
        let by_name = dims.iter().map(|(name, &size)| (name.clone(), Some(size))).collect();
        let mut sizes = Self { by_name, batch: dims.get("batch").copied(), notes: Vec::new() };
        check_dims(inputs, dims)?;
        for input in inputs {
            let (Some(shape), Some(declared)) = (given.0.get(&input.name), &input.shape) else { continue };
            check_declared(&input.name, declared, shape)?;
            if let Some(axis) = free_batch_axis(input) {
                sizes.batch.get_or_insert(shape[axis]);
            }
            for (dim, &size) in declared.iter().zip(shape) {
                let Dim::Named(name) = dim else { continue };
                let known = sizes.by_name.entry(name.clone()).or_insert(Some(size));
                if let Some(other) = known.filter(|&other| other != size) {
                    let conflict = format!("`{name}` is {size} in `{}`, and {other} elsewhere", input.name);
                    ensure!(!dims.contains_key(name), "{conflict}; give it one size");
                    // Exporters do use one name for unrelated sizes, so the model's nodes decide.
                    sizes.notes.push(format!("{CONFLICT} {conflict}"));
                    *known = None;
                }
            }
        }
        Ok(sizes)
    }

    /// The size of a name, or of a sum such as `past + 1`.
    fn evaluate(&self, expression: &str) -> Option<usize> {
        let term = |name: &str| self.by_name.get(name).copied().flatten().or(name.parse().ok());
        term(expression).or_else(|| {
            expression.split('+').try_fold(0usize, |sum, name| sum.checked_add(term(name.trim())?))
        })
    }

    fn complete(&mut self, inputs: &[ValueInfo], given: &Shapes, usual: Option<&Shapes>) -> Result<Shapes> {
        let (mut shapes, mut open, mut spelled, mut assumed) = (given.clone(), Vec::new(), Vec::new(), false);
        for input in inputs.iter().filter(|input| !given.0.contains_key(&input.name)) {
            let usual = usual.and_then(|usual| usual.0.get(&input.name));
            let mut size = |(axis, dim): (usize, &Dim)| match dim {
                Dim::Named(name) if self.evaluate(name).is_some() => self.evaluate(name),
                Dim::Fixed(size) => Some(*size),
                _ if Some(axis) != free_batch_axis(input) => usual.map(|usual| usual[axis]),
                _ => self.batch.or(usual.map(|usual| usual[axis])).or_else(|| {
                    assumed = true;
                    Some(1)
                }),
            };
            let sizes = input.shape.as_ref().map(|dims| dims.iter().enumerate().map(&mut size).collect_vec());
            let shape = sizes.as_ref().map_or(usual.cloned(), |sizes| sizes.iter().copied().collect());
            if let Some(shape) = shape {
                shapes.0.insert(input.name.clone(), shape);
                continue;
            }
            let pairs = sizes.iter().flatten().zip(input.shape.iter().flatten());
            open.extend(pairs.clone().filter(|(size, _)| size.is_none()).map(|(_, dim)| dim.clone()));
            open.extend(input.shape.is_none().then_some(Dim::Unknown));
            let shown = pairs.map(|(size, _)| size.map_or("N".into(), |size| size.to_string())).join("x");
            spelled.push(format!("{}:{}", input.name, if shown.is_empty() { "NxN" } else { &shown }));
        }
        if !open.is_empty() {
            let by_name = open
                .iter()
                .unique()
                .map(|dim| format!("--dim '{dim}=N'"))
                .join(" ")
                .replace('\'', if open.iter().all(is_plain) { "" } else { "'" });
            let by_name =
                if open.contains(&Dim::Unknown) { String::new() } else { format!("{by_name}, or ") };
            bail!("the model leaves sizes open; give them with {by_name}--shapes {}", spelled.join(","));
        }
        if assumed {
            self.notes.push("the batch size is free, and was taken to be 1; --dim batch=N sets it".into());
        }
        Ok(shapes)
    }
}

/// Whether a shell takes the name as it is.
fn is_plain(dim: &Dim) -> bool {
    dim.to_string().chars().all(|letter| letter.is_alphanumeric() || "_.".contains(letter))
}

/// `batch` also stands for a free batch axis of another name.
fn check_dims(inputs: &[ValueInfo], dims: &BTreeMap<String, usize>) -> Result<()> {
    let declared = || inputs.iter().filter_map(|input| input.shape.as_ref());
    let names = declared()
        .flatten()
        .filter(|dim| matches!(dim, Dim::Named(_)))
        .map(Dim::to_string)
        .unique()
        .collect_vec();
    let has_free_batch = inputs.iter().any(|input| free_batch_axis(input).is_some());
    for (name, &size) in dims {
        let is_used =
            names.iter().any(|used| used == name || used.split('+').any(|term| term.trim() == name));
        let is_fixed_so = || declared().all(|dims| dims.first().is_none_or(|dim| dim.size() == Some(size)));
        match name.as_str() {
            _ if is_used => {}
            "batch" if has_free_batch || is_fixed_so() => {}
            "batch" => bail!(
                "the model's batch size is fixed; change it with `truexec rebatch MODEL -o OUT --batch {size}`"
            ),
            _ if names.is_empty() => {
                bail!("the model has no dimension `{name}`, nor any other with a name; use --shapes")
            }
            _ => bail!("the model has no dimension `{name}`; it has {}", names.join(", ")),
        }
    }
    Ok(())
}

fn check_declared(name: &str, declared: &[Dim], shape: &[usize]) -> Result<()> {
    let fits = |shape: &[usize], from: usize| {
        let agrees = |(dim, &size): (&Dim, &usize)| dim.size().is_none_or(|fixed| fixed == size);
        declared.len() == shape.len() && declared.iter().zip(shape).skip(from).all(agrees)
    };
    let remedy = match *shape {
        _ if fits(shape, 0) => return Ok(()),
        [batch, ..] if fits(shape, 1) => {
            format!("; change the model's batch size with `truexec rebatch MODEL -o OUT --batch {batch}`")
        }
        [batch, height, width, channels] if fits(&[batch, channels, height, width], 1) => {
            "; the model wants the channels before the height and width".into()
        }
        _ if fits(&[&[1], shape].concat(), 0) => "; add a batch axis in front".into(),
        _ => String::new(),
    };
    let declared = if declared.is_empty() { "a scalar".into() } else { declared.iter().join(" x ") };
    bail!("the input `{name}` is {declared} in the model, so it cannot be {}{remedy}", Dims(shape))
}

#[cfg(test)]
mod tests {
    use super::*;
    use truexec_onnx::Graph;
    use truexec_tensor::DType;

    #[test]
    fn shapes_are_read_as_people_write_them() -> Result<()> {
        for (text, read) in [
            ("input:0:1x3x8x8", "input:0:1x3x8x8"),
            ("'onnx::Conv_1':2X3, \\'0\\':scalar,", "0:scalar,onnx::Conv_1:2x3"),
            ("a,b:4,c/d.e:0x1", "a,b:4,c/d.e:0x1"),
            ("1x3", ":1x3"),
        ] {
            assert_eq!(text.parse::<Shapes>()?.to_string(), read);
        }
        for text in ["", "a", "a:[1,3]", "a:1,3", "a:-1x3", "a:1,a:2", "a:99999999999999999999"] {
            assert!(text.parse::<Shapes>().is_err(), "{text}");
        }
        Ok(())
    }

    #[test]
    fn a_few_sizes_settle_the_rest() {
        let graph = Graph::default()
            .with_input(ValueInfo::new("a", DType::F32, ["B", "S"]))
            .with_input(ValueInfo::new("b", DType::F32, [Dim::Unknown, "S + 1".into(), 3.into()]));
        let settle = |shapes: &str, dims: &[(&str, usize)]| {
            let dims = dims.iter().map(|&(name, size)| (name.to_owned(), size)).collect();
            let options =
                BuildOptions { shapes: shapes.parse().unwrap_or_default(), dims, ..Default::default() };
            let settled = options.input_shapes(&Model::new(graph.clone(), 17));
            settled.map_or_else(|error| error.to_string(), |(shapes, _)| shapes.to_string())
        };
        assert_eq!(settle("a:4x16", &[]), "a:4x16,b:4x17x3");
        assert_eq!(settle("", &[("S", 5)]), "a:1x5,b:1x6x3");
        assert_eq!(settle("", &[("S", 5), ("batch", 2)]), "a:2x5,b:2x6x3");
        assert!(settle("", &[]).ends_with("--shapes a:1xN,b:1xNx3"));
        assert!(settle("a:4x16", &[("S", 5)]).contains("`S` is 16 in `a`, and 5 elsewhere"));
        assert!(settle("b:1x2x4", &[]).contains("cannot be 1x2x4"));
        assert!(settle("c:1", &[]).contains("its inputs are `a`, `b`"));
        assert!(settle("", &[("T", 1)]).contains("it has B, S"));
    }
}

//! Reads shapes as users write them, and settles every input's shape from the few that are given.

use crate::BuildOptions;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use truexec_error::{ErrorKind, Mention, Message, Opt, OrKind, Tool};
use truexec_import::{InputAxis, matches_pattern};
use truexec_onnx::{Dim, Model, ValueInfo};
use truexec_tensor::{Dims, parse_named_dims};

/// Shapes by the names of inputs, written `a:1x384,b:1x384`.
///
/// A name may hold colons and commas, and may be quoted. A model's only input needs no name. In the options of a
/// build, `*` in a name stands for any text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shapes(pub BTreeMap<String, Vec<usize>>);

impl Shapes {
    /// These under the names of the inputs. A name of its own comes before a wildcard, and a longer one before a shorter.
    #[doc(hidden)]
    pub fn named(&self, inputs: &[ValueInfo]) -> Result<Self> {
        let is_pattern = |name: &str| name.contains('*') && inputs.iter().all(|input| input.name != name);
        let mut named = Self::default();
        for (name, shape) in self.0.iter().sorted_by_key(|(name, _)| (!is_pattern(name), name.len())) {
            let mut matched = inputs
                .iter()
                .filter(|input| is_pattern(name) && matches_pattern(name, &input.name))
                .collect_vec();
            if matched.is_empty() {
                matched.push(find(inputs, name)?);
            }
            named.0.extend(matched.into_iter().map(|input| (input.name.clone(), shape.clone())));
        }
        Ok(named)
    }

    /// Whether both have the same inputs and ranks, and no size of `inner` is greater.
    #[doc(hidden)]
    pub fn holds(&self, inner: &Self) -> bool {
        let holds = |(outer, inner): (&Vec<usize>, &Vec<usize>)| {
            outer.len() == inner.len() && outer.iter().zip(inner).all(|(outer, inner)| outer >= inner)
        };
        self.0.keys().eq(inner.0.keys()) && self.0.values().zip(inner.0.values()).all(holds)
    }

    /// Those of all inputs together.
    #[doc(hidden)]
    pub fn elements(&self) -> usize {
        self.0.values().map(|shape| shape.iter().product::<usize>()).sum()
    }
}

impl FromStr for Shapes {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut shapes = BTreeMap::new();
        for (name, sizes) in parse_named_dims(text)? {
            ensure!(
                shapes.insert(name.into(), sizes).is_none(),
                ErrorKind::BadOption.error(format!("`{name}` is given twice"))
            );
        }
        Ok(Self(shapes))
    }
}

impl<Name: Into<String>, Shape: Into<Vec<usize>>> FromIterator<(Name, Shape)> for Shapes {
    fn from_iter<Pairs: IntoIterator<Item = (Name, Shape)>>(pairs: Pairs) -> Self {
        Self(pairs.into_iter().map(|(name, shape)| (name.into(), shape.into())).collect())
    }
}

impl fmt::Display for Shapes {
    /// As it is parsed. The alternate form is for messages, and folds the shapes of a decoder's caches into one.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if formatter.alternate() {
            let families = truexec_tensor::fold_names(&self.0).into_iter();
            return formatter
                .pad(&families.map(|family| format!("{}:{}", family.name, Dims(family.detail))).join(","));
        }
        formatter.pad(&self.0.iter().map(|(name, shape)| format!("{name}:{}", Dims(shape))).join(","))
    }
}

/// The shape of every input, and what was unusual in settling them.
pub struct Settled {
    /// One for each input.
    pub shapes: Shapes,
    /// Names that were given two sizes, which may be why a build then fails.
    pub conflicts: Vec<Message>,
    /// The size that was assumed, if one was.
    pub assumption: Option<Message>,
}

impl Settled {
    /// What the user should be told.
    pub fn notes(&self) -> impl Iterator<Item = &Message> {
        self.conflicts.iter().chain(&self.assumption)
    }
}

impl BuildOptions {
    /// The shape of every input of `model` under these options, with notes on what was assumed.
    pub fn input_shapes(&self, model: &Model) -> Result<(Shapes, Vec<String>)> {
        let settled = self.settle_shapes(model)?;
        Ok((settled.shapes.clone(), settled.notes().map(Message::to_string).collect()))
    }

    /// [`BuildOptions::input_shapes`], with notes that a front end can spell.
    #[doc(hidden)]
    pub fn settle_shapes(&self, model: &Model) -> Result<Settled> {
        self.settle(model).or_kind(ErrorKind::BadOption)
    }

    fn settle(&self, model: &Model) -> Result<Settled> {
        let inputs = &model.graph.inputs;
        let only_range = self.shapes.0.is_empty() && self.dims.is_empty() && self.inputs.is_empty();
        if only_range
            && self.max_shapes.0.is_empty()
            && self.min_shapes.0.is_empty()
            && let Some(shapes) = crate::state::one_step(&model.graph)
        {
            let note =
                Message::new("no sizes were given, so the decoder takes one token after one that is cached");
            let assumption = Some(note.remedy("give others with {}; generating needs none", [Opt::Shapes]));
            return Ok(Settled { shapes, conflicts: Vec::new(), assumption });
        }
        let range_end = if self.max_shapes.0.is_empty() { &self.min_shapes } else { &self.max_shapes };
        let mut given = (if only_range { range_end } else { &self.shapes }).named(inputs)?;
        for (name, tensor) in &self.inputs {
            find(inputs, name)?;
            given.0.entry(name.clone()).or_insert_with(|| tensor.shape().to_vec());
        }
        Sizes::learn(inputs, &given, &self.dims)?.complete(inputs, &given, None)
    }
}

/// All inputs' shapes, from those `given`. What they leave open is as in `opt`.
pub fn complete(inputs: &[ValueInfo], given: &Shapes, opt: &Shapes) -> Result<Shapes> {
    let given = given.named(inputs)?;
    Ok(Sizes::learn(inputs, &given, &BTreeMap::new())?.complete(inputs, &given, Some(opt))?.shapes)
}

pub fn find<'a>(inputs: &'a [ValueInfo], name: &str) -> Result<&'a ValueInfo> {
    let names = || truexec_tensor::quoted_names(inputs.iter().map(|input| &input.name));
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

/// The axis that is named as a batch, or else the first if its size is free.
fn free_batch_axis(input: &ValueInfo) -> Option<usize> {
    let first = input.shape.as_ref()?.first()?;
    input.batch_axis().or(first.size().is_none().then_some(0))
}

/// The axis that counts the samples in inputs of these shapes.
pub fn batch_axis(inputs: &[ValueInfo], shapes: &Shapes) -> Option<InputAxis> {
    let shaped = || inputs.iter().filter_map(|input| Some((input, shapes.0.get(&input.name)?)));
    let named = shaped()
        .find_map(|(input, shape)| Some((input, input.batch_axis().filter(|&axis| axis < shape.len())?)));
    // A vector is more often one sample than many, and a fixed input beside a free one is shared by all.
    let matrices = shaped().filter(|(_, shape)| shape.len() > 1);
    let first =
        matrices.min_by_key(|(input, _)| free_batch_axis(input).is_none()).map(|(input, _)| (input, 0));
    named.or(first).map(|(input, axis)| InputAxis { input: input.name.clone(), axis, excess: 0 })
}

/// How many samples inputs of these shapes hold.
pub fn batch(inputs: &[ValueInfo], shapes: &Shapes) -> usize {
    batch_axis(inputs, shapes).map_or(1, |at| shapes.0[&at.input][at.axis])
}

/// What is known of a model's free sizes.
struct Sizes {
    /// `None` for a name that was given several sizes.
    by_name: BTreeMap<String, Option<usize>>,
    batch: Option<usize>,
    conflicts: Vec<Message>,
}

impl Sizes {
    fn learn(inputs: &[ValueInfo], given: &Shapes, dims: &BTreeMap<String, usize>) -> Result<Self> {
        let by_name = dims.iter().map(|(name, &size)| (name.clone(), Some(size))).collect();
        let mut sizes = Self { by_name, batch: dims.get("batch").copied(), conflicts: Vec::new() };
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
                    sizes.conflicts.push(format!("the dimension {conflict}").into());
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

    fn complete(self, inputs: &[ValueInfo], given: &Shapes, opt: Option<&Shapes>) -> Result<Settled> {
        let (mut shapes, mut open, mut spelled, mut assumed) = (given.clone(), Vec::new(), Vec::new(), false);
        for input in inputs.iter().filter(|input| !given.0.contains_key(&input.name)) {
            let opt = opt.and_then(|opt| opt.0.get(&input.name));
            let mut size = |(axis, dim): (usize, &Dim)| match dim {
                Dim::Named(name) if self.evaluate(name).is_some() => self.evaluate(name),
                Dim::Fixed(size) => Some(*size),
                _ if Some(axis) != free_batch_axis(input) => opt.map(|opt| opt[axis]),
                _ => self.batch.or(opt.map(|opt| opt[axis])).or_else(|| {
                    assumed = true;
                    Some(1)
                }),
            };
            let sizes = input.shape.as_ref().map(|dims| dims.iter().enumerate().map(&mut size).collect_vec());
            let shape = sizes.as_ref().map_or(opt.cloned(), |sizes| sizes.iter().copied().collect());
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
            let by_name = Opt::Dims.set_to(open.iter().unique().map(|dim| format!("{dim}=N")).join(","));
            let by_name = (!open.contains(&Dim::Unknown)).then_some(by_name);
            let choices =
                Mention::AnyOf(by_name.into_iter().chain([Opt::Shapes.set_to(spelled.join(","))]).collect());
            bail!(
                ErrorKind::BadOption
                    .error("the model leaves sizes open")
                    .remedy("give them with {}", [choices])
            );
        }
        let assumption = assumed.then(|| {
            Message::new("the batch size is free, and was taken to be 1")
                .remedy("{} sets it", [Opt::Dims.set_to("batch=N")])
        });
        Ok(Settled { shapes, conflicts: self.conflicts, assumption })
    }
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
                ErrorKind::BadOption
                    .error("the model's batch size is fixed")
                    .remedy("change it with {}", [Tool::Rebatch { batch: size }])
            ),
            _ if names.is_empty() => {
                let unnamed = format!("the model has no dimension `{name}`, nor any other with a name");
                bail!(ErrorKind::BadOption.error(unnamed).remedy("use {}", [Opt::Shapes]))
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
    if fits(shape, 0) {
        return Ok(());
    }
    let shown = if declared.is_empty() { "a scalar".into() } else { declared.iter().join(" x ") };
    let cause = format!("the input `{name}` is {shown} in the model, so it cannot be {}", Dims(shape));
    let refusal = |hint: &str| ErrorKind::BadInput.error(format!("{cause}{hint}"));
    bail!(match *shape {
        [batch, ..] if fits(shape, 1) =>
            refusal("").remedy("change the model's batch size with {}", [Tool::Rebatch { batch }]),
        [batch, height, width, channels] if fits(&[batch, channels, height, width], 1) =>
            refusal("; the model wants the channels before the height and width"),
        _ if fits(&[&[1], shape].concat(), 0) => refusal("; add a batch axis in front"),
        _ => refusal(""),
    })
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
        assert!(settle("", &[]).ends_with("the option shapes = a:1xN,b:1xNx3"));
        assert!(settle("a:4x16", &[("S", 5)]).contains("`S` is 16 in `a`, and 5 elsewhere"));
        assert!(settle("b:1x2x4", &[]).contains("cannot be 1x2x4"));
        assert_eq!(settle("*:2x5,b:2x6x3", &[]), "a:2x5,b:2x6x3");
        assert!(settle("c*:1", &[]).contains("no input `c*`"));
        assert!(settle("c:1", &[]).contains("its inputs are `a`, `b`"));
        assert!(settle("", &[("T", 1)]).contains("it has B, S"));
    }
}

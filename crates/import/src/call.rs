//! What an operator's function sees of its node. Whatever it does not read is an error, so that
//! no attribute or input is ever ignored by accident.

use crate::expr::Expr;
use crate::known::Deferred;
use crate::limits::{MAX_FOLDED_ELEMENTS, MAX_SIZE};
use crate::live::Size;
use crate::session::{Item, Scope, Session};
use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;
use truexec_onnx::{Attribute, Graph, NarrowType, Node, dtype_from_code, type_code_name};
use truexec_tensor::{DType, Dims, Scalar, Tensor};

/// The attributes and inputs that have been read.
#[derive(Default)]
pub struct Usage {
    attributes: RefCell<BTreeSet<&'static str>>,
    inputs: RefCell<BTreeSet<usize>>,
}

/// One use of an operator. An attribute of the wrong kind reads as absent, and fails the node.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub session: &'a Session<'a>,
    pub node: &'a Node,
    pub label: &'a Arc<str>,
    pub scope: &'a Scope<'a>,
    pub inputs: &'a [Item],
    pub usage: &'a Usage,
    /// Whether 16-bit float inputs are seen as `F32`.
    pub widens: bool,
}

/// Inputs and outputs.
impl<'a> Call<'a> {
    /// The version of the standard operator set.
    pub fn opset(self) -> i64 {
        self.scope.opsets.get("").copied().unwrap_or(crate::ops::NEWEST_OPSET)
    }

    pub fn item(self, position: usize) -> Item {
        self.usage.inputs.borrow_mut().insert(position);
        self.inputs.get(position).cloned().unwrap_or(Item::Absent)
    }

    pub fn items_from(self, first: usize) -> Vec<Item> {
        (first..self.inputs.len()).map(|position| self.item(position)).collect()
    }

    pub fn tensor_of(self, item: &Item) -> Result<Expr<'a>> {
        ensure!(!matches!(item, Item::Later { .. }), Deferred);
        self.session
            .expr(item)
            .with_context(|| format!("a tensor of numbers is needed, but it is {}", item.kind()))
    }

    pub fn input(self, position: usize) -> Result<Expr<'a>> {
        let input = self.tensor_of(&self.item(position)).with_context(|| format!("input {position}"))?;
        Ok(if self.widens { input.widened() } else { input })
    }

    pub fn optional(self, position: usize) -> Result<Option<Expr<'a>>> {
        if let Item::Absent = self.item(position) { Ok(None) } else { self.input(position).map(Some) }
    }

    /// The first `N` inputs.
    pub fn inputs<const N: usize>(self) -> Result<[Expr<'a>; N]> {
        let inputs: Vec<_> = (0..N).map(|position| self.input(position)).try_collect()?;
        Ok(std::array::from_fn(|position| inputs[position]))
    }

    /// All inputs, of which there is at least one.
    pub fn all_inputs(self) -> Result<Vec<Expr<'a>>> {
        (0..self.inputs.len().max(1)).map(|position| self.input(position)).collect()
    }

    /// The model's type of an input that is held in a wider one.
    pub fn narrow_type(self, position: usize) -> Option<NarrowType> {
        if let Item::Narrow(_, narrow) = self.item(position) { Some(narrow) } else { None }
    }

    /// Whether the node names its output at `position`.
    pub fn wants(self, position: usize) -> bool {
        self.node.outputs.get(position).is_some_and(|name| !name.is_empty())
    }

    /// The outputs of one of the node's subgraphs.
    pub fn run(self, graph: &Graph, inputs: Vec<Item>) -> Result<Vec<Item>> {
        self.session.run_graph(graph, inputs, self.label, self.scope)
    }

    pub fn note(self, note: impl Into<String>) {
        self.session.notes.borrow_mut().push(note.into());
    }

    pub fn check_all_was_read(self) -> Result<()> {
        let (attributes, inputs) = (self.usage.attributes.borrow(), self.usage.inputs.borrow());
        let unread =
            self.node.attributes.keys().filter(|name| !attributes.contains(name.as_str())).join("`, `");
        ensure!(unread.is_empty(), "the attribute `{unread}` is not supported");
        match (0..self.inputs.len())
            .find(|&k| !inputs.contains(&k) && !matches!(self.inputs[k], Item::Absent))
        {
            Some(position) => bail!("input {position} (`{}`) is not supported", self.node.inputs[position]),
            None => Ok(()),
        }
    }
}

/// Attributes.
impl<'a> Call<'a> {
    pub fn attribute(self, name: &'static str) -> Option<&'a Attribute> {
        self.usage.attributes.borrow_mut().insert(name);
        self.node.attributes.get(name)
    }

    /// Accepts attributes that do not change the result.
    pub fn ignore(self, names: &[&'static str]) {
        self.usage.attributes.borrow_mut().extend(names);
    }

    fn typed<T>(self, name: &'static str, kind: &str, read: fn(&'a Attribute) -> Option<T>) -> Option<T> {
        let value = read(self.attribute(name)?);
        if value.is_none() {
            self.session.fail(anyhow!("the attribute `{name}` must be {kind}"));
        }
        value
    }

    pub fn int(self, name: &'static str) -> Option<i64> {
        self.typed(
            name,
            "an integer",
            |value| if let Attribute::Int(value) = value { Some(*value) } else { None },
        )
    }

    pub fn flag(self, name: &'static str, default: bool) -> bool {
        self.int(name).map_or(default, |value| value != 0)
    }

    /// An attribute that counts something, and is at least one.
    pub fn count(self, name: &'static str, default: Option<usize>) -> Result<usize> {
        let Some(value) = self.int(name) else { return default.with_context(|| missing(name)) };
        ensure!(value > 0, "the attribute `{name}` must be positive, but it is {value}");
        size(value)
    }

    pub fn float(self, name: &'static str) -> Option<f64> {
        self.typed(name, "a number", |value| match value {
            Attribute::Float(value) => Some(f64::from(*value)),
            Attribute::Int(value) => Some(*value as f64),
            _ => None,
        })
    }

    pub fn text(self, name: &'static str) -> Option<&'a str> {
        self.typed(
            name,
            "text",
            |value| if let Attribute::String(value) = value { Some(&**value) } else { None },
        )
    }

    /// A text attribute that is one of `choices`. The first is the default.
    pub fn choice(self, name: &'static str, choices: &[&'static str]) -> Result<&'static str> {
        let given = self.text(name).filter(|text| !text.is_empty()).unwrap_or(choices[0]);
        let found = choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(given));
        found.with_context(|| format!("{name} `{given}` is not supported; these are: {}", choices.join(", ")))
    }

    pub fn ints(self, name: &'static str) -> Option<Vec<i64>> {
        self.typed(name, "a list of integers", |value| {
            if let Attribute::Ints(values) = value { Some(values.clone()) } else { None }
        })
    }

    pub fn floats(self, name: &'static str) -> Option<Vec<f64>> {
        self.typed(name, "a list of numbers", |value| match value {
            Attribute::Floats(values) => Some(values.iter().copied().map(f64::from).collect()),
            _ => None,
        })
    }

    pub fn texts(self, name: &'static str) -> Option<&'a [String]> {
        self.typed(name, "a list of texts", |value| {
            if let Attribute::Strings(values) = value { Some(&values[..]) } else { None }
        })
    }

    pub fn graph(self, name: &'static str) -> Result<&'a Graph> {
        if let Some(Attribute::Graph(graph)) = self.attribute(name) {
            Ok(graph)
        } else {
            bail!(missing(name))
        }
    }

    /// An attribute that names an element type. Zero means that none is named.
    pub fn dtype(self, name: &'static str) -> Result<Option<DType>> {
        let known = |code| {
            dtype_from_code(code)
                .with_context(|| format!("the type {} is not supported", type_code_name(code)))
        };
        self.int(name).filter(|&code| code != 0).map(known).transpose()
    }

    /// The attribute `axis`, as an axis of a tensor of `rank`.
    pub fn axis(self, default: i64, rank: usize) -> Result<usize> {
        axis(self.int("axis").unwrap_or(default), rank)
    }

    /// A list that older opsets give as the attribute `name`, and newer ones as an input.
    pub fn ints_or_input(self, name: &'static str, position: usize) -> Result<Option<Vec<i64>>> {
        Ok(self.optional(position)?.map(Expr::ints).transpose()?.or(self.ints(name)))
    }

    /// Like [`Call::ints_or_input`], for a list whose elements may be live.
    pub fn sizes_or_input(self, name: &'static str, position: usize) -> Result<Option<Vec<Size<'a>>>> {
        let stated = self.ints(name).map(|ints| ints.into_iter().map(Size::Fixed).collect());
        Ok(self.optional(position)?.map(Expr::to_sizes).transpose()?.or(stated))
    }
}

/// Constants.
impl<'a> Call<'a> {
    pub fn constant(self, tensor: Tensor) -> Expr<'a> {
        Expr::new(self.session, self.session.builder.borrow_mut().constant(tensor))
    }

    pub fn scalar(self, dtype: DType, value: impl Into<Scalar>) -> Expr<'a> {
        self.constant(Tensor::scalar(dtype, value))
    }

    pub fn full(
        self,
        dtype: DType,
        shape: &[impl Into<Size<'a>> + Copy],
        value: impl Into<Scalar>,
    ) -> Result<Expr<'a>> {
        self.scalar(dtype, value).broadcast(shape)
    }

    /// A constant with `element(i)` at each row-major position `i`.
    pub fn table<T: Into<Scalar>>(
        self,
        dtype: DType,
        shape: &[usize],
        element: impl Fn(usize) -> T,
    ) -> Result<Expr<'a>> {
        check_foldable(shape)?;
        Ok(self.constant(Tensor::from_fn(dtype, shape, |position| element(position).into())))
    }

    /// An `I64` tensor of `shape` whose elements are their own coordinates on `axis`.
    pub fn positions(self, shape: &[impl Into<Size<'a>> + Copy], axis: usize) -> Result<Expr<'a>> {
        self.iota(shape[axis])?.view(shape, |at| vec![at[axis].clone()])
    }

    /// `0..count` as `I64`.
    pub fn iota(self, count: impl Into<Size<'a>>) -> Result<Expr<'a>> {
        Expr::iota(self.session, count)
    }
}

impl Item {
    pub fn kind(&self) -> String {
        match self {
            Self::Tensor(_) | Self::Live(..) | Self::Narrow(..) | Self::Later { .. } => "a tensor".into(),
            Self::Sequence(_) => "a sequence".into(),
            Self::Absent => "absent".into(),
            Self::Foreign(code) => format!("of type {}", type_code_name(*code)),
        }
    }
}

pub fn missing(name: &str) -> String {
    format!("`{name}` is missing")
}

/// Resolves an axis that may count from the end.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    ensure!(
        (-(rank as i64)..rank as i64).contains(&axis),
        "there is no axis {axis} in a tensor of rank {rank}"
    );
    Ok(axis.rem_euclid(rank as i64) as usize)
}

/// Resolves distinct axes.
pub fn axes(given: &[i64], rank: usize) -> Result<Vec<usize>> {
    let axes: Vec<_> = given.iter().map(|&one| axis(one, rank)).try_collect()?;
    ensure!(axes.iter().all_unique(), "the axes {given:?} repeat");
    Ok(axes)
}

pub fn size(value: i64) -> Result<usize> {
    ensure!((0..=MAX_SIZE as i64).contains(&value), "{value} is not a size from 0 to {MAX_SIZE}");
    Ok(value as usize)
}

pub fn sizes(values: &[i64]) -> Result<Vec<usize>> {
    values.iter().copied().map(size).collect()
}

/// The number of elements in `shape`, if a table of that many may be made.
pub fn check_foldable(shape: &[usize]) -> Result<usize> {
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
    ensure!(
        count.is_some_and(|count| count <= MAX_FOLDED_ELEMENTS),
        "it needs a table of {}, and the limit is {MAX_FOLDED_ELEMENTS} elements",
        Dims(shape)
    );
    Ok(shape.iter().product())
}

//! Follows an element of a tensor back through the graph, and writes down its [`Term`].
//!
//! Coordinates are index expressions, so one pass serves all elements. A read of an input lies wholly in
//! the data or wholly in the padding; where it does not, the loop that it is in is split at the edge.

use super::Filler;
use super::table::{Table, index_of, renumbered_index, vars_of, volume};
use super::term::{Kind, MAX_FOLDED_POINTS, Piece, Term, Terms};
use itertools::{Itertools, izip};
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use truexec_import::is_mask;
use truexec_ir::{
    Atom, Blocks, Constant, Graph, Index, Node, Op, ReduceOp, ScalarOp, Value, Var, WindowAxis,
};
use truexec_tensor::{DType, Tensor};

/// Up to this many elements, a constant that may have been worked out from a size is compared by its values.
const MAX_COMPARED_ELEMENTS: usize = 1 << 16;
/// An axis that passes between data and padding more often than this is given up.
const MAX_PIECES: usize = 8;
/// A graph that reads its tensors in more ways than this, on average, is given up.
const MAX_READS_PER_NODE: usize = 256;

/// Why there is no term.
#[derive(Clone, Copy)]
enum Stop {
    /// The first `length` values of the variable `id` lie on one side of the padding's edge, and the next does not.
    Split {
        id: usize,
        length: usize,
    },
    GivenUp,
}

type Traced<T = Term> = Result<T, Stop>;

/// What the two graphs of a proof share.
pub struct Shared {
    pub terms: Terms,
    /// For each axis of each input, the positions that are not padding.
    pub data: Vec<Vec<Range<usize>>>,
    pub filler: Filler,
    /// If the padding's elements are told from the data's, so that a term shows whether it holds any.
    pub marks: Option<Marks>,
    /// The distinct large constants.
    pub stored: Vec<Constant>,
}

/// Values that may hold anything at the padding, as the inputs do. Their second axis is the sequence.
pub struct Marks {
    pub values: HashSet<Value>,
    /// The positions that are not padding.
    pub kept: Range<usize>,
}

pub struct Tracer<'a> {
    graph: &'a Graph,
    shared: &'a mut Shared,
    /// By coordinates whose variables are numbered from zero.
    known: HashMap<(Value, Vec<Index>), Traced>,
    /// Above all of those numbers, so that a loop's variable comes after those of the loops around it.
    next_id: usize,
}

/// The positions `span` of an axis come from `source`, where they lie `shift` further back.
struct Part {
    span: Range<i64>,
    source: Value,
    shift: i64,
}

/// What a read gives outside its tensor, and on which axes it may get there.
struct Border {
    fill: Term,
    axes: Vec<usize>,
}

impl<'a> Tracer<'a> {
    pub fn new(graph: &'a Graph, shared: &'a mut Shared) -> Self {
        Self { graph, shared, known: HashMap::new(), next_id: 1 << 16 }
    }

    /// The term for the elements of `value` that lie within `shape`.
    pub fn corner(&mut self, value: Value, shape: &[usize]) -> Option<Term> {
        let Node { shape: whole, dtype, .. } = &self.graph[value];
        (whole.len() == shape.len() && izip!(whole, shape).all(|(whole, part)| whole >= part))
            .then_some(())?;
        if shape.contains(&0) {
            return Some(self.shared.terms.number(*dtype, 0));
        }
        self.read(value, &Index::axes(shape)).ok()
    }

    /// The term for the elements of `value` at `at`, unless the padding's edge runs through those.
    pub fn at(&mut self, value: Value, at: &[Index]) -> Option<Term> {
        self.read(value, at).ok()
    }

    pub fn terms(&mut self) -> &mut Terms {
        &mut self.shared.terms
    }

    fn read(&mut self, value: Value, at: &[Index]) -> Traced {
        let vars = vars_of(at);
        let key = (value, at.iter().map(|index| renumbered_index(index, &vars)).collect_vec());
        let traced = match self.known.get(&key) {
            Some(traced) => traced.clone(),
            None if self.known.len() > MAX_READS_PER_NODE * self.graph.nodes.len() => Err(Stop::GivenUp),
            None => {
                let traced =
                    self.marked(value, &key.1).unwrap_or_else(|| self.trace(&self.graph[value], &key.1));
                traced.iter().for_each(|term| self.shared.terms.blame(term, value));
                self.known.insert(key, traced.clone());
                traced
            }
        };
        let mut term = traced.map_err(|stop| match stop {
            Stop::Split { id, length } => Stop::Split { id: vars[id].id, length },
            Stop::GivenUp => stop,
        })?;
        term.vars.iter_mut().for_each(|var| *var = vars[var.id]);
        Ok(term)
    }

    /// `None` if `value` is to be traced on at `at`, since it has no marks there.
    fn marked(&mut self, value: Value, at: &[Index]) -> Option<Traced> {
        let marks = self.shared.marks.as_ref().filter(|marks| marks.values.contains(&value))?;
        let (kind, dtype) = (Kind::Masked(value), self.graph[value].dtype);
        let is_padding = is_padding(&at[1..2], std::slice::from_ref(&marks.kept));
        is_padding.map(|is| is.then(|| self.terms().element(kind, dtype, at, false))).transpose()
    }

    fn trace(&mut self, node: &'a Node, at: &[Index]) -> Traced {
        let (dtype, inputs) = (node.dtype, &node.inputs);
        let shape_of = |input: usize| &self.graph[inputs[input]].shape[..];
        let (last, outer) =
            at.split_last().map_or((Index::default(), at), |(last, outer)| (last.clone(), outer));
        match &node.op {
            Op::Input(position) => self.input(*position, dtype, at),
            Op::Const(constant) => Ok(self.constant(constant, at)),
            Op::Iota => Ok(self.terms().position(dtype, last)),
            Op::Map(op) => {
                let operands: Vec<_> = inputs.iter().map(|&input| self.read(input, at)).try_collect()?;
                Ok(self.terms().map(*op, dtype, &operands))
            }
            Op::View { coordinates, fill } => {
                let axes = izip!(coordinates, shape_of(0))
                    .positions(|(index, &size)| !index.is_within(size))
                    .collect();
                let border = fill.map(|fill| Border { fill: self.terms().number(dtype, fill), axes });
                self.window(
                    inputs[0],
                    coordinates.iter().map(|index| index.at(at)).collect(),
                    0,
                    border.as_ref(),
                )
            }
            Op::Concat(axis) => {
                let parts = inputs.iter().scan(0, |end, &source| {
                    let shift = std::mem::replace(end, *end + self.graph[source].shape[*axis] as i64);
                    Some(Part { span: shift..*end, source, shift })
                });
                self.joined(parts.collect(), *axis, at)
            }
            Op::Gather { coordinates, sizes } => self.gather(node, coordinates, sizes, at.to_vec()),
            Op::Reduce(op) => {
                self.reduce(*op, dtype, &shape_of(0)[at.len()..], at, &|this, at| this.read(inputs[0], at))
            }
            Op::Scan(op) => self.reduce(*op, dtype, &[last.range().1 as usize + 1], outer, &|this, at| {
                let (element, terms) = (this.read(inputs[0], at)?, this.terms());
                let places = [&at[outer.len()], &last].map(|index| terms.position(DType::I64, index.clone()));
                let is_reached = terms.map(ScalarOp::LessEqual, DType::Bool, &places);
                let nothing = terms.number(dtype, op.identity(dtype));
                Ok(terms.map(ScalarOp::Select, dtype, &[is_reached, element, nothing]))
            }),
            Op::Sort { descending } => {
                let row = self.along(inputs[0], at, outer.len(), 0..shape_of(0)[outer.len()] as i64)?;
                let rank = self.terms().position(dtype, last);
                Ok(self.terms().opaque(Kind::Sort { descending: *descending }, dtype, vec![rank], row))
            }
            Op::Scatter(op) => self.scatter(node, *op, at),
            Op::Dequantize(blocks) => self.dequantize(node, *blocks, outer, last),
            Op::Update(_) => Err(Stop::GivenUp),
            Op::MatMul => {
                let batch = &outer[..shape_of(1).len() - 2];
                self.reduce(ReduceOp::Sum, dtype, &shape_of(0)[outer.len()..], outer, &|this, left| {
                    let right = [batch, &[last.clone(), left[outer.len()].clone()]].concat();
                    let factors = [this.read(inputs[0], left)?, this.read(inputs[1], &right)?];
                    Ok(this.terms().map(ScalarOp::Mul, dtype, &factors))
                })
            }
            Op::Conv { groups, window } => self.conv(node, *groups, window, at),
            Op::Attention { .. } | Op::Recurrent(_) | Op::NonZero | Op::Nms(_) => Err(Stop::GivenUp),
        }
    }

    fn input(&mut self, position: usize, dtype: DType, at: &[Index]) -> Traced {
        let (name, value) = &self.graph.inputs[position];
        let is_mask = is_mask(name);
        let kind = match is_padding(at, &self.shared.data[position])? {
            true if is_mask || self.shared.filler == Filler::Zeros => {
                return Ok(self.terms().number(dtype, 0));
            }
            true if self.shared.marks.is_some() => Kind::Masked(*value),
            _ => Kind::Input(position),
        };
        Ok(self.terms().element(kind, dtype, at, is_mask))
    }

    fn dequantize(&mut self, node: &Node, blocks: Blocks, outer: &[Index], last: Index) -> Traced {
        let of_group = |size: usize| [outer, &[last.floor_div(size)]].concat();
        let byte = self.read(node.inputs[0], &of_group(blocks.per_byte()))?;
        let scale = self.read(node.inputs[1], &of_group(blocks.size))?;
        let zero = node.inputs.get(2).map(|&zeros| self.read(zeros, &of_group(blocks.size))).transpose()?;
        let (terms, dtype) = (self.terms(), node.dtype);
        let place = terms.position(DType::I64, last.modulo(blocks.per_byte()));
        let code = terms.opaque(Kind::Code, DType::U8, vec![byte, place], Vec::new());
        let code = terms.map(ScalarOp::Cast, dtype, &[code]);
        let zero = zero.unwrap_or_else(|| terms.number(dtype, f64::from(blocks.middle())));
        let steps = terms.map(ScalarOp::Sub, dtype, &[code, zero]);
        Ok(terms.map(ScalarOp::Mul, dtype, &[steps, scale]))
    }

    fn constant(&mut self, constant: &Constant, at: &[Index]) -> Term {
        let (tensor, vars) = (&constant.tensor, vars_of(at));
        let dtype = tensor.dtype();
        // A range that was folded must equal one that was not.
        if dtype.is_integer() && dtype.size() > 1 && tensor.len() <= MAX_COMPARED_ELEMENTS {
            let axes = Index::axes(tensor.shape());
            if let Some(index) = tabulated(tensor, &axes).as_affine() {
                return self.terms().position(dtype, index.at(at));
            }
        }
        let is_weight = constant.name.is_some() && dtype != DType::Bool;
        if volume(&vars) <= if is_weight { MAX_FOLDED_POINTS } else { MAX_COMPARED_ELEMENTS } {
            return self.terms().table(dtype, tabulated(tensor, at));
        }
        let stored = &mut self.shared.stored;
        let is_same = |known: &Constant| {
            let is_alike = (known.tensor.dtype(), known.tensor.shape()) == (dtype, tensor.shape());
            is_alike
                && known.name == constant.name
                && (known == constant || known.tensor.bytes() == tensor.bytes())
        };
        let number = stored.iter().position(is_same).unwrap_or_else(|| {
            stored.push(constant.clone());
            stored.len() - 1
        });
        self.terms().element(Kind::Stored(number), dtype, at, false)
    }

    /// The terms that `element` gives for the positions of `span`, split wherever it passes the padding's edge.
    fn pieces(
        &mut self,
        span: Range<i64>,
        element: &dyn Fn(&mut Self, Index) -> Traced,
    ) -> Traced<Vec<Piece>> {
        let (mut pieces, mut start, mut end) = (Vec::new(), span.start, span.end);
        while start < span.end {
            let var = self.new_var((end - start) as usize);
            match element(self, index_of(var) + start) {
                Err(Stop::Split { id, length }) if id == var.id => end = start + length as i64,
                _ if pieces.len() == MAX_PIECES => return Err(Stop::GivenUp),
                body => {
                    pieces.push(Piece { start, var, body: body? });
                    (start, end) = (end, span.end);
                }
            }
        }
        Ok(pieces)
    }

    fn new_var(&mut self, extent: usize) -> Var {
        self.next_id += 1;
        Var { id: self.next_id, extent }
    }

    /// The elements of `value` at `at`, but with `axis` running over `span`.
    fn along(&mut self, value: Value, at: &[Index], axis: usize, span: Range<i64>) -> Traced<Vec<Piece>> {
        self.pieces(span, &|this, index| this.read(value, &replaced(at, axis, index)))
    }

    /// Combines `element` over all coordinates that continue `outer` with axes of `extents`.
    fn reduce(
        &mut self,
        op: ReduceOp,
        dtype: DType,
        extents: &[usize],
        outer: &[Index],
        element: &dyn Fn(&mut Self, &[Index]) -> Traced,
    ) -> Traced {
        let Some((&extent, inner)) = extents.split_first() else { return element(self, outer) };
        let pieces = self.pieces(0..extent as i64, &|this, index| {
            this.reduce(op, dtype, inner, &[outer, &[index]].concat(), element)
        })?;
        Ok(self.terms().reduce(op, dtype, pieces))
    }

    /// Reads `source` at coordinates that, from axis `first` on, may leave it or slide along it.
    fn window(&mut self, source: Value, at: Vec<Index>, first: usize, border: Option<&Border>) -> Traced {
        let needs_lookup =
            |&axis: &usize| border.is_some_and(|border| border.axes.contains(&axis)) || slides(&at[axis]);
        let Some(axis) = (first..at.len()).find(needs_lookup) else { return self.read(source, &at) };
        let (index, fill) = (at[axis].clone(), border.map(|border| &border.fill));
        let (min, max) = index.range();
        let span = min.max(0)..(max + 1).min(self.graph[source].shape[axis] as i64);
        let mut pieces = self
            .pieces(span, &|this, index| this.window(source, replaced(&at, axis, index), axis + 1, border))?;
        // Padding that equals the border is more of the border.
        while pieces.pop_if(|piece| Some(&piece.body) == fill).is_some() {}
        let is_inside = pieces.first().is_some_and(|piece| piece.start <= min)
            && pieces.last().is_some_and(|piece| piece.end() > max);
        match &pieces[..] {
            [] => fill.cloned().ok_or(Stop::GivenUp),
            [_] if is_inside && !slides(&index) => self.window(source, at, axis + 1, border),
            [before, _, ..] if index.vars().len() == 1 => Err(split(&index, before.end())),
            _ => {
                let subscript = self.terms().position(DType::I64, index);
                Ok(self.terms().lookup(subscript, pieces, fill.filter(|_| !is_inside)))
            }
        }
    }

    fn joined(&mut self, mut parts: Vec<Part>, axis: usize, at: &[Index]) -> Traced {
        let (index, mut pieces) = (&at[axis], Vec::new());
        let (min, max) = index.range();
        parts.retain(|part| part.span.start.max(min) < part.span.end.min(max + 1));
        if let [only] = &parts[..] {
            return self.read(only.source, &replaced(at, axis, index.clone() + -only.shift));
        }
        for Part { span, source, shift } in parts {
            let own =
                self.along(source, at, axis, span.start.max(min) - shift..span.end.min(max + 1) - shift)?;
            if own.len() > 1 && index.vars().len() == 1 {
                return Err(split(index, own[0].end() + shift));
            }
            pieces.extend(own.into_iter().map(|piece| Piece { start: piece.start + shift, ..piece }));
        }
        let subscript = self.terms().position(DType::I64, index.clone());
        Ok(self.terms().lookup(subscript, pieces, None))
    }

    /// `point` is the result's coordinates, followed by the subscripts that have been read.
    fn gather(&mut self, node: &Node, coordinates: &[Index], sizes: &[usize], point: Vec<Index>) -> Traced {
        let (rank, done) = (node.shape.len(), point.len() - node.shape.len());
        let Some(&size) = sizes.get(done) else {
            return self.window(
                node.inputs[0],
                coordinates.iter().map(|index| index.at(&point)).collect(),
                0,
                None,
            );
        };
        let subscript = self.read(node.inputs[1 + done], &point[..rank])?;
        let picked =
            |this: &mut Self, index| this.gather(node, coordinates, sizes, [&point[..], &[index]].concat());
        let (min, max) = self.terms().range(&subscript);
        let index =
            self.terms().as_index(&subscript).map(|index| index + if max < 0 { size as i64 } else { 0 });
        if let Some(index) = index.filter(|index| index.is_within(size)) {
            return picked(self, index);
        }
        let end = if min < 0 { size as i64 } else { max.saturating_add(1).min(size as i64) };
        let pieces = self.pieces(0..end, &picked)?;
        if pieces.is_empty() { Err(Stop::GivenUp) } else { Ok(self.terms().gather(subscript, pieces)) }
    }

    fn scatter(&mut self, node: &Node, op: Option<ReduceOp>, at: &[Index]) -> Traced {
        let [data, subscripts, updates] = node.inputs[..] else { return Err(Stop::GivenUp) };
        let (rows, count) = (node.shape[0] as i64, self.graph[subscripts].shape[0] as i64);
        let mut pieces = self.along(subscripts, &at[..1], 0, 0..count)?;
        // Assigning to a slice is exported as a scatter into consecutive rows.
        if let ([only], None) = (&pieces[..], op)
            && let Some(row) = self.terms().as_index(&only.body)
            && let Some(start @ 0..) = (row - index_of(only.var)).as_constant()
        {
            let parts = vec![
                Part { span: 0..start, source: data, shift: 0 },
                Part { span: start..start + count, source: updates, shift: start },
                Part { span: start + count..rows, source: data, shift: 0 },
            ];
            return self.joined(parts, 0, at);
        }
        pieces.extend(self.along(updates, at, 0, 0..count)?);
        let [row, rows] = [at[0].clone(), rows.into()].map(|index| self.terms().position(DType::I64, index));
        let operands = vec![self.read(data, at)?, row, rows];
        Ok(self.terms().opaque(Kind::Scatter(op), node.dtype, operands, pieces))
    }

    fn conv(&mut self, node: &Node, groups: usize, window: &[WindowAxis], at: &[Index]) -> Traced {
        let (image, weights, graph) = (node.inputs[0], node.inputs[1], self.graph);
        let filter = &graph[weights].shape;
        let border =
            Border { fill: self.terms().number(graph[image].dtype, 0), axes: (2..at.len()).collect() };
        let first_channel = at[1].floor_div(filter[0] / groups) * filter[1] as i64;
        self.reduce(ReduceOp::Sum, node.dtype, &filter[1..], &at[1..2], &|this, tap| {
            let spatial = izip!(window, &at[2..], &tap[2..])
                .map(|(axis, place, tap)| axis.coordinate(place.clone(), tap.clone()));
            let pixel = [at[0].clone(), first_channel.clone() + tap[1].clone()].into_iter().chain(spatial);
            let factors = [this.window(image, pixel.collect(), 0, Some(&border))?, this.read(weights, tap)?];
            Ok(this.terms().map(ScalarOp::Mul, node.dtype, &factors))
        })
    }
}

/// Whether `at` lies outside `data` on some axis. It stops if only a part does.
fn is_padding(at: &[Index], data: &[Range<usize>]) -> Traced<bool> {
    let axes = izip!(at, data).map(|(index, data)| (index, data.start as i64, data.end as i64));
    if axes.clone().any(|(index, start, end)| index.range().0 >= end || index.range().1 < start) {
        return Ok(true);
    }
    let mut edges = axes.flat_map(|(index, start, end)| [(index, start), (index, end)]);
    let crossed = edges.find(|(index, edge)| index.range().0 < *edge && index.range().1 >= *edge);
    crossed.map_or(Ok(false), |(index, edge)| Err(split(index, edge)))
}

fn replaced(at: &[Index], axis: usize, index: Index) -> Vec<Index> {
    let mut at = at.to_vec();
    at[axis] = index;
    at
}

fn tabulated(tensor: &Tensor, at: &[Index]) -> Table {
    let vars = vars_of(at);
    let position = renumbered_index(&Index::flatten(at, tensor.shape()), &vars);
    Table::new(&vars, |point| Some(tensor.get(position.evaluate(point) as usize)))
        .expect("it has every element")
}

/// Whether `index` is a window's position plus its tap. Layer upon layer of those would grow without end.
fn slides(index: &Index) -> bool {
    let (min, max) = index.range();
    index.terms().iter().all(|(atom, _)| matches!(atom, Atom::Var(_)))
        && volume(&index.vars()) as i64 > max - min + 1
}

/// How to shorten a variable so that `index` stays on one side of `edge`.
fn split(index: &Index, edge: i64) -> Stop {
    let longest = |var: Var| {
        let stays = |&extent: &usize| {
            let (min, max) = index
                .substitute(&|own| index_of(if own == var { Var { extent, ..var } } else { own }))
                .range();
            max < edge || min >= edge
        };
        let (mut holds, mut fails) = (0, var.extent);
        while fails - holds > 1 {
            let middle = holds.midpoint(fails);
            *if stays(&middle) { &mut holds } else { &mut fails } = middle;
        }
        (holds > 0).then_some(Stop::Split { id: var.id, length: holds })
    };
    index.vars().into_iter().find_map(longest).unwrap_or(Stop::GivenUp)
}

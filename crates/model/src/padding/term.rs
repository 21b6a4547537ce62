//! Formulas for one element of a tensor. Equal formulas are one term, so comparing two takes no time.
//!
//! Terms have no shapes and no views, and are simplified at least as far as the graph's builder simplifies.
//! So a size leaves a trace only where it changes a result.

use super::bounds::{Bounds, MIN_MASK_PENALTY};
use super::leak::Leak;
use super::table::{MAX_INDEX, Table, index_of, renumbered, renumbered_index, vars_of, volume};
use itertools::Itertools;
use std::collections::HashMap;
use truexec_ir::{Atom, Index, ReduceOp, ScalarOp, Value, Var};
use truexec_tensor::{DType, Scalar};

/// Constants of up to this many points are worked out. It must cover all that the graph's builder folds.
pub const MAX_FOLDED_POINTS: usize = 256;

/// A formula, applied to its free variables in their order.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Term {
    id: usize,
    pub vars: Vec<Var>,
}

/// A formula for the positions `start + var` of an axis.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Piece {
    pub start: i64,
    pub var: Var,
    pub body: Term,
}

impl Piece {
    pub fn end(&self) -> i64 {
        self.start + self.var.extent as i64
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Kind {
    /// The graph's input of this position.
    Input(usize),
    /// This value at a masked token, where the proof is to show that nothing depends on it.
    Masked(Value),
    /// A large constant, by the number that it has in both graphs.
    Stored(usize),
    Table(Vec<Scalar>),
    /// The value of an index expression.
    Position,
    Map(ScalarOp),
    Reduce(ReduceOp),
    /// The pieces at the position that the first operand gives, and outside them the second.
    Lookup,
    Sort {
        descending: bool,
    },
    Scatter(Option<ReduceOp>),
    /// The code that a byte of packed weights has at a position.
    Code,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Formula {
    kind: Kind,
    dtype: DType,
    /// Where a leaf is read.
    at: Vec<Index>,
    operands: Vec<Term>,
    pieces: Vec<Piece>,
}

impl Formula {
    fn new(kind: Kind, dtype: DType) -> Self {
        Self { kind, dtype, at: Vec::new(), operands: Vec::new(), pieces: Vec::new() }
    }

    fn free_vars(&self) -> Vec<Var> {
        let in_pieces =
            self.pieces.iter().flat_map(|piece| piece.body.vars.iter().filter(|&&var| var != piece.var));
        let inner = self.operands.iter().flat_map(|operand| &operand.vars).chain(in_pieces);
        inner.copied().chain(vars_of(&self.at)).sorted().dedup().collect()
    }

    /// The form that does not depend on what the variables are called.
    fn renumbered(&self, vars: &[Var]) -> Self {
        let term = |term: &Term| Term {
            id: term.id,
            vars: term.vars.iter().map(|&var| renumbered(var, vars)).collect(),
        };
        let piece =
            |piece: &Piece| Piece { var: renumbered(piece.var, vars), body: term(&piece.body), ..*piece };
        Self {
            kind: self.kind.clone(),
            dtype: self.dtype,
            at: self.at.iter().map(|index| renumbered_index(index, vars)).collect(),
            operands: self.operands.iter().map(term).collect(),
            pieces: self.pieces.iter().map(piece).collect(),
        }
    }
}

/// What the masks hold for the tokens that are not padding.
#[derive(Clone, Copy)]
enum Masks {
    /// Anything. Only this proves a value.
    Any,
    /// Ones. This shows that the padding makes no NaN, given that a sample has a token.
    Ones,
}

struct Entry {
    formula: Formula,
    /// For each of [`Masks`].
    bounds: [Bounds; 2],
    /// Whether the graph without padding computes it, which is taken to run without NaN.
    is_unpadded: bool,
    leak: Leak,
}

/// The terms of two graphs: first all of the one without padding, then those of the padded one.
#[derive(Default)]
pub struct Terms {
    entries: Vec<Entry>,
    ids: HashMap<Formula, usize>,
    pub is_padded: bool,
}

/// Leaves.
impl Terms {
    pub fn number(&mut self, dtype: DType, value: impl Into<Scalar>) -> Term {
        let value = value.into().cast(dtype);
        self.table(dtype, Table::new(&[], |_| Some(value)).expect("it has its value"))
    }

    pub fn table(&mut self, dtype: DType, table: Table) -> Term {
        if let Some(index) = table.as_affine().filter(|_| !table.vars.is_empty()) {
            return self.position(dtype, index);
        }
        let each = table.values.iter().map(|value| Bounds::exactly(value.to_f64()));
        let bounds = each.reduce(Bounds::join).expect("a table has values");
        self.intern(
            Formula { at: vec![table.position()], ..Formula::new(Kind::Table(table.values), dtype) },
            |_, _| bounds,
        )
    }

    pub fn position(&mut self, dtype: DType, index: Index) -> Term {
        let (vars, (min, max)) = (index.vars(), index.range());
        let is_affine = index.terms().iter().all(|(atom, _)| matches!(atom, Atom::Var(_)));
        if vars.is_empty() || !is_affine && volume(&vars) <= MAX_FOLDED_POINTS {
            let local = renumbered_index(&index, &vars);
            let table = Table::new(&vars, |point| Some(local.evaluate(point).into()));
            return self.table(dtype, table.expect("an index has a value everywhere"));
        }
        let formula = Formula { at: vec![index], ..Formula::new(Kind::Position, dtype) };
        self.intern(formula, |_, _| Bounds::between(min as f64, max as f64))
    }

    /// An element of an input or of a large constant.
    pub fn element(&mut self, kind: Kind, dtype: DType, at: &[Index], is_mask: bool) -> Term {
        self.intern(Formula { at: at.to_vec(), ..Formula::new(kind, dtype) }, |_, masks| match masks {
            Masks::Ones if is_mask => Bounds::exactly(1.0),
            _ => Bounds::of_type(dtype),
        })
    }
}

/// Operations.
impl Terms {
    pub fn map(&mut self, op: ScalarOp, dtype: DType, operands: &[Term]) -> Term {
        if let Some(simpler) = self.simplified(op, dtype, operands) {
            return simpler;
        }
        let formula = Formula { operands: operands.to_vec(), ..Formula::new(Kind::Map(op), dtype) };
        self.fold_or_intern(formula, |terms, masks| terms.map_bounds(op, dtype, operands, masks))
    }

    fn simplified(&mut self, op: ScalarOp, dtype: DType, operands: &[Term]) -> Option<Term> {
        use ScalarOp::*;
        let number = |k: usize| self.as_number(operands.get(k)?);
        let kept = match (op, number(0), number(1)) {
            (Cast, ..) | (Add | Sub, _, Some(0.0)) | (Mul | Div | Pow, _, Some(1.0)) => Some(0),
            (Add, Some(0.0), _) | (Mul, Some(1.0), _) => Some(1),
            (Select, Some(condition), _) => Some(if condition == 0.0 { 2 } else { 1 }),
            _ => None,
        };
        if let Some(kept) = kept.map(|k| &operands[k]).filter(|kept| self.formula(kept).dtype == dtype) {
            return Some(kept.clone());
        }
        let (min, max) = dtype.integer_range()?;
        let (a, b) = (self.as_index(&operands[0])?, self.as_index(&operands[operands.len() - 1])?);
        let size = |index: &Index| index.range().0.abs().max(index.range().1.abs());
        let index = match (op, a.as_constant(), b.as_constant()) {
            (Cast, ..) => a,
            (Add, ..) => a + b,
            (Sub, ..) => a - b,
            (Mul, ..) if size(&a).checked_mul(size(&b)).is_none_or(|size| size >= MAX_INDEX) => return None,
            (Mul, Some(factor), _) => b * factor,
            (Mul, _, Some(factor)) => a * factor,
            _ => return None,
        };
        let fits = min <= index.range().0.into() && max >= index.range().1.into() && size(&index) < MAX_INDEX;
        fits.then(|| self.position(dtype, index))
    }

    fn map_bounds(&self, op: ScalarOp, dtype: DType, operands: &[Term], masks: Masks) -> Bounds {
        let each = operands.iter().map(|operand| self.bounds(operand, masks)).collect_vec();
        let last = &operands[operands.len() - 1];
        let (from, divisor) = (self.formula(last).dtype, &self.entries[last.id]);
        let plain = Bounds::map(op, &each, from, dtype);
        let tests_last = |condition: &Formula| {
            condition.kind == Kind::Map(ScalarOp::IsNan) && condition.operands[0].id == last.id
        };
        match op {
            ScalarOp::Mul if operands[0] == *last && dtype.is_float() => {
                Bounds { min: plain.min.max(0.0), ..plain }
            }
            ScalarOp::Sub if operands[0] == *last && each[0].is_finite() => Bounds::exactly(0.0),
            // The graph without padding divides by it too.
            ScalarOp::Div if plain.may_be_nan && divisor.is_unpadded && self.as_number(last).is_none() => {
                each[0].over_nonzero()
            }
            // Attention gives zeros for a row that is all masked.
            ScalarOp::Select if tests_last(self.formula(&operands[0])) => each[1].join(each[2].finite()),
            _ => plain,
        }
    }

    /// Combines all positions of `pieces`. Those that make no difference are left out.
    pub fn reduce(&mut self, op: ReduceOp, dtype: DType, mut pieces: Vec<Piece>) -> Term {
        let identity = self.number(dtype, op.identity(dtype));
        pieces.retain(|piece| piece.body != identity);
        // The data comes first, unless there is masked padding on its left.
        let level = |piece: &Piece| self.bounds(&piece.body, Masks::Any).level;
        let is_outweighed =
            |piece: &Piece| pieces.iter().any(|other| level(piece) <= level(other) - MIN_MASK_PENALTY);
        let is_data = |piece: &&Piece| op != ReduceOp::Max || !is_outweighed(piece);
        let Some(first) = pieces.iter().find(is_data).or(pieces.first()).cloned() else { return identity };
        pieces.retain(|piece| *piece == first || !self.never_wins(op, &piece.body, &first.body));
        if pieces.len() == 1 && first.var.extent == 1 {
            return first.body;
        }
        let formula = Formula { pieces: pieces.clone(), ..Formula::new(Kind::Reduce(op), dtype) };
        self.fold_or_intern(formula, |terms, masks| {
            let totals = pieces
                .iter()
                .map(|piece| terms.bounds(&piece.body, masks).repeated(op, piece.var.extent, dtype));
            totals.reduce(|a, b| Bounds::map(op.step(), &[a, b], dtype, dtype)).expect("there is a piece")
        })
    }

    fn never_wins(&self, op: ReduceOp, term: &Term, against: &Term) -> bool {
        let (own, other) = (self.bounds(term, Masks::Any), self.bounds(against, Masks::Any));
        let loses = match op {
            ReduceOp::Max => own.max <= other.min || own.level <= other.level - MIN_MASK_PENALTY,
            ReduceOp::Min => own.min >= other.max || own.min >= other.level + MIN_MASK_PENALTY,
            _ => false,
        };
        loses && !self.bounds(term, Masks::Ones).may_be_nan
    }

    /// The `pieces` at the position `subscript`, or else `fill`.
    pub fn lookup(&mut self, subscript: Term, pieces: Vec<Piece>, fill: Option<&Term>) -> Term {
        let sources = pieces.iter().map(|piece| &piece.body).chain(fill).cloned().collect_vec();
        let dtype = self.formula(&sources[0]).dtype;
        let operands = [subscript].into_iter().chain(fill.cloned()).collect();
        self.fold_or_intern(
            Formula { operands, pieces, ..Formula::new(Kind::Lookup, dtype) },
            |terms, masks| {
                sources
                    .iter()
                    .map(|source| terms.bounds(source, masks))
                    .reduce(Bounds::join)
                    .expect("there is one")
            },
        )
    }

    /// Like [`Terms::lookup`], for a subscript that is data, and that is an error outside the pieces.
    pub fn gather(&mut self, subscript: Term, mut pieces: Vec<Piece>) -> Term {
        // If the graph without padding reads the first piece with this subscript, it never points beyond it.
        if pieces.len() > 1 && self.bounds(&subscript, Masks::Ones).min >= 0.0 {
            let lookup = Formula::new(Kind::Lookup, self.formula(&pieces[0].body).dtype);
            let short = Formula { operands: vec![subscript.clone()], pieces: pieces[..1].to_vec(), ..lookup };
            if self
                .ids
                .get(&short.renumbered(&short.free_vars()))
                .is_some_and(|&id| self.entries[id].is_unpadded)
            {
                pieces.truncate(1);
            }
        }
        self.lookup(subscript, pieces, None)
    }

    /// An operation of which nothing is known but that it gives equal results for equal arguments.
    pub fn opaque(&mut self, kind: Kind, dtype: DType, operands: Vec<Term>, pieces: Vec<Piece>) -> Term {
        let read = operands.iter().chain(pieces.iter().map(|piece| &piece.body)).cloned().collect_vec();
        self.intern(Formula { operands, pieces, ..Formula::new(kind, dtype) }, |terms, masks| {
            let floats = read.iter().filter(|_| dtype.is_float()).map(|term| terms.bounds(term, masks));
            floats.fold(Bounds::of_type(dtype), Bounds::join)
        })
    }
}

/// Questions.
impl Terms {
    fn formula(&self, term: &Term) -> &Formula {
        &self.entries[term.id].formula
    }

    fn bounds(&self, term: &Term, masks: Masks) -> Bounds {
        self.entries[term.id].bounds[masks as usize]
    }

    pub fn leak(&self, term: &Term) -> Leak {
        self.entries[term.id].leak
    }

    /// Names `node` as the place where `term` takes in masked tokens, if it does and has no such place yet.
    pub fn blame(&mut self, term: &Term, node: Value) {
        if let Leak::Mixed(place @ None) = &mut self.entries[term.id].leak {
            *place = Some(node);
        }
    }

    /// The lowest and the highest value of an integer.
    pub fn range(&self, term: &Term) -> (i64, i64) {
        let bounds = self.bounds(term, Masks::Any);
        (bounds.min as i64, bounds.max as i64)
    }

    fn as_number(&self, term: &Term) -> Option<f64> {
        self.evaluate(term, &[], &[]).map(Scalar::to_f64)
    }

    pub fn as_index(&self, term: &Term) -> Option<Index> {
        let formula = self.formula(term);
        match formula.kind {
            Kind::Position => Some(formula.at[0].substitute(&|var| index_of(term.vars[var.id]))),
            _ => Table::new(&[], |_| self.evaluate(term, &[], &[]))?.as_affine(),
        }
    }

    /// The value of a constant leaf, where `vars` are at `point`.
    fn evaluate(&self, term: &Term, vars: &[Var], point: &[i64]) -> Option<Scalar> {
        let formula = self.formula(term);
        let position = || {
            let own = term.vars.iter().map(|&var| point.get(renumbered(var, vars).id).copied());
            Some(formula.at[0].evaluate(&own.collect::<Option<Vec<_>>>()?))
        };
        match &formula.kind {
            Kind::Table(values) => Some(values[position()? as usize]),
            Kind::Position => Some(position()?.into()),
            _ => None,
        }
    }
}

/// Making a term of a formula.
impl Terms {
    fn fold_or_intern(&mut self, formula: Formula, bounds: impl Fn(&Self, Masks) -> Bounds) -> Term {
        let vars = formula.free_vars();
        let summed = if let Kind::Reduce(_) = formula.kind { formula.pieces[0].var.extent } else { 1 };
        let is_small = volume(&vars).saturating_mul(summed) <= MAX_FOLDED_POINTS;
        match is_small.then(|| Table::new(&vars, |point| self.compute(&formula, &vars, point))).flatten() {
            Some(table) => self.table(formula.dtype, table),
            None => self.intern(formula, bounds),
        }
    }

    /// The value at `point` of a formula whose arguments are constant leaves.
    fn compute(&self, formula: &Formula, vars: &[Var], point: &[i64]) -> Option<Scalar> {
        let operands: Vec<_> =
            formula.operands.iter().map(|term| self.evaluate(term, vars, point)).collect::<Option<_>>()?;
        let within = |piece: &Piece, position: i64| {
            self.evaluate(
                &piece.body,
                &[vars, &[piece.var]].concat(),
                &[point, &[position - piece.start]].concat(),
            )
        };
        match (&formula.kind, &formula.pieces[..]) {
            (Kind::Map(op), _) => Some(op.apply(&operands, formula.dtype)),
            (Kind::Reduce(op), [piece]) => {
                let wide = if formula.dtype.is_float() { DType::F64 } else { formula.dtype };
                let step = |total, position| Some(op.step().apply(&[total, within(piece, position)?], wide));
                Some((piece.start..piece.end()).try_fold(op.identity(wide), step)?.cast(formula.dtype))
            }
            (Kind::Lookup, pieces) => {
                let (given, fill) = (operands[0].to_int() as i64, operands.get(1).copied());
                let position = if given < 0 && fill.is_none() { given + pieces.last()?.end() } else { given };
                let found = pieces.iter().find(|piece| (piece.start..piece.end()).contains(&position));
                found.map_or(fill, |piece| within(piece, position))
            }
            _ => None,
        }
    }

    /// The term of `formula`, or the number that its bounds show it to be.
    fn intern(&mut self, formula: Formula, bounds: impl Fn(&Self, Masks) -> Bounds) -> Term {
        let vars = formula.free_vars();
        let formula = formula.renumbered(&vars);
        let id = self.ids.get(&formula).copied().unwrap_or_else(|| {
            let id = self.add(formula.clone(), [Masks::Any, Masks::Ones].map(|masks| bounds(self, masks)));
            self.ids.insert(formula, id);
            id
        });
        let is_number = matches!(&self.entries[id].formula.kind, Kind::Table(values) if values.len() == 1);
        Term { id, vars: if is_number { Vec::new() } else { vars } }
    }

    fn add(&mut self, formula: Formula, bounds: [Bounds; 2]) -> usize {
        let is_table = matches!(formula.kind, Kind::Table(_));
        let [any, ones] = bounds.map(|bounds| match formula.kind {
            _ if self.is_padded || is_table => bounds,
            // Only a mask is infinite on purpose.
            Kind::Lookup | Kind::Map(ScalarOp::Select | ScalarOp::Add | ScalarOp::Mul | ScalarOp::Cast) => {
                Bounds { may_be_nan: false, ..bounds }
            }
            _ => bounds.finite(),
        });
        if let Some(value) = any.value().filter(|_| !is_table && !ones.may_be_nan) {
            return self.number(formula.dtype, value).id;
        }
        let leak = match formula.kind {
            Kind::Masked(_) => Leak::of_input(formula.dtype),
            _ => {
                let operands = formula.operands.iter().map(|operand| self.leak(operand));
                let pieces = formula.pieces.iter().map(|piece| self.leak(&piece.body)).collect_vec();
                Leak::of_formula(formula.dtype, operands, &pieces)
            }
        };
        self.entries.push(Entry { formula, bounds: [any, ones], is_unpadded: !self.is_padded, leak });
        self.entries.len() - 1
    }
}

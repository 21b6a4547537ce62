//! What an import notes of its live sizes as it goes: their forms, what it assumed of them, and the room they
//! were given.

use super::polynomial::Interval;
use super::size::{Form, Size};
use super::{InputAxis, Liveness, Symbol};
use crate::Bindings;
use crate::call::Call;
use crate::expr::{Expr, Unmerged};
use crate::known::{Deferred, reads_data};
use crate::limits::MAX_SIZE;
use crate::session::{Item, Session};
use anyhow::{Context, Result, ensure};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use truexec_ir::{LiveAxis, Value};
use truexec_tensor::DType;

/// The room that an axis gets if nothing bounds it, until a run has needed more.
const FIRST_CAPACITY: usize = 256;

#[derive(Default)]
pub struct Ledger {
    /// Whether a node whose sizes depend on data is put off, and not given live axes.
    pub waits_for_data: bool,
    /// The room that earlier runs have needed, by node.
    pub capacities: BTreeMap<String, usize>,
    pub symbols: Vec<Symbol>,
    pub forms: HashMap<Value, Form>,
    /// The scalar that stands for each element that was traced.
    pub traced: HashMap<(Value, usize), Option<Value>>,
    pub shape_arithmetic: HashSet<Value>,
    /// The live axes of each [`Expr`] that has any.
    pub axes: Vec<Vec<LiveAxis>>,
    /// The live axes that all uses of a node agree on.
    pub agreed: HashMap<Value, Vec<LiveAxis>>,
    /// The nodes that the present operator has asked for, and given no live axis.
    pub built_whole: HashSet<Value>,
    /// The source of each tensor whose first axis is several, of which an inner one is live.
    pub unmerged: HashMap<Value, Unmerged>,
    pub assumptions: Vec<Assumption>,
    /// Whether the branch that is being imported is taken, if only a run can tell.
    pub predicate: Option<Value>,
    /// The input that random numbers are made from, and how many tensors of them were drawn.
    pub seed: Option<Value>,
    pub draws: u64,
    /// The most results that are read of each NMS, by node.
    pub nms_rows_read: HashMap<String, usize>,
    /// The mask that each list of coordinates was found in.
    pub masks: HashMap<Value, Item>,
}

/// What must hold for the graph's results to be the model's.
pub struct Assumption {
    pub node: Arc<str>,
    /// What must be at most `limit`.
    pub value: Value,
    pub limit: usize,
    /// The size that was given `limit` as its capacity, if that is what is assumed.
    pub capped: Option<Value>,
}

impl Ledger {
    pub fn note_use(&mut self, value: Value, axes: &[LiveAxis]) {
        self.agreed.entry(value).or_insert_with(|| axes.to_vec()).retain(|live| axes.contains(live));
        self.built_whole.remove(&value);
    }

    /// An operator on tensors of fixed shapes uses all of each node on its way. Equal nodes are one, so an operator on a
    /// shorter run of the same elements must not have those skipped.
    pub fn note_whole_uses(&mut self) {
        std::mem::take(&mut self.built_whole).into_iter().for_each(|value| self.note_use(value, &[]));
    }
}

impl<'a> Session<'a> {
    /// Takes what `bindings` say of live sizes, and gives the graph's `inputs` their live axes.
    pub fn start_live(&'a self, bindings: &Bindings, inputs: &mut HashMap<String, Item>) -> Result<()> {
        let mut symbols = bindings.live.clone();
        let input = |inputs: &HashMap<String, Item>, at: &InputAxis| {
            let found = inputs.get(&at.input).and_then(|item| self.expr(item));
            found
                .filter(|found| at.axis < found.rank())
                .with_context(|| format!("no input `{}` has an axis {}", at.input, at.axis))
        };
        for symbol in &mut symbols {
            for at in &symbol.axes {
                symbol.max = symbol.max.min(input(inputs, at)?.bounds()[at.axis].saturating_sub(at.excess));
            }
            ensure!(symbol.min <= symbol.max, "the size `{}` cannot be {} or more", symbol.name, symbol.min);
        }
        if !symbols.is_empty() {
            let extents = self.builder.borrow_mut().input(Liveness::EXTENTS, DType::I64, &[symbols.len()]);
            for (position, Symbol { min, max, axes, .. }) in symbols.iter().enumerate() {
                let range = Interval { min: *min as i64, max: *max as i64 };
                let size = Size::atom(Expr::new(self, extents).at(0, position)?, range);
                for at in axes {
                    inputs.insert(
                        at.input.clone(),
                        input(inputs, at)?.with_size(at.axis, size + at.excess)?.into(),
                    );
                }
            }
        }
        for (name, input) in inputs.iter().filter_map(|(name, item)| Some((name, self.expr(item)?))) {
            let axes = input.live_axes();
            self.builder.borrow_mut().declare_live_port(name, axes);
        }
        let mut ledger = self.live.borrow_mut();
        (ledger.symbols, ledger.waits_for_data) = (symbols, bindings.waits_for_data);
        ledger.capacities.clone_from(&bindings.capacities);
        // Each input was seen with its live axes one by one.
        ledger.agreed.clear();
        drop(ledger);
        inputs
            .values()
            .try_for_each(|item| self.expr(item).map_or(Ok(()), |input| self.note_result(&input.into())))
    }

    fn assume(&'a self, size: Size<'a>, limit: usize, capped: Option<Value>) {
        let predicate = self.live.borrow().predicate;
        let scalar = size.scalar(self);
        let value = predicate.map_or(scalar, |taken| scalar.when(Expr::new(self, taken), 0.0)).value();
        let (node, assumptions) = (self.label.borrow().clone(), &mut self.live.borrow_mut().assumptions);
        if !assumptions.iter().any(|known| (known.value, known.limit) == (value, limit)) {
            assumptions.push(Assumption { node, value, limit, capped });
        }
    }
}

/// Assumptions. Each is checked in every run, and one that cannot hold is an error now.
impl<'a> Size<'a> {
    /// Assumes that this flag is not set.
    pub fn assume_false(self) -> Result<()> {
        match self {
            Self::Fixed(flag) => ensure!(flag == 0, "its sizes do not fit together"),
            Self::Live(session, _) => session.assume(self, 0, None),
        }
        Ok(())
    }

    pub fn assume_at_most(self, other: Self) -> Result<()> {
        other.lt(self).assume_false()
    }

    pub fn assume_equal(self, other: Self) -> Result<()> {
        // A size of an input that must have one value is not worth a live axis.
        if let (Self::Live(session, value), Self::Fixed(_)) | (Self::Fixed(_), Self::Live(session, value)) =
            (self, other)
        {
            ensure!(reads_data(session.builder.borrow().graph(), value), Deferred);
        }
        (Self::Fixed(1) - self.equals(other)).assume_false()
    }

    /// This as the size of an axis. It is assumed not to be negative, and to fit a capacity if nothing else bounds it.
    pub fn as_extent(self) -> Result<Self> {
        let (session, value) = match self {
            Self::Fixed(size) => return crate::call::size(size).map(Self::from),
            Self::Live(session, value) => (session, value),
        };
        Self::Fixed(0).assume_at_most(self)?;
        if self.bound() <= MAX_SIZE {
            return Ok(self);
        }
        ensure!(session.is_decided_by_data(value), Deferred);
        Ok(self.capped(FIRST_CAPACITY).max(0))
    }

    /// The lesser of this and a capacity, which is `first` until a run has needed more.
    pub fn capped(self, first: usize) -> Self {
        let Self::Live(session, value) = self else { return self };
        let capacity = {
            let ledger = session.live.borrow();
            let given = ledger.assumptions.iter().find(|known| known.capped == Some(value));
            given.map(|known| known.limit).or(ledger.capacities.get(&**session.label.borrow()).copied())
        };
        let capacity = capacity.unwrap_or(first);
        session.assume(self, capacity, Some(value));
        self.min(capacity)
    }
}

impl<'a> Call<'a> {
    /// The size that `count` has, which the data decides and which lies from zero to `max`.
    pub fn counted(self, count: Expr<'a>, max: usize) -> Result<Size<'a>> {
        match count.data() {
            Err(error) if error.is::<Deferred>() && !self.session.live.borrow().waits_for_data => {
                Ok(Size::atom(count.only()?, Interval { min: 0, max: Size::from(max).range().max }))
            }
            known => Ok(Size::Fixed(known?.get(0).to_int() as i64)),
        }
    }

    /// Imports `branch`, which counts only where the flag `is_taken` is set. Elsewhere nothing in it may fail.
    pub fn predicated<T>(self, is_taken: Expr<'a>, branch: impl FnOnce() -> T) -> T {
        let outer = self.session.live.borrow().predicate;
        let is_taken = is_taken.cast(DType::Bool);
        let both = outer.map_or(is_taken, |outer| is_taken & Expr::new(self.session, outer));
        self.session.live.borrow_mut().predicate = Some(both.value());
        let result = branch();
        self.session.live.borrow_mut().predicate = outer;
        result
    }
}

//! What a specialization compiles once runs have shown the need, and then shares with every context: itself with more
//! room, itself without assumptions, and its tail on the device.

use crate::engine::Shared;
use crate::recent::Recent;
use crate::specialization::{Recipe, Resumption, Specialization};
use anyhow::{Result, ensure};
use itertools::{Itertools, izip};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use truexec_error::ErrorKind;
use truexec_import::limits::MAX_SIZE;
use truexec_import::{Bindings, BrokenAssumption, HostLoop, Tail};
use truexec_tensor::Tensor;

/// A list that a loop extends would else be compiled for at 2, 4 and 8.
const MIN_BOUND: usize = 16;

pub type Plans = Mutex<Recent<Arc<Specialization>>>;

#[derive(Default)]
pub struct Variants {
    grown: Mutex<Option<Arc<Specialization>>>,
    without_assumptions: Plans,
    placement: OnceLock<Placement>,
}

/// How a tail that has work for the device is shared with the host.
pub struct Placement {
    /// Its first node, unless the host need only read the values that decide its shapes.
    pub host_node: Option<Arc<Tail>>,
    /// If that node is a loop with work for the device: what counts its iterations, and one of those.
    pub host_loop: Option<(HostLoop, Resumable)>,
    /// All other nodes.
    pub rest: Resumable,
}

/// Nodes that run on the device once the host has their inputs, and their plans so far.
pub struct Resumable {
    nodes: Arc<Tail>,
    /// How many of the inputs, from the first on, may be bound by their values.
    bindable: usize,
    plans: Plans,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Specialization {
    /// The same with a larger capacity, a power of two, so that a few suffice for all sizes.
    pub fn with_more_room(&self, engine: &Shared, broken: &BrokenAssumption) -> Result<Arc<Self>> {
        let (node, needed) = (&broken.node, broken.needed.unwrap_or_default());
        ensure!(
            needed <= MAX_SIZE / 2,
            ErrorKind::BadInput.error(format!("the data asks node `{node}` for a size of {needed}"))
        );
        if let Some(known) = lock(&self.variants.grown).clone() {
            return Ok(known);
        }
        let mut recipe = self.recipe.clone();
        recipe.bindings.capacities.insert(node.clone(), needed.next_power_of_two());
        let built = engine.build_for_a_request(recipe)?;
        Ok(lock(&self.variants.grown).get_or_insert(built).clone())
    }

    /// Whether this is `earlier`, or has only been given more room since.
    pub fn grew_from(&self, earlier: &Self) -> bool {
        std::ptr::eq(self, earlier)
            || lock(&earlier.variants.grown).clone().is_some_and(|next| self.grew_from(&next))
    }

    /// The same at just the shapes of `inputs`, with all that the data decides left to its tail.
    pub fn without_assumptions(&self, engine: &Shared, inputs: &[Tensor]) -> Result<Arc<Self>> {
        let named = izip!(&self.compiled.plan.inputs, inputs);
        let shapes = named.map(|(port, input)| (port.name.clone(), input.shape().into())).collect();
        let plans = &self.variants.without_assumptions;
        if let Some(known) = lock(plans).select(|known| known.shapes.0 == shapes) {
            return Ok(known.clone());
        }
        let mut recipe = Recipe { bucket: None, ..self.recipe.clone() };
        recipe.bindings = Bindings { shapes, live: Vec::new(), waits_for_data: true, ..recipe.bindings };
        Ok(remembered(plans, engine.build_for_a_request(recipe)?))
    }

    /// That of its tail, which the first outputs that were `handed` over settle. It is `None` if all stays on the host.
    pub fn placement(&self, handed: &[Tensor]) -> Option<&Placement> {
        let tail = self.tail.as_ref().filter(|tail| tail.has_gemms())?;
        Some(self.variants.placement.get_or_init(|| Placement::of(tail, handed)))
    }

    /// Whether it was built for the shapes and values of `given`, or has live axes that hold them.
    fn takes(&self, given: &Bindings) -> bool {
        let is_live = |input: &String, axis| is_live(&self.recipe.bindings, input, axis);
        let fits = |(input, bounds): (&String, &Vec<usize>)| {
            let sizes = &given.shapes[input];
            sizes.len() == bounds.len()
                && izip!(0.., sizes, bounds).all(|(axis, size, bound)| size == bound || is_live(input, axis))
        };
        self.shapes.0.iter().all(fits)
            && self.live.resolve(&given.shapes).is_ok()
            && self.bound.iter().all(|(name, bound)| given.values.get(name) == Some(bound))
    }
}

/// `built`, which joins `plans`.
pub fn remembered(plans: &Plans, built: Arc<Specialization>) -> Arc<Specialization> {
    // Dropping a plan may wait for its tuner, so that happens after the lock is released.
    let _evicted = lock(plans).add(built.clone());
    built
}

impl Placement {
    fn of(tail: &Arc<Tail>, handed: &[Tensor]) -> Self {
        let types = handed.iter().map(Tensor::dtype).collect_vec();
        let resumed = tail.resume(&types, &bindings_of(handed, handed.len()), &truexec_cpu::evaluate);
        let left = resumed.ok().and_then(|resumed| resumed.tail);
        let needs_the_host = left.is_some_and(|left| left.nodes().next() == tail.nodes().next());
        // A loop's variables change with each iteration, and so would a plan that was bound to them.
        let with_body = |(host_loop, body): (_, Tail)| (host_loop, Resumable::new(body.into(), handed.len()));
        // One whose trip count alone is data could be unrolled, but anew for each count.
        let host_loop = tail.first_as_loop().map(with_body);
        Self {
            host_node: (needs_the_host || host_loop.is_some()).then(|| tail.first().into()),
            host_loop,
            rest: Resumable::new(tail.clone(), usize::MAX),
        }
    }
}

impl Resumable {
    fn new(nodes: Arc<Tail>, bindable: usize) -> Self {
        Self { nodes, bindable, plans: Plans::default() }
    }

    /// A plan that takes `inputs`. Once a second size has come, it has a live axis for that.
    ///
    /// It is `None` if the nodes cannot be imported for them. The host then finds out why, or does without a plan.
    pub fn plan_for(&self, engine: &Shared, inputs: &[Tensor]) -> Result<Option<Arc<Specialization>>> {
        let (given, known) = (bindings_of(inputs, self.bindable), lock(&self.plans).clone());
        if let Some(found) = known.iter().find(|plan| plan.takes(&given)) {
            return Ok(Some(found.clone()));
        }
        let resumes =
            Resumption { tail: self.nodes.clone(), types: inputs.iter().map(Tensor::dtype).collect() };
        let build = |bindings| {
            engine.build_for_a_request(Recipe { bindings, resumes: Some(resumes.clone()), bucket: None })
        };
        let widened = known.iter().next().and_then(|last| build(widened(&given, &last.recipe.bindings)).ok());
        match widened.filter(|plan| plan.takes(&given)).map_or_else(|| build(given), Ok) {
            Err(error) if ErrorKind::of(&error) == ErrorKind::BadInput => Ok(None),
            built => Ok(Some(remembered(&self.plans, built?))),
        }
    }
}

/// The shapes of all `inputs`, and the values of the first `bindable`.
fn bindings_of(inputs: &[Tensor], bindable: usize) -> Bindings {
    let named = || inputs.iter().enumerate().map(|(position, input)| (Tail::input_name(position), input));
    Bindings {
        shapes: named().map(|(name, input)| (name, input.shape().into())).collect(),
        values: named().take(bindable).map(|(name, input)| (name, input.clone())).collect(),
        ..Bindings::default()
    }
}

fn is_live(bindings: &Bindings, input: &str, axis: usize) -> bool {
    bindings.live.iter().flat_map(|symbol| &symbol.axes).any(|at| at.input == input && at.axis == axis)
}

/// `given`, in which each axis that has had another size is live, up to a power of two. Those that were alike stay so.
fn widened(given: &Bindings, last: &Bindings) -> Bindings {
    let mut widened = given.clone();
    for (input, sizes) in &given.shapes {
        for (axis, &size, &earlier) in izip!(0.., sizes, &last.shapes[input]) {
            if size != earlier || is_live(last, input, axis) {
                widened.values.remove(input);
                widened
                    .shapes
                    .entry(input.clone())
                    .and_modify(|bounds| bounds[axis] = size.max(earlier).max(MIN_BOUND).next_power_of_two());
                widened = widened.with_live_axis(input, axis, &format!("{earlier}, then {size}"), 0);
            }
        }
    }
    widened
}

//! What a specialization compiles once runs have shown the need, and then shares with every context: itself with more
//! room, itself without assumptions, and its tail resumed on the device.

use crate::engine::{CACHED_SHAPES, Shared};
use crate::specialization::{Recipe, Specialization};
use anyhow::{Result, ensure};
use itertools::{Itertools, izip};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use truexec_error::ErrorKind;
use truexec_import::limits::MAX_SIZE;
use truexec_import::{Bindings, BrokenAssumption, Tail};
use truexec_tensor::Tensor;

#[derive(Default)]
pub struct Variants {
    roomier: Mutex<Option<Arc<Specialization>>>,
    unassuming: Mutex<Option<Arc<Specialization>>>,
    course: OnceLock<Course>,
    /// The most recently built comes first.
    sequels: Mutex<VecDeque<Arc<Specialization>>>,
}

/// How a tail is run.
enum Course {
    /// All on the host: it has too little work for the device, or cannot be resumed.
    Host,
    /// All on the device, now that the values which decide its shapes can be bound.
    Device,
    /// This, its first node, on the host, and the rest on the device.
    HostFirst(Box<Tail>),
}

/// The rest of a run.
pub struct Sequel {
    pub specialization: Arc<Specialization>,
    pub inputs: Vec<Tensor>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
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
        if let Some(known) = lock(&self.variants.roomier).clone() {
            return Ok(known);
        }
        let mut recipe = self.recipe.clone();
        recipe.bindings.capacities.insert(node.clone(), needed.next_power_of_two());
        let built = engine.build_for_a_request(recipe)?;
        Ok(lock(&self.variants.roomier).get_or_insert(built).clone())
    }

    /// The same at just the shapes of `inputs`, with all that the data decides left to its tail.
    pub fn without_assumptions(&self, engine: &Shared, inputs: &[Tensor]) -> Result<Arc<Self>> {
        let named = izip!(&self.compiled.plan.inputs, inputs);
        let shapes = named.map(|(port, input)| (port.name.clone(), input.shape().into())).collect();
        if let Some(known) = lock(&self.variants.unassuming).clone().filter(|known| known.shapes.0 == shapes)
        {
            return Ok(known);
        }
        let mut recipe = Recipe { bucket: None, ..self.recipe.clone() };
        recipe.bindings = Bindings { shapes, live: Vec::new(), waits_for_data: true, ..recipe.bindings };
        let built = engine.build_for_a_request(recipe)?;
        Ok(lock(&self.variants.unassuming).insert(built).clone())
    }

    /// Whether this is `earlier`, or has only been given more room since.
    pub fn grew_from(&self, earlier: &Self) -> bool {
        std::ptr::eq(self, earlier)
            || lock(&earlier.variants.roomier).clone().is_some_and(|next| self.grew_from(&next))
    }

    /// The node that the host runs before the tail is resumed, if any.
    pub fn host_node(&self) -> Option<&Tail> {
        if let Some(Course::HostFirst(first)) = self.variants.course.get() { Some(first) } else { None }
    }

    /// What resumes the tail on the device, from the outputs that the head `handed` over, unless it stays on the host.
    pub fn sequel(&self, engine: &Shared, handed: &[Tensor]) -> Result<Option<Sequel>> {
        let Some(tail) = &self.tail else { return Ok(None) };
        let mut inputs = handed.to_vec();
        match self.variants.course.get_or_init(|| course(tail, handed)) {
            Course::Host => return Ok(None),
            Course::Device => {}
            Course::HostFirst(first) => match first.run(handed, &truexec_cpu::evaluate) {
                Ok(results) => inputs.extend(results),
                // The whole tail has the error, or takes what is no tensor.
                Err(_) => return Ok(None),
            },
        }
        let (given, known) = (bindings_of(&inputs), lock(&self.variants.sequels).clone());
        if let Some(found) = known.iter().find(|sequel| sequel.takes(&given)) {
            return Ok(Some(Sequel { specialization: found.clone(), inputs }));
        }
        let resumes = Some((tail.clone(), inputs.iter().map(Tensor::dtype).collect_vec()));
        let build = |bindings| {
            engine.build_for_a_request(Recipe { bindings, resumes: resumes.clone(), bucket: None }).ok()
        };
        let widened = known.front().and_then(|last| build(widened(&given, &last.recipe.bindings)));
        let built = widened.filter(|sequel| sequel.takes(&given)).or_else(|| build(given));
        let Some(specialization) = built else { return Ok(None) };
        let mut sequels = lock(&self.variants.sequels);
        sequels.truncate(CACHED_SHAPES - 1);
        sequels.push_front(specialization.clone());
        Ok(Some(Sequel { specialization, inputs }))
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

fn course(tail: &Tail, handed: &[Tensor]) -> Course {
    if !tail.has_gemms() {
        return Course::Host;
    }
    let types = handed.iter().map(Tensor::dtype).collect_vec();
    match tail.resume(&types, &bindings_of(handed), &truexec_cpu::evaluate).map(|resumed| resumed.tail) {
        Ok(Some(rest)) if rest.nodes().next() == tail.nodes().next() => {
            Course::HostFirst(tail.first().into())
        }
        _ => Course::Device,
    }
}

fn bindings_of(inputs: &[Tensor]) -> Bindings {
    let bind = |bindings: Bindings, (position, input): (usize, &Tensor)| {
        let name = Tail::input_name(position);
        bindings.with_shape(&name, input.shape()).with_value(name, input.clone())
    };
    inputs.iter().enumerate().fold(Bindings::default(), bind)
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
                    .and_modify(|bounds| bounds[axis] = size.max(earlier).next_power_of_two());
                widened = widened.with_live_axis(input, axis, &format!("{earlier}, then {size}"), 0);
            }
        }
    }
    widened
}

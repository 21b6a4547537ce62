//! A plan with its weights, and the memory in which it runs.

use crate::kernel::{Runnable, buffers};
use crate::memory::{Block, Memory, Span};
use crate::panels::{Packing, Panels};
use crate::threads::with_threads_awake;
use crate::{Pool, WeightKey, Weights};
use anyhow::{Result, bail, ensure};
use bytes::{Bytes, BytesMut};
use itertools::{Itertools, izip};
use rayon::prelude::*;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use truexec_plan::{BufferId, Gemm, Kernel, Place, Plan, Port, Work};
use truexec_tensor::Tensor;

/// The weights that the executables of one model have in common. It keeps none of them alive.
#[derive(Default)]
pub struct Shared {
    plain: Pool<WeightKey, Bytes>,
    packed: Pool<(WeightKey, Packing), Panels>,
}

/// What all runs of a plan share.
pub struct Executable {
    plan: Arc<Plan>,
    kernels: Vec<Runnable>,
    weights: HashMap<BufferId, Arc<Bytes>>,
}

impl Executable {
    /// Runs the plan's setup and packs its weights, but for those that `shared` already has.
    pub fn new(plan: Arc<Plan>, shared: &Shared) -> Result<Self> {
        let source = Weights::new(&plan);
        let read = plan.kernels.iter().flat_map(|kernel| buffers(kernel, packable(&plan, kernel).is_some()));
        let read = read.filter(|&id| plan[id].is_constant()).unique().collect_vec();
        let weight = |id: BufferId| Ok((id, shared.plain.get_or_make(source.key(id), || source.bytes(id))?));
        let weights: HashMap<_, _> = read.into_par_iter().map(weight).collect::<Result<_>>()?;
        let pack = |gemm: &Gemm| {
            let (packing, id) = (Packing::of(gemm), gemm.b.buffer);
            shared.packed.get_or_make((source.key(id), packing), || match weights.get(&id) {
                Some(bytes) => packing.pack(Span::readable(bytes)),
                None => packing.pack(Span::readable(&source.bytes(id)?)),
            })
        };
        let prepare =
            |kernel| Ok(Runnable::new(&plan, kernel, packable(&plan, kernel).map(pack).transpose()?));
        let kernels = plan.kernels.par_iter().map(prepare).collect::<Result<_>>()?;
        Ok(Self { plan, kernels, weights })
    }
}

/// The GEMM of `kernel`, if its `b` is put into panels once for all runs. Codes would grow eightfold there.
fn packable<'a>(plan: &Plan, kernel: &'a Kernel) -> Option<&'a Gemm> {
    match &kernel.work {
        Work::Gemm(gemm) if plan[gemm.b.buffer].is_constant() && gemm.packed.is_none() => Some(gemm),
        _ => None,
    }
}

/// The memory of a plan's states, which the contexts of several plans may share.
pub struct State(Mutex<Vec<Block>>);

impl State {
    /// Zeros for each of the states of `plan`.
    pub fn new(plan: &Plan) -> Result<Self> {
        plan.states.iter().map(|port| Block::zeroed(port.bytes())).try_collect().map(Mutex::new).map(Self)
    }

    /// Lends the bytes of the state at `position`.
    pub fn with_bytes<T>(&self, position: usize, access: impl FnOnce(&mut [u8]) -> T) -> T {
        access(self.lock()[position].as_mut())
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Block>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The intermediate tensors, which the contexts of several plans may share.
pub struct Arena(Mutex<Block>);

impl Arena {
    /// One for plans of up to this many `arena_bytes`.
    pub fn new(bytes: usize) -> Result<Self> {
        Block::zeroed(bytes).map(Mutex::new).map(Self)
    }

    fn lock(&self) -> MutexGuard<'_, Block> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The memory of one run at a time.
pub struct Context {
    state: Arc<State>,
    executable: Arc<Executable>,
    inputs: Vec<Bytes>,
    outputs: Vec<Block>,
    arena: Arc<Arena>,
}

impl Context {
    /// Allocates the outputs, the arena and the states.
    pub fn new(executable: Arc<Executable>) -> Result<Self> {
        let state = Arc::new(State::new(&executable.plan)?);
        let arena = Arc::new(Arena::new(executable.plan.arena_bytes)?);
        Self::on(executable, state, arena)
    }

    /// The same on the `state` of any plan that has the same states, and in an `arena` that is large enough.
    pub fn on(executable: Arc<Executable>, state: Arc<State>, arena: Arc<Arena>) -> Result<Self> {
        let plan = &executable.plan;
        let outputs = plan.outputs.iter().map(|port| Block::zeroed(port.bytes())).try_collect()?;
        let inputs = vec![Bytes::new(); plan.inputs.len()];
        Ok(Self { state, executable, inputs, outputs, arena })
    }

    /// Takes the plan's inputs, in order and without a copy. A shorter one is copied over the start of the last.
    pub fn set_inputs(&mut self, inputs: &[Tensor]) -> Result<()> {
        let ports = &self.executable.plan.inputs;
        let fits = inputs.len() == ports.len()
            && izip!(inputs, ports).all(|(input, port)| input.bytes().len() <= port.bytes());
        ensure!(fits, "the inputs are not those of the plan");
        for (held, input, port) in izip!(&mut self.inputs, inputs, ports) {
            let last = std::mem::replace(held, input.bytes().clone());
            if held.len() < port.bytes() {
                let last = last.try_into_mut().ok().filter(|last| last.len() == port.bytes());
                let mut whole = last.unwrap_or_else(|| BytesMut::zeroed(port.bytes()));
                whole[..held.len()].copy_from_slice(held);
                *held = whole.freeze();
            }
        }
        Ok(())
    }

    /// Runs these of the plan's kernels, and returns the time that each took.
    pub fn run(&mut self, kernels: Range<usize>) -> Result<Vec<Duration>> {
        let Executable { plan, weights, kernels: runnables } = &*self.executable;
        let mut arena = self.arena.lock();
        let arena = Span::writable(arena.as_mut());
        let outputs = self.outputs.iter_mut().map(|output| Span::writable(output.as_mut())).collect_vec();
        let mut states = self.state.lock();
        let states = states.iter_mut().map(|state| Span::writable(state.as_mut())).collect_vec();
        let span = |id: BufferId| match plan[id].place {
            Place::Input(position) => {
                let given = &self.inputs[position];
                ensure!(
                    given.len() == plan[id].bytes(),
                    "the input {} was not set",
                    plan.inputs[position].name
                );
                Ok(Span::readable(given))
            }
            Place::Output(position) => Ok(outputs[position]),
            Place::State(position) => Ok(states[position]),
            Place::Arena(offset) => Ok(arena.part(offset, plan[id].bytes())),
            Place::Stored(_) | Place::Prepared => Ok(Span::readable(&weights[&id])),
        };
        let run = |position: usize| {
            let (started, runnable) = (Instant::now(), &runnables[position]);
            let memory: Memory =
                runnable.buffers.iter().map(|&id| Ok((id, span(id)?))).collect::<Result<_>>()?;
            runnable.run(&memory)?;
            Ok(started.elapsed())
        };
        with_threads_awake(|| kernels.map(run).collect())
    }

    /// Copies of the plan's outputs.
    pub fn outputs(&self) -> Result<Vec<Tensor>> {
        self.live_outputs(&[])
    }

    /// The same, where the first ones have only these `shapes`, and lie dense at the start of their buffers.
    pub fn live_outputs(&self, shapes: &[Vec<usize>]) -> Result<Vec<Tensor>> {
        let output = |(position, port, block): (usize, &Port, &Block)| {
            let shape = shapes.get(position).unwrap_or(&port.shape);
            let bytes = shape.iter().product::<usize>() * port.dtype.size();
            Tensor::from_bytes(port.dtype, &shape[..], block.as_ref()[..bytes].to_vec())
        };
        izip!(0.., &self.executable.plan.outputs, &self.outputs).map(output).collect()
    }

    /// Lends the memory of an output or of a buffer in the arena.
    pub fn with_buffer<T>(&mut self, id: BufferId, access: impl FnOnce(&mut [u8]) -> T) -> Result<T> {
        let buffer = &self.executable.plan[id];
        match buffer.place {
            Place::Output(position) => Ok(access(self.outputs[position].as_mut())),
            Place::Arena(offset) => Ok(access(&mut self.arena.lock().as_mut()[offset..][..buffer.bytes()])),
            _ => bail!("no kernel writes the buffer {id}"),
        }
    }
}

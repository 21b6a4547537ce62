//! A plan with its weights, and the memory in which it runs.

use crate::kernel::{Runnable, buffers};
use crate::memory::{Block, Memory, Span};
use crate::panels::{Packing, Panels};
use crate::{Pool, WeightKey, Weights};
use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use itertools::Itertools;
use rayon::prelude::*;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use truexec_plan::{BufferId, Gemm, Kernel, Place, Plan, Work};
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

/// The GEMM of `kernel`, if its `b` can be packed once for all runs.
fn packable<'a>(plan: &Plan, kernel: &'a Kernel) -> Option<&'a Gemm> {
    match &kernel.work {
        Work::Gemm(gemm) if plan[gemm.b.buffer].is_constant() => Some(gemm),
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

/// The memory of one run at a time.
pub struct Context {
    state: Arc<State>,
    executable: Arc<Executable>,
    inputs: Vec<Bytes>,
    outputs: Vec<Block>,
    arena: Block,
}

impl Context {
    /// Allocates the outputs, the arena and the states.
    pub fn new(executable: Arc<Executable>) -> Result<Self> {
        let state = Arc::new(State::new(&executable.plan)?);
        Self::on(executable, state)
    }

    /// The same on the `state` of any plan that has the same states.
    pub fn on(executable: Arc<Executable>, state: Arc<State>) -> Result<Self> {
        let plan = &executable.plan;
        let outputs = plan.outputs.iter().map(|port| Block::zeroed(port.bytes())).try_collect()?;
        let (inputs, arena) = (vec![Bytes::new(); plan.inputs.len()], Block::zeroed(plan.arena_bytes)?);
        Ok(Self { state, executable, inputs, outputs, arena })
    }

    /// Takes the plan's inputs, in order and without a copy.
    pub fn set_inputs(&mut self, inputs: &[Tensor]) -> Result<()> {
        let ports = &self.executable.plan.inputs;
        let sizes = inputs.iter().map(|input| input.bytes().len());
        ensure!(sizes.eq(ports.iter().map(|port| port.bytes())), "the inputs are not those of the plan");
        self.inputs = inputs.iter().map(|input| input.bytes().clone()).collect();
        Ok(())
    }

    /// Runs these of the plan's kernels, and returns the time that each took.
    pub fn run(&mut self, kernels: Range<usize>) -> Result<Vec<Duration>> {
        let Executable { plan, weights, kernels: runnables } = &*self.executable;
        let arena = Span::writable(self.arena.as_mut());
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
        // From inside the pool, a kernel starts without waking a thread.
        rayon::scope(|_| kernels.map(run).collect())
    }

    /// Copies of the plan's outputs.
    pub fn outputs(&self) -> Result<Vec<Tensor>> {
        let outputs = self.executable.plan.outputs.iter().zip(&self.outputs);
        outputs
            .map(|(port, block)| Tensor::from_bytes(port.dtype, &port.shape[..], block.as_ref().to_vec()))
            .collect()
    }

    /// The memory of an output or of a buffer in the arena.
    pub fn buffer(&mut self, id: BufferId) -> Result<&mut [u8]> {
        let buffer = &self.executable.plan[id];
        let bytes = match buffer.place {
            Place::Output(position) => Some(self.outputs[position].as_mut()),
            Place::Arena(offset) => Some(&mut self.arena.as_mut()[offset..][..buffer.bytes()]),
            _ => None,
        };
        bytes.with_context(|| format!("no kernel writes the buffer {id}"))
    }
}

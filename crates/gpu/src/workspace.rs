//! The memory of one execution context, and where each of a plan's buffers lies in it.

use crate::region::{Block, Region};
use crate::state::State;
use crate::weights::Weights;
use anyhow::{Result, bail};
use itertools::Itertools;
use std::ops::Range;
use std::sync::Arc;
use truexec_cuda::{Address, DeviceBuffer, Gpu, PinnedBuffer, Stream};
use truexec_error::ErrorKind;
use truexec_plan::{ALIGNMENT, Buffer, BufferId, Place, Plan, Port};
use truexec_tensor::{Scalar, Tensor};

/// Where the inputs and then the outputs lie in one block of memory, so that each kind is copied at once.
pub struct Ports {
    pub inputs: Vec<Range<usize>>,
    pub outputs: Vec<Range<usize>>,
    pub bytes: usize,
}

impl Ports {
    pub fn of(plan: &Plan) -> Self {
        let mut bytes = 0;
        let mut place = |port: &Port| {
            let start = bytes;
            bytes += port.bytes().next_multiple_of(ALIGNMENT);
            start..start + port.bytes()
        };
        let inputs = plan.inputs.iter().map(&mut place).collect();
        Self { inputs, outputs: plan.outputs.iter().map(&mut place).collect(), bytes }
    }

    /// The fewest copies that move `ranges`. Starting one takes as long as copying a small gap does.
    pub fn copies(ranges: &[Range<usize>]) -> impl Iterator<Item = Range<usize>> {
        const MAX_GAP: usize = 128 << 10;
        ranges.iter().cloned().coalesce(|first, next| match next.start - first.end <= MAX_GAP {
            true => Ok(first.start..next.end),
            false => Err((first, next)),
        })
    }

    /// The address of each input, and then of each output, in `block`.
    pub fn addresses(&self, block: &Block) -> Vec<Address> {
        self.inputs
            .iter()
            .chain(&self.outputs)
            .map(|range| block.address() + range.start as Address)
            .collect()
    }
}

/// What one inference needs besides the weights.
pub struct Workspace {
    /// The arena and `ports`.
    memory: Region,
    arena_start: usize,
    /// Room for the inputs and outputs, as [`Ports`] places them.
    pub ports: Block,
    state: Arc<State>,
    fault: PinnedBuffer,
}

/// The addresses that one run uses.
pub struct Addresses<'a> {
    pub plan: &'a Plan,
    pub weights: &'a Weights,
    pub workspace: &'a Workspace,
    /// The inputs, and then the outputs.
    pub ports: &'a [Address],
}

/// The arena's buffers and the block of ports, in one region.
struct Layout {
    arena_start: usize,
    ports_start: usize,
    buffers: Vec<Range<usize>>,
}

impl Layout {
    /// The ports go after the arena or before it, whichever the driver rounds up less.
    fn tightest(arena: &[Range<usize>], ports_bytes: usize) -> Self {
        let at = |arena_start: usize, ports_start: usize| {
            let moved = arena.iter().map(|buffer| arena_start + buffer.start..arena_start + buffer.end);
            let buffers = moved.chain(std::iter::once(ports_start..ports_start + ports_bytes)).collect();
            Self { arena_start, ports_start, buffers }
        };
        let arena_bytes = arena.iter().map(|buffer| buffer.end).max().unwrap_or(0);
        std::cmp::min_by_key(at(0, arena_bytes), at(ports_bytes, 0), |layout| {
            Region::footprint(&layout.buffers)
        })
    }
}

impl Workspace {
    /// One with a state of its own.
    pub fn new(gpu: &Gpu, plan: &Plan) -> Result<Self> {
        Self::on(gpu, plan, Arc::new(State::new(gpu, plan)?), None)
    }

    /// It lies in the `shared` memory, if there is any.
    pub fn on(gpu: &Gpu, plan: &Plan, state: Arc<State>, shared: Option<Arc<DeviceBuffer>>) -> Result<Self> {
        let range = |buffer: &Buffer| match buffer.place {
            Place::Arena(offset) => Some(offset..offset + buffer.bytes().next_multiple_of(ALIGNMENT)),
            _ => None,
        };
        let arena = plan.buffers.iter().filter_map(range).collect_vec();
        let ports_bytes = Ports::of(plan).bytes;
        let (memory, arena_start, ports_start) = match shared {
            Some(shared) => (Region::within(shared), ports_bytes, 0),
            None => {
                let Layout { arena_start, ports_start, buffers } = Layout::tightest(&arena, ports_bytes);
                (Region::new(gpu, &buffers)?, arena_start, ports_start)
            }
        };
        Ok(Self {
            ports: memory.block(ports_start),
            memory,
            arena_start,
            state,
            fault: PinnedBuffer::new(gpu, 24)?,
        })
    }

    /// The buffer at `offset` in the arena.
    pub fn intermediate(&self, offset: usize) -> Block {
        self.memory.block(self.arena_start + offset)
    }

    pub fn fault_address(&self) -> Address {
        self.fault.address()
    }

    /// Fails if a finished kernel met an index out of range, and forgets that it did.
    pub fn take_fault(&mut self, plan: &Plan) -> Result<()> {
        let (words, _) = self.fault.as_slice().as_chunks();
        let [number, subscript, size] = [0, 1, 2].map(|word| i64::from_le_bytes(words[word]));
        let Some(kernel) = plan.kernels.get((number - 1) as usize) else { return Ok(()) };
        self.fault.as_mut_slice().fill(0);
        bail!(ErrorKind::BadInput.error(format!(
            "in node {}: the index {subscript} is out of range for an axis of size {size}",
            kernel.origins.join(", ")
        )))
    }
}

impl Addresses<'_> {
    pub fn of(&self, id: BufferId) -> Address {
        match self.plan[id].place {
            Place::Input(position) => self.ports[position],
            Place::Output(position) => self.ports[self.plan.inputs.len() + position],
            Place::Arena(offset) => self.workspace.intermediate(offset).address(),
            Place::State(position) => self.workspace.state.address(position),
            Place::Stored(_) | Place::Prepared => self.weights[&id].address(),
        }
    }
}

/// Inputs by name.
pub type Examples = std::collections::BTreeMap<String, Tensor>;

/// Fills the inputs that have no example with noise, since zeros draw less power and run faster. Indices and masks get ones.
pub fn invent_inputs(stream: &Stream, plan: &Plan, examples: &Examples, block: &Block) -> Result<()> {
    const PERIOD: usize = 65_521;
    let mut random = fastrand::Rng::with_seed(0);
    for (port, range) in plan.inputs.iter().zip(Ports::of(plan).inputs) {
        if let Some(example) = examples.get(&port.name) {
            block.write(stream, range.start, example.bytes())?;
            continue;
        }
        let elements = range.len() / port.dtype.size();
        let pattern = Tensor::from_fn(port.dtype, [elements.min(PERIOD)], |_| match port.dtype {
            dtype if dtype.is_float() => Scalar::Float(2.0 * random.f64() - 1.0),
            dtype if dtype.is_integer() && dtype.size() == 1 => Scalar::Int(random.i8(..).into()),
            _ => Scalar::Int(1),
        });
        block.write(
            stream,
            range.start,
            &pattern.bytes().repeat(elements.div_ceil(PERIOD))[..range.len()],
        )?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ports_go_where_they_waste_least() {
        let arena = [0..3700 << 10, 3700 << 10..7400 << 10, 7400 << 10..8300 << 10];
        let starts_and_footprint = |arena, ports_kib: usize| {
            let layout = Layout::tightest(arena, ports_kib << 10);
            [layout.arena_start, layout.ports_start, Region::footprint(&layout.buffers)]
                .map(|bytes| bytes >> 10)
        };
        assert_eq!(starts_and_footprint(&arena, 2800), [2800, 0, 10240 + 900]);
        assert_eq!(starts_and_footprint(&arena[..2], 900), [0, 7400, 8192 + 900]);
        assert_eq!(starts_and_footprint(&[], 4), [0, 0, 4]);
    }
}

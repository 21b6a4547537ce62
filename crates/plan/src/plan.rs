//! What a back end receives: buffers, and kernels to run on them in order.

use crate::Kernel;
use std::fmt;
use truexec_tensor::{DType, Dims, Tensor};

/// A compiled graph, independent of any device.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The tensors that each run is given, dense and row-major.
    pub inputs: Vec<Port>,
    /// The tensors that each run produces, dense and row-major.
    pub outputs: Vec<Port>,
    /// The tensors that stay on the device from one run to the next, dense and row-major. They start as zeros.
    pub states: Vec<Port>,
    /// Everything that kernels read or write, indexed by [`BufferId`].
    pub buffers: Vec<Buffer>,
    /// Kernels that fill the [`Place::Prepared`] buffers. They run once, on the CPU.
    pub setup: Vec<Kernel>,
    /// The kernels of one inference.
    pub kernels: Vec<Kernel>,
    /// The size of the memory that the [`Place::Arena`] buffers share.
    pub arena_bytes: usize,
    /// The named weights that are only ever used rounded to a narrower type, and so can be stored in it.
    pub narrowed: Vec<(String, DType)>,
    /// Whether functions like `Exp` may be off by as much as the rounding to a 16-bit float.
    pub is_approximate: bool,
    /// Whether `Div` must be correctly rounded even so, because a quotient is cut to a whole number.
    pub divides_exactly: bool,
    /// The attentions and norms that run slower than they might.
    pub near_misses: Vec<NearMiss>,
}

/// A part of the model that is close to a pattern, but was not rewritten.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NearMiss {
    /// What did not happen, such as `attention is not fused`.
    pub outcome: &'static str,
    /// The model's node at which the pattern ends, quoted.
    pub node: String,
    /// The first condition that fails.
    pub reason: String,
}

/// An input or an output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The model's name for it.
    pub name: String,
    /// The element type, which is the model's at any precision.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
}

/// A position in [`Plan::buffers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BufferId(pub usize);

/// A flat array. Kernels address it in elements.
#[derive(Clone, Debug)]
pub struct Buffer {
    /// The element type.
    pub dtype: DType,
    /// The number of elements, padding included.
    pub elements: usize,
    /// Where the memory comes from.
    pub place: Place,
}

/// The source of a buffer's memory. On a GPU each starts at a multiple of [`ALIGNMENT`].
#[derive(Clone, Debug)]
pub enum Place {
    /// The input at this position.
    Input(usize),
    /// The output at this position.
    Output(usize),
    /// The state at this position. Kernels may write it after others have read it.
    State(usize),
    /// Elements from the model, whose bytes may be unaligned.
    Stored(Tensor),
    /// Starts as zeros, and is filled by the setup kernels.
    Prepared,
    /// This many bytes into the arena. Buffers that are never live together overlap.
    Arena(usize),
}

/// The bytes that every offset into the arena is a multiple of.
pub const ALIGNMENT: usize = 256;

impl NearMiss {
    /// The outcome where packing was asked for, and a notable part of the work still runs on padded sequences.
    pub const NOT_PACKED: &str = "tokens are not packed";
}

impl Port {
    /// The size of the tensor.
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }
}

impl Buffer {
    /// The size of the buffer.
    pub fn bytes(&self) -> usize {
        self.elements * self.dtype.size()
    }

    /// Whether the contents are the same in every run.
    pub fn is_constant(&self) -> bool {
        matches!(self.place, Place::Stored(_) | Place::Prepared)
    }
}

impl Plan {
    /// The constant buffers that an inference reads, in order. The others serve only the setup.
    pub fn weights(&self) -> Vec<BufferId> {
        let mut read: Vec<_> =
            self.kernels.iter().flat_map(Kernel::reads).filter(|&id| self[id].is_constant()).collect();
        read.sort_unstable();
        read.dedup();
        read
    }
}

impl std::ops::Index<BufferId> for Plan {
    type Output = Buffer;

    fn index(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0]
    }
}

impl fmt::Display for BufferId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "b{}", self.0)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (id, buffer) in self.buffers.iter().enumerate() {
            let port = |port: &Port| format!("{} {}", port.name, Dims(&port.shape));
            let place = match buffer.place {
                Place::Input(position) => format!("input {}", port(&self.inputs[position])),
                Place::Output(position) => format!("output {}", port(&self.outputs[position])),
                Place::State(position) => format!("state {}", port(&self.states[position])),
                Place::Stored(_) => "stored".into(),
                Place::Prepared => "prepared".into(),
                Place::Arena(offset) => format!("arena + {offset}"),
            };
            writeln!(formatter, "{}: {} x {}, {place}", BufferId(id), buffer.elements, buffer.dtype)?;
        }
        self.setup.iter().try_for_each(|kernel| write!(formatter, "setup {kernel}"))?;
        self.kernels.iter().try_for_each(|kernel| write!(formatter, "{kernel}"))?;
        self.near_misses.iter().try_for_each(|miss| writeln!(formatter, "near miss: {miss}"))
    }
}

impl fmt::Display for NearMiss {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} at {}: {}", self.outcome, self.node, self.reason)
    }
}

//! Buffers, and where in them each node lies.

use crate::sites::axis_order;
use crate::{Buffer, BufferId, COLUMN_GROUP, Options, Place};
use truexec_ir::{Graph, Index, Op, Value};
use truexec_tensor::DType;

/// What the rows of a GEMM's operand are aligned to, in bytes.
pub const ROW_ALIGNMENT: usize = 16;

/// A place for all elements of a node.
#[derive(Clone, Debug, PartialEq)]
pub struct Location {
    pub buffer: BufferId,
    /// The address of each element, in the variables of the node's axes.
    pub address: Index,
}

/// How a tensor fills a buffer of its own.
#[derive(Clone, Copy)]
pub enum Arrangement {
    /// Without gaps, with this axis innermost.
    Dense(usize),
    /// The same, with each run of that axis starting at a multiple of [`ROW_ALIGNMENT`].
    Aligned(usize),
    /// Aligned, with room for `outer_axis` to go on to a multiple of [`COLUMN_GROUP`].
    Weights { innermost: usize, outer_axis: usize },
}

pub struct Layout<'a> {
    pub graph: &'a Graph,
    pub buffers: Vec<Buffer>,
    /// Where each input and each stored constant already is.
    pub given: Vec<Option<Location>>,
    /// Where each node must be written.
    pub stores: Vec<Vec<Location>>,
}

impl Arrangement {
    pub fn row_major(shape: &[usize]) -> Self {
        Self::Dense(shape.len().saturating_sub(1))
    }

    /// The address of each element, and the size of the buffer.
    pub fn addresses(self, shape: &[usize], dtype: DType) -> (Index, usize) {
        let (Self::Dense(innermost) | Self::Aligned(innermost) | Self::Weights { innermost, .. }) = self;
        let mut room = shape.to_vec();
        if !matches!(self, Self::Dense(_)) {
            room[innermost] = room[innermost].next_multiple_of(ROW_ALIGNMENT / dtype.size());
        }
        if let Self::Weights { outer_axis, .. } = self {
            room[outer_axis] = room[outer_axis].next_multiple_of(COLUMN_GROUP);
        }
        let (mut strides, mut elements) = (vec![0; shape.len()], 1);
        for axis in axis_order(shape.len(), innermost).into_iter().rev() {
            strides[axis] = elements;
            elements *= room[axis];
        }
        (Index::dot(&Index::axes(shape), &strides), elements)
    }
}

impl<'a> Layout<'a> {
    /// Gives the inputs, the stored constants and the outputs their buffers. Outputs that are states come last.
    pub fn new(graph: &'a Graph, options: &Options) -> Self {
        let count = graph.nodes.len();
        let mut layout =
            Self { graph, buffers: Vec::new(), given: vec![None; count], stores: vec![Vec::new(); count] };
        let is_port = |(name, _): &&(String, Value)| !options.states.contains_key(name);
        for (value, node) in graph.values().zip(&graph.nodes) {
            let (place, dtype) = match node.op {
                Op::Input(position) => {
                    let ports = graph.inputs[..position].iter().filter(is_port).count();
                    match options.states.get(&graph.inputs[position].0) {
                        Some(&stored) => (Place::State(position - ports), stored),
                        None => (Place::Input(ports), node.dtype),
                    }
                }
                Op::Const(ref constant) => (Place::Stored(constant.tensor.clone()), node.dtype),
                _ => continue,
            };
            layout.given[value.0] =
                Some(layout.locate(value, dtype, Arrangement::row_major(&node.shape), place));
        }
        for (position, &(_, value)) in graph.outputs.iter().take_while(is_port).enumerate() {
            let node = &graph[value];
            let location = layout.locate(
                value,
                node.dtype,
                Arrangement::row_major(&node.shape),
                Place::Output(position),
            );
            if node.elements() > 0 {
                layout.store_at(value, location);
            }
        }
        layout
    }

    /// Has `value` written to a new buffer.
    pub fn allocate(&mut self, value: Value, dtype: DType, arrangement: Arrangement) -> Location {
        let place = if self.graph[value].is_constant { Place::Prepared } else { Place::Arena(0) };
        let location = self.locate(value, dtype, arrangement, place);
        self.store_at(value, location.clone());
        location
    }

    /// Every place that `value` can be read from. The setup cannot read where an inference copies a constant.
    pub fn locations(&self, value: Value) -> impl Iterator<Item = &Location> {
        let is_ready = move |at: &&Location| self.buffer(at).is_constant() || !self.graph[value].is_constant;
        self.given[value.0].iter().chain(&self.stores[value.0]).filter(is_ready)
    }

    pub fn buffer(&self, location: &Location) -> &Buffer {
        &self.buffers[location.buffer.0]
    }

    /// A buffer that holds exactly `value`, dense and row-major, in `dtype`.
    pub fn whole(&mut self, value: Value, dtype: DType) -> BufferId {
        let arrangement = Arrangement::row_major(&self.graph[value].shape);
        let (address, elements) = arrangement.addresses(&self.graph[value].shape, dtype);
        let fits = |location: &&Location| {
            let buffer = self.buffer(location);
            (&location.address, buffer.elements, buffer.dtype) == (&address, elements, dtype)
        };
        let found = self.locations(value).find(fits).map(|location| location.buffer);
        found.unwrap_or_else(|| self.allocate(value, dtype, arrangement).buffer)
    }

    pub fn locate(&mut self, value: Value, dtype: DType, arrangement: Arrangement, place: Place) -> Location {
        let (address, elements) = arrangement.addresses(&self.graph[value].shape, dtype);
        self.buffers.push(Buffer { dtype, elements, place });
        Location { buffer: BufferId(self.buffers.len() - 1), address }
    }

    /// A concatenation is written by writing its parts in place.
    pub fn store_at(&mut self, value: Value, location: Location) {
        let mut pending = vec![(value, location)];
        while let Some((value, location)) = pending.pop() {
            if let Op::Concat(axis) = self.graph[value].op {
                let mut start = 0;
                for &part in &self.graph[value].inputs {
                    let mut coordinates = Index::axes(&self.graph[part].shape);
                    coordinates[axis] = coordinates[axis].clone() + start;
                    start += self.graph[part].shape[axis] as i64;
                    pending.push((part, Location { address: location.address.at(&coordinates), ..location }));
                }
            }
            self.stores[value.0].push(location);
        }
    }
}

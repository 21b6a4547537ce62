//! Which part of its domain a kernel may skip, because all that it would store there lies beyond a live extent.

use crate::layout::Layout;
use crate::schedule::Root;
use crate::{BATCH, BufferId, Domain, Kernel, ROW};
use itertools::Itertools;
use std::collections::{HashMap, HashSet};
use std::fmt;
use truexec_ir::{Graph, Index, LiveAxis, Op, ScalarOp, Value};
use truexec_tensor::DType;

/// An extent that must be computed takes a kernel, and its first reader cannot start early. That pays only if some
/// tensor that it bounds has this many elements.
const MIN_SKIPPED_ELEMENTS: u64 = 1 << 18;

/// A kernel runs only its first `extent * scale` batches or rows, and stores nothing for the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Live {
    /// [`BATCH`] or [`ROW`].
    pub axis: usize,
    /// The buffer that holds the extent, as an `I64`.
    pub buffer: BufferId,
    /// Where in that buffer.
    pub address: usize,
    /// The batches or rows for each unit of the extent, such as the pixels of an image.
    pub scale: usize,
}

impl Live {
    /// The max extent of a kernel with this domain.
    pub fn bound(self, domain: Domain) -> usize {
        (if self.axis == BATCH { domain.batches } else { domain.rows }) / self.scale
    }

    /// The part of `domain` that runs.
    pub fn cut(self, domain: Domain, extent: i64) -> Domain {
        let count = extent.clamp(0, self.bound(domain) as i64) as usize * self.scale;
        if self.axis == BATCH {
            Domain { batches: count, ..domain }
        } else {
            Domain { rows: count, ..domain }
        }
    }
}

impl fmt::Display for Live {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = if self.axis == BATCH { "batches" } else { "rows" };
        write!(formatter, "live {counted} {}[{}] x {}", self.buffer, self.address, self.scale)
    }
}

/// A graph's live axes, and where their extents lie.
pub struct Extents {
    axes: Vec<Vec<Counted>>,
    homes: HashMap<Value, Element>,
}

/// A live axis with `per_unit` elements for each unit of its `extent`, as the windows of a batch of images have.
#[derive(Clone, Copy)]
struct Counted {
    axis: usize,
    extent: Value,
    per_unit: usize,
}

impl Counted {
    fn new(graph: &Graph, value: Value, LiveAxis { axis, extent }: LiveAxis) -> Self {
        let factored = |(&extent, &factor): (&Value, &Value)| {
            let per_unit = usize::try_from(graph.uniform_value(factor)?.to_int()).ok()?;
            graph[value].shape[axis].checked_rem(per_unit).filter(|&rest| rest == 0)?;
            Some(Self { axis, extent, per_unit })
        };
        let factors =
            if graph[extent].op == Op::Map(ScalarOp::Mul) { &graph[extent].inputs[..] } else { &[] };
        factors.iter().zip(factors.iter().rev()).find_map(factored).unwrap_or(Self {
            axis,
            extent,
            per_unit: 1,
        })
    }
}

struct Element {
    buffer: BufferId,
    address: usize,
}

impl Extents {
    /// Has every extent stored. Those that no kernel comes to read are dropped with the other unread stores.
    pub fn place(layout: &mut Layout) -> Self {
        let graph = layout.graph;
        let counted = |(value, axes): (Value, Vec<LiveAxis>)| {
            axes.into_iter().map(|live| Counted::new(graph, value, live)).collect_vec()
        };
        let mut axes = graph.values().zip(graph.live_axes()).map(counted).collect_vec();
        let is_large = |value: &Value| {
            graph[*value].elements() as u64 + graph.flops(*value) / 16 >= MIN_SKIPPED_ELEMENTS
        };
        let of_large: HashSet<_> = graph
            .values()
            .filter(is_large)
            .flat_map(|value| &axes[value.0])
            .map(|live| live.extent)
            .collect();
        let is_free = |extent: Value| {
            graph[extent].inputs.first().is_none_or(|source| matches!(graph[*source].op, Op::Input(_)))
        };
        axes.iter_mut()
            .for_each(|own| own.retain(|live| is_free(live.extent) || of_large.contains(&live.extent)));
        let mut home = |extent: Value| {
            let (source, at) = match &graph[extent].op {
                Op::View { coordinates, fill: None } => (graph[extent].inputs[0], &coordinates[..]),
                _ => (extent, &[][..]),
            };
            match &layout.given[source.0] {
                Some(given) => {
                    Element { buffer: given.buffer, address: given.address.at(at).offset() as usize }
                }
                None => Element { buffer: layout.whole(extent, DType::I64), address: 0 },
            }
        };
        let extents = axes.iter().flatten().map(|live| live.extent).unique();
        Self { homes: extents.map(|extent| (extent, home(extent))).collect(), axes }
    }

    /// The outermost extent that bounds all of a kernel's `roots`.
    pub fn common(&self, layout: &Layout, roots: &[Root], domain: Domain) -> Option<Live> {
        let of_root = |root: &Root| {
            let bounds = |(live, axis): (&Counted, usize)| {
                let count = [domain.batches, domain.rows][axis];
                let units = layout.graph[root.value].shape[live.axis] / live.per_unit;
                let (Element { buffer, address }, scale) = (&self.homes[&live.extent], count / units);
                let unit = root.site.coordinates[live.axis].floor_div(live.per_unit);
                let is_outermost = units > 1
                    && count.is_multiple_of(units)
                    && unit == Index::var(axis, count).floor_div(scale);
                is_outermost.then_some(Live { axis, buffer: *buffer, address: *address, scale })
            };
            self.axes[root.value.0].iter().cartesian_product([BATCH, ROW]).filter_map(bounds).collect_vec()
        };
        let each = roots.iter().map(of_root).collect_vec();
        each.first()?.iter().copied().find(|live| each.iter().all(|own| own.contains(live)))
    }
}

/// A kernel runs whole if its extent is computed only later, or by itself.
pub fn forget_late_extents(kernels: &mut [Kernel]) {
    let mut written_later = HashSet::new();
    for kernel in kernels.iter_mut().rev() {
        written_later.extend(kernel.writes());
        kernel.live.take_if(|live| written_later.contains(&live.buffer));
    }
}

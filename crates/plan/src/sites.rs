//! Finds, for each node, the kernel that could compute it without storing its inputs first.
//!
//! Every matmul, convolution and attention, and most reductions, anchor a kernel. A later node has a *site* in that kernel if
//! each of its elements belongs to one point of the kernel's domain, and all else that it reads is
//! ready before the kernel starts. Epilogues, softmax and the norms all follow from this one rule.

use crate::crops::{self, Guard};
use crate::{COLUMN, Domain, ROW};
use itertools::Itertools;
use std::collections::{HashMap, HashSet};
use truexec_ir::{Atom, Graph, Index, Op, Value};

/// Bounds the length of a program, and with it the compiler's time and stack.
const MAX_MEMBERS: usize = 160;

/// Where a node is computed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    /// The node that anchors the kernel.
    pub anchor: Value,
    /// The node's coordinates at each point of the kernel's domain.
    pub coordinates: Vec<Index>,
    /// The node has no element at the points that these rule out.
    pub guards: Vec<Guard>,
}

impl Site {
    /// A site at which every point has an element.
    pub fn new(anchor: Value, coordinates: Vec<Index>) -> Self {
        Self { anchor, coordinates, guards: Vec::new() }
    }
}

#[derive(Default)]
pub struct Sites {
    sites: Vec<Option<Site>>,
    /// The last anchor that each node depends on.
    pub latest: Vec<Option<Value>>,
    /// The axis of each node that should be contiguous in memory.
    pub innermost: Vec<usize>,
    /// The coordinate that counts along memory, in each node's own axes, where some kernel has a wish for one.
    /// Unlike an axis, it outlives a reshape that merges the channels with the pixels, as GroupNorm's does.
    pub contiguous: Vec<Option<Index>>,
    /// The nodes between an attention's two matmuls, the first included. They are never stored.
    pub scores: HashSet<Value>,
    /// The slices whose site serves to store them, and for nothing else.
    slices: HashSet<Value>,
    /// For each node, the last reduction that anchors a kernel and reads it.
    reduced_in: HashMap<Value, Value>,
}

/// What should be contiguous in memory.
#[derive(Default)]
struct Wish {
    axis: Option<usize>,
    contiguous: Option<Index>,
}

/// The axes of a tensor from outermost to innermost.
pub fn axis_order(rank: usize, innermost: usize) -> Vec<usize> {
    (0..rank).sorted_by_key(|&axis| axis == innermost).collect()
}

/// The coordinates in `shape` of `position`, which counts through the axes in `order`.
pub fn coordinates_in_order(position: &Index, shape: &[usize], order: &[usize]) -> Vec<Index> {
    let digits = position.unflatten(&order.iter().map(|&axis| shape[axis]).collect_vec());
    order.iter().zip(digits).sorted_by_key(|(axis, _)| **axis).map(|(_, digit)| digit).collect()
}

/// The domain of the kernel that `anchor` anchors.
pub fn domain(graph: &Graph, anchor: Value) -> Domain {
    let (node, elements) = (&graph[anchor], graph[anchor].elements());
    match (&node.op, node.shape.last_chunk()) {
        _ if graph.is_depthwise(anchor) => Domain::matrix(elements / node.shape[1], node.shape[1]),
        (&Op::Conv { groups, .. }, _) => {
            Domain { batches: groups, rows: elements / node.shape[1], columns: node.shape[1] / groups }
        }
        (Op::MatMul, Some(&[_, columns])) if graph[node.inputs[1]].shape.len() == 2 => {
            Domain::matrix(elements / columns, columns)
        }
        (Op::MatMul | Op::Attention { .. }, Some(&[rows, columns])) => {
            Domain { batches: elements / rows / columns, rows, columns }
        }
        (Op::Recurrent(_), Some(&[batches, columns])) => {
            Domain { batches, rows: elements / batches / columns, columns }
        }
        (Op::Reduce(_), _) => Domain::matrix(elements, graph[node.inputs[0]].elements() / elements),
        _ => Domain::matrix(elements, 1),
    }
}

/// The coordinates of a stack of matrices at each point of `domain`. Rows may run on through the stack.
pub fn matrix_coordinates(shape: &[usize], domain: Domain) -> Vec<Index> {
    let [batch, row, column] = domain.variables();
    let leading = &shape[..shape.len() - 1];
    let mut coordinates = Index::dot(&[batch, row], &[domain.rows, 1]).unflatten(leading);
    coordinates.push(column);
    coordinates
}

/// The coordinates of images at each point of a domain of groups, pixels and channels.
pub fn image_coordinates(shape: &[usize], domain: Domain) -> Vec<Index> {
    let [group, pixel, channel] = domain.variables();
    let mut coordinates = pixel.unflatten(&[&shape[..1], &shape[2..]].concat());
    coordinates.insert(1, group * domain.columns as i64 + channel);
    coordinates
}

impl Sites {
    pub fn find(graph: &Graph) -> Self {
        let mut sites = Self { scores: scores(graph), ..Self::default() };
        let (mut members, mut wishes) = (vec![0; graph.nodes.len()], Vec::new());
        for (value, node) in graph.values().zip(&graph.nodes) {
            // Constants are ready before any inference starts.
            let awaited = node.inputs.iter().filter(|&&input| graph[input].is_constant == node.is_constant);
            let latest = awaited.filter_map(|input| sites.latest[input.0]).max();
            let Wish { axis, contiguous } = sites.wish(graph, value, &wishes).unwrap_or_default();
            wishes.push(axis);
            sites.contiguous.push(contiguous);
            sites.innermost.push(wishes[value.0].unwrap_or(node.shape.len().saturating_sub(1)));
            let joined = latest.filter(|anchor| members[anchor.0] < MAX_MEMBERS);
            let site = match sites.scores.contains(&value) {
                true => None,
                false => joined
                    .and_then(|anchor| {
                        sites.join(graph, value, anchor).or_else(|| sites.slice(graph, value, anchor))
                    })
                    .or_else(|| {
                        sites
                            .sibling(graph, value, latest)
                            .filter(|site| members[site.anchor.0] < MAX_MEMBERS)
                    })
                    .or_else(|| sites.anchor(graph, value)),
            };
            if matches!(node.op, Op::Reduce(_)) && site.as_ref().is_some_and(|site| site.anchor == value) {
                sites.reduced_in.extend(reduced_nodes(graph, value).into_iter().map(|read| (read, value)));
            }
            site.iter().for_each(|site| members[site.anchor.0] += 1);
            sites.latest.push(site.as_ref().map(|site| site.anchor).or(latest));
            sites.sites.push(site);
        }
        sites
    }

    pub fn get(&self, value: Value) -> Option<&Site> {
        self.sites[value.0].as_ref()
    }

    /// Where each input of `value` is read when `value` is computed at `at`. A gather's data is left out.
    pub fn reads(&self, graph: &Graph, value: Value, at: &Site) -> Vec<(Value, Site)> {
        let (node, anchor) = (&graph[value], at.anchor);
        let same = |inputs: &[Value]| inputs.iter().map(|&input| (input, at.clone())).collect();
        let first = |coordinates| vec![(node.inputs[0], Site::new(anchor, coordinates))];
        let joined =
            node.inputs.first().and_then(|&input| self.get(input)).filter(|site| site.anchor == anchor);
        match (&node.op, joined) {
            (Op::Map(_), _) => same(&node.inputs),
            (Op::Gather { .. }, _) => same(&node.inputs[1..]),
            // Equal coordinates are not always spelled alike, so they are not derived a second time.
            (Op::View { .. } | Op::Reduce(_), Some(site)) if self.get(value) == Some(at) => {
                vec![(node.inputs[0], site.clone())]
            }
            (Op::View { coordinates, .. }, _) => {
                let sizes = &graph[node.inputs[0]].shape;
                let inside = |(index, &size): (&Index, &usize)| match node.op {
                    Op::View { fill: Some(_), .. } => index.at(&at.coordinates).clamped(size),
                    _ => index.at(&at.coordinates),
                };
                first(coordinates.iter().zip(sizes).map(inside).collect())
            }
            (Op::Reduce(_), _) => {
                let reduced = &graph[node.inputs[0]].shape[node.shape.len()..];
                let column = Index::var(COLUMN, reduced.iter().product());
                first([at.coordinates.clone(), column.unflatten(reduced)].concat())
            }
            _ => Vec::new(),
        }
    }

    fn anchor(&self, graph: &Graph, value: Value) -> Option<Site> {
        let (node, domain) = (&graph[value], domain(graph, value));
        let coordinates = match node.op {
            Op::Conv { .. } => image_coordinates(&node.shape, domain),
            Op::MatMul | Op::Attention { .. } => matrix_coordinates(&node.shape, domain),
            Op::Recurrent(_) => {
                let [direction, row, unit] = domain.variables();
                [row.unflatten(&node.shape[..2]), vec![direction, unit]].concat()
            }
            Op::Reduce(_) | Op::Scan(_) | Op::Sort { .. } | Op::Scatter(_) | Op::NonZero | Op::Nms(_) => {
                let order = axis_order(node.shape.len(), self.innermost[value.0]);
                coordinates_in_order(&Index::var(ROW, domain.rows), &node.shape, &order)
            }
            _ => return None,
        };
        Some(Site::new(value, coordinates))
    }

    /// Reductions of the same data, such as a sum and a sum of squares, share a kernel and its pass over the data.
    fn sibling(&self, graph: &Graph, value: Value, latest: Option<Value>) -> Option<Site> {
        matches!(graph[value].op, Op::Reduce(_)).then_some(())?;
        let mut anchors =
            reduced_nodes(graph, value).into_iter().filter_map(|read| self.reduced_in.get(&read));
        let anchor =
            anchors.find(|&&anchor| Some(anchor) > latest && graph[anchor].shape == graph[value].shape)?;
        self.get(*anchor).cloned()
    }

    /// A GEMM can store a slice of its result, but whatever else it did with one would be mostly wasted.
    fn slice(&mut self, graph: &Graph, value: Value, anchor: Value) -> Option<Site> {
        const MAX_PARTS: usize = 8;
        let Op::View { coordinates, fill: None } = &graph[value].op else { return None };
        let source = graph[value].inputs[0];
        let is_gemm = matches!(graph[anchor].op, Op::MatMul | Op::Conv { .. }) && !graph.is_depthwise(anchor);
        (is_gemm && graph[source].elements() <= MAX_PARTS * graph[value].elements()).then_some(())?;
        let Site { coordinates: at, mut guards, .. } = self.joinable(source, anchor)?.clone();
        let coordinates = crops::invert_slice(&graph[value].shape, coordinates, &at, &mut guards)?;
        self.slices.insert(value);
        Some(Site { anchor, coordinates, guards })
    }

    /// The site of `value` in the kernel of `anchor`, if further nodes may be computed from it there.
    fn joinable(&self, value: Value, anchor: Value) -> Option<&Site> {
        self.get(value).filter(|site| site.anchor == anchor && !self.slices.contains(&value))
    }

    fn join(&self, graph: &Graph, value: Value, anchor: Value) -> Option<Site> {
        let node = &graph[value];
        let is_reduction = matches!(graph[anchor].op, Op::Reduce(_));
        if matches!(
            graph[anchor].op,
            Op::Scan(_) | Op::Sort { .. } | Op::Scatter(_) | Op::NonZero | Op::Nms(_)
        ) {
            return None;
        }
        let site_of = |input: Value| self.joinable(input, anchor);
        let uses_column = |coordinates: &[Index]| coordinates.iter().any(|index| index.uses(COLUMN));
        let own @ Domain { columns, .. } = domain(graph, anchor);
        let mut guards = node.inputs.iter().find_map(|&input| site_of(input))?.guards.clone();
        let coordinates = match &node.op {
            Op::Map(_) => {
                let inside = node.inputs.iter().filter(|input| self.latest[input.0] == Some(anchor));
                inside.map(|&input| site_of(input)).all_equal_value().ok()??.coordinates.clone()
            }
            Op::View { coordinates, fill: None } if !is_reduction && is_crop(graph, value) => {
                crops::invert(&node.shape, coordinates, &site_of(node.inputs[0])?.coordinates, &mut guards)?
            }
            Op::View { coordinates, fill: None } => {
                let (source, site) = (&graph[node.inputs[0]], site_of(node.inputs[0])?);
                let position = Index::flatten(coordinates, &source.shape);
                // A row's result may be spread back over the row's columns.
                let (read, repeated): (Vec<_>, Vec<_>) =
                    (0..node.shape.len()).partition(|&axis| position.uses(axis));
                let repeats = repeated.iter().map(|&axis| node.shape[axis]).collect_vec();
                let count: usize = repeats.iter().product();
                let spreads = is_reduction && count == columns && !uses_column(&site.coordinates);
                (node.elements() == source.elements() * count && (count == 1 || spreads)).then_some(())?;
                let extents =
                    (0..node.shape.len()).map(|axis| if read.contains(&axis) { node.shape[axis] } else { 1 });
                let mut point = position
                    .solve(&extents.collect_vec(), &Index::flatten(&site.coordinates, &source.shape))?;
                for (axis, digit) in repeated.into_iter().zip(Index::var(COLUMN, count).unflatten(&repeats)) {
                    point[axis] = digit;
                }
                point
            }
            Op::Reduce(_) if is_reduction && domain(graph, value) == own => {
                let kept = &site_of(node.inputs[0])?.coordinates[..node.shape.len()];
                (!uses_column(kept)).then(|| kept.to_vec())?
            }
            _ => return None,
        };
        Some(Site { anchor, coordinates, guards })
    }

    /// Convolutions want their channels innermost, and matmuls their columns. Whatever follows keeps
    /// the wish of the last of them. `wishes` are those of the earlier nodes.
    fn wish(&self, graph: &Graph, value: Value, wishes: &[Option<usize>]) -> Option<Wish> {
        let node = &graph[value];
        let last = node.shape.len().checked_sub(1)?;
        let along =
            |axis: usize| Wish { axis: Some(axis), contiguous: Some(Index::var(axis, node.shape[axis])) };
        let mut inputs = node.inputs.iter().filter(|&&input| !graph[input].is_constant);
        match &node.op {
            Op::Conv { .. } => Some(along(1)),
            Op::MatMul | Op::Attention { .. } | Op::Recurrent(_) => Some(along(last)),
            Op::Map(_) => {
                let wishing = inputs.filter(|input| self.contiguous[input.0].is_some());
                let input = wishing.max_by_key(|input| (wishes[input.0].is_some(), self.latest[input.0]))?;
                Some(Wish { axis: wishes[input.0], contiguous: self.contiguous[input.0].clone() })
            }
            Op::Concat(_) | Op::Reduce(_) => {
                let wished = inputs.filter_map(|input| Some((self.latest[input.0], wishes[input.0]?)));
                let (_, axis) = wished.max_by_key(|&(latest, _)| latest)?;
                (axis <= last).then(|| along(axis))
            }
            Op::View { coordinates, .. } => {
                // A broadcast, such as that of a row's mean, says nothing of what it is combined with.
                let is_read = |axis: usize| coordinates.iter().any(|index| index.uses(axis));
                (0..=last).all(|axis| node.shape[axis] == 1 || is_read(axis)).then_some(())?;
                let source = inputs.next()?;
                let contiguous = self.contiguous[source.0].as_ref().map(|index| index.at(coordinates));
                let contiguous = contiguous.filter(|index| !index.is_tangled());
                let unit_axis = |index: &Index| (0..=last).rfind(|&axis| index.stride(axis) == Some(1));
                let axis =
                    contiguous.iter().chain(coordinates.get(self.innermost[source.0])).find_map(unit_axis);
                let axis = axis.filter(|&axis| axis < last || contiguous.is_some());
                // Where phases are interleaved, the channel is left with a remainder of each other axis.
                let is_interleaved = |index: &Index| {
                    index.terms().iter().any(|(atom, factor)| *factor > 1 && matches!(atom, Atom::Mod(..)))
                };
                let contiguous = contiguous.filter(|index| axis.is_none() || !is_interleaved(index));
                Some(Wish { axis, contiguous: contiguous.or(axis.and_then(|axis| along(axis).contiguous)) })
            }
            _ => None,
        }
    }
}

/// Whether `view` leaves out some of its source, and less than it keeps.
fn is_crop(graph: &Graph, view: Value) -> bool {
    let (kept, all) = (graph[view].elements(), graph[graph[view].inputs[0]].elements());
    kept < all && all < 2 * kept
}

/// What a reduction reads, and what that is computed from in a few elementwise steps.
fn reduced_nodes(graph: &Graph, reduction: Value) -> Vec<Value> {
    let before = |values: &Vec<Value>| {
        let maps = values.iter().filter(|&&value| matches!(graph[value].op, Op::Map(_)));
        let inputs = maps.flat_map(|&value| graph[value].inputs.iter().copied());
        Some(inputs.filter(|&input| graph[input].is_constant == graph[reduction].is_constant).collect())
    };
    std::iter::successors(Some(graph[reduction].inputs.clone()), before).take(3).flatten().collect()
}

/// The nodes between an attention's two matmuls, the first included.
pub fn scores(graph: &Graph) -> HashSet<Value> {
    let mut scores = HashSet::new();
    for node in graph.nodes.iter().filter(|node| matches!(node.op, Op::Attention { .. })) {
        let (qk, last) = (node.inputs[2], node.inputs[0]);
        let mut between = HashSet::from([qk]);
        for value in (qk.0..=last.0).map(Value) {
            if graph[value].inputs.iter().any(|input| between.contains(input)) {
                between.insert(value);
            }
        }
        scores.extend(between);
    }
    scores
}

//! Decides which nodes are stored. The rest are computed wherever they are read.
//!
//! The graph is walked backwards, so every demand for a node is known when its turn comes.

use crate::layout::{Arrangement, Layout, Location};
use crate::sites::{Site, Sites, coordinates_in_order, matrix_coordinates};
use crate::stems::pixel_site;
use crate::storage::Storage;
use crate::{COLUMN, Domain, Place, ROW, Work, register_type};
use itertools::Itertools;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use truexec_ir::{Graph, Index, KeyRanges, Node, Op, ScalarOp, Value};
use truexec_tensor::DType;

/// Storing an element and loading it again takes about as long as this many operations.
const STORE_COST: usize = 24;
/// A kernel launch takes about as long as this many operations.
const LAUNCH_COST: usize = 1 << 20;
/// Bounds what one node may bring into a program, and with it the compiler's time and stack.
const MAX_INLINED: usize = 96;
/// A smaller mask is cheaper to load than to compute, and so is one that takes more steps.
const MIN_GENERATED_ELEMENTS: usize = 1 << 16;
const MAX_MASK_STEPS: usize = 10;

/// Tells kernels apart. A node that is both an anchor and copied has two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KernelId {
    /// Kernels run in the order of their ids. Setup comes first.
    pub is_runtime: bool,
    after: Option<Value>,
    pub is_copy: bool,
    pub anchor: Value,
    /// The points of a copy. An update in place has fewer than a copy of its result, and so comes before that.
    pub points: usize,
}

/// A node that a kernel writes.
pub struct Root {
    pub value: Value,
    pub site: Site,
    pub locations: Vec<Location>,
    pub source: Source,
}

/// How a kernel comes by what it writes.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Computed,
    /// It copies the node from its home.
    Loaded,
    /// The node is an update in place along this axis, and the site is that of its updates.
    Updates(usize),
}

pub struct Schedule {
    pub kernels: BTreeMap<KernelId, Vec<Root>>,
    /// Where kernels other than its own load each node. Without a home, they compute it.
    pub homes: Vec<Option<Location>>,
    /// The type that each node is rounded to as soon as it is computed, because some reader loads it in that type.
    /// So all readers see the same bits, in whatever kernel they are.
    pub roundings: Vec<Option<DType>>,
}

/// A kernel's need for a node, at a site.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Demand {
    site: Site,
    /// How many times the kernel evaluates it.
    points: usize,
    at_runtime: bool,
}

struct Scheduler<'a, 'graph> {
    graph: &'graph Graph,
    layout: &'a mut Layout<'graph>,
    sites: &'a Sites,
    storage: &'a Storage,
    problems: &'a HashMap<Value, Work>,
    costs: Vec<usize>,
    demands: Vec<HashSet<Demand>>,
    is_table: Vec<bool>,
    schedule: Schedule,
}

/// What an attention kernel evaluates besides its epilogue, and where: the scores, and then any [`KeyRanges`].
pub fn score_sites(graph: &Graph, attention: Value) -> impl Iterator<Item = (Value, Site)> {
    let node = &graph[attention];
    let ranges = KeyRanges::of(node).into_iter().flat_map(|ranges| [ranges.unmasked, ranges.bounds]);
    std::iter::once(node.inputs[0]).chain(ranges).map(move |value| {
        let shape = &graph[value].shape;
        let &[rows, columns] = shape.last_chunk().expect("scores are matrices");
        let domain = Domain { batches: graph[value].elements() / rows / columns, rows, columns };
        // The first matmul anchors nothing else, so it can name these programs.
        (value, Site::new(node.inputs[2], matrix_coordinates(shape, domain)))
    })
}

pub fn schedule<'a>(
    layout: &mut Layout<'a>,
    sites: &Sites,
    storage: &Storage,
    problems: &HashMap<Value, Work>,
) -> Schedule {
    let (graph, count) = (layout.graph, layout.graph.nodes.len());
    let mut scheduler = Scheduler {
        graph,
        layout,
        sites,
        storage,
        problems,
        costs: inlining_costs(graph, sites),
        demands: vec![HashSet::new(); count],
        is_table: vec![false; count],
        schedule: Schedule {
            kernels: BTreeMap::new(),
            homes: vec![None; count],
            roundings: vec![None; count],
        },
    };
    graph.values().rev().for_each(|value| scheduler.visit(value));
    scheduler.schedule
}

/// The operations that computing each node from stored ones may take.
fn inlining_costs(graph: &Graph, sites: &Sites) -> Vec<usize> {
    let mut costs: Vec<usize> = Vec::with_capacity(graph.nodes.len());
    for (value, node) in graph.values().zip(&graph.nodes) {
        let inlined =
            node.inputs.iter().unique().filter(|&&input| graph[input].is_constant == node.is_constant);
        let inherited: usize = inlined.map(|input| costs[input.0]).filter(|&cost| cost <= MAX_INLINED).sum();
        costs.push(match node.op {
            Op::View { fill: None, .. } if is_worth_storing_before(graph, node, inherited) => 0,
            Op::View { fill: None, .. } => inherited,
            Op::Map(_) | Op::View { .. } | Op::Gather { .. } if sites.get(value).is_none() => inherited + 1,
            _ => 0,
        });
    }
    costs
}

/// Whether a view repeats its source so often that the source, which takes `cost`, is sure to be stored.
fn is_worth_storing_before(graph: &Graph, view: &Node, cost: usize) -> bool {
    let source = graph[view.inputs[0]].elements();
    view.elements().saturating_sub(source).saturating_mul(cost) > source * STORE_COST + LAUNCH_COST
}

impl Scheduler<'_, '_> {
    fn visit(&mut self, value: Value) {
        let node = &self.graph[value];
        let demands = std::mem::take(&mut self.demands[value.0]);
        let (mut computed, outside): (Vec<_>, Vec<_>) =
            demands.into_iter().partition(|demand| self.sites.get(value) == Some(&demand.site));
        // An inference copies a constant to its place; what computes the constant runs in the setup.
        let is_copied = |location| !self.layout.buffer(location).is_constant();
        let is_copied = node.is_constant
            && !matches!(node.op, Op::Concat(_))
            && self.layout.stores[value.0].iter().any(is_copied);
        let is_read = self.is_table[value.0] || is_copied || !outside.is_empty();
        let relay = self.relay(value);
        self.schedule.homes[value.0] =
            relay.or_else(|| is_read.then(|| self.home(value, &outside, is_copied))?);
        self.choose_rounding(value);
        if self.schedule.homes[value.0].is_none() {
            computed.extend(outside);
        }
        if !matches!(node.op, Op::Concat(_)) {
            computed.extend(self.add_roots(value));
        }
        let before_the_epilogue = match self.problems.get(&value) {
            Some(Work::Attention(_)) => score_sites(self.graph, value).collect(),
            Some(Work::Stem(_)) => vec![pixel_site(self.graph, value)],
            _ => Vec::new(),
        };
        for (input, site) in before_the_epilogue {
            self.demands[input.0].insert(Demand {
                site,
                points: self.graph[input].elements(),
                at_runtime: true,
            });
        }
        if let Op::Update(axis) = node.op {
            self.add_update(value, axis);
        }
        if matches!(node.op, Op::Gather { .. }) && !computed.is_empty() {
            self.is_table[node.inputs[0].0] = true;
        }
        for demand in computed {
            for (input, site) in self.sites.reads(self.graph, value, &demand.site) {
                let points = if matches!(node.op, Op::Reduce(_)) {
                    self.graph[input].elements()
                } else {
                    demand.points
                };
                self.demands[input.0].insert(Demand { site, points, ..demand });
            }
        }
    }

    /// A narrow home rounds `value`. If that is a view or a concatenation, what it copies is rounded in its place.
    fn choose_rounding(&mut self, value: Value) {
        let (node, roundings) = (&self.graph[value], &mut self.schedule.roundings);
        let home = self.schedule.homes[value.0].as_ref().map(|home| self.layout.buffer(home).dtype);
        let rounding = home.filter(|&dtype| dtype != register_type(dtype) && dtype.size() > 1);
        // What is given has no computation to round, and all its readers load it from one home.
        roundings[value.0] = rounding.or(roundings[value.0]).filter(|_| self.layout.given[value.0].is_none());
        if let (Some(dtype), Op::View { .. } | Op::Concat(_)) = (roundings[value.0], &node.op) {
            let sources = node.inputs.iter().filter(|source| self.storage.types[source.0] == dtype);
            sources.for_each(|source| roundings[source.0] = Some(dtype));
        }
    }

    /// Assigns the writing of `value` to kernels, and returns their demands.
    fn add_roots(&mut self, value: Value) -> Vec<Demand> {
        let (node, layout) = (&self.graph[value], &*self.layout);
        let is_given = layout.given[value.0].is_some();
        let at_runtime = |location: &Location| !matches!(layout.buffer(location).place, Place::Prepared);
        let mut demands = Vec::new();
        if is_given && self.sites.get(value).is_some() {
            let is_runtime = !node.is_constant;
            let id = KernelId { is_runtime, after: Some(value), is_copy: false, anchor: value, points: 0 };
            self.schedule.kernels.insert(id, Vec::new());
        }
        for (is_runtime, is_relayed) in [(false, false), (true, false), (true, true)] {
            let is_due =
                |at: &&Location| at_runtime(at) == is_runtime && self.is_scattered(value, at) == is_relayed;
            let locations = layout.stores[value.0].iter().filter(is_due).cloned().collect_vec();
            let Some(first) = locations.first() else { continue };
            let own =
                self.sites.get(value).filter(|_| !is_given && !is_relayed && is_runtime != node.is_constant);
            let site = own.cloned().unwrap_or_else(|| {
                let stride = |axis: &usize| Reverse(first.address.stride(*axis));
                let order = (0..node.shape.len()).sorted_by_key(stride).collect_vec();
                let coordinates =
                    coordinates_in_order(&Index::var(ROW, node.elements()), &node.shape, &order);
                Site::new(value, coordinates)
            });
            let after = self.sites.latest[value.0].filter(|_| is_runtime != node.is_constant);
            let points = if own.is_none() { node.elements() } else { 0 };
            let id = KernelId { is_runtime, after, is_copy: own.is_none(), anchor: site.anchor, points };
            // A relayed node, and a constant that an inference copies, are loaded from their home.
            let is_loaded =
                is_relayed || is_runtime && node.is_constant && self.schedule.homes[value.0].is_some();
            if !is_loaded {
                demands.push(Demand { site: site.clone(), points: node.elements(), at_runtime: is_runtime });
            }
            let source = if is_loaded { Source::Loaded } else { Source::Computed };
            self.schedule.kernels.entry(id).or_default().push(Root { value, site, locations, source });
        }
        demands
    }

    /// Has the updates of a state stored by the kernel that computes them, if it has their start by then.
    fn add_update(&mut self, value: Value, axis: usize) {
        let (inputs, after) = (&self.graph[value].inputs, self.sites.latest[value.0]);
        let (starts, updates) = (inputs[1], &self.graph[inputs[2]]);
        let is_ready = |site: &&Site| self.sites.latest[starts.0] < Some(site.anchor) && !updates.is_constant;
        let (site, points) = match self.sites.get(inputs[2]).filter(is_ready) {
            Some(site) if self.layout.given[inputs[2].0].is_none() => (site.clone(), 0),
            _ => {
                let points = updates.elements();
                (Site::new(value, Index::var(ROW, points).unflatten(&updates.shape)), points)
            }
        };
        for input in &inputs[1..] {
            let demand = Demand { site: site.clone(), points: updates.elements(), at_runtime: true };
            self.demands[input.0].insert(demand);
        }
        let id = KernelId { is_runtime: true, after, is_copy: points > 0, anchor: site.anchor, points };
        let locations = self.layout.given[value.0].iter().cloned().collect();
        let root = Root { value, site, locations, source: Source::Updates(axis) };
        self.schedule.kernels.entry(id).or_default().push(root);
    }

    /// Whether a depthwise convolution, whose neighbouring threads have neighbouring channels, would write `value`
    /// to `location` an element for each sector.
    fn is_scattered(&self, value: Value, location: &Location) -> bool {
        const MIN_ELEMENTS: usize = 1 << 17;
        let (node, site) = (&self.graph[value], self.sites.get(value));
        let is_large =
            !node.is_constant && !matches!(node.op, Op::Concat(_)) && node.elements() >= MIN_ELEMENTS;
        let has_channels = |site: &Site| {
            site.coordinates.iter().any(|at| *at == Index::var(COLUMN, self.graph[site.anchor].shape[1]))
        };
        site.filter(|site| is_large && self.graph.is_depthwise(site.anchor) && has_channels(site))
            .is_some_and(|site| {
                location.address.at(&site.coordinates).stride(COLUMN).is_some_and(|stride| stride > 8)
            })
    }

    /// A home from which a transpose takes `value` to its scattered locations, if it has any.
    fn relay(&mut self, value: Value) -> Option<Location> {
        let scattered = self.layout.stores[value.0].iter().filter(|at| self.is_scattered(value, at));
        let widest = scattered.map(|at| self.layout.buffer(at).dtype).max_by_key(|dtype| dtype.size())?;
        let channels =
            self.sites.get(value)?.coordinates.iter().position(|at| at.stride(COLUMN) == Some(1))?;
        let dtype = std::cmp::max_by_key(widest, self.storage.types[value.0], |dtype| dtype.size());
        Some(self.layout.allocate(value, dtype, Arrangement::Dense(channels)))
    }

    fn home(&mut self, value: Value, demands: &[Demand], is_copied: bool) -> Option<Location> {
        let (node, dtype) = (&self.graph[value], self.storage.types[value.0]);
        if node.is_constant
            && let Some(home) = self.rearranged_weights(value, demands)
        {
            return Some(home);
        }
        let is_tangled = |demand: &Demand| demand.site.coordinates.iter().any(Index::is_tangled);
        let is_table = self.is_table[value.0] || demands.iter().any(is_tangled);
        if self.sites.scores.contains(&value) || matches!(node.op, Op::View { .. } | Op::Iota) && !is_table {
            return None;
        }
        // Arithmetic on 16-bit floats is done in FP32, so only some nodes are exact in their own type.
        let is_rounded = node.is_constant || node.op == Op::Map(ScalarOp::Cast);
        let is_exact = |location: &&Location| {
            let held = self.layout.buffer(location).dtype;
            let is_given = self.layout.given[value.0].as_ref() == Some(location);
            is_given || held == dtype || held.size() > dtype.size() || held == node.dtype && is_rounded
        };
        if let Some(location) = self.layout.locations(value).find(is_exact) {
            return Some(location.clone());
        }
        let arrangement = Arrangement::Dense(self.sites.innermost[value.0]);
        (is_table || is_copied || !self.is_worth_inlining(value, demands))
            .then(|| self.layout.allocate(value, dtype, arrangement))
    }

    /// A narrow copy of a lookup table, or the filter of a convolution that runs as a sum, with its channels side by side.
    fn rearranged_weights(&mut self, value: Value, demands: &[Demand]) -> Option<Location> {
        let (node, dtype) = (&self.graph[value], self.storage.types[value.0]);
        if dtype.size() < node.dtype.size() {
            // A table that is also a GEMM's weights has such a copy already.
            let tied =
                self.layout.locations(value).find(|&at| self.layout.buffer(at).dtype == dtype).cloned();
            let arrangement = Arrangement::row_major(&node.shape);
            return Some(tied.unwrap_or_else(|| self.layout.allocate(value, dtype, arrangement)));
        }
        let is_filter = |demand: &Demand| {
            let at = &demand.site.coordinates;
            matches!(self.graph[demand.site.anchor].op, Op::Reduce(_))
                && at.len() > 2
                && at[0].uses(ROW)
                && at[1..].iter().all(|index| !index.uses(ROW))
                && at[1..].iter().any(|index| index.uses(COLUMN))
        };
        let is_computed_view = matches!(node.op, Op::View { .. });
        (!is_computed_view && demands.iter().any(|demand| demand.at_runtime && is_filter(demand)))
            .then(|| self.layout.allocate(value, dtype, Arrangement::Dense(0)))
    }

    fn is_worth_inlining(&self, value: Value, demands: &[Demand]) -> bool {
        let node = &self.graph[value];
        // Attention evaluates a mask only in the tiles on its edge, so it need not be in memory.
        let is_in_scores =
            |demand: &Demand| !demand.at_runtime || self.sites.scores.contains(&demand.site.anchor);
        if self.is_generated_mask(value, MAX_MASK_STEPS) && demands.iter().all(is_in_scores) {
            return true;
        }
        // Loading an input converts it for free.
        if node.op == Op::Map(ScalarOp::Cast) && node.dtype == DType::F32 && self.is_input(node.inputs[0]) {
            return true;
        }
        if !matches!(node.op, Op::Map(_) | Op::Gather { .. })
            || node.is_constant && demands.iter().any(|demand| demand.at_runtime)
        {
            return false;
        }
        // A compiler contracts to FMAs as it sees fit, so two kernels need not get the same last bit.
        let is_arithmetic = matches!(node.op, Op::Map(ScalarOp::Add | ScalarOp::Sub | ScalarOp::Mul));
        // Their range reduction is long, and would delay every layer that shares a rotary embedding.
        let is_slow = matches!(node.op, Op::Map(ScalarOp::Sin | ScalarOp::Cos | ScalarOp::Tan));
        if is_slow || is_arithmetic && self.storage.is_compared[value.0] {
            let anchors = demands.iter().map(|demand| &demand.site).chain(self.sites.get(value));
            if !anchors.map(|site| site.anchor).all_equal() {
                return false;
            }
        }
        let cost = match self.sites.get(value) {
            Some(site) if self.follows_from_stored(value, site.anchor) => 2,
            Some(site) if self.follows_from_statistics(value, site.anchor) => 4,
            Some(_) => return false,
            None => self.costs[value.0],
        };
        let points = demands.iter().fold(0usize, |sum, demand| sum.saturating_add(demand.points));
        let repeated = points.saturating_sub(node.elements()).saturating_mul(cost);
        let copies = demands.iter().counts_by(|demand| demand.site.anchor).into_values().max().unwrap_or(0);
        let launch = if self.sites.get(value).is_some() { 0 } else { LAUNCH_COST };
        cost * copies <= MAX_INLINED && copies <= 4 && repeated <= node.elements() * STORE_COST + launch
    }

    /// Whether `value` is a large constant that a few cheap steps compute from small ones, as a causal mask is.
    fn is_generated_mask(&self, value: Value, steps: usize) -> bool {
        use ScalarOp::*;
        let node = &self.graph[value];
        let is_small = |value: Value| self.graph[value].elements() < MIN_GENERATED_ELEMENTS;
        let is_cheap = matches!(
            node.op,
            Op::View { .. }
                | Op::Map(Less | LessEqual | Equal | And | Or | Not | Select | Cast | Add | Sub | Mul | Abs)
        );
        node.is_constant
            && !is_small(value)
            && is_cheap
            && steps > 0
            && node
                .inputs
                .iter()
                .unique()
                .all(|&input| is_small(input) || self.is_generated_mask(input, steps - 1))
    }

    /// Whether a few steps lead from what the kernel of `anchor` stores anyway, or could store in a
    /// single byte, to `value`.
    fn follows_from_stored(&self, value: Value, anchor: Value) -> bool {
        let is_step = |node: &Node| matches!(node.op, Op::Map(_) | Op::View { .. });
        self.follows(value, anchor, 3, &is_step, &|input, user| {
            !self.layout.stores[input.0].is_empty()
                || self.demands[input.0].iter().any(|demand| demand.site.anchor != anchor)
                || self.graph[input].dtype.size() == 1 && user.dtype.size() > 1
        })
    }

    /// Whether a few steps lead to `value` from a GEMM's operand and the statistics of its rows, as from
    /// those of a folded norm. The kernel of `anchor` then stores one number for each row, and no more.
    fn follows_from_statistics(&self, value: Value, anchor: Value) -> bool {
        let (graph, rows) = (self.graph, self.graph[anchor].elements());
        let is_step = |node: &Node| matches!(node.op, Op::Map(_)) && node.elements() > rows;
        let is_at_hand = |input: Value, _: &Node| match self.is_in_kernel(input, anchor) {
            true => {
                matches!(graph[input].op, Op::View { .. }) && graph[graph[input].inputs[0]].elements() == rows
            }
            false => self.is_operand(input),
        };
        matches!(graph[anchor].op, Op::Reduce(_)) && self.follows(value, anchor, 6, &is_step, &is_at_hand)
    }

    /// Whether at most `steps` nodes of the kernel of `anchor` lead to `value` from constants and from inputs that
    /// are at hand for their user.
    fn follows(
        &self,
        value: Value,
        anchor: Value,
        steps: usize,
        is_step: &impl Fn(&Node) -> bool,
        is_at_hand: &impl Fn(Value, &Node) -> bool,
    ) -> bool {
        let node = &self.graph[value];
        let is_reached = |&input: &Value| {
            self.graph[input].is_constant
                || is_at_hand(input, node)
                || self.follows(input, anchor, steps - 1, is_step, is_at_hand)
        };
        steps > 0 && self.is_in_kernel(value, anchor) && is_step(node) && node.inputs.iter().all(is_reached)
    }

    fn is_input(&self, value: Value) -> bool {
        matches!(self.graph[value].op, Op::Input(_))
    }

    fn is_in_kernel(&self, value: Value, anchor: Value) -> bool {
        self.sites.get(value).is_some_and(|site| site.anchor == anchor)
    }

    /// Whether `value`, or what it is a cast of, has its place before any demand for it is known.
    fn is_operand(&self, value: Value) -> bool {
        let node = &self.graph[value];
        let source = if node.op == Op::Map(ScalarOp::Cast) { node.inputs[0] } else { value };
        [value, source].iter().any(|value| !self.layout.stores[value.0].is_empty())
    }
}

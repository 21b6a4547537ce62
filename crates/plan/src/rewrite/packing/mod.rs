//! Packs a padded `[batch, sequence]` pair into one live axis of tokens.
//!
//! Whatever works on each token by itself gets a packed form beside its padded copy, and so does self-attention.
//! A reader that mixes tokens otherwise, such as a pooler, takes the padded copy. For an activation that is a gather
//! from the packed form, with zeros for the tokens that were left out. What nothing reads of either form is dropped.

mod attention;
mod axes;
mod tokens;

use super::dense::{self, Rows};
use super::{Pass, has_weights};
use crate::{NearMiss, Packing, sites};
use anyhow::Result;
use axes::{Grid, TokenAxes};
use itertools::Itertools;
use std::collections::HashSet;
use std::sync::Arc;
use tokens::Tokens;
use truexec_ir::{Builder, Graph, Index, LiveAxis, Mask, Op, ScalarOp, Value};
use truexec_tensor::DType;

/// More of the FLOPs than this on padded sequences are worth telling of.
const NOTABLE_SHARE: f64 = 0.02;

struct Packer {
    tokens: Tokens,
    /// The old graph's.
    live_axes: Vec<Vec<LiveAxis>>,
    /// The request's batch and sequence in the old graph, where those are live.
    request: Vec<LiveAxis>,
    skips_padding: bool,
    /// See [`crate::IgnoredPadding::nodes`].
    ignored: HashSet<Arc<str>>,
    scores: HashSet<Value>,
    /// By old value. A view has none of its own.
    forms: Vec<Option<Form>>,
}

/// The packed form of an old value.
struct Form {
    axes: TokenAxes,
    packed: Value,
    /// Whether it follows from a packed GEMM, so that its padded copy would be costly.
    is_activation: bool,
    /// Whether it follows from the token's own inputs other than the mask.
    has_data: bool,
    /// Whether it follows from the mask, which may give it a value at padding that matters, such as minus infinity.
    has_mask: bool,
    /// Whether zeros may stand for its elements of the tokens that are left out.
    is_droppable: bool,
}

/// A read of a packed form, by each token of its own elements.
struct Found<'a> {
    form: &'a Form,
    within: Vec<Index>,
}

impl Found<'_> {
    fn view(&self, builder: &mut Builder, shape: &[usize]) -> Result<Value> {
        builder.view(self.form.packed, shape, [&[Index::var(0, shape[0])], &self.within[..]].concat())
    }
}

pub fn pack(mut pass: Pass, packing: &Packing) -> Result<Graph> {
    let mut packer = Packer::new(&mut pass, packing)?;
    pass.walk(&mut |pass, value| packer.visit(pass, value))?;
    let padded_work = packer.padded_work(&pass);
    if let Some(heaviest) = padded_work {
        pass.near_miss(NearMiss::NOT_PACKED, heaviest, "it runs on whole padded sequences".into());
    }
    pass.finish(|pass, position, _| packer.output(pass, position, packing))
}

impl Packer {
    /// Finds the tokens, and packs the inputs.
    fn new(pass: &mut Pass, packing: &Packing) -> Result<Self> {
        let (old, live_axes) = (pass.old, pass.old.live_axes());
        let (&(ref name, leader), is_dense) = (&old.inputs[packing.input], pass.options.has_dense_ports);
        let given: Vec<_> = old.inputs.iter().map(|&(_, input)| pass.copy(input)).try_collect()?;
        if is_dense {
            dense::read_inputs(pass)?;
        }
        let request = old.port_axes(name).iter().copied().filter(|live| live.axis < 2).collect_vec();
        let (rows, mask) = (Rows::leading(pass, leader, &request, 2)?, pass.copy(leader)?);
        let tokens = match &packing.padding {
            Some(padding) => {
                Tokens::unmasked(&mut pass.builder, rows, packing.tokens, mask, padding.on_the_left)?
            }
            None => Tokens::all(&mut pass.builder, rows, packing.tokens)?,
        };
        let skips_padding = packing.padding.is_some();
        let mut forms = old.values().map(|_| None).collect_vec();
        for (&(ref name, input), given) in old.inputs.iter().zip(given) {
            let Some(axes) =
                tokens.grid.leading(&old[input].shape).filter(|_| old.port_axes(name) == request)
            else {
                continue;
            };
            let packed = match is_dense {
                true => tokens.rows.read(&mut pass.builder, given, &[tokens.sample, tokens.position])?,
                false => gather(
                    &mut pass.builder,
                    &tokens,
                    given,
                    &axes.shape(tokens.bound),
                    &axes.coordinates(),
                    &[],
                )?,
            };
            pass.builder.declare_live(packed, vec![tokens.live()]);
            let has_mask = skips_padding && input == leader;
            forms[input.0] = Some(Form {
                axes,
                packed,
                is_activation: false,
                has_data: !has_mask,
                has_mask,
                is_droppable: !has_mask,
            });
        }
        let ignored = packing.padding.iter().flat_map(|padding| padding.nodes.iter().cloned()).collect();
        Ok(Self { tokens, live_axes, request, skips_padding, ignored, scores: sites::scores(old), forms })
    }

    /// Makes the packed form of `value` if it has one, and returns the padded copy if that is made from it.
    fn visit(&mut self, pass: &mut Pass, value: Value) -> Result<Option<Value>> {
        let node = &pass.old[value];
        let form = match node.op {
            _ if node.is_constant || self.scores.contains(&value) => None,
            // A classifier reads one token of each sample, which must not cost a padded copy of all.
            Op::View { fill: None, .. } if node.elements() < pass.old[node.inputs[0]].elements() => {
                return self.unpack(pass, value);
            }
            Op::Attention { zero_if_masked } => self.attention(pass, value, zero_if_masked)?,
            _ => self.per_token(pass, value)?,
        };
        let Some(form) = form else { return Ok(None) };
        pass.builder.declare_live(form.packed, vec![self.tokens.live()]);
        self.forms[value.0] = Some(form);
        self.unpack(pass, value)?.map_or_else(|| self.without_nans(pass, value), |padded| Ok(Some(padded)))
    }

    /// The padded copy of a quotient of activations, or of a product with one, as in `mask * h / norm(h)`. The zeros that
    /// stand for the tokens which are left out would make NaN of it, where the model's own values make zero.
    fn without_nans(&self, pass: &mut Pass, value: Value) -> Result<Option<Value>> {
        let (old, node) = (pass.old, &pass.old[value]);
        let form_of = |value: Value| self.forms[value.0].as_ref().filter(|form| form.is_activation);
        let is_computed_padded = |&input: &Value| {
            form_of(viewed(old, input, &Index::axes(&node.shape)).0).is_some_and(|form| !form.is_droppable)
        };
        let may_be_nan = match node.op {
            Op::Map(ScalarOp::Div) => true,
            Op::Map(ScalarOp::Mul) => node.inputs.iter().any(is_computed_padded),
            _ => false,
        };
        let Some(form) = form_of(value).filter(|_| may_be_nan && self.skips_padding && node.dtype.is_float())
        else {
            return Ok(None);
        };
        let inputs: Vec<_> = node.inputs.iter().map(|&input| pass.copy(input)).try_collect()?;
        pass.stand_for(&[value]);
        let (builder, at) = (&mut pass.builder, form.axes.in_grid(self.tokens.grid, &node.shape));
        let is_packed = self.tokens.locate(builder, None)?.is_packed;
        let is_packed = builder.view(is_packed, &node.shape, at[..2].to_vec())?;
        let (own, zero) = (builder.copy(node, &inputs)?, builder.scalar(node.dtype, 0));
        let is_nan = builder.map(ScalarOp::IsNan, &[own])?;
        let cleared = builder.map(ScalarOp::Select, &[is_nan, zero, own])?;
        builder.map(ScalarOp::Select, &[is_packed, own, cleared]).map(Some)
    }

    /// The padded copy of an activation, or of a view of one, as a gather from its packed form.
    fn unpack(&self, pass: &mut Pass, value: Value) -> Result<Option<Value>> {
        let (old, shape) = (pass.old, &pass.old[value].shape);
        let (source, read) = viewed(old, value, &Index::axes(shape));
        let form = self.forms[source.0].as_ref().filter(|form| form.is_activation && form.is_droppable);
        let Some(form) = form else { return Ok(None) };
        pass.stand_for(&[]);
        let at = form.axes.in_grid(self.tokens.grid, &old[source].shape);
        let at = at.iter().map(|index| index.at(&read)).collect_vec();
        let located = self.tokens.locate(&mut pass.builder, None)?;
        located.read(&mut pass.builder, form.packed, shape, &at[..2], &at[2..]).map(Some)
    }

    /// The form of a node that computes each token's elements from that token's.
    fn per_token(&self, pass: &mut Pass, value: Value) -> Result<Option<Form>> {
        let (old, node) = (pass.old, &pass.old[value]);
        let (operands, summed) = match node.op {
            Op::Map(_) | Op::Concat(_) | Op::Scan(_) => (&node.inputs[..], 0),
            Op::Gather { .. } => (&node.inputs[1..], 0),
            Op::Reduce(_) => (&node.inputs[..], old[node.inputs[0]].shape.len() - node.shape.len()),
            Op::MatMul if has_weights(old, value) => (&node.inputs[..1], 1),
            _ => return Ok(None),
        };
        let axes_of = |leader: &Value| {
            let (shape, is_found) = (&old[*leader].shape, |axes: &TokenAxes| {
                self.find(old, *leader, &axes.coordinates()).is_some()
            });
            self.tokens.grid.candidates(shape).find(is_found)
        };
        let Some(read) = operands.iter().find_map(axes_of) else { return Ok(None) };
        let rank = old[operands[0]].shape.len();
        let own_axes = if let Op::Concat(axis) = node.op { axis..axis + 1 } else { rank - summed..rank };
        let Some(own_axes) = own_axes.map(|axis| read.packed_axis(axis)).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };

        let axes = read.resized(&node.shape);
        let each = operands.iter().map(|&operand| (operand, read.resized(&old[operand].shape))).collect_vec();
        let sources = each
            .iter()
            .filter_map(|(operand, axes)| self.find(old, *operand, &axes.coordinates()))
            .collect_vec();
        let [is_activation, has_data, has_mask] =
            [|form: &Form| form.is_activation, |form: &Form| form.has_data, |form: &Form| form.has_mask]
                .map(|holds| sources.iter().any(|found| holds(found.form)));
        let is_ignored = has_data && node.origins.last().is_some_and(|origin| self.ignored.contains(origin));
        let has_mask = has_mask && !is_ignored;
        // Its padded copy could not be a gather, so it would run twice.
        if has_mask && node.op == Op::MatMul {
            return Ok(None);
        }
        let inputs: Vec<_> =
            each.iter().map(|(operand, axes)| self.read(pass, *operand, axes)).try_collect()?;
        let idle_mask =
            self.request_mask(old, value).filter(|mask| axes.packed_axis(mask.live.axis).is_none());
        let packed = if idle_mask.is_some() {
            inputs[1]
        } else {
            self.compute(pass, value, &inputs, &axes, &own_axes)?
        };
        // A scan mixes tokens. It is computed padded, and only passes the axes on, as to RoBERTa's positions.
        let is_own = !matches!(node.op, Op::Scan(_));
        let (has_data, has_mask) = (has_data && is_own, has_mask && is_own);
        // An axis of the token's own may have the same extent, as in the scores of all pairs of tokens.
        let is_live = |own: &LiveAxis| {
            self.live_axes[value.0]
                .iter()
                .any(|live| live.extent == own.extent && axes.packed_axis(live.axis).is_none())
        };
        let is_droppable = is_own
            && (!self.skips_padding || has_data && !has_mask)
            && (self.request.iter().all(is_live) || idle_mask.is_some_and(|mask| mask.fill.to_f64() == 0.0));
        Ok(Some(Form {
            axes,
            packed,
            is_activation: (is_activation || node.op == Op::MatMul) && is_own,
            has_data,
            has_mask,
            is_droppable,
        }))
    }

    /// `value` on the packed `inputs`. It sums or joins along their `own_axes`.
    fn compute(
        &self,
        pass: &mut Pass,
        value: Value,
        inputs: &[Value],
        axes: &TokenAxes,
        own_axes: &[usize],
    ) -> Result<Value> {
        let (node, shape) = (&pass.old[value], axes.shape(self.tokens.bound));
        let unpacked = match node.op {
            Op::Gather { .. } => pass.copy(node.inputs[0])?,
            Op::MatMul => pass.copy(node.inputs[1])?,
            Op::Scan(_) => pass.copy(value)?,
            _ => inputs[0],
        };
        pass.stand_for(&[value]);
        let builder = &mut pass.builder;
        match &node.op {
            Op::Map(_) => builder.copy(node, inputs),
            Op::Concat(_) => builder.concat(inputs, own_axes[0]),
            Op::Reduce(op) => builder.reduce(*op, inputs[0], own_axes, false),
            Op::MatMul => builder.matmul_transposed(inputs[0], unpacked),
            Op::Gather { coordinates, sizes } => {
                let picked = sizes.iter().enumerate().map(|(k, &size)| Index::var(shape.len() + k, size));
                let point = axes.coordinates().into_iter().chain(picked).collect_vec();
                // A stale subscript would be out of range.
                let subscripts: Vec<_> =
                    inputs.iter().map(|&input| builder.mask(input, self.tokens.live(), 0)).try_collect()?;
                let at = coordinates.iter().map(|index| index.at(&point)).collect_vec();
                gather(
                    builder,
                    &self.tokens,
                    unpacked,
                    &shape,
                    &at,
                    &subscripts.into_iter().zip(sizes.iter().copied()).collect_vec(),
                )
            }
            _ => gather(builder, &self.tokens, unpacked, &shape, &axes.coordinates(), &[]),
        }
    }

    /// The packed form that `value` at `at` is a view of, if each token reads only its own.
    fn find(&self, old: &Graph, value: Value, at: &[Index]) -> Option<Found<'_>> {
        let (source, at) = viewed(old, value, at);
        let form = self.forms[source.0].as_ref()?;
        Some(Found { form, within: form.axes.within_token(&at)? })
    }

    /// The elements of any old value for each token: from a packed form if there is one, and else from the padded copy.
    fn read(&self, pass: &mut Pass, value: Value, axes: &TokenAxes) -> Result<Value> {
        let (shape, at) = (axes.shape(self.tokens.bound), axes.coordinates());
        if let Some(found) = self.find(pass.old, value, &at) {
            pass.stand_for(&[value]);
            return found.view(&mut pass.builder, &shape);
        }
        let (source, at) = viewed(pass.old, value, &at);
        let padded = pass.copy(source)?;
        gather(&mut pass.builder, &self.tokens, padded, &shape, &at, &[])
    }

    /// The mask that `value` is, if it only replaces what lies beyond the request's batch or sequence.
    fn request_mask(&self, old: &Graph, value: Value) -> Option<Mask> {
        old.as_mask(value).filter(|mask| self.request.iter().any(|live| live.extent == mask.live.extent))
    }

    fn output(&self, pass: &mut Pass, position: usize, packing: &Packing) -> Result<Value> {
        let (old, is_dense) = (pass.old, pass.options.has_dense_ports);
        let (&(ref name, output), leader) = (&old.outputs[position], old.inputs[packing.input].1);
        let (node, is_like_inputs) = (&old[output], old.port_axes(name) == self.request);
        let has_tokens = packing.padding.as_ref().map_or(is_dense, |padding| padding.has_tokens[position]);
        let Some(axes) = self.tokens.grid.leading(&node.shape).filter(|_| has_tokens && is_like_inputs)
        else {
            return if is_dense { dense::write_output(pass, position) } else { pass.copy(output) };
        };
        let packed = self.read(pass, output, &axes)?;
        let Some(mask) = self.forms[leader.0].as_ref().filter(|_| self.skips_padding) else {
            return Ok(packed);
        };

        let (builder, shape) = (&mut pass.builder, axes.shape(self.tokens.bound));
        let is_unmasked = builder.cast(mask.packed, DType::Bool)?;
        let is_unmasked = builder.view(is_unmasked, &shape, vec![Index::var(0, shape[0])])?;
        let zero = builder.scalar(node.dtype, 0);
        let packed = builder.map(ScalarOp::Select, &[is_unmasked, packed, zero])?;
        if !is_dense {
            let at = Index::axes(&node.shape);
            return self.tokens.locate(builder, None)?.read(builder, packed, &node.shape, &at[..2], &at[2..]);
        }
        let (extent, digits) =
            (self.tokens.rows.extent(builder)?, self.tokens.rows.digits(builder, shape[0])?);
        let (located, at) = (self.tokens.locate(builder, Some([digits[0], digits[1]]))?, Index::axes(&shape));
        let dense = located.read(builder, packed, &shape, &at[..1], &at[1..])?;
        builder.declare_live(dense, vec![LiveAxis { axis: 0, extent }]);
        Ok(dense)
    }

    /// The heaviest of the GEMMs that run padded, if they have a notable share of the work.
    fn padded_work(&self, pass: &Pass) -> Option<Value> {
        let gemms =
            pass.old.values().filter(|&value| !pass.old[value].is_constant && pass.old.flops(value) > 0);
        let is_packed = |value: &Value| {
            self.scores.contains(value) || self.forms[value.0].as_ref().is_some_and(|form| form.is_droppable)
        };
        let (packed, padded): (Vec<_>, Vec<_>) = gemms.partition(is_packed);
        let flops = |values: &[Value]| values.iter().map(|&value| pass.old.flops(value) as f64).sum::<f64>();
        let is_notable = flops(&padded) > NOTABLE_SHARE * flops(&packed);
        padded.into_iter().rev().max_by_key(|&value| pass.old.flops(value)).filter(|_| is_notable)
    }
}

/// What `value` at `at` reads, through any views.
fn viewed(graph: &Graph, value: Value, at: &[Index]) -> (Value, Vec<Index>) {
    match &graph[value].op {
        Op::View { coordinates, fill: None } => {
            viewed(graph, graph[value].inputs[0], &coordinates.iter().map(|index| index.at(at)).collect_vec())
        }
        _ => (value, at.to_vec()),
    }
}

/// A packed form of `shape` that reads `padded` at `at`, which may use each token's sample and position, and `others`
/// as the subscripts of a gather.
fn gather(
    builder: &mut Builder,
    tokens: &Tokens,
    padded: Value,
    shape: &[usize],
    at: &[Index],
    others: &[(Value, usize)],
) -> Result<Value> {
    let (mut subscripts, mut ids) = (others.to_vec(), [0; 2]);
    let Grid { samples, length } = tokens.grid;
    let own =
        [(tokens.grid.sample(), tokens.sample, samples), (tokens.grid.position(), tokens.position, length)];
    for (id, (variable, values, size)) in ids.iter_mut().zip(own) {
        if variable.vars().iter().any(|var| at.iter().any(|index| index.uses(var.id))) {
            *id = shape.len() + subscripts.len();
            subscripts.push((builder.view(values, shape, vec![Index::var(0, shape[0])])?, size));
        }
    }
    builder.gather(padded, shape, at.iter().map(|index| Grid::renumbered(index, ids)).collect(), &subscripts)
}

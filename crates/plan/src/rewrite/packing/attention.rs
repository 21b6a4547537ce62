//! Turns self-attention on padded samples into attention on packed sequences.
//!
//! The scores keep their padded coordinates, so the model's own masks and biases apply as they are.

use super::axes::Grid;
use super::{Form, Packer};
use crate::rewrite::Pass;
use anyhow::Result;
use itertools::Itertools;
use std::collections::HashMap;
use truexec_ir::{Index, KeyRanges, LiveAxis, Value};

impl Packer {
    /// `None` unless its queries, keys and values all belong to the tokens.
    pub(super) fn attention(
        &self,
        pass: &mut Pass,
        value: Value,
        zero_if_masked: bool,
    ) -> Result<Option<Form>> {
        let (old, node, Grid { samples, .. }) = (pass.old, &pass.old[value], self.tokens.grid);
        let (grid, bound, qk) = (self.tokens.grid, self.tokens.bound, node.inputs[2]);
        let batches: usize = node.shape[..node.shape.len() - 2].iter().product();
        let heads = batches / samples;
        // In the variables of a packed form of heads and channels.
        let coordinates = |operand: Value| {
            let (leading, &[rows, width]) = old[operand].shape.split_last_chunk()?;
            let batch = grid.sample() * heads as i64 + Index::var(1, heads);
            let at = [batch.unflatten(leading), vec![grid.position(), Index::var(2, width)]].concat();
            (rows == grid.length && batches.is_multiple_of(samples)).then_some(at)
        };
        let operands = [old[qk].inputs[0], old[qk].inputs[1], node.inputs[1]];
        let find =
            |operand| self.find(old, operand, &coordinates(operand)?).filter(|found| found.form.is_droppable);
        let [Some(q), Some(k), Some(v)] = operands.map(find) else { return Ok(None) };
        let axes = coordinates(value)
            .and_then(|at| grid.candidates(&node.shape).find(|axes| axes.within_token(&at).is_some()));
        let Some(axes) = axes else { return Ok(None) };

        let located = self.tokens.locate(&mut pass.builder, None)?;
        let mut padded = Vec::new();
        for (operand, found) in operands.into_iter().zip([q, k, v]) {
            let (shape, builder) = (&old[operand].shape, &mut pass.builder);
            let (leading, &[_, width]) = shape.split_last_chunk().expect("an operand is a matrix");
            let tokens = found.view(builder, &[bound, heads, width])?;
            let by_head = builder.transpose(tokens, &[1, 0, 2])?;
            let mut at = Index::axes(shape);
            let (channel, position) = (at.remove(leading.len() + 1), at.remove(leading.len()));
            let batch = Index::flatten(&at, leading);
            let token = builder.view(located.token, shape, vec![batch.floor_div(heads), position])?;
            let picked = vec![batch.modulo(heads), Index::var(shape.len(), bound), channel];
            padded.push(builder.gather(by_head, shape, picked, &[(token, bound)])?);
        }
        let (scores, ranges) = self.scores(pass, value, &padded[..2])?;
        pass.stand_for(&[value]);
        let builder = &mut pass.builder;
        let whole =
            builder.attention(scores[&node.inputs[0]], padded[2], scores[&qk], ranges, zero_if_masked)?;
        let sequences = self.tokens.sequences(builder)?;
        let by_head = builder.packed_attention(whole, sequences, heads, bound)?;
        builder.declare_live(by_head, vec![LiveAxis { axis: 1, ..self.tokens.live() }]);
        let by_token = builder.transpose(by_head, &[1, 0, 2])?;
        let packed = builder.reshape(by_token, &axes.shape(bound))?;
        Ok(Some(Form {
            axes,
            packed,
            is_activation: true,
            is_droppable: true,
            has_mask: false,
            has_data: true,
        }))
    }

    /// Copies the nodes between an attention's matmuls onto new queries and keys. A sequence has no key beyond the
    /// live length, so the mask for those is left out.
    fn scores(
        &self,
        pass: &mut Pass,
        attention: Value,
        qk: &[Value],
    ) -> Result<(HashMap<Value, Value>, Option<KeyRanges>)> {
        let (old, node) = (pass.old, &pass.old[attention]);
        let (first, last) = (node.inputs[2], node.inputs[0]);
        pass.stand_for(&[first]);
        let mut copies = HashMap::from([(first, pass.builder.copy(&old[first], qk)?)]);
        for value in (first.0 + 1..=last.0).map(Value) {
            if old[value].inputs.iter().any(|input| copies.contains_key(input)) {
                let inputs = old[value]
                    .inputs
                    .iter()
                    .map(|input| copies.get(input).map_or_else(|| pass.copy(*input), |&copy| Ok(copy)));
                let inputs: Vec<_> = inputs.try_collect()?;
                pass.stand_for(&[value]);
                let is_idle = self.request_mask(old, value).is_some();
                copies.insert(
                    value,
                    if is_idle { inputs[1] } else { pass.builder.copy(&old[value], &inputs)? },
                );
            }
        }
        let ranges = KeyRanges::of(node).filter(|ranges| copies[&ranges.unmasked] != copies[&last]);
        let copied = |KeyRanges { unmasked, bounds }| {
            anyhow::Ok(KeyRanges { unmasked: copies[&unmasked], bounds: pass.copy(bounds)? })
        };
        let ranges = ranges.map(copied).transpose()?;
        Ok((copies, ranges))
    }
}

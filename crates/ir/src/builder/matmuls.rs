//! The nodes that run on tensor cores: matmul, convolution and attention.
//!
//! A matmul of 8-bit integers is `I32`, and one of 8-bit floats is `F32`. Floats up to `F32` and
//! `I8` have fast kernels; the other types are right but slow.

use super::{Builder, broadcast_shapes};
use crate::{KeyRanges, Op, Sequences, Value, WindowAxis};
use anyhow::{Context, Result, ensure};
use truexec_tensor::{DType, Dims};

impl Builder {
    /// NumPy's `matmul`: batch axes broadcast, and a vector stands for a row or a column.
    pub fn matmul(&mut self, a: Value, b: Value) -> Result<Value> {
        let (left, right) = (self.shape(a).to_vec(), self.shape(b).to_vec());
        let ks = (left.last(), right.get(right.len().saturating_sub(2)));
        ensure!(ks.0.is_some() && ks.0 == ks.1, "cannot multiply {} by {}", Dims(&left), Dims(&right));
        let a = if left.len() == 1 { self.reshape(a, &[1, left[0]])? } else { a };
        let b = match right.len() {
            1 => self.reshape(b, &[1, right[0]])?,
            rank => self.move_axis(b, rank - 2, rank - 1)?,
        };
        let result = self.matmul_transposed(a, b)?;
        let mut shape = self.shape(result).to_vec();
        if left.len() == 1 {
            shape.remove(shape.len() - 2);
        }
        if right.len() == 1 {
            shape.pop();
        }
        self.reshape(result, &shape)
    }

    /// `a[.., M, K]` times the transpose of `b[.., N, K]`, with broadcast batch axes.
    pub fn matmul_transposed(&mut self, a: Value, b: Value) -> Result<Value> {
        let dtype = self.accumulator_type(a, b)?;
        let (left, right) = (self.shape(a).to_vec(), self.shape(b).to_vec());
        let mismatch = || format!("cannot multiply {} by the transpose of {}", Dims(&left), Dims(&right));
        let (left_batch, &[m, k]) = left.split_last_chunk().with_context(mismatch)?;
        let (right_batch, &[n, right_k]) = right.split_last_chunk().with_context(mismatch)?;
        ensure!(k == right_k, mismatch());
        let batch = broadcast_shapes([left_batch, right_batch])?;
        let batched = |m, n| [&batch[..], &[m, n]].concat();
        if k == 0 {
            return self.full(dtype, &batched(m, n), 0);
        }
        let a = self.broadcast(a, &batched(m, k))?;
        let b = match right_batch.iter().product() {
            1 => self.reshape(b, &[n, k])?,
            _ => self.broadcast(b, &batched(n, k))?,
        };
        self.push(Op::MatMul, &[a, b], dtype, &batched(m, n))
    }

    /// Convolves `x[N, C, spatial..]` with `weights[O, C / groups, taps..]`.
    pub fn conv(&mut self, x: Value, weights: Value, groups: usize, window: &[WindowAxis]) -> Result<Value> {
        let dtype = self.accumulator_type(x, weights)?;
        let (image, filter) = (self.shape(x), self.shape(weights));
        let shapes = format!("the input {} and the weights {}", Dims(image), Dims(filter));
        let rank = window.len() + 2;
        ensure!(
            rank > 2 && image.len() == rank && filter.len() == rank,
            "{shapes} must both have {} axes",
            rank.max(3)
        );
        let channels_fit =
            groups > 0 && filter[1].checked_mul(groups) == Some(image[1]) && filter[0] % groups == 0;
        ensure!(channels_fit, "the channels of {shapes} do not match in {groups} groups");
        ensure!(
            window.iter().all(|axis| axis.stride > 0 && axis.dilation > 0),
            "strides and dilations must be positive"
        );
        let mut shape = vec![image[0], filter[0]];
        for (axis, (&size, &taps)) in window.iter().zip(image[2..].iter().zip(&filter[2..])) {
            shape
                .push(axis.positions(size, taps).with_context(|| {
                    format!("with {shapes}, the window does not fit; use a larger input")
                })?);
        }
        if image.contains(&0) {
            return self.full(dtype, &shape, 0);
        }
        self.push(Op::Conv { groups, window: window.to_vec() }, &[x, weights], dtype, &shape)
    }

    /// An [`Op::Attention`], whose conditions the caller has established. Only the planner makes these.
    pub fn attention(
        &mut self,
        scores: Value,
        values: Value,
        qk: Value,
        ranges: Option<KeyRanges>,
        zero_if_masked: bool,
    ) -> Result<Value> {
        let (left, right) = (self.shape(scores), self.shape(values));
        let shape = [&left[..left.len() - 1], &right[right.len() - 1..]].concat();
        let mut inputs = vec![scores, values, qk];
        inputs.extend(ranges.into_iter().flat_map(|ranges| [ranges.unmasked, ranges.bounds]));
        self.push(Op::Attention { zero_if_masked }, &inputs, self.dtype(values), &shape)
    }

    /// `attention`, whose batches are each sample's `heads`, on packed tokens; see [`Sequences`].
    pub fn packed_attention(
        &mut self,
        attention: Value,
        sequences: Sequences,
        heads: usize,
        tokens: usize,
    ) -> Result<Value> {
        let node = self.graph[attention].clone();
        let width = node.shape[node.shape.len() - 1];
        let inputs = [&node.inputs[..], &[sequences.table]].concat();
        self.push(node.op, &inputs, node.dtype, &[heads, tokens, width])
    }

    fn accumulator_type(&self, a: Value, b: Value) -> Result<DType> {
        let dtype = self.common_dtype(&[a, b])?;
        ensure!(dtype != DType::Bool, "cannot multiply bool tensors");
        Ok(match dtype {
            DType::I8 | DType::U8 => DType::I32,
            DType::F8E4M3 | DType::F8E5M2 => DType::F32,
            _ => dtype,
        })
    }
}

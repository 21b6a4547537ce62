//! Elementwise nodes, with NumPy's broadcasting.

use super::Builder;
use crate::{Index, Op, ScalarOp, Value};
use anyhow::{Result, ensure};
use itertools::Itertools;
use truexec_tensor::{DType, Dims, Scalar};

/// The shape that all of `shapes` broadcast to.
pub fn broadcast_shapes<'a>(shapes: impl IntoIterator<Item = &'a [usize]>) -> Result<Vec<usize>> {
    let shapes = shapes.into_iter().collect_vec();
    let mut common = vec![1; shapes.iter().map(|shape| shape.len()).max().unwrap_or(0)];
    for shape in &shapes {
        for (known, &size) in common.iter_mut().rev().zip(shape.iter().rev()).filter(|(_, size)| **size != 1)
        {
            let listed = || shapes.iter().map(|shape| Dims(shape)).join(" and ");
            ensure!(
                *known == 1 || *known == size,
                "the shapes {} do not match: {known} against {size}",
                listed()
            );
            *known = size;
        }
    }
    Ok(common)
}

impl Builder {
    /// Applies `op` to broadcast `operands`. For the operations that choose a type, see [`Builder::cast`].
    pub fn map(&mut self, op: ScalarOp, operands: &[Value]) -> Result<Value> {
        ensure!(operands.len() == op.arity(), "{op:?} takes {} operands, not {}", op.arity(), operands.len());
        let dtype = if op.is_test() { DType::Bool } else { self.dtype(operands[operands.len() - 1]) };
        self.map_to(op, operands, dtype)
    }

    /// Applies `op` to `x` and a number of the same type.
    pub fn map_scalar(&mut self, op: ScalarOp, x: Value, number: impl Into<Scalar>) -> Result<Value> {
        let number = self.scalar(self.dtype(x), number);
        self.map(op, &[x, number])
    }

    /// Converts `x` to `dtype`.
    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        self.map_to(ScalarOp::Cast, &[x], dtype)
    }

    /// Rounds the float `x`, already divided by its scale, to `dtype`, and saturates.
    pub fn quantize(&mut self, x: Value, dtype: DType) -> Result<Value> {
        self.map_to(ScalarOp::Quantize, &[x], dtype)
    }

    pub(super) fn map_to(&mut self, op: ScalarOp, operands: &[Value], dtype: DType) -> Result<Value> {
        let has_condition = op == ScalarOp::Select;
        ensure!(!has_condition || self.dtype(operands[0]) == DType::Bool, "the condition must be bool");
        let operand_type = self.common_dtype(&operands[usize::from(has_condition)..])?;
        ensure!(op.accepts(operand_type), "{op:?} is not defined on {operand_type}");
        let shape = broadcast_shapes(operands.iter().map(|&operand| self.shape(operand)))?;
        let operands: Vec<_> =
            operands.iter().map(|&operand| self.broadcast(operand, &shape)).try_collect()?;
        if let Some(simpler) = self.simplified(op, &operands, dtype)? {
            return Ok(simpler);
        }
        // What every operand repeats along an axis is computed once, and repeated afterwards.
        let varies = |axis| operands.iter().any(|&operand| self.varies_along(operand, axis));
        let core = shape
            .iter()
            .enumerate()
            .map(|(axis, &size)| if varies(axis) { size } else { size.min(1) })
            .collect_vec();
        if core == shape {
            return self.push(Op::Map(op), &operands, dtype, &shape);
        }
        let operands: Vec<_> =
            operands.iter().map(|&operand| self.view(operand, &core, Index::axes(&core))).try_collect()?;
        let result = self.push(Op::Map(op), &operands, dtype, &core)?;
        self.broadcast(result, &shape)
    }

    /// Whether elements that differ only in their coordinate on `axis` may differ.
    pub fn varies_along(&self, value: Value, axis: usize) -> bool {
        match &self.graph[value].op {
            Op::View { coordinates, .. } => coordinates.iter().any(|index| index.uses(axis)),
            _ => self.shape(value)[axis] > 1,
        }
    }

    fn simplified(&mut self, op: ScalarOp, operands: &[Value], dtype: DType) -> Result<Option<Value>> {
        use ScalarOp::*;
        let uniform = |k: usize| Some(self.graph.uniform_value(*operands.get(k)?)?.to_f64());
        let x = operands[0];
        Ok(Some(match (op, uniform(0), uniform(1)) {
            (Cast, ..) if self.dtype(x) == dtype => x,
            (Add | Sub, _, Some(0.0)) | (Mul | Div | Pow, _, Some(1.0)) => x,
            (Add, Some(0.0), _) | (Mul, Some(1.0), _) => operands[1],
            (Select, Some(condition), _) => operands[if condition == 0.0 { 2 } else { 1 }],
            (Pow, _, Some(2.0)) => self.map(Mul, &[x, x])?,
            (Pow, _, Some(3.0)) => {
                let square = self.map(Mul, &[x, x])?;
                self.map(Mul, &[square, x])?
            }
            _ => return Ok(None),
        }))
    }
}

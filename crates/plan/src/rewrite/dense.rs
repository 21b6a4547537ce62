//! Reads inputs and writes outputs as a caller has them: dense at their live sizes, and not strided at their bounds.
//!
//! So a request of any shape is one contiguous copy. A tensor with only its outermost axis live is dense already.

use super::Pass;
use anyhow::Result;
use itertools::Itertools;
use truexec_ir::{Builder, Graph, Index, LiveAxis, ScalarOp, Value};
use truexec_tensor::DType;

pub fn lay_out_ports(mut pass: Pass) -> Result<Graph> {
    read_inputs(&mut pass)?;
    pass.walk(&mut |_, _| Ok(None))?;
    pass.finish(|pass, position, _| write_output(pass, position))
}

/// Has each input stand for its tensor at the bounds.
pub fn read_inputs(pass: &mut Pass) -> Result<()> {
    let old = pass.old;
    for &(ref name, input) in &old.inputs {
        if let Some(rows) = Rows::of(pass, input, old.port_axes(name))? {
            let (given, builder) = (pass.copy(input)?, &mut pass.builder);
            let coordinates = rows.coordinates(builder)?;
            pass.copies[input.0] = Some(rows.read(builder, given, &coordinates)?);
        }
    }
    Ok(())
}

/// The dense form of the output at `position`.
pub fn write_output(pass: &mut Pass, position: usize) -> Result<Value> {
    let (name, output) = &pass.old.outputs[position];
    let (output, axes) = (*output, pass.old.port_axes(name));
    let strided = pass.copy(output)?;
    let Some(rows) = Rows::of(pass, output, axes)? else { return Ok(strided) };
    let (builder, count) = (&mut pass.builder, rows.bounds.iter().product());
    let (extent, digits) = (rows.extent(builder)?, rows.digits(builder, count)?);
    let shape = [&[count], &builder.shape(strided)[digits.len()..]].concat();
    let mut subscripts = Vec::new();
    for (digit, &bound) in digits.into_iter().zip(&rows.bounds) {
        subscripts.push((builder.view(digit, &shape, vec![Index::var(0, count)])?, bound));
    }
    let picked = rows.bounds.iter().enumerate().map(|(k, &bound)| Index::var(shape.len() + k, bound));
    let dense = builder.gather(
        strided,
        &shape,
        picked.chain(Index::axes(&shape).split_off(1)).collect(),
        &subscripts,
    )?;
    builder.declare_live(dense, vec![LiveAxis { axis: 0, extent }]);
    Ok(dense)
}

/// The leading axes of a tensor, up to the last live one. Each of their positions is a row of the other axes.
pub struct Rows {
    pub bounds: Vec<usize>,
    /// In the new graph, as `I32` scalars.
    pub sizes: Vec<Value>,
}

impl Rows {
    /// Those of an old value, unless it is dense as it is.
    fn of(pass: &mut Pass, value: Value, axes: &[LiveAxis]) -> Result<Option<Self>> {
        let shape = &pass.old[value].shape;
        let last = axes.last().filter(|last| shape[..last.axis].iter().any(|&size| size > 1));
        last.map(|last| Self::leading(pass, value, axes, last.axis + 1)).transpose()
    }

    /// The first `rank` axes of an old value, whose live ones are among `axes`.
    pub fn leading(pass: &mut Pass, value: Value, axes: &[LiveAxis], rank: usize) -> Result<Self> {
        let bounds = pass.old[value].shape[..rank].to_vec();
        let size = |(axis, &bound): (usize, &usize)| match axes.iter().find(|live| live.axis == axis) {
            Some(live) => pass.copy(live.extent).and_then(|extent| pass.builder.cast(extent, DType::I32)),
            None => Ok(pass.builder.scalar(DType::I32, bound as i64)),
        };
        Ok(Self { sizes: bounds.iter().enumerate().map(size).try_collect()?, bounds })
    }

    /// How many are live.
    pub fn extent(&self, builder: &mut Builder) -> Result<Value> {
        let times = |count, &size: &Value| builder.map(ScalarOp::Mul, &[count, size]);
        let count = self.sizes[1..].iter().try_fold(self.sizes[0], times)?;
        builder.cast(count, DType::I64)
    }

    /// Each position's coordinate on each axis, as tensors that broadcast to the bounds.
    pub fn coordinates(&self, builder: &mut Builder) -> Result<Vec<Value>> {
        let along = |(axis, &bound): (usize, &usize)| {
            let counted = count_up(builder, bound)?;
            builder.view(counted, &self.bounds, vec![Index::var(axis, bound)])
        };
        self.bounds.iter().enumerate().map(along).collect()
    }

    /// The coordinates of the first `count` dense rows. Those of a row that is not live are within the bounds too.
    pub fn digits(&self, builder: &mut Builder, count: usize) -> Result<Vec<Value>> {
        let (mut rest, mut digits) = (count_up(builder, count)?, Vec::new());
        for &size in self.sizes[1..].iter().rev() {
            digits.push(builder.map(ScalarOp::Rem, &[rest, size])?);
            rest = builder.map(ScalarOp::Div, &[rest, size])?;
        }
        digits.push(builder.map_scalar(ScalarOp::Min, rest, self.bounds[0] as i64 - 1)?);
        digits.reverse();
        Ok(digits)
    }

    /// The rows of the `dense` tensor at `coordinates`.
    pub fn read(&self, builder: &mut Builder, dense: Value, coordinates: &[Value]) -> Result<Value> {
        let mut row = coordinates[0];
        for (&coordinate, &size) in coordinates.iter().zip(&self.sizes).skip(1) {
            row = builder.map(ScalarOp::Mul, &[row, size])?;
            row = builder.map(ScalarOp::Add, &[row, coordinate])?;
        }
        // A reshaped table would be copied first.
        let (outer, count) = (builder.shape(row).to_vec(), self.bounds.iter().product());
        let shape = [&outer, &builder.shape(dense)[self.bounds.len()..]].concat();
        let mut axes = Index::axes(&shape);
        let within = axes.split_off(outer.len());
        let row = builder.view(row, &shape, axes)?;
        let at = [Index::var(shape.len(), count).unflatten(&self.bounds), within].concat();
        builder.gather(dense, &shape, at, &[(row, count)])
    }
}

/// `0..count` as `I32`, whose division a GPU does several times as fast.
pub fn count_up(builder: &mut Builder, count: usize) -> Result<Value> {
    let counted = builder.iota(count)?;
    builder.cast(counted, DType::I32)
}

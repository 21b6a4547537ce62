//! The buffers of a plan on the host, and a kernel's parameter that points to them.

use anyhow::{Result, bail, ensure};
use itertools::{Itertools, chain};
use truexec_codegen::{Field, Im2colAxis, Launch, MapAxis, TensorMap};
use truexec_plan::{BufferId, Place, Plan};
use truexec_tensor::Tensor;

/// Memory that is aligned as a GPU's is, since the kernels' vector accesses rely on it.
#[derive(Clone, Copy)]
#[repr(align(16))]
struct Chunk([u8; 16]);

/// What no kernel has written is NaN.
fn filled(bytes: &[u8], size: usize) -> Vec<Chunk> {
    let chunk =
        |number: usize| Chunk(std::array::from_fn(|at| bytes.get(16 * number + at).copied().unwrap_or(0xff)));
    (0..size.div_ceil(16)).map(chunk).collect()
}

pub struct Memory<'a> {
    plan: &'a Plan,
    arena: Vec<Chunk>,
    /// Of each buffer that is not in the arena.
    own: Vec<Vec<Chunk>>,
    fault: [i64; 3],
}

impl<'a> Memory<'a> {
    pub fn new(plan: &'a Plan, inputs: &[Tensor]) -> Result<Self> {
        let (weights, used, mut own) = (truexec_cpu::Weights::new(plan), plan.weights(), Vec::new());
        for (id, buffer) in plan.buffers.iter().enumerate() {
            own.push(match buffer.place {
                Place::Input(position) => filled(inputs[position].bytes(), buffer.bytes()),
                Place::Output(_) => filled(&[], buffer.bytes()),
                _ if used.contains(&BufferId(id)) => filled(&weights.bytes(BufferId(id))?, buffer.bytes()),
                _ => Vec::new(),
            });
        }
        Ok(Self { plan, arena: filled(&[], plan.arena_bytes), own, fault: [0; 3] })
    }

    fn address(&mut self, buffer: BufferId) -> i64 {
        match self.plan[buffer].place {
            Place::Arena(offset) => self.arena.as_mut_ptr() as i64 + offset as i64,
            _ => self.own[buffer.0].as_mut_ptr() as i64,
        }
    }

    pub fn parameter(&mut self, launch: &Launch, is_backwards: bool) -> Result<Vec<u8>> {
        launch.parameter(|field| match field {
            &Field::Pointer { buffer, offset, .. } => {
                Ok((self.address(buffer) + offset).to_le_bytes().into())
            }
            Field::Map(map) => Ok(encoded(map, self.address(map.buffer))),
            Field::Fault => Ok((self.fault.as_mut_ptr() as u64).to_le_bytes().into()),
            Field::Backwards => Ok(i32::from(is_backwards).to_le_bytes().into()),
            Field::Number => Ok(0i32.to_le_bytes().into()),
            Field::NextWeights | Field::NextWeightsBytes => Ok(0i64.to_le_bytes().into()),
            _ => bail!("a host cannot supply {field:?}"),
        })
    }

    pub fn outputs(self) -> Result<Vec<Tensor>> {
        ensure!(self.fault == [0; 3], "an index was out of range");
        let outputs = self.plan.buffers.iter().zip(self.own).filter_map(|(buffer, chunks)| {
            let Place::Output(position) = buffer.place else { return None };
            let bytes = chunks.iter().flat_map(|chunk| chunk.0).take(buffer.bytes()).collect_vec();
            Some(Tensor::from_bytes(buffer.dtype, self.plan.outputs[position].shape.clone(), bytes))
        });
        outputs.collect()
    }
}

/// The 128 bytes that `Map` in `sm90.h` reads.
fn encoded(map: &TensorMap, buffer: i64) -> Vec<u8> {
    let axes = map.axes.iter().flat_map(|&MapAxis { size, stride, box_size }| [size, stride, box_size]);
    let im2col = map
        .im2col
        .iter()
        .flat_map(|&Im2colAxis { lower_corner, upper_corner, stride }| [lower_corner, upper_corner, stride]);
    let axes = axes.map(|number| number as i32).pad_using(5 * 3, |_| 0);
    let words = chain!([map.is_tf32.into(), map.axes.len() as i32], axes, im2col);
    let bytes = chain!((buffer + map.offset).to_le_bytes(), words.flat_map(i32::to_le_bytes));
    bytes.pad_using(128, |_| 0).collect()
}

//! A kernel that is compiled for one tactic, and its binding to memory.

use crate::branches::first_readers;
use crate::library::Module;
use crate::workspace::Addresses;
use anyhow::Result;
use itertools::Itertools;
use std::sync::Arc;
use truexec_codegen::{Field, Im2colAxis, Launch, Machine, Tactic};
use truexec_cuda::{
    Address, Arguments, Geometry, Gpu, GraphBuilder, MapAxis, MapElement, MapWindow, Stream, TensorMap,
};
use truexec_plan::{BufferId, Plan, Work};

/// Compiled and loaded, and not yet bound to memory.
pub struct Kernel {
    pub tactic: Tactic,
    pub module: Arc<Module>,
    launch: Launch,
    geometry: Geometry,
}

/// What a kernel is told of its place in the plan.
#[derive(Clone, Copy, Default)]
pub struct Placement<'a> {
    pub position: usize,
    /// Weights to prefetch into L2 for a later kernel.
    pub next_weights: Option<BufferId>,
    /// Where to store instead of in these buffers.
    pub diverted: &'a [(BufferId, Address)],
}

/// Ready to be launched.
#[derive(Clone)]
pub struct Bound {
    module: Arc<Module>,
    geometry: Geometry,
    arguments: Arguments,
}

impl Kernel {
    pub fn new(
        gpu: &Gpu,
        machine: Machine,
        tactic: Tactic,
        mut launch: Launch,
        module: Arc<Module>,
    ) -> Result<Self> {
        let grid = launch.grid;
        let mut geometry = Geometry::new(grid.ctas, grid.threads);
        (geometry.shared_bytes, geometry.cluster) = (grid.shared_bytes, grid.cluster);
        geometry.overlaps = machine.architecture >= 90;
        if tactic.uses_tensor_cores() {
            module.function.prefer_shared_memory()?;
        }
        if grid.is_persistent {
            // A machine that has fewer SMs than the GPU leaves each CTA more tiles.
            let resident = module.function.resident_blocks(geometry)? * machine.sm_count
                / gpu.properties().multiprocessors;
            geometry.blocks = grid.ctas.min((resident / grid.cluster).max(1) * grid.cluster);
        }
        launch.source = String::new();
        Ok(Self { tactic, module, launch, geometry })
    }

    /// The most tiles that one CTA computes, which only a persistent kernel has more than one of.
    pub fn tiles_per_cta(&self) -> usize {
        self.launch.grid.ctas.div_ceil(self.geometry.blocks)
    }

    /// Binds the kernel as the one at `position` in the plan.
    pub fn bind_in_chain(&self, gpu: &Gpu, addresses: &Addresses, position: usize) -> Result<Bound> {
        let next_weights = next_weights(addresses.plan, position, gpu.properties().cache_bytes as u64 / 2);
        let mut bound = self.bind(gpu, addresses, Placement { position, next_weights, diverted: &[] })?;
        bound.geometry.overlaps &= !first_readers(addresses.plan, position).contains(&position);
        Ok(bound)
    }

    pub fn bind(&self, gpu: &Gpu, addresses: &Addresses, placement: Placement) -> Result<Bound> {
        let parameter = self.launch.parameter(|field| {
            let word = match *field {
                Field::Map(ref map) => return Ok(encode(gpu, map, addresses.of(map.buffer))?.to_bytes()),
                Field::Number => return anyhow::Ok((placement.position as i32).to_le_bytes().into()),
                Field::Backwards => return Ok((placement.position as i32 % 2).to_le_bytes().into()),
                Field::Pointer { buffer, offset, is_written } => {
                    let diverted = placement.diverted.iter().find(|(id, _)| is_written && *id == buffer);
                    diverted.map_or(addresses.of(buffer), |(_, address)| *address).wrapping_add_signed(offset)
                }
                Field::Fault => addresses.workspace.fault_address(),
                Field::NextWeights => placement.next_weights.map_or(0, |id| addresses.of(id)),
                Field::NextWeightsBytes => {
                    placement.next_weights.map_or(0, |id| addresses.plan[id].bytes() as u64 / 16 * 16)
                }
                Field::Int(_) | Field::Long(_) | Field::Divisor(_) | Field::Float(_) => {
                    unreachable!("numbers need no binding")
                }
            };
            Ok(word.to_le_bytes().into())
        })?;
        let mut arguments = Arguments::default();
        arguments.push(parameter);
        Ok(Bound { module: self.module.clone(), geometry: self.geometry, arguments })
    }
}

impl Bound {
    /// Enqueues the kernel. With `uses_pdl`, its prologue runs during the kernel before it in the stream.
    ///
    /// # Safety
    /// The memory that it was bound to must stay allocated until it is done.
    pub unsafe fn launch(&self, stream: &Stream, uses_pdl: bool) -> Result<()> {
        let mut geometry = self.geometry;
        geometry.overlaps &= uses_pdl;
        // SAFETY: the text and the arguments come from one `Launch`, and the caller vouches for the memory.
        unsafe { self.module.function.launch(stream, geometry, &self.arguments) }
    }

    /// Adds the kernel to a graph. With `uses_pdl`, its prologue runs during the one kernel that it follows.
    pub fn add_to(&self, graph: &mut GraphBuilder, after: &[usize], uses_pdl: bool) -> Result<()> {
        let mut geometry = self.geometry;
        geometry.overlaps &= uses_pdl;
        // SAFETY: the text and the arguments come from one `Launch`.
        unsafe { graph.add(&self.module.function, geometry, &self.arguments, after) }
    }
}

/// The weights of the next GEMM, if they would still be in a cache of `room` bytes when it starts.
fn next_weights(plan: &Plan, position: usize, room: u64) -> Option<BufferId> {
    let mut traffic = plan.kernels[position].bytes;
    for kernel in plan.kernels[position + 1..].iter().take(4) {
        if let Work::Gemm(gemm) = &kernel.work {
            let weights = &plan[gemm.b.buffer];
            return (weights.is_constant() && traffic + weights.bytes() as u64 <= room)
                .then_some(gemm.b.buffer);
        }
        traffic += kernel.bytes;
    }
    None
}

fn encode(gpu: &Gpu, map: &truexec_codegen::TensorMap, buffer: Address) -> Result<TensorMap> {
    let (element, address) = (
        if map.is_tf32 { MapElement::Tf32 } else { MapElement::Byte },
        buffer.wrapping_add_signed(map.offset),
    );
    let axes: Vec<_> = map
        .axes
        .iter()
        .map(|axis| MapAxis { size: axis.size, stride: axis.stride, tile: axis.box_size })
        .collect();
    if map.im2col.is_empty() {
        return TensorMap::tiled(gpu, element, address, &axes);
    }
    let window = |axis: &Im2colAxis| MapWindow {
        lower: axis.lower_corner,
        upper: axis.upper_corner,
        stride: axis.stride as u32,
    };
    TensorMap::im2col(gpu, element, address, &axes, &map.im2col.iter().map(window).collect::<Vec<_>>())
}

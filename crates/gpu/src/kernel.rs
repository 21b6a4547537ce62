//! A kernel that is compiled for one tactic, and its binding to memory.

use crate::library::Module;
use crate::workspace::Addresses;
use anyhow::Result;
use std::sync::Arc;
use truexec_codegen::{Field, Launch, Machine, Tactic};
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
pub struct Setting<'a> {
    pub position: usize,
    /// Weights to bring into the cache for a later kernel.
    pub upcoming: Option<BufferId>,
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
    pub fn new(tactic: Tactic, mut launch: Launch, module: Arc<Module>, machine: Machine) -> Result<Self> {
        let grid = launch.grid;
        let mut geometry = Geometry::new(grid.blocks, grid.threads);
        (geometry.shared_bytes, geometry.cluster) = (grid.shared_bytes, grid.cluster);
        geometry.overlaps = machine.architecture >= 90;
        if tactic.uses_tensor_cores() {
            module.function.prefer_shared_memory()?;
        }
        if grid.is_persistent {
            geometry.blocks = grid.blocks.min(module.function.resident_blocks(geometry)?.max(grid.cluster));
        }
        launch.source = String::new();
        Ok(Self { tactic, module, launch, geometry })
    }

    /// Binds the kernel as the one at `position` in the plan.
    pub fn bind_in_chain(&self, gpu: &Gpu, addresses: &Addresses, position: usize) -> Result<Bound> {
        let upcoming = upcoming(addresses.plan, position, gpu.properties().cache_bytes as u64 / 2);
        self.bind(gpu, addresses, Setting { position, upcoming, diverted: &[] })
    }

    pub fn bind(&self, gpu: &Gpu, addresses: &Addresses, setting: Setting) -> Result<Bound> {
        let parameter = self.launch.parameter(|field| {
            let word = match *field {
                Field::Map(ref map) => return Ok(encode(gpu, map, addresses.of(map.buffer))?.to_bytes()),
                Field::Number => return anyhow::Ok((setting.position as i32).to_le_bytes().into()),
                Field::Backwards => return Ok((setting.position as i32 % 2).to_le_bytes().into()),
                Field::Pointer { buffer, offset, is_written } => {
                    let diverted = setting.diverted.iter().find(|(id, _)| is_written && *id == buffer);
                    diverted.map_or(addresses.of(buffer), |(_, address)| *address).wrapping_add_signed(offset)
                }
                Field::Fault => addresses.workspace.fault_address(),
                Field::Upcoming => setting.upcoming.map_or(0, |id| addresses.of(id)),
                Field::UpcomingBytes => {
                    setting.upcoming.map_or(0, |id| addresses.plan[id].bytes() as u64 / 16 * 16)
                }
                Field::Int(_) | Field::Long(_) | Field::Float(_) => unreachable!("numbers need no binding"),
            };
            Ok(word.to_le_bytes().into())
        })?;
        let mut arguments = Arguments::default();
        arguments.push(parameter);
        Ok(Bound { module: self.module.clone(), geometry: self.geometry, arguments })
    }
}

impl Bound {
    /// Enqueues the kernel. With `may_overlap`, its prologue runs during the kernel before it in the stream.
    ///
    /// # Safety
    /// The memory that it was bound to must stay allocated until it is done.
    pub unsafe fn launch(&self, stream: &Stream, may_overlap: bool) -> Result<()> {
        let mut geometry = self.geometry;
        geometry.overlaps &= may_overlap;
        // SAFETY: the text and the arguments come from one `Launch`, and the caller vouches for the memory.
        unsafe { self.module.function.launch(stream, geometry, &self.arguments) }
    }

    /// Adds the kernel to a graph. With `may_overlap`, its prologue runs during the one kernel that it follows.
    pub fn add_to(&self, graph: &mut GraphBuilder, after: &[usize], may_overlap: bool) -> Result<()> {
        let mut geometry = self.geometry;
        geometry.overlaps &= may_overlap;
        // SAFETY: the text and the arguments come from one `Launch`.
        unsafe { graph.add(&self.module.function, geometry, &self.arguments, after) }
    }
}

/// The weights of the next product, if they would still be in a cache of `room` bytes when it starts.
fn upcoming(plan: &Plan, position: usize, room: u64) -> Option<BufferId> {
    let mut traffic = plan.kernels[position].bytes;
    for kernel in plan.kernels[position + 1..].iter().take(4) {
        if let Work::Product(product) = &kernel.work {
            let weights = &plan[product.b.buffer];
            return (weights.is_constant() && traffic + weights.bytes() as u64 <= room)
                .then_some(product.b.buffer);
        }
        traffic += kernel.bytes;
    }
    None
}

fn encode(gpu: &Gpu, map: &truexec_codegen::TensorMap, buffer: Address) -> Result<TensorMap> {
    let (element, address) =
        (if map.is_tf32 { MapElement::Tf32 } else { MapElement::Byte }, buffer + map.offset as Address);
    let axes: Vec<_> = map.axes.iter().map(|&[size, stride, tile]| MapAxis { size, stride, tile }).collect();
    let Some(windows) = map.windows else { return TensorMap::tiled(gpu, element, address, &axes) };
    let windows = windows.map(|[lower, upper, stride]| MapWindow { lower, upper, stride: stride as u32 });
    TensorMap::im2col(gpu, element, address, axes[..].try_into()?, windows)
}

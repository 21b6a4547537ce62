//! CUDA graphs of kernels.
//!
//! They are put together node by node. Capturing a stream would fail, and make the other thread fail too,
//! whenever any thread of the process synchronized the device meanwhile.

use crate::driver::{DRIVER, Handle};
use crate::{Arguments, Function, Geometry, Gpu};
use anyhow::{Context, Result};
use cudarc::driver::sys;
use std::ptr::{null, null_mut};

const DOING: &str = "building a CUDA graph";

/// A graph that is still being put together.
#[derive(Debug)]
pub struct GraphBuilder {
    gpu: Gpu,
    handle: Handle<sys::CUgraph_st>,
    nodes: Vec<Handle<sys::CUgraphNode_st>>,
}

/// Kernels that are launched as a whole, by [`crate::Stream::replay`].
#[derive(Debug)]
pub struct Graph {
    gpu: Gpu,
    pub(crate) handle: Handle<sys::CUgraphExec_st>,
}

impl GraphBuilder {
    /// An empty graph.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        // SAFETY: the driver writes one handle.
        let handle = gpu.query(DOING, |graph| unsafe { DRIVER.cuGraphCreate(graph, 0) })?;
        Ok(Self { gpu: gpu.clone(), handle: Handle(handle), nodes: Vec::new() })
    }

    /// Adds a launch that follows the earlier ones in `after`, which count from 0 as they were added.
    ///
    /// PDL ([`Geometry::overlaps`]) applies if it follows exactly one.
    ///
    /// # Safety
    /// The arguments must match the kernel's parameters.
    pub unsafe fn add(
        &mut self,
        function: &Function,
        geometry: Geometry,
        arguments: &Arguments,
        after: &[usize],
    ) -> Result<()> {
        let earlier = after.iter().map(|&position| Some(self.nodes.get(position)?.0));
        let earlier: Vec<_> =
            earlier.collect::<Option<_>>().context("a launch can follow only earlier ones")?;
        let is_pdl = earlier.len() == 1 && geometry.uses_pdl(&self.gpu);
        let dependencies = if is_pdl { &[][..] } else { &earlier };
        let mut pointers = arguments.pointers();
        let parameters = sys::CUDA_KERNEL_NODE_PARAMS {
            func: function.handle.0,
            gridDimX: geometry.blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: geometry.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: geometry.shared_bytes as u32,
            kernelParams: pointers.as_mut_ptr(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        };
        // SAFETY: the nodes are this graph's, and the driver copies the arguments, which the caller vouches for.
        let node = self.gpu.query(DOING, |node| unsafe {
            let first = if dependencies.is_empty() { null() } else { dependencies.as_ptr() };
            DRIVER.cuGraphAddKernelNode_v2(node, self.handle.0, first, dependencies.len(), &parameters)
        })?;
        self.nodes.push(Handle(node));
        if let Some(sys::CUlaunchAttribute { id, value, .. }) = geometry.cluster_attribute() {
            // SAFETY: the node is alive, and the value is of the kind that the id names.
            self.gpu.call(DOING, || unsafe { DRIVER.cuGraphKernelNodeSetAttribute(node, id, &value) })?;
        }
        if is_pdl {
            let edge = sys::CUgraphEdgeData {
                from_port: sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
                to_port: 0,
                type_: sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
                reserved: [0; 5],
            };
            // SAFETY: both nodes are this graph's, and there is one edge.
            self.gpu.call(DOING, || unsafe {
                DRIVER.cuGraphAddDependencies_v2(self.handle.0, &earlier[0], &node, &edge, 1)
            })?;
        }
        Ok(())
    }

    /// Makes the graph ready to be launched.
    pub fn finish(self) -> Result<Graph> {
        // SAFETY: the graph is alive, and the driver copies it.
        let handle = self
            .gpu
            .query(DOING, |ready| unsafe { DRIVER.cuGraphInstantiateWithFlags(ready, self.handle.0, 0) })?;
        Ok(Graph { gpu: self.gpu.clone(), handle: Handle(handle) })
    }
}

impl Drop for GraphBuilder {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        self.gpu.release(|| unsafe { DRIVER.cuGraphDestroy(self.handle.0) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is ours; the driver lets a run in flight finish first.
        self.gpu.release(|| unsafe { DRIVER.cuGraphExecDestroy(self.handle.0) });
    }
}

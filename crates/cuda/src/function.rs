//! Loaded kernels and their launches.

use crate::driver::{DRIVER, Handle};
use crate::{Gpu, Stream, Version};
use anyhow::Result;
use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUlaunchAttributeID as Id};
use std::ffi::{CString, c_void};

/// The first release whose graphs have edges for programmatic dependent launch (PDL).
const MIN_PDL_VERSION: Version = Version(12, 3);

/// A kernel that is ready to be launched.
#[derive(Debug)]
pub struct Function {
    gpu: Gpu,
    module: Handle<sys::CUmod_st>,
    pub(crate) handle: Handle<sys::CUfunc_st>,
}

/// The threads of a launch, all along `x`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Geometry {
    /// The CTAs (thread blocks) of the grid.
    pub blocks: usize,
    /// The threads of a CTA.
    pub threads: usize,
    /// A CTA's dynamic shared memory.
    pub shared_bytes: usize,
    /// The CTAs of a cluster.
    pub cluster: usize,
    /// Programmatic dependent launch (PDL), from sm_90 on: the kernel may start before the one before it ends,
    /// and must execute `griddepcontrol.wait`. A driver older than CUDA 12.3 launches it as usual.
    #[doc(alias = "PDL")]
    pub overlaps: bool,
}

impl Geometry {
    /// A launch without shared memory, clusters or PDL.
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks, threads, shared_bytes: 0, cluster: 1, overlaps: false }
    }

    pub(crate) fn uses_pdl(self, gpu: &Gpu) -> bool {
        self.overlaps && gpu.properties().driver >= MIN_PDL_VERSION
    }

    pub(crate) fn cluster_attribute(self) -> Option<sys::CUlaunchAttribute> {
        let mut cluster = blank_attribute(Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
        cluster.value.clusterDim.x = self.cluster as u32;
        cluster.value.clusterDim.y = 1;
        cluster.value.clusterDim.z = 1;
        (self.cluster > 1).then_some(cluster)
    }
}

/// The bytes of each of a kernel's parameters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Arguments(Vec<Vec<u8>>);

impl Arguments {
    /// Appends the next parameter.
    pub fn push(&mut self, bytes: impl Into<Vec<u8>>) {
        self.0.push(bytes.into());
    }

    /// What the driver takes. It only reads through them.
    pub(crate) fn pointers(&self) -> Vec<*mut c_void> {
        self.0.iter().map(|bytes| bytes.as_ptr() as *mut c_void).collect()
    }
}

impl Function {
    /// Loads the kernel `name` from an image.
    ///
    /// # Safety
    /// The image must be whole, as [`crate::Nvrtc`] made it: the driver is not told where it ends.
    pub unsafe fn load(gpu: &Gpu, image: &[u8], name: &str) -> Result<Self> {
        const DOING: &str = "loading a kernel";
        // PTX must end in a zero, and a cubin does not mind one.
        let (image, name) = ([image, &[0]].concat(), CString::new(name)?);
        // SAFETY: the image is whole and terminated, and the driver copies it.
        let module =
            gpu.query(DOING, |module| unsafe { DRIVER.cuModuleLoadData(module, image.as_ptr().cast()) })?;
        let mut function =
            Self { gpu: gpu.clone(), module: Handle(module), handle: Handle(std::ptr::null_mut()) };
        // SAFETY: the module is alive, and the name is terminated.
        let handle =
            gpu.query(DOING, |found| unsafe { DRIVER.cuModuleGetFunction(found, module, name.as_ptr()) })?;
        function.handle = Handle(handle);
        // SAFETY: the function is alive, and the driver writes one integer.
        let static_bytes = gpu.query(DOING, |bytes| unsafe {
            DRIVER.cuFuncGetAttribute(bytes, Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle)
        })?;
        let max_dynamic_bytes = gpu.properties().shared_bytes as i32 - static_bytes;
        // SAFETY: the function is alive.
        gpu.call(DOING, || unsafe {
            DRIVER.cuFuncSetAttribute(
                handle,
                Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                max_dynamic_bytes,
            )
        })?;
        Ok(function)
    }

    /// Asks for as much shared memory, and as little L1 cache, as an SM can have.
    ///
    /// Kernels that want different splits cannot run on one SM together.
    pub fn prefer_shared_memory(&self) -> Result<()> {
        let attribute = Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        // SAFETY: the function is alive.
        self.gpu
            .call("loading a kernel", || unsafe { DRIVER.cuFuncSetAttribute(self.handle.0, attribute, 100) })
    }

    /// How many CTAs of this geometry the whole GPU runs at once.
    pub fn resident_blocks(&self, geometry: Geometry) -> Result<usize> {
        const DOING: &str = "reading a kernel's occupancy";
        let Geometry { threads, shared_bytes, cluster, .. } = geometry;
        if cluster > 1 {
            let mut attributes = self.attributes(Geometry { overlaps: false, ..geometry });
            let config =
                config(Geometry { blocks: cluster, ..geometry }, &mut attributes, std::ptr::null_mut());
            // SAFETY: the function and the attributes are alive, and the driver writes one integer.
            let clusters = self.gpu.query(DOING, |count| unsafe {
                DRIVER.cuOccupancyMaxActiveClusters(count, self.handle.0, &config)
            })?;
            return Ok(clusters as usize * cluster);
        }
        // SAFETY: as above.
        let ctas_per_sm = self.gpu.query(DOING, |count| unsafe {
            DRIVER.cuOccupancyMaxActiveBlocksPerMultiprocessor(
                count,
                self.handle.0,
                threads as i32,
                shared_bytes,
            )
        })?;
        Ok(ctas_per_sm as usize * self.gpu.properties().multiprocessors)
    }

    /// Enqueues the kernel.
    ///
    /// # Safety
    /// The arguments must match its parameters, and the memory that it touches must be valid until it is done.
    pub unsafe fn launch(&self, stream: &Stream, geometry: Geometry, arguments: &Arguments) -> Result<()> {
        let mut attributes = self.attributes(geometry);
        let config = config(geometry, &mut attributes, stream.handle.0);
        let mut pointers = arguments.pointers();
        // SAFETY: the driver only reads the arguments, before it returns; the caller vouches for the rest.
        self.gpu.call("launching a kernel", || unsafe {
            DRIVER.cuLaunchKernelEx(&config, self.handle.0, pointers.as_mut_ptr(), std::ptr::null_mut())
        })
    }

    fn attributes(&self, geometry: Geometry) -> Vec<sys::CUlaunchAttribute> {
        let mut pdl = blank_attribute(Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
        pdl.value.programmaticStreamSerializationAllowed = 1;
        geometry.uses_pdl(&self.gpu).then_some(pdl).into_iter().chain(geometry.cluster_attribute()).collect()
    }
}

fn blank_attribute(id: Id) -> sys::CUlaunchAttribute {
    // SAFETY: an attribute is integers and padding, and zero is the id that is ignored.
    sys::CUlaunchAttribute { id, ..unsafe { std::mem::zeroed() } }
}

fn config(
    geometry: Geometry,
    attributes: &mut [sys::CUlaunchAttribute],
    stream: sys::CUstream,
) -> sys::CUlaunchConfig {
    sys::CUlaunchConfig {
        gridDimX: geometry.blocks as u32,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: geometry.threads as u32,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: geometry.shared_bytes as u32,
        hStream: stream,
        attrs: attributes.as_mut_ptr(),
        numAttrs: attributes.len() as u32,
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and unloading waits for its kernels.
        self.gpu.release(|| unsafe { DRIVER.cuModuleUnload(self.module.0) });
    }
}

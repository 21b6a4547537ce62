//! Tensor maps, which describe tensors to TMA, the Tensor Memory Accelerator of Hopper and later GPUs.

use crate::driver::DRIVER;
use crate::{Address, Gpu};
use anyhow::{Result, bail};
use cudarc::driver::sys::{self, CUtensorMapDataType as DataType, CUtensorMapSwizzle as Swizzle};

const NO_INTERLEAVE: sys::CUtensorMapInterleave = sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
const L2_PROMOTION: sys::CUtensorMapL2promotion =
    sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
const ZERO_FILL: sys::CUtensorMapFloatOOBfill =
    sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;

/// What the innermost axis of a map counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MapElement {
    /// Bytes, copied as they are.
    Byte,
    /// Floats, rounded to TF32 on the way.
    Tf32,
}

/// One axis of a tensor. Axes are listed from the innermost out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapAxis {
    /// The number of positions. TMA loads zeros beyond it.
    pub size: usize,
    /// The bytes from one position to the next, a multiple of 16. The innermost axis ignores it.
    pub stride: usize,
    /// The size of TMA's box along it. A row of 32, 64 or 128 bytes is swizzled over that width.
    pub tile: usize,
}

/// How a filter moves over the width or the height of an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MapWindow {
    /// The bounding box's lower corner: where the first tap starts, from the image's first pixel.
    pub lower: i32,
    /// Its upper corner: where the first tap may end, from the image's last pixel.
    pub upper: i32,
    /// The filter's stride.
    pub stride: u32,
}

/// A kernel parameter that tells TMA how to fetch tiles of a tensor.
#[derive(Clone, Copy, Debug)]
pub struct TensorMap(sys::CUtensorMap);

struct Encoding {
    data_type: DataType,
    sizes: Vec<u64>,
    strides: Vec<u64>,
    swizzle: Swizzle,
}

impl Encoding {
    fn of(element: MapElement, axes: &[MapAxis]) -> Result<Self> {
        let (data_type, bytes) = match element {
            MapElement::Byte => (DataType::CU_TENSOR_MAP_DATA_TYPE_UINT8, 1),
            MapElement::Tf32 => (DataType::CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, 4),
        };
        let swizzle = match axes.first().map(|axis| axis.tile * bytes) {
            Some(32) => Swizzle::CU_TENSOR_MAP_SWIZZLE_32B,
            Some(64) => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            Some(128) => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            _ => bail!("a tile's rows must have 32, 64 or 128 bytes"),
        };
        let sizes = axes.iter().map(|axis| axis.size as u64).collect();
        Ok(Self {
            data_type,
            sizes,
            strides: axes[1..].iter().map(|axis| axis.stride as u64).collect(),
            swizzle,
        })
    }
}

impl TensorMap {
    /// A map for tiled mode: each TMA load takes a box.
    pub fn tiled(gpu: &Gpu, element: MapElement, address: Address, axes: &[MapAxis]) -> Result<Self> {
        let Encoding { data_type, sizes, strides, swizzle } = Encoding::of(element, axes)?;
        let tile: Vec<_> = axes.iter().map(|axis| axis.tile as u32).collect();
        let (steps, mut map) = (vec![1; axes.len()], Self::blank());
        // SAFETY: each array has the length that the rank asks for, and the address is not read.
        gpu.call(&format!("encoding a TMA tensor map of {axes:?}"), || unsafe {
            let (rank, address) = (axes.len() as u32, address as *mut _);
            let (sizes, strides, tile, steps) =
                (sizes.as_ptr(), strides.as_ptr(), tile.as_ptr(), steps.as_ptr());
            DRIVER.cuTensorMapEncodeTiled(
                &mut map.0,
                data_type,
                rank,
                address,
                sizes,
                strides,
                tile,
                steps,
                NO_INTERLEAVE,
                swizzle,
                L2_PROMOTION,
                ZERO_FILL,
            )
        })?;
        Ok(map)
    }

    /// A map for im2col mode, of an NHWC or NDHWC tensor: each TMA load takes one filter tap of a run of output pixels.
    ///
    /// The width's `tile` is the length of that run.
    pub fn im2col(
        gpu: &Gpu,
        element: MapElement,
        address: Address,
        axes: &[MapAxis],
        windows: &[MapWindow],
    ) -> Result<Self> {
        anyhow::ensure!(
            axes.len() == windows.len() + 2,
            "an im2col map needs a window for each spatial axis"
        );
        let Encoding { data_type, sizes, strides, swizzle } = Encoding::of(element, axes)?;
        let (lower, upper): (Vec<_>, Vec<_>) =
            windows.iter().map(|window| (window.lower, window.upper)).unzip();
        let steps: Vec<_> =
            [1].into_iter().chain(windows.iter().map(|window| window.stride)).chain([1]).collect();
        let mut map = Self::blank();
        // SAFETY: as in `tiled`.
        gpu.call(&format!("encoding a TMA im2col map of {axes:?} under {windows:?}"), || unsafe {
            let (address, channels, pixels) = (address as *mut _, axes[0].tile as u32, axes[1].tile as u32);
            let (sizes, strides, steps) = (sizes.as_ptr(), strides.as_ptr(), steps.as_ptr());
            let (lower, upper) = (lower.as_ptr(), upper.as_ptr());
            DRIVER.cuTensorMapEncodeIm2col(
                &mut map.0,
                data_type,
                axes.len() as u32,
                address,
                sizes,
                strides,
                lower,
                upper,
                channels,
                pixels,
                steps,
                NO_INTERLEAVE,
                swizzle,
                L2_PROMOTION,
                ZERO_FILL,
            )
        })?;
        Ok(map)
    }

    /// The bytes to pass to a kernel.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.opaque.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    fn blank() -> Self {
        Self(sys::CUtensorMap { opaque: [0; 16] })
    }
}

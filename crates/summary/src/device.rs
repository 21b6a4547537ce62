//! A device, its peaks, and the ways in which data reaches it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Precision;

/// The back end that runs an engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceKind {
    /// The host's processor.
    #[default]
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
}

/// The device that an engine runs on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DeviceSummary {
    /// The back end.
    pub kind: DeviceKind,
    /// The product name, such as `NVIDIA H200`.
    pub name: String,
    /// The CUDA ordinal of a GPU.
    pub index: Option<usize>,
    /// A GPU's architecture, such as `sm_90`.
    pub architecture: Option<String>,
    /// The CUDA version that a GPU's driver supports, such as `13.0`.
    pub driver: Option<String>,
}

impl DeviceSummary {
    /// A device of which only the kind and the name are known.
    pub fn new(kind: DeviceKind, name: impl Into<String>) -> Self {
        Self { kind, name: name.into(), ..Self::default() }
    }
}

/// A device's measured peaks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Roofline {
    /// The bandwidth of its main memory.
    pub bytes_per_second: f64,
    /// The rate of a large GEMM, in each precision measured.
    pub flops_per_second: BTreeMap<Precision, f64>,
}

/// Where inputs come from and outputs go to on each request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Transfers {
    /// Page-locked host memory, which the GPU copies while it computes.
    #[default]
    Pinned,
    /// Ordinary host memory, as most applications have.
    Pageable,
    /// They stay on the device.
    None,
}

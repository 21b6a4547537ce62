//! Internal to truexec: runs a plan on the CPU, with the plan's own fusions and roundings.
//!
//! [`Weights`] runs a plan's setup, for this back end and for every other. An [`Executable`] holds
//! what all runs share, and a [`Context`] the memory of one run at a time.
//!
//! | module | runs |
//! |---|---|
//! | `interpreter` | fused kernels and epilogues, on blocks of about a thousand points |
//! | `gemm`, `attention` | matmuls, convolutions and attention, a tile at a time, on `microkernel` |
//! | `gemm_packed` | matmuls whose weights stay packed, on the same |
//! | `gemv`, `attention_step` | the same for the few rows of a decoder's step, on weights and keys as they lie |
//! | `depthwise` | depthwise convolutions |
//! | `winograd` | 3x3 convolutions in FP32, with fewer multiplications |
//! | `rows` | scans, sorts and scatters |

mod attention;
mod attention_step;
mod columns;
mod convert;
mod depthwise;
mod executable;
mod gemm;
mod gemm_packed;
mod gemv;
mod im2col;
mod interpreter;
mod kernel;
mod math;
mod memory;
mod microkernel;
mod operand;
mod panels;
mod pool;
mod recurrent;
mod rows;
mod selection;
mod stem;
mod threads;
mod weights;
mod winograd;

pub use convert::cast;
pub use executable::{Arena, Context, Executable, Shared, State};
pub use pool::Pool;
pub use weights::{WeightKey, Weights};

use anyhow::Result;
use std::sync::Arc;
use truexec_ir::Graph;
use truexec_tensor::Tensor;

/// What [`truexec_ir::evaluate`] computes, by planning the graph in its own types and running it once.
pub fn evaluate(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let plan = Arc::new(truexec_plan::compile(graph, &truexec_plan::Options::default())?);
    let mut context = Context::new(Arc::new(Executable::new(plan.clone(), &Shared::default())?))?;
    context.set_inputs(inputs)?;
    context.run(0..plan.kernels.len())?;
    context.outputs()
}

//! Internal to truexec: turns a tensor graph into fused kernels and a memory layout.

#![allow(dead_code)]

mod kernel;
mod options;
mod plan;
mod program;

pub use kernel::{
    Attention, COLUMN_GROUP, Fused, Heads, Kernel, Matrix, Product, Rows, Scatter, Window, Work,
};
pub use options::{Options, Precision};
pub use plan::{ALIGNMENT, Buffer, BufferId, Place, Plan, Port};
pub use program::{Action, BATCH, COLUMN, Instruction, Program, ROW, Register, register_type};

//! Internal to truexec: turns a tensor graph into fused kernels and a memory layout.
//!
//! [`compile`] goes through these steps, each a module:
//!
//! | module | decides |
//! |---|---|
//! | `rewrite` | an equivalent graph whose matmuls and convolutions suit the kernels |
//! | `positions`, `precision` | which values must stay exact, and the type of each GEMM's operands |
//! | `storage` | how wide each tensor is stored |
//! | `stems` | which convolutions read their image directly |
//! | `sites`, `crops` | which kernel could compute each node on its way |
//! | `layout`, `operands` | where outputs, concatenations and the operands of GEMMs lie |
//! | `schedule` | which other nodes are stored, and which are computed again where they are read |
//! | `emit`, `lower`, `live` | the programs, the kernels, and what each may skip |
//! | `merge`, `passes`, `split_kv` | which kernels become one, and which become several |
//! | `gemv` | which kernels a GEMV takes over |
//! | `state` | how the tensors that stay on the device get their next values |
//! | `arena` | which buffers share memory |

mod arena;
mod compile;
mod crops;
mod emit;
mod gemv;
mod kernel;
mod layout;
mod limits;
mod live;
mod lower;
mod merge;
mod operands;
mod options;
mod passes;
mod plan;
mod positions;
mod precision;
mod program;
mod rewrite;
mod rows;
mod schedule;
mod sites;
mod split_kv;
mod state;
mod stems;
mod storage;

pub use compile::compile;
pub use kernel::{
    Attention, COLUMN_GROUP, Depthwise, Fused, Gemm, Gemv, Heads, Kernel, KvParts, Matrix, Nms, NonZero,
    Order, Packed, Problem, Recurrent, Rows, Scan, Scatter, Side, Sort, Stem, Twin, Varlen, Window, Work,
};
pub use live::Live;
pub use options::{IgnoredPadding, Options, Packing};
pub use plan::{ALIGNMENT, Buffer, BufferId, NearMiss, Place, Plan, Port};
pub use positions::angle_inputs;
pub use program::{Action, BATCH, COLUMN, Domain, Instruction, Program, ROW, Register, register_type};
pub use rewrite::MIN_GROUP_CHANNELS;
pub use truexec_tensor::Precision;

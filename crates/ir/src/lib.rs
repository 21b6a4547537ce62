//! Internal to truexec: the tensor graph and its reference evaluator.
//!
//! A [`Graph`] has concrete shapes and a small closed set of [`Op`]s. It is made by a [`Builder`],
//! which simplifies as it goes, and its meaning is whatever [`evaluate`] computes.
//!
//! ```
//! use truexec_ir::{Builder, ScalarOp, evaluate};
//! use truexec_tensor::{DType, Tensor};
//!
//! let mut builder = Builder::default();
//! let x = builder.input("x", DType::F32, &[2]);
//! let y = builder.map_scalar(ScalarOp::Max, x, 0.0)?;
//! let graph = builder.finish([("y".into(), y)]);
//! let outputs = evaluate(&graph, &[Tensor::new([2], vec![-1f32, 2.0])?])?;
//! assert_eq!(outputs[0].values::<f32>()?[..], [0.0, 2.0]);
//! # anyhow::Ok(())
//! ```

mod builder;
mod evaluate;
mod graph;
mod index;
mod live;
mod ranges;
mod recurrence;
mod scalar_op;
mod selection;

pub use builder::{Builder, broadcast_shapes};
pub use evaluate::{evaluate, evaluate_node, resolve_subscript};
pub use graph::{Blocks, Constant, Graph, KeyRanges, Node, Op, Sequences, Value, WindowAxis};
pub use index::{Atom, Index, Var, row_major_strides};
pub use live::{LiveAxis, Mask};
pub use recurrence::{Cell, Recurrence, RecurrentInputs, RecurrentSizes};
pub use scalar_op::{ReduceOp, ScalarOp};
pub use selection::{Nms, find_non_zero};

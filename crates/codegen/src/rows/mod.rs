//! The kernels whose results depend on an order within whole rows: scans, sorts, scatters and selections.

pub mod scan;
pub mod scatter;
pub mod selection;
pub mod sort;

use crate::Generator;
use crate::scalar::{held_type, literal, operation, storage_type};
use crate::source::Source;
use truexec_ir::ReduceOp;
use truexec_plan::{BufferId, Rows};
use truexec_tensor::Scalar;

const WARP: usize = 32;
const MAX_THREADS: usize = 1024;

/// The threads of a CTA whose rows take `group` threads each. Groups of up to a warp share one.
fn threads_for(group: usize) -> usize {
    if group <= WARP { 128 } else { group }
}

/// The greatest power of two, up to `max`, that divides all of `sizes`.
fn common_width<const N: usize>(max: usize, sizes: [usize; N]) -> usize {
    1 << sizes.into_iter().fold(max, |bits, size| bits | size).trailing_zeros()
}

fn start<'a>(generator: &'a Generator, rows: &Rows) -> Source<'a> {
    let mut source = Source::new(generator);
    add_buffer(&mut source, "input", Some(rows.input), false);
    add_buffer(&mut source, "output", Some(rows.output), true);
    source.parameters.ints([("rows", rows.count)]);
    source.append(include_str!("../cuda/rows/common.cu"));
    source
}

fn add_buffer(source: &mut Source, name: &str, buffer: Option<BufferId>, is_written: bool) {
    if let Some(buffer) = buffer {
        source.parameters.add(name, source.parameters.pointer(buffer, 0, is_written));
    }
}

/// Starts a kernel whose elements combine: by `op`, or else the second replaces the first.
fn start_combining<'a>(generator: &'a Generator, rows: &Rows, op: Option<ReduceOp>) -> Source<'a> {
    let (mut source, input) = (start(generator, rows), generator.buffers[rows.input.0].dtype);
    let dtype = truexec_plan::register_type(input);
    let step = op.map_or("y".into(), |op| operation(op.step(), &["x", "y"], dtype, dtype, false));
    let identity = literal(op.map_or(Scalar::from(0), |op| op.identity(dtype)), dtype);
    source.parameters.longs([("length", rows.length)]);
    source.alias("Input", storage_type(input));
    source.alias("Held", held_type(dtype));
    source.append(format!("INLINE Held identity() {{ return {identity}; }}"));
    source.append(format!("INLINE Held step(Held x, Held y) {{ return {step}; }}"));
    source
}

//! The kernels whose results depend on an order: scans, sorts and scatters.

use crate::scalar::{held_type, literal, operation};
use crate::source::Source;
use crate::{Generator, Grid, Launch};
use truexec_ir::ReduceOp;
use truexec_plan::{Rows, Scan, Scatter, Sort};

pub fn scan(generator: &Generator, &Scan { op, ref rows }: &Scan) -> Launch {
    let threads = rows.length.div_ceil(4).next_power_of_two().clamp(32, 256);
    let mut source = start(generator, rows, threads);
    let dtype = define_step(&mut source, Some(op), rows);
    source.append(format!("#define IDENTITY {}", literal(op.identity(dtype), dtype)));
    source.append(include_str!("cuda/scan.cu"));
    source.finish(Grid::new(rows.count, threads))
}

pub fn sort(generator: &Generator, &Sort { descending, ref rows }: &Sort) -> Launch {
    let threads = rows.length.next_power_of_two().clamp(32, 1024);
    let mut source = start(generator, rows, threads);
    source.flag("DESCENDING", descending);
    source.append(include_str!("cuda/sort.cu"));
    source.finish(Grid::new(rows.count, threads))
}

pub fn scatter(generator: &Generator, scatter: &Scatter) -> Launch {
    const THREADS: usize = 128;
    let Rows { count: rows, length: width, .. } = scatter.rows;
    let mut source = start(generator, &scatter.rows, THREADS);
    // Every warp reads all subscripts, so there are no more warps than fill the GPU.
    let rows_each = rows.div_ceil(generator.machine.sm_count * 16).max(32 / width).max(1);
    let parameters = &mut source.parameters;
    parameters.longs([("rows", rows), ("rows_each", rows_each), ("count", scatter.count)]);
    parameters.add("subscripts", parameters.pointer(scatter.subscripts, 0, false));
    parameters.add("updates", parameters.pointer(scatter.updates, 0, false));
    parameters.report_faults();
    define_step(&mut source, scatter.op, &scatter.rows);
    source.append(include_str!("cuda/scatter.cu"));
    source.finish(Grid::new(rows.div_ceil(rows_each * THREADS / 32), THREADS))
}

fn start<'a>(generator: &'a Generator, rows: &Rows, threads: usize) -> Source<'a> {
    let mut source = Source::new(generator);
    let parameters = &mut source.parameters;
    parameters.add("input", parameters.pointer(rows.input, 0, false));
    parameters.add("output", parameters.pointer(rows.output, 0, true));
    parameters.longs([("length", rows.length)]);
    source.constants([("THREADS", threads)]);
    source
}

/// Defines how two elements combine: by `op`, or else the second replaces the first.
fn define_step(source: &mut Source, op: Option<ReduceOp>, rows: &Rows) -> truexec_tensor::DType {
    let dtype = source.generator.buffers[rows.input.0].dtype;
    let step = op.map_or("y".into(), |op| operation(op.step(), &["x", "y"], dtype, dtype, false));
    source.alias("Held", held_type(dtype));
    source.append(format!("INLINE Held step(Held x, Held y) {{ return {step}; }}"));
    dtype
}

//! Matmuls and convolutions: a GEMM on CUDA cores, one on `mma.sync`, and one on TMA and `wgmma`.

pub mod mma;
mod packed;
pub mod wgmma;

use crate::scalar::storage_type;
use crate::source::Source;
use crate::{Generator, Grid, Launch, Tactic, epilogue};
use truexec_ir::WindowAxis;
use truexec_plan::{Gemm, Precision, Problem, Window};
use truexec_tensor::DType;

/// A matmul is a convolution over images of one pixel.
const POINTWISE: Window =
    Window { input: [1; 3], output: [1; 3], taps: [1; 3], axes: [WindowAxis::DENSE; 3] };

pub fn tactics(generator: &Generator, gemm: &Gemm) -> Vec<Tactic> {
    let configs = wgmma::configs(generator, gemm);
    if !configs.is_empty() {
        return configs.into_iter().map(Tactic::GemmWgmma).collect();
    }
    let configs = mma::configs(generator.machine, gemm);
    if !configs.is_empty() {
        return configs.into_iter().map(Tactic::GemmMma).collect();
    }
    let fills_the_gpu = tile_count(gemm, 128, 128) >= generator.machine.sm_count / 2;
    if fills_the_gpu { vec![Tactic::GemmSimt, Tactic::Plain] } else { Vec::new() }
}

pub fn launch(generator: &Generator, gemm: &Gemm, tactic: Tactic) -> Launch {
    let source = Source::new(generator);
    match tactic {
        Tactic::GemmWgmma(config) => wgmma::launch(source, gemm, config),
        Tactic::GemmMma(config) => mma::launch(source, gemm, config),
        Tactic::GemmSimt => simt(source, gemm, 128),
        _ => simt(source, gemm, 64),
    }
}

fn simt(mut source: Source, gemm: &Gemm, tile: usize) -> Launch {
    describe_operands(&mut source, gemm);
    source.constants([("TILE", tile)]);
    source.flag("IS_ALIGNED", groups_are_aligned(gemm));
    source.append(include_str!("../cuda/gemm_simt.cu"));
    source.finish(Grid::new(tile_count(gemm, tile, tile), 2 * tile))
}

fn tile_count(gemm: &Gemm, tile_m: usize, tile_n: usize) -> usize {
    gemm.batches * gemm.m.div_ceil(tile_m) * gemm.n.div_ceil(tile_n)
}

/// Whether each group of a convolution starts at a multiple of 16 bytes, as every row does.
fn groups_are_aligned(gemm: &Gemm) -> bool {
    (gemm.a.batch_stride * element_bytes(gemm)).is_multiple_of(16)
}

pub fn accumulator_type(precision: Precision) -> DType {
    if precision == Precision::Int8 { DType::I32 } else { DType::F32 }
}

fn element_bytes(gemm: &Gemm) -> usize {
    gemm.precision.operand_type().size()
}

/// Defines the epilogue and the addresses, for the templates whose threads load the operands themselves.
fn describe_operands(source: &mut Source, gemm: &Gemm) {
    let Gemm { a, b, .. } = gemm;
    let parameters = &mut source.parameters;
    parameters.add("a", parameters.pointer(a.buffer, a.offset as i64, false));
    if gemm.packed.is_none() {
        parameters.add("b", parameters.pointer(b.buffer, b.offset as i64, false));
    }
    parameters.longs([("a_batch_stride", a.batch_stride), ("a_row_stride", a.row_stride)]);
    parameters.longs([("b_batch_stride", b.batch_stride), ("b_row_stride", b.row_stride)]);
    parameters.ints([("channels", gemm.channels), ("taps", gemm.taps())]);
    define_im2col(source, gemm);
    define_weights(source, gemm);
    epilogue::define(source, &gemm.epilogue, gemm.domain(), accumulator_type(gemm.precision), &[]);
}

/// Defines `Operand`, `as_operand` and `IS_PACKED`, and how packed weights are read.
fn define_weights(source: &mut Source, gemm: &Gemm) {
    source.alias("Operand", storage_type(gemm.precision.operand_type()));
    source.define_tf32_rounding(gemm.precision);
    source.switch("IS_PACKED", gemm.packed.is_some());
    if let Some(packed) = gemm.packed {
        packed::describe(source, gemm, packed);
    }
}

fn define_im2col(source: &mut Source, gemm: &Gemm) {
    include_im2col(source, &gemm.window.unwrap_or(POINTWISE));
}

pub fn include_im2col(source: &mut Source, window: &Window) {
    describe_window(source, window);
    source.flag("IS_3D", is_3d(window));
    source.append(include_str!("../cuda/im2col.cu"));
}

/// Adds a convolution's geometry to the parameters.
pub fn describe_window(source: &mut Source, window: &Window) {
    for (axis, name) in ["z", "y", "x"].into_iter().enumerate() {
        let WindowAxis { stride, dilation, padding: [padding, _] } = window.axes[axis];
        for (quantity, value) in [("output", window.output[axis]), ("taps", window.taps[axis])] {
            source.parameters.divisors([(&format!("{quantity}_{name}"), value)]);
        }
        for (quantity, value) in
            [("input", window.input[axis]), ("stride", stride), ("dilation", dilation), ("padding", padding)]
        {
            source.parameters.ints([(&format!("{quantity}_{name}"), value)]);
        }
    }
}

/// Whether the window has a third axis.
fn is_3d(window: &Window) -> bool {
    [window.input[0], window.output[0], window.taps[0]] != [1; 3] || window.axes[0].padding[0] > 0
}

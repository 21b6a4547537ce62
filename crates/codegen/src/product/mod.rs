//! Matmuls and convolutions: a plain kernel, one on `mma.sync` and one on `wgmma`.

mod groups;
mod warps;

pub use groups::GroupTile;
pub use warps::WarpTile;

use crate::scalar::storage_type;
use crate::source::Source;
use crate::{Generator, Grid, Launch, Tactic, epilogue};
use truexec_ir::WindowAxis;
use truexec_plan::{Precision, Product, Window};
use truexec_tensor::DType;

/// A matmul is a convolution over images of one pixel.
const POINTWISE: Window =
    Window { input: [1; 3], output: [1; 3], taps: [1; 3], axes: [WindowAxis::DENSE; 3] };

pub fn tactics(generator: &Generator, product: &Product) -> Vec<Tactic> {
    let tiles = groups::tiles(generator, product);
    if !tiles.is_empty() {
        return tiles.into_iter().map(Tactic::Groups).collect();
    }
    let tiles = warps::tiles(generator.machine, product);
    if !tiles.is_empty() {
        return tiles.into_iter().map(Tactic::Warps).collect();
    }
    let fills_the_gpu = tile_count(product, 128, 128) >= generator.machine.multiprocessors / 2;
    if fills_the_gpu { vec![Tactic::LargeTiles, Tactic::Plain] } else { Vec::new() }
}

pub fn launch(generator: &Generator, product: &Product, tactic: Tactic) -> Launch {
    let source = Source::new(generator);
    match tactic {
        Tactic::Groups(tile) => groups::launch(source, product, tile),
        Tactic::Warps(tile) => warps::launch(source, product, tile),
        Tactic::LargeTiles => plain(source, product, 128),
        _ => plain(source, product, 64),
    }
}

fn plain(mut source: Source, product: &Product, tile: usize) -> Launch {
    describe_operands(&mut source, product);
    source.constants([("TILE", tile)]);
    source.flag("IS_ALIGNED", groups_are_aligned(product));
    source.flag("ROUNDS_TO_TF32", product.precision == Precision::Tf32);
    source.append(include_str!("../cuda/product_plain.cu"));
    source.finish(Grid::new(tile_count(product, tile, tile), 2 * tile))
}

fn tile_count(product: &Product, rows: usize, columns: usize) -> usize {
    product.domain[0] * product.domain[1].div_ceil(rows) * product.domain[2].div_ceil(columns)
}

/// Whether each group of a convolution starts at a multiple of 16 bytes, as every row does.
fn groups_are_aligned(product: &Product) -> bool {
    (product.a.batch_stride * element_bytes(product)).is_multiple_of(16)
}

fn sum_type(product: &Product) -> DType {
    if product.precision == Precision::Int8 { DType::I32 } else { DType::F32 }
}

fn element_bytes(product: &Product) -> usize {
    product.precision.operand_type().size()
}

/// Defines the epilogue and the addresses, for the templates whose threads load the operands themselves.
fn describe_operands(source: &mut Source, product: &Product) {
    let Product { a, b, .. } = product;
    let window = product.window.unwrap_or(POINTWISE);
    let parameters = &mut source.parameters;
    parameters.add("a", parameters.pointer(a.buffer, a.offset as i64, false));
    parameters.add("b", parameters.pointer(b.buffer, b.offset as i64, false));
    parameters.longs([("a_batch_stride", a.batch_stride), ("a_row_stride", a.row_stride)]);
    parameters.longs([("b_batch_stride", b.batch_stride), ("b_row_stride", b.row_stride)]);
    parameters.ints([("channels", product.channels), ("taps", product.taps())]);
    describe_window(source, &window);
    source.alias("Operand", storage_type(product.precision.operand_type()));
    source.flag("IS_DEEP", is_deep(&window));
    source.append(include_str!("../cuda/window.cu"));
    epilogue::define(source, &product.epilogue, product.domain, sum_type(product), &[]);
}

fn describe_window(source: &mut Source, window: &Window) {
    for (axis, name) in ["z", "y", "x"].into_iter().enumerate() {
        let WindowAxis { stride, dilation, padding: [padding, _] } = window.axes[axis];
        let sizes =
            [("input", window.input[axis]), ("output", window.output[axis]), ("taps", window.taps[axis])];
        for (quantity, value) in
            [sizes, [("stride", stride), ("dilation", dilation), ("padding", padding)]].concat()
        {
            source.parameters.ints([(&format!("{quantity}_{name}"), value)]);
        }
    }
}

/// Whether the window has a third axis.
fn is_deep(window: &Window) -> bool {
    [window.input[0], window.output[0], window.taps[0]] != [1; 3] || window.axes[0].padding[0] > 0
}

//! What the mixed-input GEMMs share, whose weights are packed.

use crate::source::Source;
use truexec_plan::{Gemm, Packed};

/// `packed_tile.cu` fills K tiles of this width alone, which hold a whole run of codes in every precision.
pub const TILE_K_BYTES: usize = 128;

/// Adds B's addresses, and includes `unpack.cu`.
pub fn describe(source: &mut Source, gemm: &Gemm, Packed { blocks, scales, zeros }: Packed) {
    let parameters = &mut source.parameters;
    parameters.add("codes", parameters.pointer(gemm.b.buffer, gemm.b.offset as i64, false));
    parameters.add("scales", parameters.pointer(scales, 0, false));
    parameters.add("zeros", parameters.pointer(zeros.unwrap_or(scales), 0, false));
    parameters.ints([("channels", gemm.channels)]);
    parameters.ints([("code_stride", gemm.b.row_stride), ("column_blocks", gemm.channels / blocks.size)]);
    source.constants([("BITS", blocks.bits), ("BLOCK", blocks.size)]);
    source.flag("HAS_ZEROS", zeros.is_some());
    source.append(include_str!("../cuda/unpack.cu"));
    source.append(include_str!("../cuda/packed_weights.cu"));
}

//! Matmuls and convolutions of awkward sizes, in every precision.
//!
//! Their operands are exact in that precision and their results are not rounded, so only the order of
//! the sums differs from the evaluator's.

use crate::{Case, Sketch, rounded_tolerance};
use anyhow::Result;
use truexec_ir::{ScalarOp, Value, WindowAxis};
use truexec_report::Precision;
use truexec_tensor::DType;

/// A name, the shapes of `a` and of the transpose of `b`, and whether `b` is a weight.
const MATMULS: [(&str, &[usize], &[usize], bool); 12] = [
    ("one_row", &[1, 96], &[1000, 96], true),
    ("one_element", &[1, 1], &[1, 1], true),
    ("two_columns", &[2, 77, 128], &[2, 128], true),
    ("ragged", &[37, 51], &[255, 51], true),
    ("three_channels", &[130, 3], &[36, 3], true),
    ("whole_tiles", &[256, 64], &[256, 64], true),
    ("many_tiles", &[3, 91, 48], &[720, 48], true),
    ("long_sum", &[19, 4100], &[40, 4100], true),
    ("two_inputs", &[70, 40], &[33, 40], false),
    ("batched", &[2, 3, 65, 32], &[2, 3, 64, 32], false),
    ("batched_ragged", &[5, 7, 19], &[5, 9, 19], false),
    ("broadcast", &[2, 1, 20, 24], &[3, 17, 24], false),
];

/// A name, the shapes of the image and the filter, the stride, the dilation and the padding.
type Convolution = (&'static str, &'static [usize], &'static [usize], usize, usize, [usize; 2]);

const CONVOLUTIONS: [Convolution; 21] = [
    ("pointwise", &[2, 32, 9, 11], &[255, 32, 1, 1], 1, 1, [0, 0]),
    ("pointwise_strided", &[2, 64, 13, 14], &[64, 64, 1, 1], 2, 1, [0, 0]),
    ("three_by_three", &[2, 64, 9, 9], &[36, 64, 3, 3], 1, 1, [1, 1]),
    ("odd_image", &[3, 48, 9, 15], &[176, 48, 3, 3], 1, 1, [1, 1]),
    ("uneven_padding", &[1, 32, 6, 83], &[32, 32, 3, 3], 1, 1, [0, 3]),
    ("wide_groups", &[2, 64, 7, 8], &[64, 32, 3, 3], 1, 1, [2, 0]),
    ("strided", &[3, 32, 15, 12], &[48, 32, 3, 3], 2, 1, [1, 1]),
    ("dilated", &[1, 16, 12, 13], &[24, 16, 3, 3], 1, 3, [3, 2]),
    ("ragged_channels", &[1, 21, 8, 7], &[2, 21, 3, 2], 1, 1, [0, 1]),
    ("many_columns", &[1, 32, 4, 5], &[720, 32, 3, 3], 1, 1, [1, 1]),
    ("long_sum", &[1, 400, 4, 4], &[32, 400, 3, 3], 1, 1, [1, 1]),
    ("mostly_padding", &[5, 32, 1, 2], &[32, 32, 3, 3], 1, 1, [3, 3]),
    ("stem", &[2, 3, 23, 26], &[32, 3, 7, 7], 2, 1, [3, 3]),
    ("small_stem", &[1, 3, 20, 21], &[32, 3, 3, 3], 1, 1, [1, 1]),
    ("patches", &[2, 3, 32, 48], &[40, 3, 16, 16], 16, 1, [0, 0]),
    ("grouped", &[2, 64, 7, 8], &[48, 16, 3, 3], 1, 1, [1, 1]),
    ("grouped_ragged", &[1, 27, 6, 6], &[15, 9, 3, 3], 2, 1, [1, 1]),
    ("depthwise", &[2, 40, 11, 9], &[40, 1, 3, 3], 2, 1, [1, 1]),
    ("depthwise_multiplied", &[1, 6, 9, 9], &[12, 1, 5, 5], 1, 1, [2, 2]),
    ("one_axis", &[2, 80, 67], &[48, 80, 3], 2, 1, [1, 1]),
    ("three_axes", &[1, 16, 5, 6, 7], &[20, 16, 3, 3, 3], 1, 1, [1, 0]),
];

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for &precision in Precision::ALL {
        // Tensor cores add 8-bit floats with fewer bits than FP32 has.
        let tolerance = if precision == Precision::Fp8 { 4e-3 } else { 5e-5 };
        for (name, left, right, is_weight) in MATMULS {
            cases.push(Case::new(&format!("matmul/{name}"), precision, tolerance, move |sketch| {
                let (a, b) = (sketch.operand(left, false)?, sketch.operand(right, is_weight)?);
                let product = sketch.matmul_transposed(a, b)?;
                let last = sketch.shape(product).len() - 1;
                Ok(vec![sketch.per_channel(ScalarOp::Add, product, last)?])
            }));
        }
        for (name, image, filter, stride, dilation, padding) in CONVOLUTIONS {
            cases.push(Case::new(&format!("conv/{name}"), precision, tolerance, move |sketch| {
                let (x, weights) = (sketch.operand(image, false)?, sketch.operand(filter, true)?);
                let window = vec![WindowAxis { stride, dilation, padding }; image.len() - 2];
                let sums = sketch.conv(x, weights, image[1] / filter[1], &window)?;
                Ok(vec![sketch.per_channel(ScalarOp::Add, sums, 1)?])
            }));
        }
        cases.push(Case::new("matmul/epilogue", precision, tolerance, |sketch| epilogue(sketch, 96)));
        cases.push(Case::new("matmul/odd_epilogue", precision, tolerance, |sketch| epilogue(sketch, 141)));
    }
    for precision in [Precision::Fp32, Precision::Tf32, Precision::Fp16, Precision::Bf16] {
        cases.push(Case::new("conv/residual_blocks", precision, rounded_tolerance(precision), |sketch| {
            let x = sketch.floats(&[2, 32, 12, 12]);
            let y = sketch.residual_block(x, 64, 2)?;
            Ok(vec![sketch.residual_block(y, 64, 1)?])
        }));
    }
    cases.push(Case::new("conv/requantized", Precision::Int8, 5e-5, requantized));
    for dtype in [DType::F64, DType::I64, DType::U8] {
        cases.push(Case::new(&format!("matmul/{dtype}"), Precision::Fp32, 1e-12, move |sketch| {
            let (a, b) =
                (sketch.integers(dtype, &[2, 9, 30], 0..256), sketch.integers(dtype, &[30, 7], 0..256));
            Ok(vec![sketch.matmul(a, b)?])
        }));
    }
    cases
}

/// A residual, a value for each row, an activation, and a second result with its heads split off.
fn epilogue(sketch: &mut Sketch, columns: usize) -> Result<Vec<Value>> {
    let (a, b) = (sketch.operand(&[2, 70, 64], false)?, sketch.operand(&[columns, 64], true)?);
    let (residual, per_row) = (sketch.floats(&[2, 70, columns]), sketch.floats(&[2, 70, 1]));
    let product = sketch.matmul_transposed(a, b)?;
    let sum = sketch.map(ScalarOp::Add, &[product, residual])?;
    let scaled = sketch.map(ScalarOp::Mul, &[sum, per_row])?;
    Ok(vec![sketch.map_scalar(ScalarOp::Max, scaled, 0.0)?, sketch.split_heads(sum, 3)?])
}

/// Two 8-bit convolutions in a row. The scale between them is a power of two, so no rounding can flip.
fn requantized(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let mut x = sketch.integers(DType::I8, &[2, 32, 9, 9], -128..128);
    for (channels, outputs) in [(32, 48), (48, 20)] {
        let weights = sketch.noise(&[outputs, channels, 3, 3], 20.0).cast(DType::I8);
        let weights = sketch.constant(weights);
        let sums = sketch.conv(x, weights, 1, &[WindowAxis { padding: [1, 1], ..WindowAxis::DENSE }; 2])?;
        let sums = sketch.cast(sums, DType::F32)?;
        let scaled = sketch.map_scalar(ScalarOp::Mul, sums, 1.0 / 256.0)?;
        x = sketch.quantize(scaled, DType::I8)?;
    }
    Ok(vec![x])
}

//! Matmuls and convolutions of awkward sizes, in every precision.
//!
//! Their operands are exact in that precision and their results are not rounded, so only the order of
//! the sums differs from the evaluator's.

use crate::{Case, Sketch, rounded_tolerance};
use anyhow::Result;
use truexec_ir::{ScalarOp, Value, WindowAxis};
use truexec_report::Precision;
use truexec_tensor::DType;

struct Matmul {
    name: &'static str,
    a: &'static [usize],
    /// K-major, as the transpose of what a model has.
    b: &'static [usize],
    b_is_weight: bool,
}

const MATMULS: &[Matmul] = &[
    Matmul { name: "one_row", a: &[1, 96], b: &[1000, 96], b_is_weight: true },
    Matmul { name: "one_element", a: &[1, 1], b: &[1, 1], b_is_weight: true },
    Matmul { name: "two_columns", a: &[2, 77, 128], b: &[2, 128], b_is_weight: true },
    Matmul { name: "ragged", a: &[37, 51], b: &[255, 51], b_is_weight: true },
    Matmul { name: "three_channels", a: &[130, 3], b: &[36, 3], b_is_weight: true },
    Matmul { name: "whole_tiles", a: &[256, 64], b: &[256, 64], b_is_weight: true },
    Matmul { name: "many_tiles", a: &[3, 91, 48], b: &[720, 48], b_is_weight: true },
    Matmul { name: "long_sum", a: &[19, 4100], b: &[40, 4100], b_is_weight: true },
    Matmul { name: "two_inputs", a: &[70, 40], b: &[33, 40], b_is_weight: false },
    Matmul { name: "batched", a: &[2, 3, 65, 32], b: &[2, 3, 64, 32], b_is_weight: false },
    Matmul { name: "batched_ragged", a: &[5, 7, 19], b: &[5, 9, 19], b_is_weight: false },
    Matmul { name: "broadcast", a: &[2, 1, 20, 24], b: &[3, 17, 24], b_is_weight: false },
];

struct Convolution {
    name: &'static str,
    image: &'static [usize],
    filter: &'static [usize],
    /// The same along every axis.
    axis: WindowAxis,
}

const fn conv(name: &'static str, image: &'static [usize], filter: &'static [usize]) -> Convolution {
    Convolution { name, image, filter, axis: WindowAxis::DENSE }
}

impl Convolution {
    const fn stride(self, stride: usize) -> Self {
        Self { axis: WindowAxis { stride, ..self.axis }, ..self }
    }

    const fn dilation(self, dilation: usize) -> Self {
        Self { axis: WindowAxis { dilation, ..self.axis }, ..self }
    }

    const fn padding(self, before: usize, after: usize) -> Self {
        Self { axis: WindowAxis { padding: [before, after], ..self.axis }, ..self }
    }
}

const CONVOLUTIONS: &[Convolution] = &[
    conv("pointwise", &[2, 32, 9, 11], &[255, 32, 1, 1]),
    conv("pointwise_strided", &[2, 64, 13, 14], &[64, 64, 1, 1]).stride(2),
    conv("three_by_three", &[2, 64, 9, 9], &[36, 64, 3, 3]).padding(1, 1),
    conv("odd_image", &[3, 48, 9, 15], &[176, 48, 3, 3]).padding(1, 1),
    conv("uneven_padding", &[1, 32, 6, 83], &[32, 32, 3, 3]).padding(0, 3),
    conv("wide_groups", &[2, 64, 7, 8], &[64, 32, 3, 3]).padding(2, 0),
    conv("strided", &[3, 32, 15, 12], &[48, 32, 3, 3]).stride(2).padding(1, 1),
    conv("dilated", &[1, 16, 12, 13], &[24, 16, 3, 3]).dilation(3).padding(3, 2),
    conv("ragged_channels", &[1, 21, 8, 7], &[2, 21, 3, 2]).padding(0, 1),
    conv("many_columns", &[1, 32, 4, 5], &[720, 32, 3, 3]).padding(1, 1),
    conv("long_sum", &[1, 400, 4, 4], &[32, 400, 3, 3]).padding(1, 1),
    conv("mostly_padding", &[5, 32, 1, 2], &[32, 32, 3, 3]).padding(3, 3),
    conv("stem", &[2, 3, 23, 26], &[32, 3, 7, 7]).stride(2).padding(3, 3),
    conv("small_stem", &[1, 3, 20, 21], &[32, 3, 3, 3]).padding(1, 1),
    conv("grey_stem", &[2, 1, 19, 70], &[20, 1, 5, 5]).padding(2, 1),
    conv("wide_stem", &[1, 4, 9, 10], &[160, 4, 3, 3]).padding(1, 1),
    conv("audio_stem", &[2, 1, 1500], &[64, 1, 10]).stride(5),
    conv("volume_stem", &[2, 2, 5, 9, 10], &[32, 2, 3, 3, 3]).stride(2).padding(1, 1),
    conv("seven_channels", &[1, 7, 8, 9], &[33, 7, 2, 3]),
    conv("dilated_stem", &[1, 3, 12, 13], &[32, 3, 3, 3]).dilation(2).padding(2, 2),
    conv("patches", &[2, 3, 32, 48], &[40, 3, 16, 16]).stride(16),
    conv("grouped", &[2, 64, 7, 8], &[48, 16, 3, 3]).padding(1, 1),
    conv("grouped_ragged", &[1, 27, 6, 6], &[15, 9, 3, 3]).stride(2).padding(1, 1),
    conv("depthwise", &[2, 40, 11, 9], &[40, 1, 3, 3]).stride(2).padding(1, 1),
    conv("depthwise_multiplied", &[1, 6, 9, 9], &[12, 1, 5, 5]).padding(2, 2),
    conv("depthwise_7x7", &[2, 24, 9, 16], &[24, 1, 7, 7]).padding(3, 3),
    conv("depthwise_ragged", &[1, 21, 6, 13], &[21, 1, 3, 5]).dilation(2).padding(4, 2),
    conv("depthwise_long", &[2, 16, 45], &[16, 1, 31]).padding(15, 15),
    conv("depthwise_3d", &[1, 8, 4, 5, 6], &[8, 1, 3, 3, 3]).padding(1, 1),
    conv("depthwise_doubled", &[1, 8, 7, 7], &[16, 1, 3, 3]).stride(2).padding(1, 1),
    conv("groups_of_4", &[2, 64, 9, 9], &[64, 4, 3, 3]).padding(1, 1),
    conv("groups_of_2", &[1, 12, 6, 7], &[18, 2, 3, 3]).padding(1, 1),
    conv("many_patches", &[1, 32, 33, 35], &[32, 32, 3, 3]).padding(1, 1),
    conv("one_axis_dilated", &[2, 32, 300], &[32, 32, 7]).dilation(3).padding(9, 9),
    conv("three_axes_strided", &[2, 32, 5, 7, 6], &[32, 32, 3, 3, 3]).stride(2).padding(1, 1),
    conv("one_axis", &[2, 80, 67], &[48, 80, 3]).stride(2).padding(1, 1),
    conv("three_axes", &[1, 16, 5, 6, 7], &[20, 16, 3, 3, 3]).padding(1, 0),
];

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for &precision in Precision::ALL {
        // Tensor cores add 8-bit floats with fewer bits than FP32 has.
        let tolerance = if precision == Precision::Fp8 { 4e-3 } else { 5e-5 };
        for &Matmul { name, a, b, b_is_weight } in MATMULS {
            cases.push(Case::new(&format!("matmul/{name}"), precision, tolerance, move |sketch| {
                let (a, b) = (sketch.operand(a, false)?, sketch.operand(b, b_is_weight)?);
                let y = sketch.matmul_transposed(a, b)?;
                let last = sketch.shape(y).len() - 1;
                Ok(vec![sketch.per_channel(ScalarOp::Add, y, last)?])
            }));
        }
        for &Convolution { name, image, filter, axis } in CONVOLUTIONS {
            cases.push(Case::new(&format!("conv/{name}"), precision, tolerance, move |sketch| {
                let (x, weights) = (sketch.operand(image, false)?, sketch.operand(filter, true)?);
                let window = vec![axis; image.len() - 2];
                let y = sketch.conv(x, weights, image[1] / filter[1], &window)?;
                Ok(vec![sketch.per_channel(ScalarOp::Add, y, 1)?])
            }));
        }
        cases.push(Case::new("matmul/epilogue", precision, tolerance, |sketch| epilogue(sketch, 96)));
        cases.push(Case::new("matmul/odd_epilogue", precision, tolerance, |sketch| epilogue(sketch, 141)));
    }
    for precision in [Precision::Fp32, Precision::Tf32, Precision::Fp16, Precision::Bf16] {
        cases.push(Case::new("conv/siblings", precision, rounded_tolerance(precision), siblings));
        cases.push(Case::new("conv/slices", precision, rounded_tolerance(precision), slices));
        cases.push(Case::new("conv/preprocessed", precision, rounded_tolerance(precision), preprocessed));
        cases.push(Case::new("conv/residual_blocks", precision, rounded_tolerance(precision), |sketch| {
            let x = sketch.floats(&[2, 32, 12, 12]);
            let y = sketch.residual_block(x, 64, 1)?;
            let y = sketch.residual_block(y, 128, 2)?;
            Ok(vec![sketch.residual_block(y, 128, 1)?])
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
    let y = sketch.matmul_transposed(a, b)?;
    let sum = sketch.map(ScalarOp::Add, &[y, residual])?;
    let scaled = sketch.map(ScalarOp::Mul, &[sum, per_row])?;
    Ok(vec![sketch.map_scalar(ScalarOp::Max, scaled, 0.0)?, sketch.split_heads(sum, 3)?])
}

/// A CSP block: of two convolutions of one input, one is joined with what follows from the other.
fn siblings(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let x = sketch.floats(&[2, 32, 9, 10]);
    let mut branch = |channels| {
        let y = sketch.conv_norm(x, channels, 1, 1, 1)?;
        let gate = sketch.map(ScalarOp::Sigmoid, &[y])?;
        sketch.map(ScalarOp::Mul, &[y, gate])
    };
    let (left, right) = (branch(16)?, branch(48)?);
    let deeper = sketch.conv_norm(right, 32, 3, 1, 1)?;
    let joined = sketch.concat(&[deeper, right, left], 1)?;
    Ok(vec![sketch.conv_norm(joined, 24, 1, 1, 1)?])
}

/// Slices that an epilogue can store, and one whose channels would tear its vectors.
fn slices(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let x = sketch.floats(&[2, 32, 9, 10]);
    let y = sketch.conv_norm(x, 40, 3, 1, 1)?;
    let rows = sketch.slice(y, 2, 3, 3, 2)?;
    Ok(vec![sketch.slice(rows, 3, 1, 5, 2)?, sketch.slice(y, 1, 16, 16, 1)?, sketch.slice(y, 1, 3, 8, 1)?])
}

/// A photograph as a decoder gives it, which the first convolution transposes and normalizes as it reads.
fn preprocessed(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let bytes = sketch.integers(DType::U8, &[2, 17, 20, 3], 0..256);
    let x = sketch.move_axis(bytes, 3, 1)?;
    let x = sketch.cast(x, DType::F32)?;
    let x = sketch.map_scalar(ScalarOp::Mul, x, 1.0 / 255.0)?;
    let x = sketch.per_channel(ScalarOp::Sub, x, 1)?;
    Ok(vec![sketch.conv_norm(x, 32, 3, 2, 1)?])
}

/// Two 8-bit convolutions in a row. The scale between them is a power of two, so no rounding can flip.
fn requantized(sketch: &mut Sketch) -> Result<Vec<Value>> {
    let mut x = sketch.integers(DType::I8, &[2, 32, 9, 9], -128..128);
    for (channels, outputs) in [(32, 48), (48, 20)] {
        let weights = sketch.noise(&[outputs, channels, 3, 3], 20.0).cast(DType::I8);
        let weights = sketch.constant(weights);
        let y = sketch.conv(x, weights, 1, &[WindowAxis { padding: [1, 1], ..WindowAxis::DENSE }; 2])?;
        let y = sketch.cast(y, DType::F32)?;
        let scaled = sketch.map_scalar(ScalarOp::Mul, y, 1.0 / 256.0)?;
        x = sketch.quantize(scaled, DType::I8)?;
    }
    Ok(vec![x])
}

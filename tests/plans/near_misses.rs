//! What the dump says of an attention that is not fused, and of a norm that is not folded.

use anyhow::Result;
use expect_test::{Expect, expect};
use itertools::Itertools;
use truexec_ir::{ScalarOp, Value};
use truexec_plan::{Options, Precision};
use truexec_tensor::DType;
use truexec_tests::Sketch;

/// Compares the dump's near misses with a snapshot. A node named `pinned` is pinned to FP32.
fn check(
    precision: Precision,
    draw: impl FnOnce(&mut Sketch) -> Result<Vec<Value>>,
    lines: Expect,
) -> Result<()> {
    let mut sketch = Sketch::new(precision, 0);
    let outputs = draw(&mut sketch)?;
    let options = Options {
        precision: Some(precision),
        pins: [("pinned".into(), Precision::Fp32)].into(),
        ..Options::default()
    };
    let dump = truexec_plan::compile(&sketch.finish(&outputs).0, &options)?.to_string();
    lines.assert_eq(&dump.split_inclusive('\n').filter_map(|line| line.strip_prefix("near miss: ")).join(""));
    Ok(())
}

/// Names the nodes that are made next.
fn named<'a>(sketch: &'a mut Sketch, name: &str) -> &'a mut Sketch {
    sketch.set_origins([name.into()]);
    sketch
}

/// An attention whose probabilities are what `softmax` makes of the scores.
fn attention(
    sketch: &mut Sketch,
    head_dim: usize,
    softmax: impl FnOnce(&mut Sketch, Value) -> Result<Value>,
) -> Result<Vec<Value>> {
    let [q, k, v] = [(); 3].map(|()| sketch.floats(&[2, 24, head_dim]));
    let scores = named(sketch, "qk").matmul_transposed(q, k)?;
    let probabilities = softmax(named(sketch, "softmax"), scores)?;
    Ok(vec![named(sketch, "pv").matmul(probabilities, v)?])
}

fn plain(sketch: &mut Sketch, scores: Value) -> Result<Value> {
    sketch.softmax(scores, &[2])
}

/// The softmax in `dtype`, or its result cast to that and back.
fn through(sketch: &mut Sketch, x: Value, dtype: DType) -> Result<Value> {
    let x = if dtype == DType::F64 { sketch.cast(x, dtype)? } else { x };
    let probabilities = plain(sketch, x)?;
    let cast = named(sketch, "cast").cast(probabilities, dtype)?;
    named(sketch, "cast_back").cast(cast, DType::F32)
}

#[test]
fn attention_that_fuses_has_none() -> Result<()> {
    check(Precision::Fp16, |sketch| attention(sketch, 32, plain), expect![""])?;
    check(
        Precision::Fp16,
        |sketch| attention(sketch, 32, |sketch, x| through(sketch, x, DType::F16)),
        expect![""],
    )
}

#[test]
fn attention_that_no_kernel_takes() -> Result<()> {
    check(
        Precision::Fp16,
        |sketch| attention(sketch, 520, plain),
        expect![[r#"
            attention is not fused at `pv`: its head dimension is 520, and the limit is 512
        "#]],
    )?;
    check(
        Precision::Fp32,
        |sketch| attention(sketch, 32, plain),
        expect![[r#"
            attention is not fused at `pv`: its matmuls run in fp32 and fp32, not both on fp16, bf16 or tf32 tensor cores
        "#]],
    )?;
    check(
        Precision::Fp16,
        |sketch| attention(sketch, 32, |sketch, x| through(sketch, x, DType::F64)),
        expect![[r#"
            attention is not fused at `pv`: its softmax is in float64
        "#]],
    )
}

#[test]
fn attention_that_computes_something_else() -> Result<()> {
    let transposed = |sketch: &mut Sketch, scores| {
        let scores = named(sketch, "transpose").transpose(scores, &[0, 2, 1])?;
        plain(named(sketch, "softmax"), scores)
    };
    check(
        Precision::Fp16,
        |sketch| attention(sketch, 32, |sketch, x| through(sketch, x, DType::I32)),
        expect![[r#"
            attention is not fused at `pv`: its left operand, from `cast_back`, is not a softmax over the last axis
        "#]],
    )?;
    check(
        Precision::Fp16,
        |sketch| attention(sketch, 32, |sketch, x| sketch.softmax(x, &[1])),
        expect![[r#"
            attention is not fused at `pv`: its left operand, from `softmax`, is not a softmax over the last axis
        "#]],
    )?;
    check(
        Precision::Fp16,
        |sketch| attention(sketch, 32, transposed),
        expect![[r#"
            attention is not fused at `pv`: its scores, from `transpose`, are not an elementwise function of a matmul
        "#]],
    )
}

#[test]
fn attention_whose_probabilities_are_an_output() -> Result<()> {
    let draw = |sketch: &mut Sketch| {
        let result = attention(sketch, 32, plain)?[0];
        Ok(vec![result, sketch.graph()[result].inputs[0]])
    };
    check(
        Precision::Fp16,
        draw,
        expect![[r#"
            attention is not fused at `pv`: the result of `softmax` is needed elsewhere too
        "#]],
    )
}

/// A matmul, a norm of the given name, and another matmul.
fn norm(sketch: &mut Sketch, width: usize, name: &str) -> Result<Vec<Value>> {
    let x = sketch.floats(&[8, 32]);
    let x = named(sketch, "before").linear(x, width)?;
    let normal = named(sketch, name).norm(x, &[1], 1e-5)?;
    Ok(vec![named(sketch, "behind").linear(normal, 32)?])
}

#[test]
fn a_norm_that_folds_has_none() -> Result<()> {
    check(Precision::Fp16, |sketch| norm(sketch, 128, "norm"), expect![""])
}

#[test]
fn norms_that_are_too_short_or_not_in_fp16() -> Result<()> {
    check(
        Precision::Fp16,
        |sketch| norm(sketch, 64, "norm"),
        expect![[r#"
            a norm is not folded at `norm`: its rows have only 64 channels
        "#]],
    )?;
    check(
        Precision::Bf16,
        |sketch| norm(sketch, 128, "norm"),
        expect![[r#"
            a norm is not folded at `norm`: `behind` runs in bf16, and only fp16 weights take a norm
        "#]],
    )?;
    check(
        Precision::Fp16,
        |sketch| norm(sketch, 128, "pinned"),
        expect![[r#"
            a norm is not folded at `pinned`: it is pinned
        "#]],
    )
}

#[test]
fn norms_whose_input_or_weights_are_in_the_way() -> Result<()> {
    let of_an_input = |sketch: &mut Sketch| {
        let x = sketch.floats(&[8, 128]);
        let normal = named(sketch, "norm").norm(x, &[1], 1e-5)?;
        Ok(vec![named(sketch, "behind").linear(normal, 32)?])
    };
    let between = |sketch: &mut Sketch, op: ScalarOp| {
        let (x, weights) = (sketch.floats(&[8, 128]), sketch.weights(&[128, 128], 0.1));
        let x = named(sketch, "before").matmul(x, weights)?;
        let x = named(sketch, "activation").map(op, &[x])?;
        let normal = named(sketch, "norm").norm(x, &[1], 1e-5)?;
        Ok(vec![named(sketch, "behind").matmul(normal, weights)?])
    };
    check(
        Precision::Fp16,
        of_an_input,
        expect![[r#"
            a norm is not folded at `norm`: no earlier kernel stores its input, from `x0`
        "#]],
    )?;
    check(
        Precision::Fp16,
        |sketch| between(sketch, ScalarOp::Exp),
        expect![[r#"
            a norm is not folded at `norm`: its input, from `activation`, is stored in float32
        "#]],
    )?;
    check(
        Precision::Fp16,
        |sketch| between(sketch, ScalarOp::Tanh),
        expect![[r#"
            a norm is not folded at `norm`: the weights of `behind` serve elsewhere too, and would be held twice
        "#]],
    )
}

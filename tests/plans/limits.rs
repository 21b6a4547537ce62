//! Sizes that a kernel could not count are refused. Only shapes are planned here, so nothing is allocated.

use anyhow::Result;
use expect_test::{Expect, expect};
use truexec_ir::{Builder, ReduceOp, ScalarOp, Value, WindowAxis};
use truexec_plan::{Options, Precision};
use truexec_tensor::DType;

fn check(
    shape: &[usize],
    draw: impl FnOnce(&mut Builder, Value) -> Result<Value>,
    outcome: Expect,
) -> Result<()> {
    let mut builder = Builder::default();
    builder.set_origins(["big".into()]);
    let x = builder.input("x", DType::F32, shape);
    let y = draw(&mut builder, x)?;
    let options = Options { precision: Some(Precision::Fp16), ..Options::default() };
    let plan = truexec_plan::compile(&builder.finish([("y".into(), y)]), &options);
    let message = plan.map_or_else(|error| error.to_string(), |_| "planned".into());
    let remedy = ", and the limit is 2147418112; use a smaller batch or smaller shapes";
    outcome.assert_eq(message.trim_end_matches(remedy));
    Ok(())
}

#[test]
fn gemms() -> Result<()> {
    let project = |builder: &mut Builder, x| {
        let weights = builder.input("w", DType::F32, &[8, builder.shape(x)[1]]);
        builder.matmul_transposed(x, weights)
    };
    check(&[1 << 30, 8], project, expect!["planned"])?;
    check(&[1 << 31, 8], project, expect!["the matmul kernel of `big` has 2147483648 rows"])?;
    check(&[1, 1 << 31], project, expect!["planned"])?;
    check(
        &[1 << 9, 1 << 31],
        project,
        expect!["the elementwise kernel that copies an input has 8589934592 CTAs"],
    )?;
    check(
        &[128, 1 << 30],
        |builder, x| builder.matmul_transposed(x, x),
        expect!["the matmul kernel of `big` has 2147483648 bytes along K"],
    )?;
    check(
        &[1 << 31, 9, 8],
        |builder, x| builder.matmul_transposed(x, x),
        expect!["the matmul kernel of `big` has 2147483648 tiles"],
    )
}

#[test]
fn a_convolution_with_few_results() -> Result<()> {
    let strided = |builder: &mut Builder, x| {
        let weights = builder.input("w", DType::F32, &[8, 32, 3]);
        builder.conv(x, weights, 1, &[WindowAxis { stride: 1 << 20, ..WindowAxis::DENSE }])
    };
    check(&[4, 32, 1 << 29], strided, expect!["the convolution kernel of `big` has 2147483648 input pixels"])
}

#[test]
fn other_kernels() -> Result<()> {
    check(&[1 << 32], |builder, x| builder.map(ScalarOp::Neg, &[x]), expect!["planned"])?;
    check(
        &[1 << 39],
        |builder, x| builder.map(ScalarOp::Neg, &[x]),
        expect!["the elementwise kernel of `big` has 4294967296 CTAs"],
    )?;
    check(
        &[1 << 31, 2],
        |builder, x| builder.scan(ReduceOp::Sum, x, 1),
        expect!["the scan kernel of `big` has 2147483648 rows"],
    )
}

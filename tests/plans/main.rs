//! What plans are made of. A kernel too many here is a slower network on every device.

mod limits;
mod near_misses;
mod readers;

use anyhow::{Context, Result, ensure};
use expect_test::{Expect, expect};
use itertools::Itertools;
use truexec_ir::{Index, ScalarOp, Value};
use truexec_plan::{COLUMN, Options, Plan};
use truexec_report::Precision;
use truexec_tests::Sketch;

fn plan(shape: &[usize], draw: impl FnOnce(&mut Sketch, Value) -> Result<Value>) -> Result<Plan> {
    let mut sketch = Sketch::new(Precision::Fp16, 0);
    let x = sketch.floats(shape);
    let y = draw(&mut sketch, x)?;
    let options = Options { precision: Some(Precision::Fp16), ..Options::default() };
    truexec_plan::compile(&sketch.finish(&[y]).0, &options)
}

/// Compares the kernels' kinds and sizes with a snapshot, which `UPDATE_EXPECT=1` rewrites.
fn check(plan: &Plan, kernels: Expect) -> Result<()> {
    kernels.assert_eq(&plan.kernels.iter().map(|kernel| format!("{}\n", kernel.work)).join(""));
    Ok(())
}

/// The whole dump, buffers and programs too.
#[test]
fn linear_and_relu() -> Result<()> {
    let plan = plan(&[4, 64], |sketch, x| {
        let y = sketch.linear(x, 32)?;
        sketch.map_scalar(ScalarOp::Max, y, 0.0)
    })?;
    expect![[r#"
        b0: 256 x float32, input x0 4x64
        b1: 2048 x float32, stored
        b2: 32 x float32, stored
        b3: 1 x float32, stored
        b4: 128 x float32, output y0 4x32
        b5: 256 x float16, arena + 0
        b6: 2048 x float16, prepared
        setup elementwise 2048
          r0: float32 = b1[i1/64 + i1%64*32]
          b6[i1] = r0
        elementwise 256
          r0: float32 = b0[i1]
          b5[i1] = r0
        matmul M=4 N=32 K=64, reads b5 b6
          r0: float32 = accumulator
          r1: float32 = b2[i2]
          r2: float32 = Add(r0, r1)
          r3: float32 = 0.0
          r4: float32 = Max(r2, r3)
          b4[i1*32 + i2] = r4
    "#]]
    .assert_eq(&plan.to_string());
    Ok(())
}

#[test]
fn packed_weights_meet_only_the_live_rows() -> Result<()> {
    let case = truexec_tests::case("live/mixed/fp32")?;
    let plan = case.plan(&case.graph()?.0)?;
    let gemms = plan.kernels.iter().filter(|kernel| kernel.flops > 0);
    let gemms = gemms.map(|kernel| (kernel.work.to_string(), kernel.live.is_some())).collect_vec();
    assert_eq!(gemms, [("matmul M=700 N=96 K=64 int4/32".into(), true)]);
    Ok(())
}

#[test]
fn residual_block() -> Result<()> {
    let plan = plan(&[2, 64, 14, 14], |sketch, x| {
        let y = sketch.residual_block(x, 128, 2)?;
        sketch.residual_block(y, 128, 1)
    })?;
    check(
        &plan,
        expect![[r#"
            elementwise 25088
            elementwise 6272
            matmul M=392 N=32 K=64
            convolution M=98 N=32 K=3x3x32
            matmul M=98 N=128 K=96
            matmul M=98 N=32 K=128
            convolution M=98 N=32 K=3x3x32
            matmul M=98 N=128 K=32
        "#]],
    )
}

#[test]
fn transformer_layer() -> Result<()> {
    let plan = plan(&[2, 40, 128], |sketch, x| sketch.transformer_layer(x, 2))?;
    for kernel in &plan.kernels[1..] {
        let program = kernel.work.epilogue().context("a kernel has no program")?;
        let is_statistic = |address: &Index| program.has_reduction() && !address.uses(COLUMN);
        let mut rows = program.stores().filter(|(_, address)| !is_statistic(address));
        let is_contiguous = rows.all(|(_, address)| address.stride(COLUMN) == Some(1));
        ensure!(is_contiguous, "a row is not stored in one piece by {kernel}");
    }
    check(
        &plan,
        expect![[r#"
        elementwise 10240
        matmul M=80 N=384 K=128
        attention 4 x Q=40 KV=40 D=64
        matmul M=80 N=128 K=128
        reduction 80x128
        matmul M=80 N=512 K=128
        matmul M=80 N=128 K=512
        reduction 80x128
    "#]],
    )
}

/// The kernel of a folded norm stores a few numbers for each row, and nothing for each element.
#[test]
fn folded_norms() -> Result<()> {
    for (folder, is_folded) in [("norm/folded/", true), ("norm/whole/", false)] {
        let cases =
            truexec_tests::cases().into_iter().filter(|case| case.name.starts_with(folder)).collect_vec();
        ensure!(!cases.is_empty(), "there are no cases in {folder}");
        for case in cases {
            let plan = case.plan(&case.graph()?.0)?;
            let rows = plan.outputs[0].shape.iter().rev().skip(1).product();
            let light = plan.kernels[1..].iter().filter(|kernel| kernel.flops == 0);
            let mut stores = light.flat_map(|kernel| kernel.writes());
            let only_statistics = stores.all(|id| plan[id].elements <= rows);
            ensure!(only_statistics == is_folded, "{} is planned as:\n{plan}", case.name);
        }
    }
    Ok(())
}

/// The kernels of cases that every back end also runs. Each is there for a rewrite, which must still apply.
#[test]
fn respelled_gemms_and_recurrences() -> Result<()> {
    let names = [
        "layout/doubled_then_convolved",
        "layout/cropped_rows",
        "layout/geglu",
        "layout/long_k",
        "layout/group_norm_nhwc",
        "layout/rotated_halves",
        "conv/groups_of_4",
        "conv/preprocessed",
        "conv/residual_blocks",
        "conv/siblings",
        "conv/slices",
        "attention/grouped",
        "attention/sliding_window",
        "recurrent/lstm",
        "sort/top_of_long_rows",
    ];
    let mut text = String::new();
    for name in names {
        let case =
            truexec_tests::case(&format!("{name}/fp16")).or(truexec_tests::case(&format!("{name}/fp32")))?;
        let plan = case.plan(&case.graph()?.0)?;
        text += &format!("{name}: {}\n", plan.kernels.iter().map(|kernel| &kernel.work).join("; "));
    }
    expect![[r#"
        layout/doubled_then_convolved: elementwise 8832; convolution M=1200 N=32 K=2x2x8
        layout/cropped_rows: elementwise 3600; matmul M=150 N=40 K=24
        layout/geglu: elementwise 4160; matmul M=260 N=40 K=16; matmul M=260 N=40 K=16
        layout/long_k: elementwise 61440; matmul 64 x M=3 N=10 K=320; reduction 30x64
        layout/group_norm_nhwc: elementwise 11520; matmul M=1440 N=24 K=8; reduction 288x120; reduction 4x72; elementwise 34560; matmul M=1440 N=8 K=24
        layout/rotated_halves: elementwise 1536; matmul M=24 N=128 K=64; elementwise 3072
        conv/groups_of_4: elementwise 10368; convolution 2 x M=162 N=32 K=3x3x32
        conv/preprocessed: stem M=180 N=32 K=3x3x3
        conv/residual_blocks: elementwise 9216; matmul M=288 N=16 K=32; convolution M=288 N=16 K=3x3x16; matmul M=288 N=64 K=48; matmul M=288 N=32 K=64; convolution M=72 N=32 K=3x3x32; matmul M=72 N=128 K=96; matmul M=72 N=32 K=128; convolution M=72 N=32 K=3x3x32; matmul M=72 N=128 K=32
        conv/siblings: elementwise 5760; matmul M=180 N=64 K=32; convolution M=180 N=32 K=3x3x48; matmul M=180 N=24 K=96
        conv/slices: elementwise 5760; convolution M=180 N=40 K=3x3x32; elementwise 1440
        attention/grouped: elementwise 17920; attention 8 x Q=70 KV=70 D=32 GQA=2
        attention/sliding_window: elementwise 7200; attention 1 x Q=450 KV=450 D=16 masked
        recurrent/lstm: elementwise 11; recurrent 2 x LSTM T=9 B=11 H=64; elementwise 2816
        sort/top_of_long_rows: sort 2x16400 in parts of 4096, top 300; sort 2x1216, top 300; sort 1x17001 in parts of 2048, top 50; sort 1x450, top 50; sort 1x3000, top 100; sort 2x900, top 40
    "#]].assert_eq(&text);
    Ok(())
}

#[test]
fn layers_share_one_sine() -> Result<()> {
    let plan = plan(&[1, 64], |sketch, x| {
        let angles = sketch.floats(&[1, 64]);
        let sines = sketch.map(ScalarOp::Sin, &[angles])?;
        (0..3).try_fold(x, |x, _| {
            let y = sketch.linear(x, 64)?;
            sketch.map(ScalarOp::Mul, &[y, sines])
        })
    })?;
    ensure!(plan.to_string().matches("Sin(").count() == 1, "{plan}");
    Ok(())
}

/// No GEMM or attention runs on more than what is live.
#[test]
fn live_kernels() -> Result<()> {
    for case in truexec_tests::cases()
        .into_iter()
        .filter(|case| case.name.starts_with("live/") || case.name.starts_with("packed/"))
    {
        let plan = case.plan(&case.graph()?.0)?;
        let skips = plan.kernels.iter().any(|kernel| kernel.sizes().count() > 0);
        let whole_gemms =
            plan.kernels.iter().filter(|kernel| kernel.flops > 0 && kernel.sizes().count() == 0);
        ensure!(skips && whole_gemms.count() == 0, "{} is planned as:\n{plan}", case.name);
    }
    Ok(())
}

#[test]
fn concatenation() -> Result<()> {
    let plan = plan(&[1, 32, 10, 10], |sketch, x| {
        let mut parts = vec![x];
        for _ in 0..3 {
            let y = sketch.conv_norm(parts[parts.len() - 1], 32, 3, 1, 1)?;
            let gate = sketch.map(ScalarOp::Sigmoid, &[y])?;
            parts.push(sketch.map(ScalarOp::Mul, &[y, gate])?);
        }
        let joined = sketch.concat(&parts, 1)?;
        sketch.conv_norm(joined, 32, 1, 1, 1)
    })?;
    check(
        &plan,
        expect![[r#"
        elementwise 3200
        convolution M=100 N=32 K=3x3x32
        convolution M=100 N=32 K=3x3x32
        convolution M=100 N=32 K=3x3x32
        matmul M=100 N=32 K=128
    "#]],
    )
}

/// A GPU takes the addresses of a few thousand stores at most.
#[test]
fn many_places() -> Result<()> {
    let plan = plan(&[3], |sketch, x| sketch.concat(&[x; 5000], 0))?;
    let programs = plan.kernels.iter().flat_map(|kernel| kernel.work.programs());
    let stores = programs.map(|program| program.stores().count()).collect_vec();
    ensure!(stores.iter().sum::<usize>() == 5000 && stores.iter().all(|&count| count <= 256), "{stores:?}");
    Ok(())
}

/// However long a chain is, two of its tensors are live at a time.
#[test]
fn arena() -> Result<()> {
    let plan = plan(&[64, 128], |sketch, x| (0..20).try_fold(x, |y, _| sketch.linear(y, 128)))?;
    ensure!(plan.arena_bytes == 2 * 64 * 128 * 2, "the arena has {} bytes", plan.arena_bytes);
    Ok(())
}

//! What plans are made of. A kernel too many here is a slower network on every device.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use truexec_ir::{Index, ScalarOp, Value};
use truexec_plan::{COLUMN, Options, Plan};
use truexec_report::Precision;
use truexec_tests::Sketch;

type Test = fn() -> Result<()>;

pub const TESTS: [(&str, Test); 6] = [
    ("kernels/residual_block", residual_block),
    ("kernels/transformer_layer", transformer_layer),
    ("kernels/folded_norms", folded_norms),
    ("kernels/concatenation", concatenation),
    ("kernels/many_places", many_places),
    ("kernels/arena", arena),
];

fn plan(shape: &[usize], draw: impl FnOnce(&mut Sketch, Value) -> Result<Value>) -> Result<Plan> {
    let mut sketch = Sketch::new(Precision::Fp16, 0);
    let x = sketch.floats(shape);
    let y = draw(&mut sketch, x)?;
    let options = Options { precision: Some(Precision::Fp16), ..Options::default() };
    truexec_plan::compile(&sketch.finish(&[y]).0, &options)
}

/// The first kernel of each plan narrows the input.
fn check(plan: &Plan, wanted: &str) -> Result<()> {
    let found = plan.kernels.iter().map(|kernel| kernel.work.kind()).join(" ");
    ensure!(found == format!("elementwise {wanted}"), "the kernels are: {found}\n{plan}");
    Ok(())
}

fn residual_block() -> Result<()> {
    let plan = plan(&[2, 64, 14, 14], |sketch, x| {
        let y = sketch.residual_block(x, 128, 2)?;
        sketch.residual_block(y, 128, 1)
    })?;
    check(&plan, "matmul convolution matmul convolution matmul convolution matmul")
}

fn transformer_layer() -> Result<()> {
    let plan = plan(&[2, 40, 128], |sketch, x| sketch.transformer_layer(x, 2))?;
    for kernel in &plan.kernels[1..] {
        let (program, _) = kernel.work.storing_program().context("a kernel has no program")?;
        let is_statistic = |address: &Index| program.has_reduction() && !address.uses(COLUMN);
        let mut rows = program.stores().filter(|(_, address)| !is_statistic(address));
        let is_contiguous = rows.all(|(_, address)| address.stride(COLUMN) == Some(1));
        ensure!(is_contiguous, "a row is not stored in one piece by {kernel}");
    }
    check(&plan, "matmul attention matmul reduction matmul matmul reduction")
}

/// The kernel of a folded norm stores a few numbers for each row, and nothing for each element.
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
    check(&plan, "convolution convolution convolution matmul")
}

/// A GPU takes the addresses of a few thousand stores at most.
fn many_places() -> Result<()> {
    let plan = plan(&[3], |sketch, x| sketch.concat(&[x; 5000], 0))?;
    let programs = plan.kernels.iter().flat_map(|kernel| kernel.work.programs());
    let stores = programs.map(|program| program.stores().count()).collect_vec();
    ensure!(stores.iter().sum::<usize>() == 5000 && stores.iter().all(|&count| count <= 256), "{stores:?}");
    Ok(())
}

/// However long a chain is, two of its tensors are live at a time.
fn arena() -> Result<()> {
    let plan = plan(&[64, 128], |sketch, x| (0..20).try_fold(x, |y, _| sketch.linear(y, 128)))?;
    ensure!(plan.arena_bytes == 2 * 64 * 128 * 2, "the arena has {} bytes", plan.arena_bytes);
    Ok(())
}

//! Compiled plans against the naive evaluator, on the device that `TRUEXEC_TEST_DEVICE` names.

use anyhow::{Context, Result, ensure};
use libtest_mimic::{Arguments, Trial};
use truexec_engine::{BuildOptions, Compiled, Device, DeviceKind};
use truexec_ir::{Value, evaluate};
use truexec_report::Precision;
use truexec_tensor::{DType, Tensor};
use truexec_tests::{Case, Sketch, judge};

type Test = Box<dyn FnOnce(&Device) -> Result<()> + Send>;

fn main() -> Result<()> {
    let device = truexec_tests::device()?;
    let trial = |name: &str, test: Test| {
        let device = device.clone();
        Trial::test(name, move || test(&device).map_err(|error| format!("{error:#}").into()))
    };
    let is_cpu = device.summary().kind == DeviceKind::Cpu;
    let cases = truexec_tests::cases().into_iter();
    let mut trials: Vec<_> =
        cases.map(|case| trial(&case.name.clone(), Box::new(move |device| run(&case, device)))).collect();
    trials.extend([
        trial(
            "gather/out_of_range",
            Box::new(|device| out_of_range(device, |sketch, x, at| sketch.take(x, 0, at))),
        ),
        trial(
            "scatter/out_of_range",
            Box::new(|device| out_of_range(device, |sketch, x, at| sketch.scatter(None, x, at, x))),
        ),
        trial("kernels/agree_with_the_cpu", Box::new(kernels_agree_with_the_cpu))
            .with_ignored_flag(is_cpu)
            .with_kind(if is_cpu { "needs a GPU" } else { "" }),
    ]);
    let Shard { index, count } = shard()?;
    libtest_mimic::run(&Arguments::from_args(), trials.into_iter().skip(index).step_by(count).collect())
        .exit()
}

struct Shard {
    index: usize,
    count: usize,
}

/// `TRUEXEC_TEST_SHARD`, such as `0/8`, leaves this process the first of every eight tests.
fn shard() -> Result<Shard> {
    let Ok(text) = std::env::var("TRUEXEC_TEST_SHARD") else { return Ok(Shard { index: 0, count: 1 }) };
    let numbers = text
        .split_once('/')
        .and_then(|(index, count)| Some(Shard { index: index.parse().ok()?, count: count.parse().ok()? }));
    numbers.filter(|shard| shard.index < shard.count).context("write TRUEXEC_TEST_SHARD like 0/8")
}

/// `TRUEXEC_TEST_ARCHITECTURE`, such as `80`, keeps a GPU to that architecture's instructions.
fn restricted(mut options: BuildOptions) -> Result<BuildOptions> {
    options.architecture =
        std::env::var("TRUEXEC_TEST_ARCHITECTURE").ok().map(|text| text.parse()).transpose()?;
    Ok(options)
}

fn run(case: &Case, device: &Device) -> Result<()> {
    let (graph, inputs) = case.graph()?;
    let compiled = Compiled::new(&graph, device, &restricted(case.options())?)?;
    if std::env::var_os("TRUEXEC_TEST_DUMP").is_some() {
        eprintln!("{graph}\n{}", compiled.plan);
    }
    judge(&compiled.run(&inputs)?, &evaluate(&graph, &inputs)?, case.tolerance)
}

fn out_of_range(device: &Device, index: fn(&mut Sketch, Value, Value) -> Result<Value>) -> Result<()> {
    let mut sketch = Sketch::new(Precision::Fp32, 0);
    let (x, at) = (sketch.floats(&[4, 3]), sketch.integers(DType::I64, &[4], -4..4));
    let y = index(&mut sketch, x, at)?;
    let (graph, inputs) = sketch.finish(&[y]);
    let compiled = Compiled::new(&graph, device, &restricted(BuildOptions::default())?)?;
    for stray in [4i64, -5, 1 << 32] {
        let outcome = compiled.run(&[inputs[0].clone(), Tensor::new([4], vec![0, stray, 1, 2])?]);
        let message = format!("{:#}", outcome.err().with_context(|| format!("the index {stray} was taken"))?);
        ensure!(message.contains("out of range"), "{message}");
    }
    judge(&compiled.run(&inputs)?, &evaluate(&graph, &inputs)?, 0.0)
}

fn kernels_agree_with_the_cpu(device: &Device) -> Result<()> {
    for name in ["attention/two_layers/fp16", "concat/in_place/fp16"] {
        let case = truexec_tests::case(name)?;
        let (graph, inputs) = case.graph()?;
        let compiled = Compiled::new(&graph, device, &restricted(case.options())?)?;
        let checks = compiled.check_kernels(&inputs)?;
        ensure!(checks.len() >= compiled.plan.kernels.len(), "some kernels of {} went unchecked", case.name);
        for check in checks {
            ensure!(check.elements > 0 && check.relative_error < 1e-3, "{}: {check:?}", case.name);
        }
    }
    Ok(())
}

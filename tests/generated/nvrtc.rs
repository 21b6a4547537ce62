//! Every template compiles for every architecture, without a warning that would cost speed.

use anyhow::{Context, Result, ensure};
use libtest_mimic::Trial;
use truexec_codegen::{Generator, Machine};
use truexec_cuda::{Architecture, Nvrtc, Target};
use truexec_tests::Case;

/// One of each kind of kernel.
const EVERYWHERE: [&str; 3] = ["conv/strided/fp16", "conv/requantized/int8", "attention/padded/fp16"];
const FROM_ADA: [&str; 8] = [
    "packed/causal/fp16",
    "live/conv/fp16",
    "conv/small_stem/fp8",
    "matmul/epilogue/fp8",
    "matmul/ragged/tf32",
    "attention/causal/bf16",
    "attention/plain/tf32",
    "recurrent/lstm/fp16",
];
const OF_DECODERS: [&str; 8] = [
    "mixed/int4/fp16",
    "mixed/int8_zeros/bf16",
    "mixed/int4_short_blocks/tf32",
    "gemv/gated_dense/fp16",
    "gemv/rotated_neighbours/fp16",
    "gemv/int8/bf16",
    "gemv/int4/fp32",
    "step/one_query/fp16",
];
const OF_ROWS: [&str; 5] = [
    "selection/non_zero/fp32",
    "selection/nms_batches/fp32",
    "scan/long_rows/fp32",
    "sort/top_of_long_rows/fp32",
    "scatter/many_updates/fp32",
];
/// Of the other cases, Hopper gets one in this many. `TRUEXEC_TEST_ALL_KERNELS` asks for all.
const SAMPLED: usize = 17;

pub fn trials() -> Vec<Trial> {
    let missing = Nvrtc::get().is_err().then_some("NVRTC");
    let sampled = if std::env::var_os("TRUEXEC_TEST_ALL_KERNELS").is_some() { 1 } else { SAMPLED };
    let mut trials = vec![crate::trial("nvrtc/named_cases_exist".into(), None, || {
        EVERYWHERE
            .iter()
            .chain(&FROM_ADA)
            .chain(&OF_ROWS)
            .chain(&OF_DECODERS)
            .try_for_each(|name| truexec_tests::case(name).map(drop))
    })];
    let schedules = [
        ("matmul/long_sum/fp16", "split-K"),
        ("mixed/int4_many_tiles/fp16", "wgmma 128x256"),
        ("conv/many_patches/fp16", "halo"),
        ("conv/stem/fp16", "direct mma"),
        ("conv/stem/int8", "direct mma"),
        ("conv/pointwise/fp16", "wgmma"),
        ("attention/causal_long/fp16", "ping-pong"),
        ("step/one_query/fp16", "decode mma"),
        ("step/groups_of_7/fp16", "decode mma"),
        ("step/heads_of_256/fp16", "decode mma"),
    ];
    for (name, feature) in schedules {
        trials.push(crate::trial(format!("nvrtc/registers/{name}"), missing, move || {
            keeps_to_registers(name, feature)
        }));
    }
    for architecture in [75, 80, 86, 87, 89, 90, 100, 120] {
        for (number, case) in truexec_tests::cases().into_iter().enumerate() {
            let name = case.name.as_str();
            let is_wanted = EVERYWHERE.contains(&name)
                || [75, 89, 90].contains(&architecture) && FROM_ADA.contains(&name)
                || [75, 90].contains(&architecture)
                    && (OF_ROWS.contains(&name) || OF_DECODERS.contains(&name))
                || architecture == 90 && number % sampled == 0;
            if is_wanted {
                let name = format!("nvrtc/sm_{architecture}/{name}");
                trials.push(crate::trial(name, missing, move || compile(&case, architecture, number)));
            }
        }
    }
    trials
}

/// An array that the compiler cannot index by constants goes to local memory without a warning, and halves the speed.
fn keeps_to_registers(name: &str, feature: &str) -> Result<()> {
    let case = truexec_tests::case(name)?;
    let plan = case.plan(&case.graph()?.0)?;
    let generator = Generator::new(&plan, Machine::new(90, 132));
    let mut tactics = plan
        .kernels
        .iter()
        .flat_map(|kernel| generator.tactics(kernel).into_iter().map(move |tactic| (kernel, tactic)));
    let (kernel, tactic) = tactics
        .find(|(_, tactic)| tactic.to_string().contains(feature))
        .context("no tactic has the feature")?;
    let log =
        Nvrtc::get()?.compile(&generator.launch(kernel, tactic).source, Target::Cubin(Architecture(90)))?.log;
    ensure!(log.contains(" 0 bytes stack frame"), "{} as `{tactic}`:\n{log}", kernel.work);
    Ok(())
}

/// `pick` chooses among each kernel's tactics, and whether it is generic, so that the cases together cover many.
fn compile(case: &Case, architecture: u32, pick: usize) -> Result<()> {
    let plan = case.plan(&case.graph()?.0)?;
    let generator = Generator::new(&plan, Machine::new(architecture, 2));
    let generator = if pick.is_multiple_of(5) { generator.generic() } else { generator };
    for kernel in &plan.kernels {
        let tactics = generator.tactics(kernel);
        let tactic = tactics[pick % tactics.len()];
        let source = generator.launch(kernel, tactic).source;
        let compiled = Nvrtc::get()?.compile(&source, Target::Cubin(Architecture(architecture)));
        let log = compiled.with_context(|| format!("{} as `{tactic}`", kernel.work))?.log;
        ensure!(
            !log.contains("Performance Loss") && !log.contains("ignored"),
            "{} as `{tactic}`:\n{log}",
            kernel.work
        );
    }
    Ok(())
}

//! Runs kernels' text on the host, against the naive evaluator: those without tensor cores, and attention on `mma.sync`.

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use libloading::Library;
use libtest_mimic::Trial;
use std::process::Command;
use truexec_codegen::{Field, Generator, Launch, Machine, Tactic};
use truexec_plan::{BufferId, Place, Plan};
use truexec_tensor::Tensor;
use truexec_tests::{Case, judge};

/// The cases of one run of the C++ compiler.
const BATCH: usize = 12;
/// One batch in this many is run. `TRUEXEC_TEST_ALL_KERNELS` asks for all.
const SAMPLED: usize = 3;
/// No scan, sort or scatter has more tactics.
const MAX_ROW_TACTICS: usize = 9;
/// No attention has more tactics on `mma.sync`.
const MAX_MMA_TACTICS: usize = 6;
const MMA_SYNC: &str = include_str!("../../crates/codegen/src/cuda/mma_sync.cu");

/// The launches of a plan, with the tactics that a number picks.
type Launches = fn(&Plan, usize) -> Vec<Launch>;

/// Memory that is aligned as a GPU's is, since the kernels' vector accesses rely on it.
#[derive(Clone, Copy)]
#[repr(align(16))]
struct Chunk([u8; 16]);

pub fn trials() -> Vec<Trial> {
    let missing = Command::new("c++").arg("--version").output().is_err().then_some("a C++ compiler");
    let runs_all = std::env::var_os("TRUEXEC_TEST_ALL_KERNELS").is_some();
    let sampled = if runs_all { 1 } else { SAMPLED };
    let (rows, cases): (Vec<_>, Vec<_>) = truexec_tests::cases().into_iter().partition(is_of_rows);
    let count = cases.len().div_ceil(BATCH);
    // Cases are dealt like cards, so that every batch has some of each kind.
    let batches = cases.into_iter().enumerate().into_group_map_by(|(number, _)| number % count);
    let batches = batches.into_iter().sorted_by_key(|(number, _)| *number).step_by(sampled);
    let batches = batches.map(|(number, cases)| {
        crate::trial(format!("host/{number:02}"), missing, move || {
            let picks = cases.iter().enumerate().map(|(position, (number, case))| (case, number + position));
            run_batch(picks, without_tensor_cores)
        })
    });
    let picks = if runs_all { 0..2 * MAX_ROW_TACTICS } else { 0..2 };
    let rows = rows.into_iter().map(|case| {
        let picks = picks.clone().filter(|&pick| pick == 0 || pick % 2 == 1);
        crate::trial(format!("host/{}", case.name), missing, move || {
            run_batch(picks.map(|pick| (&case, pick)), without_tensor_cores)
        })
    });
    let attentions = truexec_tests::cases().into_iter().filter(has_mma_attention).enumerate();
    let attentions = attentions.map(|(number, case)| {
        let picks = number..number + if runs_all { MAX_MMA_TACTICS } else { 1 };
        crate::trial(format!("host/mma/{}", case.name), missing, move || {
            run_batch(picks.map(|pick| (&case, pick)), with_mma_attention)
        })
    });
    batches.chain(rows).chain(attentions).collect()
}

fn has_mma_attention(case: &Case) -> bool {
    let families = ["attention/", "packed/", "live/attention/", "live/queries/"];
    families.iter().any(|family| case.name.starts_with(family)) && !case.name.ends_with("/fp32")
}

/// Attention gets one of its tactics on `mma.sync`, and the rest plain kernels.
fn with_mma_attention(plan: &Plan, number: usize) -> Vec<Launch> {
    let generator = Generator::new(plan, Machine::new(80, 2));
    let launch = |kernel: &truexec_plan::Kernel| {
        let tactics = generator.tactics(kernel).into_iter();
        let tactic = tactics.filter(|tactic| matches!(tactic, Tactic::AttentionMma(_))).cycle().nth(number);
        generator.launch(kernel, tactic.unwrap_or(Tactic::Plain))
    };
    plan.kernels.iter().map(launch).collect()
}

/// These kernels use no tensor cores, so a host can check each of them: plain, and with the best tactic or with all.
fn is_of_rows(case: &Case) -> bool {
    ["scan/", "sort/", "scatter/", "selection/"].iter().any(|family| case.name.starts_with(family))
}

/// Every other case gets plain kernels, and the rest one of the other tactics that a host can run.
/// Those of every third case are generic.
fn without_tensor_cores(plan: &Plan, number: usize) -> Vec<Launch> {
    let generator = Generator::new(plan, Machine::new(75, 2));
    let generator = if number.is_multiple_of(3) { generator.generic() } else { generator };
    let launch = |kernel: &truexec_plan::Kernel| {
        let tactics =
            generator.tactics(kernel).into_iter().filter(|tactic| !tactic.uses_tensor_cores()).collect_vec();
        let tactic = tactics.iter().cycle().nth(number / 2).filter(|_| number % 2 == 1);
        generator.launch(kernel, tactic.copied().unwrap_or(Tactic::Plain))
    };
    plan.kernels.iter().map(launch).collect()
}

/// Each case comes with the number that picks its tactics.
fn run_batch<'a>(cases: impl Iterator<Item = (&'a Case, usize)>, launches: Launches) -> Result<()> {
    let prelude = truexec_codegen::prelude();
    let (mut text, mut runs) = ([include_str!("shim.h"), &prelude].concat(), Vec::new());
    for (number, (case, pick)) in cases.enumerate() {
        let (graph, inputs) = case.graph()?;
        let plan = case.plan(&graph)?;
        let launches = launches(&plan, pick);
        for (kernel, launch) in launches.iter().enumerate() {
            let (name, own) =
                (format!("k{number}_{kernel}"), launch.source.strip_prefix(&prelude).context("no prelude")?);
            let own = own.replace(MMA_SYNC, include_str!("mma_sync.h"));
            text += &format!("namespace {name} {{\n{own}}}\nEXPORT({name})\n");
        }
        runs.push((number, case, truexec_ir::evaluate(&graph, &inputs)?, inputs, plan, launches));
    }
    let folder = tempfile::tempdir()?;
    let library = compile(&text, folder.path())?;
    let failures = runs.iter().filter_map(|(number, case, expected, inputs, plan, launches)| {
        let outputs = run(&library, *number, plan, launches, inputs);
        let error = outputs.and_then(|outputs| judge(&outputs, expected, case.tolerance)).err()?;
        Some(format!("{} (run {number}): {error:#}", case.name))
    });
    let failures = failures.collect_vec();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn compile(text: &str, folder: &std::path::Path) -> Result<Library> {
    let (source, library) = (folder.join("kernels.cpp"), folder.join("kernels.so"));
    std::fs::write(&source, text)?;
    // Hidden from each other, since several batches are loaded at once.
    let options = ["-std=c++17", "-w", "-shared", "-fPIC", "-fno-gnu-unique", "-fmax-errors=5", "-o"];
    let output = Command::new("c++").args(options).args([&library, &source]).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // SAFETY: the library has no initializers.
    Ok(unsafe { Library::new(&library) }?)
}

fn run(
    library: &Library,
    number: usize,
    plan: &Plan,
    launches: &[Launch],
    inputs: &[Tensor],
) -> Result<Vec<Tensor>> {
    let filled = |bytes: &[u8], size: usize| {
        let chunk = |number: usize| {
            Chunk(std::array::from_fn(|at| bytes.get(16 * number + at).copied().unwrap_or(0xff)))
        };
        (0..size.div_ceil(16)).map(chunk).collect_vec()
    };
    let (weights, used) = (truexec_cpu::Weights::new(plan), plan.weights());
    let (mut arena, mut own, mut fault) = (filled(&[], plan.arena_bytes), Vec::new(), [0i64; 3]);
    for (id, buffer) in plan.buffers.iter().enumerate() {
        own.push(match buffer.place {
            Place::Input(position) => filled(inputs[position].bytes(), buffer.bytes()),
            Place::Output(_) => filled(&[], buffer.bytes()),
            _ if used.contains(&BufferId(id)) => filled(&weights.bytes(BufferId(id))?, buffer.bytes()),
            _ => Vec::new(),
        });
    }
    for (kernel, launch) in launches.iter().enumerate() {
        let parameter = launch.parameter(|field| match *field {
            Field::Pointer { buffer, offset, .. } => {
                let start = match plan[buffer].place {
                    Place::Arena(offset) => arena.as_mut_ptr() as i64 + offset as i64,
                    _ => own[buffer.0].as_mut_ptr() as i64,
                };
                Ok((start + offset).to_le_bytes().into())
            }
            Field::Fault => Ok((fault.as_mut_ptr() as u64).to_le_bytes().into()),
            Field::Backwards => Ok((kernel as i32 % 2).to_le_bytes().into()),
            Field::Number => Ok(0i32.to_le_bytes().into()),
            _ => bail!("a host cannot supply {field:?}"),
        })?;
        // SAFETY: this is the signature that `EXPORT` gives, and every pointer is to a buffer of the plan's size.
        let early_stores = unsafe {
            let function = library.get::<unsafe extern "C" fn(*const u8, u32, u32) -> u32>(format!(
                "launch_k{number}_{kernel}"
            ))?;
            function(parameter.as_ptr(), launch.grid.ctas as u32, launch.grid.threads as u32)
        };
        ensure!(early_stores == 0, "the {} stores before it waits", plan.kernels[kernel].work);
    }
    ensure!(fault == [0; 3], "an index was out of range");
    let outputs = plan.buffers.iter().zip(own).filter_map(|(buffer, chunks)| {
        let Place::Output(position) = buffer.place else { return None };
        let bytes = chunks.iter().flat_map(|chunk| chunk.0).take(buffer.bytes()).collect_vec();
        Some(Tensor::from_bytes(buffer.dtype, plan.outputs[position].shape.clone(), bytes))
    });
    outputs.collect()
}

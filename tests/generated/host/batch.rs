//! Compiles the kernels of several plans into one library, runs them, and judges the results.

use super::SM_COUNT;
use super::memory::Memory;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use libloading::Library;
use std::ffi::{CStr, c_char};
use std::path::Path;
use std::process::Command;
use truexec_codegen::Launch;
use truexec_plan::Plan;
use truexec_tensor::Tensor;
use truexec_tests::{Case, judge};

/// The templates that are all PTX, and the headers that take their places.
const EMULATED: [(&str, &str); 3] = [
    (include_str!("../../../crates/codegen/src/cuda/cp_async.cu"), include_str!("cp_async.h")),
    (include_str!("../../../crates/codegen/src/cuda/mma_sync.cu"), include_str!("mma_sync.h")),
    (include_str!("../../../crates/codegen/src/cuda/sm90.cu"), include_str!("sm90.h")),
];

/// As `fibers::Grid` in `shim.h`.
#[repr(C)]
struct Grid {
    ctas: u32,
    threads: u32,
    shared_bytes: u32,
}

/// Each case comes with a number, by which `launches` picks its tactics.
pub fn run<'a>(
    cases: impl Iterator<Item = (&'a Case, usize)>,
    launches: impl Fn(&Plan, usize) -> Vec<Launch>,
) -> Result<()> {
    let (prelude, mut runs) = (truexec_codegen::prelude(), Vec::new());
    let mut text = [include_str!("shim.h"), &prelude].concat();
    text.extend(EMULATED.map(|(_, header)| header));
    for (number, (case, pick)) in cases.enumerate() {
        let (graph, inputs) = case.graph()?;
        let plan = case.plan(&graph)?;
        let launches = launches(&plan, pick);
        for (kernel, launch) in launches.iter().enumerate() {
            let own = launch.source.strip_prefix(&prelude).context("no prelude")?;
            let own =
                own.replace("extern __shared__ Pack<u32, 4> smem[]", "char* const smem = dynamic_shared()");
            let own = EMULATED.iter().fold(own, |own, (template, _)| own.replace(template, ""));
            text += &format!("namespace k{number}_{kernel} {{\n{own}}}\nEXPORT(k{number}_{kernel})\n");
            // A namespace does not hold macros.
            let macros =
                own.lines().filter_map(|line| line.strip_prefix("#define ")?.split([' ', '(']).next());
            text.extend(macros.map(|name| format!("#undef {name}\n")));
        }
        runs.push((number, case, truexec_ir::evaluate(&graph, &inputs)?, inputs, plan, launches));
    }
    let folder = tempfile::tempdir()?;
    let library = compile(&text, folder.path())?;
    let failures = runs.iter().filter_map(|(number, case, expected, inputs, plan, launches)| {
        let outputs = execute(&library, *number, plan, launches, inputs);
        let error = outputs.and_then(|outputs| judge(&outputs, expected, case.tolerance)).err()?;
        Some(format!("{} (run {number}): {error:#}", case.name))
    });
    let failures = failures.collect_vec();
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

fn compile(text: &str, folder: &Path) -> Result<Library> {
    let (source, library) = (folder.join("kernels.cpp"), folder.join("kernels.so"));
    std::fs::write(&source, text)?;
    // Hidden from each other, since several batches are loaded at once.
    let options = ["-std=c++17", "-w", "-shared", "-fPIC", "-fno-gnu-unique", "-fmax-errors=5", "-o"];
    let output = Command::new("c++").args(options).args([&library, &source]).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    // SAFETY: the library has no initializers.
    Ok(unsafe { Library::new(&library) }?)
}

fn execute(
    library: &Library,
    number: usize,
    plan: &Plan,
    launches: &[Launch],
    inputs: &[Tensor],
) -> Result<Vec<Tensor>> {
    let mut memory = Memory::new(plan, inputs)?;
    for (kernel, launch @ Launch { grid, .. }) in launches.iter().enumerate() {
        let parameter = memory.parameter(launch, kernel % 2 == 1)?;
        let ctas = if grid.is_persistent { grid.ctas.min(SM_COUNT) } else { grid.ctas };
        let grid =
            Grid { ctas: ctas as u32, threads: grid.threads as u32, shared_bytes: grid.shared_bytes as u32 };
        // SAFETY: this is the signature that `EXPORT` gives, and every pointer is to a buffer of the plan's size.
        let complaint = unsafe {
            let name = format!("launch_k{number}_{kernel}");
            let function = library.get::<unsafe extern "C" fn(*const u8, Grid) -> *const c_char>(name)?;
            function(parameter.as_ptr(), grid).as_ref().map(|text| CStr::from_ptr(text))
        };
        if let Some(complaint) = complaint {
            bail!("the {} {}", plan.kernels[kernel].work, complaint.to_string_lossy());
        }
    }
    memory.outputs()
}

//! Measures the most that a GPU does: the bandwidth of a large copy, and the rate of a large GEMM.

use crate::build::Trial;
use crate::timer::Timer;
use crate::{Device, Executable};
use anyhow::Result;
use std::sync::Arc;
use truexec_backend::{Effort, Job};
use truexec_cuda::{DeviceBuffer, Stream};
use truexec_ir::Builder;
use truexec_plan::{Options, Precision};
use truexec_tensor::DType;

/// The bytes that the GPU reads and writes in a second.
pub fn bandwidth(device: &Device) -> Result<f64> {
    let (gpu, _quiet) = (&device.gpu, device.quiet());
    let bytes = (8 * gpu.properties().cache_bytes).max(64 << 20).min(gpu.free_bytes()? / 4);
    let (stream, from, to) =
        (Stream::new(gpu)?, DeviceBuffer::new(gpu, bytes)?, DeviceBuffer::new(gpu, bytes)?);
    let timer = Timer::new(gpu, &stream)?;
    // SAFETY: both buffers have this size, and the timer waits for the copy.
    let copy = || unsafe { stream.copy(to.address(), from.address(), bytes) };
    let mut times = (0..5).map(|_| timer.time(copy)).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(2e3 * bytes as f64 / times[times.len() / 2])
}

/// The operations that the GPU does in a second. The first time, this tunes one GEMM.
pub fn gemm_rate(device: &Arc<Device>, precision: Precision) -> Result<f64> {
    // Every SM gets the same number of tiles.
    let (m, n, k) = (128 * device.gpu.properties().multiprocessors, 1024, 4096);
    let mut builder = Builder::default();
    let a = builder.input("a", precision.operand_type(), &[m, k]);
    let b = builder.input("b", precision.operand_type(), &[n, k]);
    let c = builder.matmul_transposed(a, b)?;
    let c = builder.cast(c, DType::Bf16)?;
    let options = Options { precision: Some(precision), ..Options::default() };
    let plan = Arc::new(truexec_plan::compile(&builder.finish([("c".into(), c)]), &options)?);

    let job = Job {
        plan,
        architecture: None,
        saved: None,
        examples: &Default::default(),
        effort: Effort::Tuned,
        samples: &Vec::new,
        turn: None,
        progress: &|_| (),
    };
    let executable = Executable::build(device, job)?;
    let (uploaded, kernels) = (&executable.uploaded, executable.kernels());
    let (_quiet, trial) = (device.quiet(), Trial::new(uploaded)?);
    let graph =
        kernels.branches.graph(&device.gpu, &uploaded.bind(kernels, &trial.workspace, &trial.ports)?)?;
    // SAFETY: the trial owns the memory, and the executable the kernels.
    let times = unsafe { Timer::new(&device.gpu, &trial.stream)?.graphs(&[graph], 9) }?;
    Ok(2e3 * (m * n * k) as f64 / times[0])
}

//! Runs an engine on the application's own CUDA stream and device memory, and prints the median latency.
//!
//!     cargo run --release -p truexec-engine --example on_stream -- ENGINE

use anyhow::{Context, Result};
use std::time::{Duration, Instant};
use truexec_cuda::{DeviceBuffer, Gpu, Stream};
use truexec_engine::{Device, DeviceChoice, DeviceTensor, Engine};

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).context("give an engine, which `truexec build` makes")?;
    let engine = Engine::load(path, &Device::open(DeviceChoice::Cuda(0))?)?;
    let mut context = engine.context()?;

    // Any CUDA library's stream and memory will do, since all share the GPU's primary context.
    let gpu = Gpu::open(0)?;
    let (stream, mut memory) = (Stream::new(&gpu)?, Vec::new());
    let (data, mut inputs) = (engine.generate_inputs(0), Vec::new());
    for input in &data {
        let buffer = DeviceBuffer::new(&gpu, input.tensor.bytes().len())?;
        stream.write(&buffer, 0, input.tensor.bytes())?;
        inputs.push(DeviceTensor::new(
            &input.name,
            input.tensor.dtype(),
            input.tensor.shape(),
            buffer.address(),
        ));
        memory.push(buffer);
    }
    let (wanted, mut outputs) = (context.prepare(&inputs)?, Vec::new());
    for output in &wanted {
        let buffer = DeviceBuffer::new(&gpu, output.bytes())?;
        outputs.push(DeviceTensor::new(&output.name, output.dtype, &output.shape, buffer.address()));
        memory.push(buffer);
    }

    let (started, mut latencies) = (Instant::now(), Vec::new());
    while started.elapsed() < Duration::from_secs(2) {
        let submitted = Instant::now();
        // SAFETY: the stream and the buffers are this GPU's, have the sizes described, and outlive the wait.
        unsafe { context.enqueue(stream.as_raw().addr(), &inputs, &outputs)? };
        context.synchronize()?;
        latencies.push(submitted.elapsed());
    }
    latencies.sort();
    println!("{:.4} ms", latencies[latencies.len() / 2].as_secs_f64() * 1e3);
    Ok(())
}

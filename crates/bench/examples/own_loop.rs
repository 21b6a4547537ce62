//! Times an engine in a loop of the application's own, and sets that beside what `bench` reports.
//!
//! `cargo run --release -p truexec-bench --example own_loop -- model.engine`
//!
//! On a GPU the loop shares no timing code with `bench`: it has its own stream, memory and events.

use std::time::Instant;

use anyhow::{Context as _, Result};
use truexec_bench::{Bench, Inputs, Options};
use truexec_cuda::{DeviceBuffer, Event, Gpu, Stream};
use truexec_engine::{Device, DeviceChoice, DeviceTensor, Engine, Tensor, Transfers};

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).context("give an engine's file")?;
    let engine = Engine::load(path, &Device::open(DeviceChoice::Auto)?)?;
    let mut bench = Bench::new(&engine, &Inputs::default())?;
    let mut options = Options::default();
    options.load.transfers = Transfers::None;
    let report = bench.run(&options)?;

    let (count, bench_ms) = report.iterations.zip(report.median_ms()).context("nothing was measured")?;
    let times = match engine.device().summary().index {
        Some(ordinal) => on_gpu(&engine, &Gpu::open(ordinal)?, &bench, count)?,
        None => on_cpu(&engine, bench.inputs(), count)?,
    };
    let own_ms = truexec_stats::median(times).context("nothing was measured")?;
    println!(r#"{{"bench_ms": {bench_ms}, "own_ms": {own_ms}, "ratio": {}}}"#, bench_ms / own_ms);
    Ok(())
}

fn on_cpu(engine: &Engine, inputs: &[(String, Tensor)], count: usize) -> Result<Vec<f64>> {
    let mut context = engine.context()?;
    let time = |_| {
        let began = Instant::now();
        context.run(inputs).map(|_| 1e3 * began.elapsed().as_secs_f64())
    };
    (0..count).map(time).collect()
}

fn on_gpu(engine: &Engine, gpu: &Gpu, bench: &Bench, count: usize) -> Result<Vec<f64>> {
    let (stream, mut context) = (Stream::new(gpu)?, engine.context()?);
    let tensors = || bench.inputs().iter().chain(bench.outputs());
    let upload = |(_, tensor): &(String, Tensor)| {
        let buffer = DeviceBuffer::new(gpu, tensor.bytes().len())?;
        stream.write(&buffer, 0, tensor.bytes()).map(|()| buffer)
    };
    let buffers: Vec<_> = tensors().map(upload).collect::<Result<_>>()?;
    let described: Vec<_> = (tensors().zip(&buffers))
        .map(|((name, tensor), buffer)| {
            DeviceTensor::new(name, tensor.dtype(), tensor.shape(), buffer.address())
        })
        .collect();
    let (inputs, outputs) = described.split_at(bench.inputs().len());

    // An event after each inference. The first quarter is the warm-up.
    let events: Vec<_> = (0..=count + count / 3).map(|_| Event::new(gpu)).collect::<Result<_>>()?;
    for event in &events {
        // SAFETY: the stream and the buffers are this GPU's, have the tensors' sizes, and outlive the wait below.
        unsafe { context.enqueue(stream.as_raw() as usize, inputs, outputs)? };
        stream.record(event)?;
    }
    stream.synchronize()?;
    context.synchronize()?;
    events[count / 3..].windows(2).map(|pair| pair[1].since(&pair[0])).collect()
}

//! Serves one engine from four threads, each with a context and inputs of its own.
//!
//!     cargo run --release -p truexec-engine --example serve -- ENGINE

use anyhow::{Context, Result};
use truexec_engine::{Device, DeviceChoice, Engine};

fn serve(engine: &Engine, worker: u64) -> Result<()> {
    let mut context = engine.context()?;
    let inputs: Vec<_> =
        engine.generate_inputs(worker).into_iter().map(|input| (input.name, input.tensor)).collect();
    for (name, tensor) in context.run(&inputs)? {
        println!("worker {worker}: {name} is {tensor:?}");
    }
    Ok(())
}

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).context("give an engine, which `truexec build` makes")?;
    let engine = &Engine::load(path, &Device::open(DeviceChoice::Auto)?)?;
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..4).map(|worker| scope.spawn(move || serve(engine, worker))).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
    })
}

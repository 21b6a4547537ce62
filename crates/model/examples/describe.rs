//! Says what a model costs, and what keeps it from being built: `cargo run --example describe model.onnx`.

use anyhow::{Context, Result};
use truexec_model::{InputShapes, inspect};
use truexec_onnx::Model;

fn main() -> Result<()> {
    let model = Model::load(std::env::args_os().nth(1).context("give an ONNX file")?)?;
    let inspection = inspect(&model, &InputShapes::new())?;
    println!("{} parameters", inspection.parameters);
    if let Some(flops) = inspection.flops {
        println!("{:.2} GFLOP", flops as f64 / 1e9);
    }
    for blocker in &inspection.blockers {
        println!("{} ({}): {}", blocker.node, blocker.operator, blocker.reason);
    }
    Ok(())
}

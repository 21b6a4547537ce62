//! The graphs that every back end is tested on, and the rule by which results are judged.

mod attention;
mod decoders;
mod gemms;
mod judge;
mod layouts;
mod live;
mod norms;
mod packing;
mod random;
mod recurrent;
mod rows;
mod scalars;
mod selection;
mod sketch;
mod stale;
mod structure;

pub use judge::judge;
pub use sketch::Sketch;
pub use stale::evaluate_live;

use anyhow::{Context, Result};
use truexec_engine::{BuildOptions, Device};
use truexec_ir::{Graph, Value};
use truexec_plan::{Packing, Plan};
use truexec_report::Precision;
use truexec_tensor::Tensor;

type Draw = dyn Fn(&mut Sketch) -> Result<Vec<Value>> + Send + Sync;

/// A graph to be run in one precision. The graph is made only when it is asked for.
pub struct Case {
    /// Such as `matmul/ragged/fp16`.
    pub name: String,
    /// What the planner is asked for.
    pub precision: Precision,
    /// The error allowed in a float, relative to its size plus the size that its tensor typically has.
    pub tolerance: f64,
    is_decoder: bool,
    packing: Option<Packing>,
    seed: u64,
    draw: Box<Draw>,
}

impl Case {
    fn new(
        name: &str,
        precision: Precision,
        tolerance: f64,
        draw: impl Fn(&mut Sketch) -> Result<Vec<Value>> + Send + Sync + 'static,
    ) -> Self {
        let seed = name.bytes().fold(0u64, |hash, byte| hash.wrapping_mul(131) ^ u64::from(byte));
        let name = format!("{name}/{precision}");
        Self { name, precision, tolerance, is_decoder: false, packing: None, seed, draw: Box::new(draw) }
    }

    /// The same, planned as a step of a decoder.
    fn of_a_decoder(self) -> Self {
        Self { is_decoder: true, ..self }
    }

    /// The graph and its inputs.
    pub fn graph(&self) -> Result<(Graph, Vec<Tensor>)> {
        let mut sketch = Sketch::new(self.precision, self.seed);
        let outputs = (self.draw)(&mut sketch)?;
        Ok(sketch.finish(&outputs))
    }

    /// The options that the graph is built with.
    pub fn options(&self) -> BuildOptions {
        let mut options = BuildOptions::default();
        (options.precision, options.is_decoder) = (Some(self.precision), self.is_decoder);
        options.packing = self.packing.clone();
        options
    }

    /// The plan of the graph that [`Case::graph`] gave.
    pub fn plan(&self, graph: &Graph) -> Result<Plan> {
        truexec_plan::compile(graph, &self.options().for_planner(graph))
    }
}

/// Every case.
pub fn cases() -> Vec<Case> {
    [
        gemms::cases,
        attention::cases,
        norms::cases,
        layouts::cases,
        structure::cases,
        rows::cases,
        selection::cases,
        recurrent::cases,
        scalars::cases,
        random::cases,
        decoders::cases,
        live::cases,
        packing::cases,
    ]
    .iter()
    .flat_map(|cases| cases())
    .collect()
}

/// The case of this name.
pub fn case(name: &str) -> Result<Case> {
    cases().into_iter().find(|case| case.name == name).with_context(|| format!("there is no case {name}"))
}

/// The device that `TRUEXEC_TEST_DEVICE` names, or the CPU.
pub fn device() -> Result<Device> {
    Device::open(std::env::var("TRUEXEC_TEST_DEVICE").as_deref().unwrap_or("cpu").parse()?)
}

/// What is allowed where intermediate tensors are rounded to the storage type of `precision`.
fn rounded_tolerance(precision: Precision) -> f64 {
    match precision {
        Precision::Fp32 => 1e-4,
        Precision::Bf16 => 8e-2,
        _ => 1e-2,
    }
}

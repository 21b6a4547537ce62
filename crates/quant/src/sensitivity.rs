//! Measures what quantizing each layer, and it alone, does to the model's outputs.
//!
//! One model computes every layer both ways, and an extra input switches between the two. All layers
//! are thus ranked with a single build.

use crate::emit::Emitter;
use crate::placement::place;
use crate::{Calibration, Feed, Options, Runner};
use anyhow::Result;
use itertools::Itertools;
use truexec_onnx::{Node, ValueInfo};
use truexec_tensor::{DType, Difference, Tensor};

/// The input that says, for each layer, whether it is quantized.
const SWITCHES: &str = "truexec: switches";

impl Calibration {
    /// The layers that `options` would quantize, the most harmful first. Each comes with the relative
    /// error that it alone causes in the outputs for `feeds`.
    pub fn sensitivities(
        &self,
        options: &Options,
        feeds: &[Feed],
        runner: &dyn Runner,
    ) -> Result<Vec<(String, f64)>> {
        let (mut layers, count) = (Vec::new(), self.all_gemms().count());
        let model = self.rewrite(options, &mut |graph, emitter| {
            // A branch sheds its inputs when it is put back, and then reads the main graph's.
            emitter.model.graph.inputs.push(ValueInfo::new(SWITCHES, DType::Bool, [count]));
            graph.add_switches(options, emitter, &mut layers)
        })?;
        let (mut session, mut squares) = (runner.load(model)?, vec![0.0; layers.len()]);
        for feed in feeds {
            let mut run = |quantized: Option<usize>| {
                let is_on =
                    Tensor::from_fn(DType::Bool, [count], |layer| i64::from(Some(layer) == quantized).into());
                session(&[&feed[..], &[(SWITCHES.into(), is_on)]].concat())
            };
            let exact = run(None)?;
            for (layer, square) in squares.iter_mut().enumerate() {
                for (output, exact) in run(Some(layer))?.iter().zip(&exact) {
                    *square += squared_error(output, exact)? / feeds.len() as f64;
                }
            }
        }
        let errors = layers.into_iter().zip(squares.into_iter().map(f64::sqrt));
        Ok(errors.sorted_by(|a, b| b.1.total_cmp(&a.1)).collect())
    }

    fn add_switches(&self, options: &Options, emitter: &mut Emitter, layers: &mut Vec<String>) -> Result<()> {
        let network = &self.network;
        let mut groups = place(network, &self.chosen(options)?);
        groups.retain(|group| self.has_range(group));

        for (group, (scales, weights)) in groups.iter().zip(self.solve(&groups, options)?) {
            for ((gemm, member), (rounded, _)) in group.gemms().zip(weights) {
                let mut twin = network.node(gemm.node).clone();
                twin.inputs[0] = emitter.round_trip(group, member, &scales, true)?;
                twin.inputs[1] = emitter.dequantized(gemm, rounded, scales.strength.is_some())?;
                let (result, exact) = (twin.outputs[0].clone(), emitter.fresh("exact"));
                emitter.model.graph.nodes[gemm.node].outputs[0].clone_from(&exact);
                let quantized = emitter.add(twin);
                let position = emitter.initializer("layer", Tensor::scalar(DType::I64, layers.len() as i64));
                let is_on = emitter.add(Node::new("Gather", [SWITCHES, &position], ["is_on"]));
                emitter.model.graph.nodes.push(Node::new("Where", [is_on, quantized, exact], [result]));
                layers.push(network.labels[gemm.node].clone());
            }
        }
        Ok(())
    }
}

/// The square of the relative error. Another shape counts as all wrong.
fn squared_error(output: &Tensor, exact: &Tensor) -> Result<f64> {
    if output.shape() != exact.shape() {
        return Ok(1.0);
    }
    let (output, exact) = (truexec_cpu::cast(output, DType::F64)?, truexec_cpu::cast(exact, DType::F64)?);
    let (output, exact) = (output.values::<f64>()?, exact.values::<f64>()?);
    let pairs = output.iter().copied().zip(exact.iter().copied()).filter(|(_, exact)| exact.is_finite());
    Ok(pairs.collect::<Difference>().relative_error().powi(2))
}

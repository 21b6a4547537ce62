//! Looks into the inference that fared worst: whether more bits would help, and where it first goes wrong.

use super::reference::{Reference, in_fp32};
use super::{Arguments, own_model};
use anyhow::{Context, Result};
use serde::Serialize;
use truexec_bench::{Deviation, Gates, Untuned};
use truexec_build::Agreement;
use truexec_engine::{Engine, Precision, ValueInfo};
use truexec_quant::{Batch, Feed, Runner, slice_of};

/// Why an error is too large, though each kernel is right.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    /// The model fails in FP32 as well.
    Reference,
    /// The float model passes in FP32.
    Precision,
    /// The model has 8-bit scales of its own, or is not at hand in FP32.
    Unknown,
}

/// An inner tensor that is not as expected.
#[derive(Serialize)]
pub struct Difference {
    pub tensor: String,
    /// The node that computes it.
    pub node: String,
    pub operator: String,
    pub fault: String,
    /// The last expected tensor before it, which agrees.
    pub after: Option<String>,
}

pub struct Suspect<'a> {
    pub arguments: &'a Arguments,
    pub engine: &'a Engine,
    pub batch: Batch,
    pub references: Vec<Feed>,
    pub max_error: f64,
}

impl Suspect<'_> {
    pub fn is_quantized(&self) -> bool {
        self.engine.summary().kernels.iter().any(|kernel| kernel.precision.is_quantized())
    }

    pub fn cause(&self) -> Cause {
        let plan = self.engine.summary();
        let is_fp32 = plan
            .kernels
            .iter()
            .map(|kernel| kernel.precision)
            .chain(plan.requested)
            .all(|own| own == Precision::Fp32);
        let passes_in_fp32 = || {
            let model = own_model(self.arguments, self.engine).ok()?.0;
            if model.is_quantized() {
                return None;
            } else if is_fp32 {
                return Some(false);
            }
            let (runner, mut agreement) = (in_fp32(), Agreement::new(&Gates::default()));
            let outputs = Reference::of_model(&runner, model).ok()?.outputs(&self.batch).ok()?;
            agreement.add(&self.batch, &outputs[0], &self.references).ok()?;
            Some(agreement.error_faults(self.max_error).is_empty())
        };
        passes_in_fp32()
            .map_or(Cause::Unknown, |passes| if passes { Cause::Precision } else { Cause::Reference })
    }

    /// Runs the model again with the expected inner tensors as outputs, and compares them in the nodes' order.
    pub fn first_difference(&self) -> Result<Option<Difference>> {
        let expected = |reference: &Feed, name: &str| {
            reference.iter().find(|(known, _)| known == name).map(|(_, tensor)| tensor.clone())
        };
        let is_output = |name: &String| self.engine.outputs().iter().any(|output| output.name == *name);
        if self.arguments.expected.is_none() || self.references[0].iter().all(|(name, _)| is_output(name)) {
            return Ok(None);
        }
        let mut model = match self.engine.model() {
            Some(model) => model.clone(),
            None => own_model(self.arguments, self.engine)?.0,
        };
        let nodes = model.graph.nodes.clone();
        let computed = nodes.iter().flat_map(|node| node.outputs.iter().map(move |name| (node, name)));
        let watched: Vec<_> =
            computed.filter(|(_, name)| expected(&self.references[0], name).is_some()).collect();
        model.graph.outputs = watched.iter().map(|(_, name)| ValueInfo::untyped(*name)).collect();
        let mut options = self.arguments.build.options()?.engine;
        options.precision =
            self.engine.summary().requested.filter(|own| !own.is_quantized() || model.is_quantized());
        let runner = Untuned::like(self.engine.device(), &options);
        let tensors = runner.load(model)?(&self.batch.feed).context("cannot compute the inner tensors")?;

        let mut after = None;
        for ((node, name), tensor) in watched.into_iter().zip(tensors) {
            for (position, reference) in self.references.iter().enumerate() {
                let own = slice_of(&tensor, position, self.batch.size).unwrap_or(tensor.clone());
                let deviation =
                    expected(reference, name).map(|wanted| Deviation::of(name, &own, &wanted)).transpose()?;
                if let Some(fault) = deviation.and_then(|deviation| deviation.fault(self.max_error)) {
                    let (tensor, operator) = (name.clone(), node.op_type.clone());
                    return Ok(Some(Difference { tensor, node: node.label(), operator, fault, after }));
                }
            }
            after = Some(name.clone());
        }
        Ok(None)
    }
}

//! Compares an engine's outputs with a reference, on one inference or on a stream of them.

use crate::culprit::{Culprit, culprit};
use crate::{Deviation, Gates};
use anyhow::Result;
use serde::Serialize;
use truexec_build::Agreement;
use truexec_build::{Accuracy, WorstSample};
use truexec_engine::{Context, PlanSummary, Precision, Tensor};
use truexec_quant::{Batch, Feed};

/// The outcome of [`verify`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Verification {
    /// Whether there are no `faults`.
    pub passed: bool,
    /// The relative error that each output was allowed.
    pub max_error: f64,
    /// The outputs that have a reference. Of a data set, each has the figures of its worst sample.
    pub outputs: Vec<Deviation>,
    /// What is wrong, a sentence for each output that failed.
    pub faults: Vec<String>,
    /// What is doubtful, though no gate failed.
    pub warnings: Vec<String>,
    /// The samples that were compared.
    pub samples: usize,
    /// Those of a data set that have the largest errors, the worst first.
    pub worst_samples: Vec<WorstSample>,
    /// The top-1 accuracy of both sides, if there are labels.
    pub accuracy: Option<Accuracy>,
    /// After a failure, the first kernel that goes wrong. Without one, all kernels do what the plan says.
    pub culprit: Option<Culprit>,
}

/// The relative error that a sound network stays within, at the narrowest precision of `plan`.
pub fn usual_error(plan: &PlanSummary) -> f64 {
    let allowed = |precision| match precision {
        Precision::Fp32 => 1e-3,
        Precision::Tf32 | Precision::Fp16 => 0.05,
        Precision::Bf16 => 0.2,
        Precision::Int8 => 0.3,
        _ => 0.5,
    };
    plan.kernels
        .iter()
        .map(|kernel| kernel.precision)
        .chain(plan.requested)
        .map(allowed)
        .fold(allowed(Precision::Fp32), f64::max)
}

/// Runs `context` on `inputs`, and compares the outputs that `expected` names.
pub fn verify(
    context: &mut Context,
    inputs: &[(String, Tensor)],
    expected: &[(String, Tensor)],
    max_error: f64,
) -> Result<Verification> {
    let mut verifier = Verifier::new(context, max_error, &Gates::default());
    verifier.add(&Batch::whole(inputs.into()), &[expected.into()])?;
    verifier.finish()
}

/// [`verify`] for any number of inferences, in memory that does not grow with their size.
pub struct Verifier<'a> {
    context: &'a mut Context,
    max_error: f64,
    agreement: Agreement,
    worst: Option<Inference>,
}

/// An inference, kept so that it can be looked into.
struct Inference {
    severity: f64,
    batch: Batch,
    references: Vec<Feed>,
}

impl<'a> Verifier<'a> {
    /// Starts with no samples.
    pub fn new(context: &'a mut Context, max_error: f64, gates: &Gates) -> Self {
        Self { context, max_error, agreement: Agreement::new(gates), worst: None }
    }

    /// Runs one inference. `references` are the right outputs of the whole batch, or those of each sample.
    #[doc(hidden)]
    pub fn add(&mut self, batch: &Batch, references: &[Feed]) -> Result<()> {
        let severity = self.agreement.add(batch, &self.context.run(&batch.feed)?, references)?;
        if self.worst.as_ref().is_none_or(|worst| severity > worst.severity) {
            self.worst = Some(Inference { severity, batch: batch.clone(), references: references.into() });
        }
        Ok(())
    }

    /// The inference that fared worst so far, with its references.
    #[doc(hidden)]
    pub fn worst(&self) -> Option<(Batch, Vec<Feed>)> {
        self.worst.as_ref().map(|worst| (worst.batch.clone(), worst.references.clone()))
    }

    /// Applies the gates. If an error is too large, it looks for the culprit in the worst inference.
    pub fn finish(self) -> Result<Verification> {
        let Self { context, max_error, agreement, worst } = self;
        agreement.check_complete()?;
        let (outputs, mut faults) = (agreement.outputs(), agreement.error_faults(max_error));
        let culprit = match worst.filter(|_| !faults.is_empty()) {
            Some(worst) => {
                context.set_inputs(&worst.batch.feed)?;
                let shows_non_finite = outputs.iter().any(|output| output.not_finite > 0);
                culprit(context.summary(), &context.check_kernels()?, shows_non_finite)
            }
            None => None,
        };
        faults.extend(agreement.gate_faults()?);
        Ok(Verification {
            passed: faults.is_empty(),
            max_error,
            outputs,
            faults,
            warnings: agreement.warnings(),
            samples: agreement.samples(),
            worst_samples: agreement.worst_samples().into(),
            accuracy: agreement.accuracy(),
            culprit,
        })
    }
}

//! trtexec 11's comparison with reference outputs. An output that is not finite always fails it.

use super::engine::read_inputs;
use super::line::Line;
use super::log::{error, info};
use anyhow::{Context, Result, ensure};
use truexec_bench::Bench;
use truexec_build::data_reader;
use truexec_engine::{Engine, Shapes, Tensor};

/// Fails before any work is done if the flags do not fit together.
pub fn check_flags(line: &Line) -> Result<()> {
    let threshold = line.number::<f64>("accuracyThreshold").filter(|&threshold| threshold > 0.0);
    ensure!(
        !line.has("loadRefOutputs") || threshold.is_some(),
        "--loadRefOutputs needs an --accuracyThreshold above zero"
    );
    for flag in ["accuracyThreshold", "accuracyAlgorithm", "atol", "rtol", "refPair"] {
        ensure!(!line.has(flag) || line.has("loadRefOutputs"), "--{flag} needs --loadRefOutputs");
    }
    Ok(())
}

/// Prints each output's loss, and returns whether all are below the threshold.
pub fn passes(line: &Line, engine: &Engine, bench: &Bench) -> Result<bool> {
    let Some(threshold) = line.number::<f64>("accuracyThreshold") else { return Ok(true) };
    let algorithm = line.text("accuracyAlgorithm").unwrap_or("l0");
    let tolerances = ["atol", "rtol"].map(|flag| line.number(flag).unwrap_or(1e-5));
    let shapes = |tensors: &[(String, Tensor)]| -> Shapes {
        tensors.iter().map(|(name, tensor)| (name, tensor.shape())).collect()
    };
    let (mut context, mut all_pass) = (engine.context()?, true);

    for pair in line.groups("refPair")? {
        let mut inputs = read_inputs(&pair, engine.inputs(), &shapes(bench.inputs()))?;
        let others: Vec<_> = bench
            .inputs()
            .iter()
            .filter(|first| inputs.iter().all(|given| given.0 != first.0))
            .cloned()
            .collect();
        inputs.extend(others);
        let outputs = context.run(&inputs)?;
        let files = pair.text("loadRefOutputs").context("each --refPair needs its --loadRefOutputs")?;
        let references =
            data_reader(engine.outputs(), &shapes(&outputs)).keeping_types().read(files)?.tensors;
        for (name, output) in &outputs {
            let Some((_, reference)) = references.iter().find(|(known, _)| known == name) else { continue };
            ensure!(
                output.len() == reference.len(),
                "`{name}` has {} values, and its reference {}",
                output.len(),
                reference.len()
            );
            let values = output
                .scalars()
                .zip(reference.scalars())
                .map(|(output, reference)| (output.to_f64(), reference.to_f64()));
            let loss = loss(algorithm, &values.collect::<Vec<_>>(), tolerances);
            info(format!("Accuracy loss for tensor {name} ({algorithm}): {loss:.6}"))?;
            if loss >= threshold || loss.is_nan() {
                error(format!("The loss of {name} is not below the threshold of {threshold}."));
                all_pass = false;
            }
        }
    }
    Ok(all_pass)
}

/// The loss over `(output, reference)` pairs.
fn loss(algorithm: &str, pairs: &[(f64, f64)], [absolute, relative]: [f64; 2]) -> f64 {
    let mean = |term: &dyn Fn(f64, f64) -> f64| {
        pairs.iter().map(|&(output, reference)| term(output, reference)).sum::<f64>()
            / pairs.len().max(1) as f64
    };
    match algorithm.to_lowercase().as_str() {
        _ if pairs.iter().all(|(output, reference)| output == reference) => 0.0,
        _ if pairs
            .iter()
            .any(|(output, reference)| output != reference && !(output - reference).is_finite()) =>
        {
            f64::NAN
        }
        "l1" => mean(&|output, reference| (output - reference).abs()),
        "l2" => mean(&|output, reference| (output - reference).powi(2)),
        "linf" => pairs.iter().map(|(output, reference)| (output - reference).abs()).fold(0.0, f64::max),
        "cos" => {
            let norms = (mean(&|output, _| output.powi(2)) * mean(&|_, reference| reference.powi(2))).sqrt();
            1.0 - mean(&|output, reference| output * reference) / norms
        }
        _ => mean(&|output, reference| {
            f64::from((output - reference).abs() > absolute + relative * reference.abs())
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::loss;

    #[test]
    fn each_algorithm_has_its_definition() {
        let algorithms = ["l0", "l1", "l2", "lInf", "cos"];
        let losses = algorithms.map(|algorithm| loss(algorithm, &[(3.0, 3.0), (0.0, 4.0)], [1e-5; 2]));
        assert_eq!(losses, [0.5, 2.0, 8.0, 4.0, 0.4]);
        assert!(algorithms.iter().all(|algorithm| loss(algorithm, &[(f64::NAN, 1.0)], [1e-5; 2]).is_nan()));
    }
}

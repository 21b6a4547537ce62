//! TensorRT's layers as the kernels of a plan. Their FLOPs and bytes are never told, and stay zero.

use crate::profile::Profile;
use crate::report::Report;
use truexec_summary::{KernelKind, KernelSummary, PlanSummary, Precision};

/// How `Format/Datatype` and the verbose log name the types.
const TYPE_NAMES: [(&str, Precision); 10] = [
    ("BFloat16", Precision::Bf16),
    ("BF16", Precision::Bf16),
    ("Half", Precision::Fp16),
    ("FP16", Precision::Fp16),
    ("Int8", Precision::Int8),
    ("INT8", Precision::Int8),
    ("FP8", Precision::Fp8),
    ("Float", Precision::Fp32),
    ("FP32", Precision::Fp32),
    ("TF32", Precision::Tf32),
];

/// A layer, given the text that describes its inputs.
///
/// Only GEMMs count towards a precision. What a `Myelin` region does inside cannot be told from its inputs.
pub(super) fn kernel(name: &str, layer_type: &str, inputs: &str) -> KernelSummary {
    let words = inputs.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    let precision = words.filter_map(|word| TYPE_NAMES.iter().find(|(name, _)| *name == word)).next();
    let is_any = |names: &[&str]| names.iter().any(|name| layer_type.to_lowercase().contains(name));
    let kind = match precision {
        Some(_) if is_any(&["gemm", "matrixmul", "matmul", "fullyconnected"]) => KernelKind::MatMul,
        Some(_) if is_any(&["attention"]) => KernelKind::Attention,
        Some(_) if is_any(&["reformat", "convert"]) => KernelKind::Convert,
        Some(_) if is_any(&["conv", "correlation"]) => KernelKind::Conv,
        _ => KernelKind::Other,
    };
    let mut kernel =
        KernelSummary::new(name, kind, precision.map_or_else(Precision::default, |known| known.1));
    kernel.nodes = name.split(" + ").map(String::from).collect();
    kernel
}

/// A line of `Engine Layer Information`, from after `Layer(`.
pub(super) fn from_verbose_line(text: &str) -> Option<KernelSummary> {
    let (layer_type, rest) = text.split_once("): ")?;
    let (name, tensors) = rest.split_once(", Tactic: ")?;
    // A tensor's name may hold a type's, and comes before the bracket that holds its real type.
    let inputs = tensors.split(" -> ").next()?;
    Some(kernel(name, layer_type, inputs.find(['[', '(']).map_or("", |bracket| &inputs[bracket..])))
}

/// A line of `--dumpLayerInfo`, from after `Name: `.
pub(super) fn from_dumped_line(text: &str) -> Option<KernelSummary> {
    let (name, rest) = text.split_once(", LayerType: ")?;
    let (layer_type, tensors) = rest.split_once(',')?;
    let inputs = tensors.split("Outputs: ").next()?;
    Some(kernel(name, layer_type, inputs.split_once("Datatype: ").map_or("", |(_, types)| types)))
}

/// A layer's name and its time in one inference, from a row of `--dumpProfile`.
pub(super) fn from_profile_row(row: &str) -> Option<(String, f64)> {
    let words: Vec<&str> = row.split_whitespace().collect();
    let is_number =
        |word: &&&str| word.contains('.') && word.parse::<f64>().is_ok_and(|ms| ms.is_finite() && ms >= 0.0);
    // The total, the mean, from 8.4 the median, and the percentage. Before 8.6 the name came first.
    let (leading, trailing) =
        (words.iter().take_while(is_number).count(), words.iter().rev().take_while(is_number).count());
    let (figures, name) = match (leading, trailing) {
        (4.., _) => words.split_at(4),
        (_, 3..) => (&words[words.len() - trailing.min(4)..], &words[..words.len() - trailing.min(4)]),
        _ => return None,
    };
    Some((name.join(" "), figures[figures.len() - 2].parse().ok()?))
}

/// Gives a run its layers, and keeps the times that it has for them.
pub(super) fn set_layers(report: &mut Report, layers: Vec<KernelSummary>) {
    let times = report.timed_kernels().map(|(kernel, time)| (kernel.name.clone(), time.ms)).collect();
    report.plan.get_or_insert_with(PlanSummary::default).kernels = layers;
    set_times(report, times);
}

/// Gives a run's layers their times, by name. A layer that is only known from the profile is added.
pub(super) fn set_times(report: &mut Report, times: Vec<(String, f64)>) {
    if times.is_empty() {
        return;
    }
    let kernels = &mut report.plan.get_or_insert_with(PlanSummary::default).kernels;
    let mut by_name: std::collections::HashMap<_, _> = times.iter().cloned().collect();
    let mut kernel_ms: Vec<f64> =
        kernels.iter().map(|kernel| by_name.remove(&kernel.name).unwrap_or(0.0)).collect();
    for (name, ms) in times.iter().filter(|(name, _)| by_name.contains_key(name)) {
        kernels.push(kernel(name, "", ""));
        kernel_ms.push(*ms);
    }
    report.profile = Some(Profile::new(kernel_ms, None));
}

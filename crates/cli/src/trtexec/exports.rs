//! The `--dump...` text and the `--export...` files, in trtexec's layouts. The JSON is always valid.

use super::line::Line;
use super::log::{general, info};
use crate::results::write;
use anyhow::Result;
use itertools::Itertools;
use serde_json::{Value, json};
use std::collections::HashSet;
use std::io::Write;
use truexec_bench::Bench;
use truexec_engine::{DType, Engine, PlanSummary, Tensor};
use truexec_report::{KernelSummary, Profile, Render, Report, to_json};
use truexec_tensor::Scalar;

/// The flags whose value is a file to write.
pub const FILES: [&str; 7] =
    ["saveEngine", "exportTimes", "exportOutput", "exportProfile", "exportLayerInfo", "json", "html"];

fn export(line: &Line, flag: &str, text: impl FnOnce() -> Result<String>) -> Result<()> {
    line.path(flag).map_or(Ok(()), |path| write(&path, &text()?))
}

/// A record on each line, as trtexec writes them.
fn records(records: impl IntoIterator<Item = Value>) -> Result<String> {
    Ok(format!("[\n{}\n]\n", records.into_iter().join(",\n")))
}

/// Makes `name` the first of its kind in `taken`.
fn unique(name: String, taken: &mut HashSet<String>) -> String {
    let numbered = (2..).map(|number| format!("{name}_{number}"));
    std::iter::once(name.clone())
        .chain(numbered)
        .find(|candidate| taken.insert(candidate.clone()))
        .unwrap_or_default()
}

/// Each kernel under its ONNX nodes' names, which are the key that joins the profile to the layers.
fn layers(plan: &PlanSummary) -> Vec<(String, &KernelSummary)> {
    let mut taken = HashSet::new();
    let name = |kernel: &KernelSummary| {
        if kernel.nodes.is_empty() { kernel.name.clone() } else { kernel.nodes.join(" + ") }
    };
    plan.kernels.iter().map(|kernel| (unique(name(kernel), &mut taken), kernel)).collect()
}

/// What needs no inference.
pub fn of_engine(line: &Line, engine: &Engine) -> Result<()> {
    let plan = engine.summary();
    if line.has("dumpOptimizationProfile") {
        let ((min, max), sizes) =
            (engine.shape_range(), |shape: Option<&Vec<usize>>| shape.into_iter().flatten().join("x"));
        for input in &plan.inputs {
            let [min, opt, max] =
                [min.0.get(&input.name), Some(&input.shape), max.0.get(&input.name)].map(sizes);
            info(format!("Model input {} (profile 0): min={min}, opt={opt}, max={max}", input.name))?;
        }
    }
    if line.has("dumpLayerInfo") || line.has("verbose") {
        let describe = |(name, kernel): (String, &KernelSummary)| {
            format!(
                "Name: {name}, LayerType: {}, Precision: {}, TacticName: {}",
                kernel.kind.name(),
                kernel.precision,
                kernel.tactic
            )
        };
        info(format!("Layer Information:\n{}", layers(plan).into_iter().map(describe).join("\n")))?;
    }
    export(line, "exportLayerInfo", || {
        let layer = |(name, kernel): (String, &KernelSummary)| {
            let operands =
                json!({"Name": "operands", "Format/Datatype": kernel.precision.name().to_uppercase()});
            json!({"Name": name, "LayerType": kernel.kind.name(), "Inputs": [operands], "Outputs": [], "TacticName": kernel.tactic})
        };
        let bindings = engine.inputs().iter().chain(engine.outputs()).map(|port| &port.name).collect_vec();
        to_json(&json!({"Layers": layers(plan).into_iter().map(layer).collect_vec(), "Bindings": bindings}))
    })
}

/// One file that fails does not cost the others.
pub fn of_run(line: &Line, bench: &Bench, report: &Report) -> Result<()> {
    let profile = report.plan.as_ref().zip(report.profile.as_ref());
    let outcomes = [
        outputs(line, bench),
        profile.map_or(Ok(()), |(plan, profile)| layer_times(line, plan, profile)),
        export(line, "exportTimes", || times(report)),
        export(line, "json", || to_json(report)),
        export(line, "html", || Ok(report.html())),
    ];
    outcomes.into_iter().collect()
}

/// The lengths are measured. The stages are placed end to end, up to when the host saw the result.
fn times(report: &Report) -> Result<String> {
    records(report.samples.iter().map(|sample| {
        let computed = sample.end_ms - sample.copy_out_ms;
        let copied_in = computed - sample.compute_ms;
        json!({
            "startEnqMs": sample.start_ms, "endEnqMs": sample.start_ms + sample.enqueue_ms,
            "startH2dMs": copied_in - sample.copy_in_ms, "endH2dMs": copied_in,
            "startComputeMs": copied_in, "endComputeMs": computed,
            "startD2hMs": computed, "endD2hMs": sample.end_ms,
            "h2dMs": sample.copy_in_ms, "computeMs": sample.compute_ms, "d2hMs": sample.copy_out_ms,
            "latencyMs": sample.latency_ms,
        })
    }))
}

fn layer_times(line: &Line, plan: &PlanSummary, profile: &Profile) -> Result<()> {
    let passes = profile.passes.unwrap_or(1);
    let means = profile.kernels.iter().map(|time| time.mean_ms.unwrap_or(time.ms));
    let total_ms = means.clone().sum::<f64>().max(f64::MIN_POSITIVE);
    let row = |name: String, mean_ms: f64, median_ms: f64| {
        (name, [mean_ms * passes as f64, mean_ms, median_ms, 1e2 * mean_ms / total_ms])
    };
    let rows = itertools::izip!(layers(plan), means, &profile.kernels)
        .map(|((name, _), mean_ms, time)| row(name, mean_ms, time.ms));
    let rows = rows.collect_vec();

    if line.has("dumpProfile") {
        let total = row("Total".into(), total_ms, profile.total_ms);
        let mut lines = rows.iter().chain([&total]).map(|(name, [sum, mean, median, percent])| {
            format!("{sum:11.2}{mean:13.4}{median:13.4}{percent:10.1}   {name}")
        });
        let titles = "   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer";
        info(format!("\n=== Profile ({passes} iterations ) ===\n{titles}\n{}", lines.join("\n")))?;
    }
    export(line, "exportProfile", || {
        let layers = rows.iter().map(|(name, [sum, mean, median, percent])| {
            json!({"name": name, "timeMs": sum, "averageMs": mean, "medianMs": median, "percentage": percent})
        });
        records([json!({"count": passes})].into_iter().chain(layers))
    })
}

fn outputs(line: &Line, bench: &Bench) -> Result<()> {
    let dimensions = |tensor: &Tensor| tensor.shape().iter().join("x");
    if line.has("dumpOutput") {
        info("Output Tensors:")?;
        for (name, tensor) in bench.outputs() {
            let show = |value: Scalar| {
                if tensor.dtype().is_float() { general(value.to_f64()) } else { value.to_int().to_string() }
            };
            info(format!("{name}: ({})\n{}", dimensions(tensor), tensor.scalars().map(show).join(" ")))?;
        }
    }
    if line.has("dumpRawBindingsToFile") {
        raw_bindings(bench)?;
    }
    export(line, "exportOutput", || {
        let mut entries = bench.outputs().iter().map(|(name, tensor)| {
            let values = tensor.scalars().map(|value| match (tensor.dtype(), value.to_f64()) {
                (_, number) if !number.is_finite() => "null".into(),
                (DType::F64, number) => format!("{number:?}"),
                (dtype, number) if dtype.is_float() => format!("{:?}", number as f32),
                _ => value.to_int().to_string(),
            });
            format!(
                r#"{{"name": {}, "dimensions": "{}", "values": [{}]}}"#,
                json!(name),
                dimensions(tensor),
                values.format(", ")
            )
        });
        Ok(format!("[\n{}\n]\n", entries.join(",\n")))
    })
}

fn raw_bindings(bench: &Bench) -> Result<()> {
    let mut taken = HashSet::new();
    for (role, tensors) in [("input", bench.inputs()), ("output", bench.outputs())] {
        for (name, tensor) in tensors {
            let safe = name.replace(
                |character: char| !character.is_ascii_alphanumeric() && !"._-".contains(character),
                "_",
            );
            let sizes = tensor.shape().iter().map(|size| format!("{size}.")).join("");
            let dtype = tensor.dtype().name().replace("bfloat", "bf").replace("float", "fp");
            let file = format!("{}.{role}.{sizes}{dtype}.raw", unique(safe, &mut taken));
            truexec_tensor::write_atomically(file, |file| Ok(file.write_all(tensor.bytes())?))?;
        }
    }
    Ok(())
}

//! `truexec doctor`: what was found on this machine, what is missing, and how to get it.

use crate::Status;
use crate::console::print;
use crate::results::{is_standard_output, write};
use anyhow::{Context, Result};
use clap::Args;
use indicatif::BinaryBytes;
use serde_json::json;
use std::path::PathBuf;
use truexec_cuda::{Monitor, Nvrtc, Properties, Target, driver_version, gpus};
use truexec_engine::{Device, DeviceChoice, cache_folder};
use truexec_report::to_json;

#[derive(Args)]
pub struct Arguments {
    /// Write the findings as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

/// One thing that was looked for.
struct Part {
    name: String,
    /// What was found, or how to get it.
    outcome: Result<String>,
}

fn parts(gpus: &[Properties]) -> Vec<Part> {
    let part = |name: &str, outcome| Part { name: name.into(), outcome };
    let mut parts = vec![
        part("truexec", Ok(env!("CARGO_PKG_VERSION").into())),
        part("cpu", Ok(Device::cpu().summary().name)),
        part("driver", driver_version().map(|version| format!("supports CUDA {version}"))),
    ];
    parts.extend(gpus.iter().map(|gpu| part(&format!("cuda:{}", gpu.ordinal), Ok(describe(gpu)))));
    parts.push(part("nvrtc", nvrtc()));
    let nvml = |gpu| part("nvml", Monitor::open(gpu).map(|_| "gives clocks and power".into()));
    parts.extend(gpus.first().map(nvml));
    parts.push(part("cache", cache()));
    parts
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    let gpus = gpus().unwrap_or_default();
    let (parts, device) = (parts(&gpus), Device::open(DeviceChoice::Auto)?);

    if let Some(path) = &arguments.json {
        let part = |Part { name, outcome }: &Part| match outcome {
            Ok(detail) => json!({"name": name, "found": true, "detail": detail}),
            Err(error) => json!({"name": name, "found": false, "detail": format!("{error:#}")}),
        };
        let parts: Vec<_> = parts.iter().map(part).collect();
        let document = json!({"schema": 1, "device": device.summary(), "why_no_gpu": device.why_no_gpu(), "parts": parts});
        write(path, &to_json(&document)?)?;
        if is_standard_output(path) {
            return Ok(Status::Done);
        }
    }
    let lacks_nvrtc =
        parts.iter().any(|part| part.name.eq_ignore_ascii_case("NVRTC") && part.outcome.is_err());
    for Part { name, outcome } in parts {
        print(format!("{name:<9}{}", outcome.unwrap_or_else(|error| format!("missing: {error:#}"))))?;
    }
    let reason = device.why_no_gpu().filter(|_| !gpus.is_empty()).map(|reason| format!(", because {reason}"));
    let limit = (lacks_nvrtc && device.why_no_gpu().is_none())
        .then(|| ", where it can only load engines that were built for it".into());
    print(format!("\n--device auto takes {device}{}", reason.or(limit).unwrap_or_default()))?;
    Ok(Status::Done)
}

fn describe(gpu: &Properties) -> String {
    let Properties { name, architecture, multiprocessors, .. } = gpu;
    let memory = BinaryBytes(gpu.memory_bytes as u64);
    let shared = if gpu.is_integrated { " shared with the host" } else { "" };
    let fallback = Nvrtc::get().ok().and_then(|nvrtc| nvrtc.fallback_note(Target::Cubin(*architecture)));
    let fallback = fallback.map(|note| format!(". {note}")).unwrap_or_default();
    format!("{name}, {architecture}, {multiprocessors} SMs, {memory}{shared}{fallback}")
}

fn nvrtc() -> Result<String> {
    let Nvrtc { version, folder, .. } = Nvrtc::get()?;
    Ok(folder.as_ref().map_or(version.to_string(), |folder| format!("{version}, in {}", folder.display())))
}

fn cache() -> Result<String> {
    const REMEDY: &str = "every build will compile and tune anew; name a writable folder in TRUEXEC_CACHE";
    let folder = cache_folder().context(REMEDY)?;
    let existing = folder.ancestors().find(|folder| folder.exists()).unwrap_or(".".as_ref());
    truexec_tensor::check_writable(existing.join("probe")).context(REMEDY)?;
    Ok(folder.display().to_string())
}

//! The JSON files that trtexec exports. Each tells a part of one run, and they can be joined.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::layers;
use crate::report::Report;
use crate::samples::{Sample, Samples};
use truexec_summary::Transfers;
use truexec_summary::{DeviceKind, KernelSummary};

pub(crate) enum Export {
    /// `--exportTimes`, with the wall time in seconds.
    Times(Box<Samples>, f64),
    /// `--exportProfile`: each layer's time in one inference.
    Profile(Vec<(String, f64)>),
    /// `--exportLayerInfo`.
    Layers(Vec<KernelSummary>),
}

/// A record of `--exportTimes`. 7.x says `In` and `Out` for `H2d` and `D2h`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Query {
    start_enq_ms: Option<f64>,
    end_enq_ms: Option<f64>,
    #[serde(alias = "startInMs")]
    start_h2d_ms: Option<f64>,
    #[serde(alias = "endOutMs")]
    end_d2h_ms: Option<f64>,
    #[serde(alias = "inMs", default)]
    h2d_ms: f64,
    compute_ms: f64,
    #[serde(alias = "outMs", default)]
    d2h_ms: f64,
}

impl Export {
    /// `None` if the document is no export of trtexec's.
    pub(crate) fn parse(document: &Value) -> Result<Option<Self>> {
        let first_has = |key: &str| document[0].get(key).is_some();
        Ok(Some(match document {
            Value::Array(records) if records.is_empty() => {
                bail!("it holds no records; run trtexec for longer")
            }
            Value::Array(records) if first_has("computeMs") => times(records)?,
            Value::Array(records) if first_has("count") || first_has("averageMs") => profile(records)?,
            _ if first_has("values") => {
                bail!("it holds outputs and no times; give --exportTimes's file or the log")
            }
            _ => match document["Layers"].as_array() {
                Some(layers) => layer_list(layers)?,
                None => return Ok(None),
            },
        }))
    }

    /// Whether this can be another part of `run`, rather than the start of a new one.
    pub(crate) fn completes(&self, run: &Report) -> bool {
        match self {
            Self::Times(samples, _) => {
                let lacks_samples = run.samples.is_empty() || run.samples.averaged_over.is_some();
                let median = truexec_stats::median(samples.compute_ms.iter().copied());
                let agrees = run
                    .median_ms()
                    .zip(median)
                    .is_none_or(|(logged, own)| (logged - own).abs() <= 1e-3 * own);
                lacks_samples && agrees
            }
            Self::Profile(_) => run.profile.is_none() || run.compute_ms.is_some(),
            Self::Layers(_) => run.precision.layers_share.is_empty() || run.compute_ms.is_some(),
        }
    }

    /// The run that this starts.
    pub(crate) fn into_run(self) -> Report {
        let mut run = Report::default();
        (run.device.kind, run.load.cuda_graph) = (DeviceKind::Cuda, false);
        if let Self::Times(samples, wall_seconds) = &self {
            run.load.streams = streams_needed(samples.compute_ms.iter().sum::<f64>() / 1e3, *wall_seconds);
            if samples.copy_in_ms.iter().chain(&samples.copy_out_ms).all(|&ms| ms == 0.0) {
                run.load.transfers = Transfers::None;
            }
        }
        self.add_to(&mut run);
        run
    }

    pub(crate) fn add_to(self, run: &mut Report) {
        match self {
            Self::Times(samples, wall_seconds) => {
                (run.samples, run.wall_seconds) = (*samples, Some(wall_seconds))
            }
            Self::Profile(times) => layers::set_times(run, times),
            Self::Layers(kernels) => layers::set_layers(run, kernels),
        }
        run.analyze();
    }
}

/// The fewest streams that can compute for this long within the wall time.
pub(super) fn streams_needed(compute_seconds: f64, wall_seconds: f64) -> usize {
    if wall_seconds > 0.0 { ((compute_seconds / wall_seconds - 0.05).ceil() as usize).max(1) } else { 1 }
}

fn times(records: &[Value]) -> Result<Export> {
    let (mut samples, mut span) = (Samples::default(), (f64::INFINITY, 0.0f64));
    for (position, record) in records.iter().enumerate() {
        let query = Query::deserialize(record).with_context(|| format!("record {position} is damaged"))?;
        ensure!(query.compute_ms >= 0.0, "record {position} has a negative compute time");
        let [enqueued, submitted, start, end] =
            [query.start_enq_ms, query.end_enq_ms, query.start_h2d_ms, query.end_d2h_ms]
                .map(Option::unwrap_or_default);
        span = (span.0.min(start), span.1.max(end));
        samples.push(Sample {
            start_ms: start,
            end_ms: end,
            enqueue_ms: (submitted - enqueued).max(0.0),
            copy_in_ms: query.h2d_ms,
            compute_ms: query.compute_ms,
            copy_out_ms: query.d2h_ms,
            latency_ms: query.h2d_ms + query.compute_ms + query.d2h_ms,
            ..Sample::default()
        });
    }
    samples.start_ms.iter_mut().chain(&mut samples.end_ms).for_each(|ms| *ms -= span.0);
    samples.queue_ms.clear();
    Ok(Export::Times(Box::new(samples), (span.1 - span.0).max(0.0) / 1e3))
}

fn profile(records: &[Value]) -> Result<Export> {
    let time = |record: &Value| {
        let ms = record["medianMs"].as_f64().or(record["averageMs"].as_f64())?;
        Some((record["name"].as_str()?.to_owned(), ms))
    };
    let times: Vec<_> = records.iter().filter_map(time).collect();
    ensure!(!times.is_empty(), "its profile has no layers");
    Ok(Export::Profile(times))
}

fn layer_list(layers: &[Value]) -> Result<Export> {
    let kernel = |layer: &Value| {
        let input = &layer["Inputs"][0];
        let format = input["Datatype"].as_str().or(input["Format/Datatype"].as_str()).unwrap_or_default();
        let mut kernel = layers::kernel(layer["Name"].as_str()?, layer["LayerType"].as_str()?, format);
        kernel.tactic = layer["TacticName"].as_str().unwrap_or_default().into();
        Some(kernel)
    };
    let kernels: Vec<_> = layers.iter().filter_map(kernel).collect();
    ensure!(!kernels.is_empty(), "its layers are names only; build with --profilingVerbosity=detailed");
    Ok(Export::Layers(kernels))
}

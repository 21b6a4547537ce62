//! The JSON files that trtexec exports. Each tells a part of one run, and they can be joined.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use truexec_stats::median;

use super::layers;
use crate::report::Report;
use crate::samples::Samples;
use truexec_summary::Transfers;
use truexec_summary::{DeviceKind, KernelSummary};

/// Time stamps may be this coarse beside a length that is taken from them.
const MAX_ROUNDING: f64 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExportKind {
    Times,
    Profile,
    Layers,
}

impl ExportKind {
    pub(super) const ALL: [Self; 3] = [Self::Times, Self::Profile, Self::Layers];

    pub(super) fn flag(self) -> &'static str {
        match self {
            Self::Times => "exportTimes",
            Self::Profile => "exportProfile",
            Self::Layers => "exportLayerInfo",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Times {
    samples: Samples,
    median_ms: f64,
    wall_seconds: Option<f64>,
    /// Whether the enqueue times were left out, since the rounding of their stamps would show in them.
    has_coarse_stamps: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Export {
    /// `--exportTimes`.
    Times(Box<Times>),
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
    #[serde(alias = "inMs")]
    h2d_ms: Option<f64>,
    compute_ms: f64,
    #[serde(alias = "outMs")]
    d2h_ms: Option<f64>,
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

    pub(super) fn kind(&self) -> ExportKind {
        match self {
            Self::Times(_) => ExportKind::Times,
            Self::Profile(_) => ExportKind::Profile,
            Self::Layers(_) => ExportKind::Layers,
        }
    }

    /// Whether its times are those of `run`, if both have any.
    pub(super) fn agrees_with(&self, run: &Report) -> Option<bool> {
        let Self::Times(times) = self else { return None };
        Some((run.median_ms()? - times.median_ms).abs() <= 1e-3 * times.median_ms)
    }

    /// A run of which nothing else is known, for this to be added to.
    pub(super) fn empty_run(&self) -> Report {
        let mut run = Report::default();
        (run.device.kind, run.load.cuda_graph) = (DeviceKind::Cuda, false);
        if let Self::Times(times) = self {
            let Samples { compute_ms, copy_in_ms, copy_out_ms, .. } = &times.samples;
            let compute_seconds = compute_ms.iter().sum::<f64>() / 1e3;
            run.load.streams = streams_needed(compute_seconds, times.wall_seconds.unwrap_or(0.0));
            if copy_in_ms.iter().chain(copy_out_ms).all(|&ms| ms == 0.0) {
                run.load.transfers = Transfers::None;
            }
        }
        run
    }

    pub(super) fn add_to(&self, run: &mut Report) {
        match self {
            Self::Times(times) => {
                run.samples = times.samples.clone();
                run.wall_seconds = run.wall_seconds.or(times.wall_seconds);
                if times.has_coarse_stamps && run.enqueue_ms.is_none() {
                    run.notes.push(
                        "The time stamps are too coarse to give the enqueue time; the log has it.".into(),
                    );
                }
            }
            Self::Profile(times) => layers::set_times(run, times.clone()),
            Self::Layers(kernels) => layers::set_layers(run, kernels.clone()),
        }
    }
}

/// The fewest streams that can compute for this long within the wall time.
pub(super) fn streams_needed(compute_seconds: f64, wall_seconds: f64) -> usize {
    if wall_seconds > 0.0 { ((compute_seconds / wall_seconds - 0.05).ceil() as usize).max(1) } else { 1 }
}

fn times(records: &[Value]) -> Result<Export> {
    let query = |(position, record)| {
        let query = Query::deserialize(record).with_context(|| format!("record {position} is damaged"))?;
        ensure!(query.compute_ms >= 0.0, "record {position} has a negative compute time");
        Ok(query)
    };
    let queries: Vec<Query> = records.iter().enumerate().map(query).collect::<Result<_>>()?;
    // What any record lacks is not measured.
    let column = |figure: &dyn Fn(&Query) -> Option<f64>| {
        queries
            .iter()
            .map(|query| Some(figure(query)?.max(0.0)))
            .collect::<Option<Vec<_>>>()
            .unwrap_or_default()
    };
    let first_ms = column(&|query| query.start_h2d_ms).into_iter().fold(f64::INFINITY, f64::min);
    let mut samples = Samples {
        start_ms: column(&|query| Some(query.start_h2d_ms? - first_ms)),
        end_ms: column(&|query| query.start_h2d_ms.and(Some(query.end_d2h_ms? - first_ms))),
        enqueue_ms: column(&|query| Some(query.end_enq_ms? - query.start_enq_ms?)),
        copy_in_ms: column(&|query| query.h2d_ms),
        compute_ms: column(&|query| Some(query.compute_ms)),
        copy_out_ms: column(&|query| query.d2h_ms),
        latency_ms: column(&|query| Some(query.h2d_ms? + query.compute_ms + query.d2h_ms?)),
        ..Samples::default()
    };
    let step_ms = rounding_step(&column(&|query| query.end_enq_ms));
    let has_coarse_stamps =
        median(samples.enqueue_ms.iter().copied()).is_some_and(|ms| step_ms > MAX_ROUNDING * ms);
    if has_coarse_stamps {
        samples.enqueue_ms.clear();
    }
    Ok(Export::Times(Box::new(Times {
        median_ms: median(samples.compute_ms.iter().copied()).context("its times are not finite")?,
        wall_seconds: samples.end_ms.iter().map(|ms| ms / 1e3).reduce(f64::max),
        samples,
        has_coarse_stamps,
    })))
}

/// What a typical one of `stamps` was rounded to. trtexec writes six digits; with more, nothing was lost.
fn rounding_step(stamps: &[f64]) -> f64 {
    let has_six_digits = |stamp: &f64| format!("{stamp:.5e}").parse() == Ok(*stamp);
    let typical = median(stamps.iter().copied()).filter(|_| stamps.iter().all(has_six_digits));
    typical.map_or(0.0, |stamp| 10f64.powf(stamp.log10().floor() - 5.0))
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

//! `truexec sweep`: a model over batch sizes, shapes, precisions and streams.

use crate::Status;
use crate::console::{WrongUsage, note, relay};
use crate::data::DataArgs;
use crate::measure::{LoadArgs, at_least_one, catch_ctrl_c, file_name};
use crate::open::{DeviceArgs, FunctionArgs};
use crate::results::{ResultArgs, sources};
use crate::scales::ScaleArgs;
use anyhow::{Context, Result, ensure};
use clap::Args;
use std::path::PathBuf;
use truexec_bench::{Grid, sweep_adapted};
use truexec_build::{Options, parse_bytes, parse_positive, prepare};
use truexec_engine::{BuildOptions, EngineFile, Model, Precision, Shapes};
use truexec_quant::DataSet;
use truexec_report::Point;

#[derive(Args)]
pub struct Arguments {
    /// The ONNX file. If its batch is fixed, it is rebatched in memory
    #[arg(value_name = "ONNX")]
    model: PathBuf,
    /// The batch sizes
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1,2,4,8", value_parser = at_least_one())]
    batch: Vec<usize>,
    /// The precisions, such as fp16,int8 [default: the file's own types]
    #[arg(long, value_name = "PRECISION,...", value_delimiter = ',')]
    precision: Vec<Precision>,
    /// The numbers of execution contexts that run side by side
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1", value_parser = at_least_one())]
    streams: Vec<usize>,
    /// The sizes of a named dimension, such as sequence=128,384, or of tied ones: height=width=224,448. It may be repeated
    #[arg(long = "dim", value_name = "NAME=SIZE,...", value_delimiter = ',')]
    dims: Vec<String>,
    /// The shapes of inputs, in which the swept axes are replaced
    #[arg(long)]
    shapes: Option<Shapes>,
    /// A data set that each point replays, in batches of its size [default: generated inputs]
    #[arg(long, value_name = "DATA")]
    inputs: Option<String>,
    /// Choose the best setting of each shape among those whose latency is within this
    #[arg(long, value_name = "MS", value_parser = parse_positive)]
    latency_limit: Option<f64>,
    /// The percentile of the latency that the limit is on, such as 99 [default: the median]
    #[arg(long, value_name = "P", value_parser = percentile)]
    percentile: Option<f64>,
    /// Fail the points whose engine needs more device memory than this, such as 512M or 2G
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    memory_limit: Option<u64>,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    functions: FunctionArgs,
    #[command(flatten)]
    scales: ScaleArgs,
    #[command(flatten)]
    data: DataArgs,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    results: ResultArgs,
}

fn percentile(text: &str) -> Result<f64> {
    let percent = text.trim_start_matches('p').parse().ok().filter(|percent| (50.0..100.0).contains(percent));
    percent.context("give a percentile from 50 to below 100, such as 99")
}

pub fn run(arguments: &Arguments) -> Result<Status> {
    let path = &arguments.model;
    ensure!(!EngineFile::is_engine(path), "a sweep builds an engine for each point; give the ONNX file");
    arguments.results.check(
        &[],
        &sources(&[path], &[&arguments.scales.calib, &arguments.inputs])
            .and(&arguments.functions.files)
            .and(&arguments.data.files()),
    )?;
    arguments.data.check_used(&[arguments.inputs.as_deref(), arguments.scales.calib.as_deref()])?;
    let (mut grid, options) = (grid(arguments)?, arguments.load.options());
    let mut asked = Options::default();
    arguments.scales.set_in(&mut asked);
    asked.check().map_err(WrongUsage::of)?;
    let (model, device) = (arguments.functions.load(path)?, arguments.device.open()?);

    arguments.data.decode_calib(&mut asked)?;
    if let Some(source) = &arguments.inputs {
        grid.inputs =
            Some(arguments.data.data_set(source, &model.graph)?.unwrap_or_else(|| DataSet::of_files(source)));
    } else if let Some(calib) = asked.calib.as_ref().filter(|_| arguments.shapes.is_none())
        && let Some(sample) = calib.first_feed(&model)?
    {
        grid.build.shapes = sample.iter().map(|(name, tensor)| (name, tensor.shape())).collect();
    }

    catch_ctrl_c(&options.interrupt)?;
    let adapt = |model: &Model, build: &mut BuildOptions| {
        asked.engine = build.clone();
        let mut notes = Vec::new();
        let prepared = prepare(model, &device, &asked, &mut notes)?;
        notes.iter().for_each(relay);
        *build = prepared.engine;
        Ok(prepared.model)
    };
    let mut result = sweep_adapted(&model, &device, &grid, &options, adapt, tell_of)?;
    result.model = file_name(path);
    arguments.results.deliver(&result, &[])?;
    Ok(if options.interrupt.is_raised() { Status::Inconclusive } else { Status::Done })
}

fn grid(arguments: &Arguments) -> Result<Grid> {
    let mut grid = Grid::default();
    (grid.batches, grid.streams) = (arguments.batch.clone(), arguments.streams.clone());
    if !arguments.precision.is_empty() {
        grid.precisions = arguments.precision.iter().copied().map(Some).collect();
    }
    grid.build.shapes = arguments.shapes.clone().unwrap_or_default();
    (grid.latency_limit_ms, grid.build.memory_limit) = (arguments.latency_limit, arguments.memory_limit);
    grid.latency_percentile = arguments.percentile;

    // In `a=1,2,b=3`, a size without a name belongs to the name before it.
    for item in &arguments.dims {
        let (name, size) =
            item.rsplit_once('=').map_or((None, item.as_str()), |(name, size)| (Some(name), size));
        ensure!(
            name.is_none_or(|names| names.split('=').all(|name| name != "batch")),
            WrongUsage("give the batch sizes with --batch".into())
        );
        grid.dims.extend(name.map(|name| (name.trim().to_owned(), Vec::new())));
        let usage = || WrongUsage(format!("`{item}` in --dim is not like sequence=128,384"));
        let ((_, sizes), size) = grid.dims.last_mut().zip(size.trim().parse().ok()).with_context(usage)?;
        sizes.push(size);
    }
    Ok(grid)
}

fn tell_of(point: &Point) {
    let outcome = point.report.as_ref().and_then(|report| report.median_ms()).map(|ms| format!("{ms:.3} ms"));
    note(format!("batch {}, {}: {}", point.batch, point.setting, outcome.as_deref().unwrap_or("failed")));
}

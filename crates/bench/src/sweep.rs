//! One model, built and measured at every point of a grid. A point that fails, as for lack of memory,
//! is recorded with its reason, and the others still run.

use anyhow::{Context, Result, bail, ensure};
use itertools::{Itertools, iproduct};
use truexec_build::{sized_inputs, take_extent};
use truexec_engine::{BuildOptions, Device, Engine, Model, Precision, Shapes};
use truexec_model::{Batch, RebatchOptions, Rebatched};
use truexec_onnx::{Dim, ValueInfo};
use truexec_quant::DataSet;
use truexec_report::{Point, Report, Setting, Sweep};

use crate::bench::Bench;
use crate::inputs::{Inputs, axes_named};
use crate::options::Options;

/// The settings to try, in every combination.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Grid {
    /// The batch sizes.
    pub batches: Vec<usize>,
    /// The precisions; `None` is the file's own types.
    pub precisions: Vec<Option<Precision>>,
    /// The numbers of streams.
    pub streams: Vec<usize>,
    /// Other dimensions by name, each with its sizes. Those of a name such as `height=width` are tied.
    pub dims: Vec<(String, Vec<usize>)>,
    /// What all builds share. In its shapes, the swept axes are replaced.
    pub build: BuildOptions,
    /// The latency that the best setting may not exceed.
    pub latency_limit_ms: Option<f64>,
    /// The percentile that the limit is on, such as 99. `None` is the median.
    pub latency_percentile: Option<f64>,
    /// The samples that each point replays, in batches of its size. By default inputs are generated.
    pub inputs: Option<DataSet>,
}

impl Default for Grid {
    fn default() -> Self {
        Self {
            batches: vec![1, 2, 4, 8],
            precisions: vec![None],
            streams: vec![1],
            dims: Vec::new(),
            build: BuildOptions::default(),
            latency_limit_ms: None,
            latency_percentile: None,
            inputs: None,
        }
    }
}

impl Grid {
    /// The model with a free batch, if its own is fixed and another is wanted. The proof runs at `sizes`.
    fn rebatch(&self, model: &Model, sizes: &[(&str, usize)]) -> Result<Option<Rebatched>> {
        let size = |&(name, axis): &(&str, usize)| {
            model.graph.inputs.iter().find(|input| input.name == name)?.shape.as_ref()?[axis].size()
        };
        let fixed = axes_named(&model.graph.inputs, "batch").first().and_then(size);
        let Some(fixed) = fixed.filter(|&fixed| self.batches.iter().any(|&batch| batch != fixed)) else {
            return Ok(None);
        };
        let mut build = self.build_options(model, None, &[&[("batch", fixed)], sizes].concat());
        build.dims.remove("batch");
        self.add_example(model, &mut build)?;
        let mut options = RebatchOptions::default();
        options.shapes = build.input_shapes(model)?.0.0;
        truexec_model::rebatch(model, Batch::Dynamic, &options)
            .map(Some)
            .context("cannot give the model other batch sizes")
    }

    /// The options of one point's build.
    fn build_options(
        &self,
        model: &Model,
        precision: Option<Precision>,
        sizes: &[(&str, usize)],
    ) -> BuildOptions {
        let mut options = self.build.clone();
        options.precision = precision;
        let untied =
            sizes.iter().flat_map(|&(names, size)| names.split('=').map(move |name| (name.trim(), size)));
        for (name, size) in untied {
            options.dims.insert(name.into(), size);
            resize(&model.graph.inputs, &mut options.shapes, name, size);
        }
        options
    }

    /// Lets the data set's first inference settle the sizes that `build` leaves open.
    fn add_example(&self, model: &Model, build: &mut BuildOptions) -> Result<()> {
        if let Some(data_set) = &self.inputs {
            let mut samples = data_set.samples(&sized_inputs(&model.graph, &build.shapes, &build.dims))?;
            build.inputs = samples.next().context("there are no samples")??;
        }
        Ok(())
    }

    /// One point's engine, with its inputs.
    fn bench(&self, model: &Model, device: &Device, mut build: BuildOptions, seed: u64) -> Result<Bench> {
        let mut inputs = Inputs { seed, ..Inputs::default() };
        let Some(data_set) = &self.inputs else {
            return Bench::new(&Engine::build(model.clone(), device, &build)?, &inputs);
        };
        let graph = sized_inputs(&model.graph, &build.shapes, &build.dims);
        take_extent(data_set.extent(&graph)?, &mut build);
        inputs.given.clone_from(&build.inputs);
        let mut bench = Bench::new(&Engine::build(model.clone(), device, &build)?, &inputs)?;
        bench.replay(data_set.samples(&graph)?)?;
        Ok(bench)
    }
}

/// Gives the dimension `name` a size in `shapes`, and moves the sizes that are tied to it: sums such as
/// `past + 1`, and those on the same axis that were equal to it and have no name of their own.
fn resize(inputs: &[ValueInfo], shapes: &mut Shapes, name: &str, size: usize) {
    // A name that is no input's is reported by the build.
    if let Ok(named) = shapes.named(inputs) {
        *shapes = named;
    }
    let axes = axes_named(inputs, name);
    let given = axes.iter().find_map(|&(input, axis)| Some((axis, *shapes.0.get(input)?.get(axis)?)));
    let Some((own_axis, old)) = given else { return };
    for input in inputs {
        let dims = input.shape.iter().flatten().enumerate();
        for ((axis, dim), present) in dims.zip(shapes.0.get_mut(&input.name).into_iter().flatten()) {
            let is_alike = axis == own_axis && *present == old;
            match dim {
                _ if axes.contains(&(&input.name, axis)) => *present = size,
                Dim::Named(sum) if sum.split('+').any(|term| term.trim() == name) => {
                    *present = (*present + size).saturating_sub(old);
                }
                Dim::Named(own) if is_alike && (name == "batch" || own.starts_with("unk__")) => {
                    *present = size
                }
                Dim::Unknown if is_alike => *present = size,
                _ => {}
            }
        }
    }
}

/// Measures each point of `grid`, and tells `on_point` of it.
///
/// A model whose batch is fixed is rebatched first. An interrupt ends the sweep with the points that it has.
pub fn sweep(
    model: &Model,
    device: &Device,
    grid: &Grid,
    options: &Options,
    on_point: impl FnMut(&Point),
) -> Result<Sweep> {
    sweep_adapted(model, device, grid, options, |model, _| Ok(model.clone()), on_point)
}

/// Like [`sweep`], but builds what `adapt` makes of the model for each precision, such as a quantized one.
/// It is given the options of that precision's first point, and may add pins to them.
pub fn sweep_adapted(
    model: &Model,
    device: &Device,
    grid: &Grid,
    options: &Options,
    mut adapt: impl FnMut(&Model, &mut BuildOptions) -> Result<Model>,
    mut on_point: impl FnMut(&Point),
) -> Result<Sweep> {
    ensure!(!grid.batches.contains(&0), "a batch has at least one sample");
    if let Some(name) = grid.dims.iter().flat_map(|(names, _)| names.split('=')).duplicates().next() {
        bail!("the dimension `{name}` is given twice; list its sizes together, as in {name}=128,384");
    }
    let each_dim = grid.dims.iter().map(|(name, sizes)| sizes.iter().map(move |&size| (name.as_str(), size)));
    let (shapes, mut points) = (each_dim.multi_cartesian_product().collect_vec(), Vec::new());
    let rebatched = grid.rebatch(model, shapes.first().context("a dimension has no sizes")?)?;
    let model = rebatched.as_ref().map_or(model, |rebatched| &rebatched.model);

    let mut variants = Vec::new();
    for &precision in grid.precisions.iter().unique() {
        let batch = grid.batches.iter().min().map(|&batch| ("batch", batch));
        let mut build = grid.build_options(model, precision, &[batch.as_slice(), &shapes[0]].concat());
        grid.add_example(model, &mut build)?;
        variants.push((precision, adapt(model, &mut build)?, build.pins));
    }

    for (&(precision, ref model, ref pins), shape, &batch) in
        iproduct!(&variants, &shapes, grid.batches.iter().sorted().dedup())
    {
        if options.interrupt.is_raised() {
            break;
        }
        let mut bench = {
            let mut build = grid.build_options(model, precision, &[&[("batch", batch)], &shape[..]].concat());
            build.pins.clone_from(pins);
            grid.bench(model, device, build, options.seed)
        };
        for &streams in grid.streams.iter().sorted().dedup() {
            let outcome = match &mut bench {
                Ok(bench) => measure(bench, batch, streams, options).map_err(|error| format!("{error:#}")),
                Err(error) => Err(format!("{error:#}")),
            };
            if outcome.is_err() && options.interrupt.is_raised() {
                break;
            }
            let label = shape.iter().map(|(name, size)| format!("{name}={size}")).join(", ");
            points.push(Point::new(batch, Setting::new(precision, streams, label), outcome));
            points.last().into_iter().for_each(&mut on_point);
        }
    }
    let first = points.first().context("no point was measured")?;
    if let Some(reason) =
        first.failure.as_ref().filter(|_| points.iter().all(|point| point.failure.is_some()))
    {
        bail!("no point could be measured: {reason}");
    }
    let mut sweep =
        Sweep::new("", points, grid.latency_limit_ms).with_latency_percentile(grid.latency_percentile);
    if let Some(percent) = grid.latency_percentile {
        let needed = truexec_stats::samples_needed(percent / 1e2);
        if sweep.points.iter().flat_map(|point| &point.report).any(|report| report.samples.len() < needed) {
            sweep.notes.push(format!(
                "A p{percent} takes {needed} requests, so points with fewer are judged by their slowest."
            ));
        }
    }
    if variants.iter().any(|(_, model, _)| model.metadata.contains_key(Model::SYNTHETIC_SCALES)) {
        sweep.notes.push("The 8-bit scales are made up, so those points are good for timing only.".into());
    }
    sweep.notes.extend(rebatched.map(|Rebatched { original_batch, edits, proof, .. }| {
        let changed = if edits.is_empty() { "no node".into() } else { edits.iter().map(|edit| &edit.node).join(", ") };
        format!(
            "The model's batch is fixed at {original_batch}, so it was rebatched in memory, which changed {changed}. \
             On {} distinct samples it gave the original's outputs.",
            proof.batch
        )
    }));
    Ok(sweep)
}

fn measure(bench: &mut Bench, batch: usize, streams: usize, options: &Options) -> Result<Report> {
    if let Some(failed) = bench.facts().checks.iter().find(|check| !check.passed) {
        bail!("{}", failed.detail);
    }
    // The engine would take a vector for one sample, and here the batch is known.
    bench.facts_mut().plan.iter_mut().for_each(|plan| plan.batch = batch);
    let mut options = options.clone();
    options.load.streams = streams;
    bench.run(&options)
}

//! A model with the ranges of its activations, and the quantized models that follow from them.

use crate::branches::{Branch, Recorder};
use crate::cache::is_usable;
use crate::emit::Emitter;
use crate::measurements::Measurements;
use crate::network::{Gemm, Network, is_gemm};
use crate::placement::{Group, place};
use crate::scales::{Scales, choose};
use crate::statistics::{Channel, Histogram};
use crate::trial::Trials;
use crate::weights::{Rounded, greater};
use crate::{Cache, Feed, Format, Options, Runner};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use rayon::prelude::*;
use std::collections::{BTreeMap, HashSet};
use truexec_error::{ErrorKind, Opt};
use truexec_import::{Bindings, inline_functions, matches_pattern};
use truexec_model::InputShapes;
use truexec_onnx::{Graph, Model};
use truexec_tensor::DType;

/// A made-up range. Most activations fill it well, so a GPU draws the power that it does on real data.
const SYNTHETIC_RANGE: f32 = 4.0;
/// With ranges this far apart under one scale, the smaller tensor is left with two bits.
const MISMATCH: f32 = 32.0;

/// What is known of a model's activations.
pub struct Calibration {
    pub(crate) network: Network,
    ranges: Ranges,
    branches: Vec<Branch>,
}

enum Ranges {
    Measured(Measurements),
    Cached(Cache),
    Synthetic,
}

/// A model with Q/DQ nodes, and what was done to it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Quantized {
    /// A standard ONNX model with the inputs, outputs and metadata of the float one.
    pub model: Model,
    /// Its convolutions and its matmuls with weights, in order, and then those of its branches.
    pub layers: Vec<Layer>,
    /// What the user should be told.
    pub notes: Vec<String>,
}

/// What became of a convolution or a matmul.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Layer {
    /// The node's name.
    pub name: String,
    /// The number of its weights.
    pub weights: usize,
    /// Why it was not quantized, if it was not.
    pub float_because: Option<&'static str>,
    /// The strength with which its input was smoothed, if it was.
    pub smoothing: Option<f32>,
    /// Whether its bias makes up for the mean error of rounding.
    pub corrected_bias: bool,
}

/// A group's scales, and for each of its GEMMs the weights and what is taken from the bias.
pub(crate) type Solution = (Scales, Vec<(Rounded, Option<Vec<f32>>)>);

/// Adds nodes to one graph of a model.
pub(crate) type Edit<'a> = dyn FnMut(&Calibration, &mut Emitter) -> Result<()> + 'a;

impl Calibration {
    /// Runs `model` once on each of `feeds`, which [`crate::Samples`] reads from files.
    pub fn measure(
        model: &Model,
        feeds: impl IntoIterator<Item = Result<Feed>>,
        runner: &dyn Runner,
    ) -> Result<Self> {
        Self::measure_graph(&inline_functions(model, &is_gemm), "", &mut feeds.into_iter(), runner)?
            .with_layers()
    }

    fn measure_graph(
        model: &Model,
        prefix: &str,
        feeds: &mut dyn Iterator<Item = Result<Feed>>,
        runner: &dyn Runner,
    ) -> Result<Self> {
        let first = feeds
            .next()
            .with_context(|| ErrorKind::BadInput.error("there are no samples to calibrate on"))??;
        let bindings = Bindings { values: first.iter().cloned().collect(), ..Bindings::default() };
        let network = Network::new(model, &bindings, prefix)?;
        let mut branches = Branch::all_of(&network);
        let mut recorder = Recorder::new(&network, &branches, runner)?;
        let feeds = std::iter::once(Ok(first))
            .chain(feeds)
            .map(|feed| feed.and_then(|feed| recorder.record(&feed).map(|()| feed)));
        let ranges = Ranges::Measured(Measurements::take(&network, feeds, runner)?);
        let taken = recorder.into_taken();
        for (branch, taken) in branches.iter_mut().zip(taken).filter(|(_, taken)| !taken.feeds.is_empty()) {
            branch.calibration = Ok(Self::measure_graph(
                &branch.model,
                &branch.prefix,
                &mut taken.feeds.into_iter().map(Ok),
                runner,
            )?);
        }
        Ok(Self { network, ranges, branches })
    }

    /// Takes the ranges from TensorRT's calibration cache. `shapes` settle the model's free sizes.
    pub fn from_cache(model: &Model, shapes: &InputShapes, cache: &Cache) -> Result<Self> {
        Self::unmeasured(&inline_functions(model, &is_gemm), "", shapes, Some(cache))?.with_layers()
    }

    /// Makes the ranges up. The models that follow are good for timing only, and are marked so.
    pub fn synthetic(model: &Model, shapes: &InputShapes) -> Result<Self> {
        Self::unmeasured(&inline_functions(model, &is_gemm), "", shapes, None)?.with_layers()
    }

    fn unmeasured(model: &Model, prefix: &str, shapes: &InputShapes, cache: Option<&Cache>) -> Result<Self> {
        let network =
            Network::new(model, &Bindings { shapes: shapes.clone(), ..Bindings::default() }, prefix)?;
        let mut branches = Branch::all_of(&network);
        for branch in &mut branches {
            if let Some(shapes) = branch.shapes(&network) {
                let calibration = Self::unmeasured(&branch.model, &branch.prefix, &shapes, cache);
                branch.calibration = calibration.map_err(|_| "its branch does not take these shapes");
            }
        }
        Ok(Self { network, ranges: cache.cloned().map_or(Ranges::Synthetic, Ranges::Cached), branches })
    }

    /// Fails if no layer could be quantized.
    fn with_layers(self) -> Result<Self> {
        if self.all_gemms().next().is_some() {
            return Ok(self);
        }
        let unfit = self
            .graphs()
            .into_iter()
            .flat_map(|graph| graph.float_layers(&Options::default()).map(|(_, layer)| layer).collect_vec());
        let why = unfit.chain(self.layers_of_float_branches()).next().map_or(
            "the model has no convolution, and no matmul with weights, outside loops".into(),
            |layer| {
                format!(
                    "node `{}` stays in float because {}",
                    layer.name,
                    layer.float_because.unwrap_or_default()
                )
            },
        );
        let nothing = ErrorKind::UnsupportedModel.error(format!("there is nothing to quantize: {why}"));
        bail!(nothing.remedy("use {}", [Opt::Precision.set_to("fp16")]))
    }

    /// This graph, and the branches within it that are calibrated.
    fn graphs(&self) -> Vec<&Self> {
        let inner = self.branches.iter().flat_map(|branch| &branch.calibration).flat_map(Self::graphs);
        std::iter::once(self).chain(inner).collect()
    }

    pub(crate) fn all_gemms(&self) -> impl Iterator<Item = (&Self, &Gemm)> {
        self.graphs().into_iter().flat_map(|graph| graph.network.gemms.iter().map(move |gemm| (graph, gemm)))
    }

    fn layers_of_float_branches(&self) -> impl Iterator<Item = Layer> {
        self.graphs().into_iter().flat_map(|graph| &graph.branches).flat_map(Branch::float_layers)
    }

    /// Whether the ranges come from samples, which smoothing and bias correction need.
    pub fn is_measured(&self) -> bool {
        matches!(self.ranges, Ranges::Measured(_))
    }

    /// The names of the layers that could be quantized and that match any of `patterns`.
    pub fn layers_matching(&self, patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
        let patterns = patterns.into_iter().collect_vec();
        let (patterns, exact): (HashSet<_>, HashSet<_>) =
            patterns.iter().map(AsRef::as_ref).partition(|pattern| pattern.contains('*'));
        let names = self.all_gemms().map(|(graph, gemm)| &graph.network.labels[gemm.node]);
        names
            .filter(|name| {
                let mut calls = name.match_indices('/').map(|(end, _)| &name[..end]);
                exact.contains(name.as_str())
                    || calls.any(|call| exact.contains(call))
                    || patterns.iter().any(|pattern| matches_pattern(pattern, name))
            })
            .cloned()
            .collect()
    }

    /// The ranges as TensorRT's calibration cache. It has no place for smoothing or corrected biases.
    pub fn cache(&self, options: &Options) -> Result<Cache> {
        ensure!(
            !matches!(self.ranges, Ranges::Synthetic),
            "made-up scales are not written to a cache, which cannot mark them"
        );
        self.check_choice(options)?;
        let mut cache = Cache::default();
        self.graphs().into_iter().try_for_each(|graph| graph.add_ranges(options, &mut cache))?;
        Ok(cache)
    }

    fn add_ranges(&self, options: &Options, cache: &mut Cache) -> Result<()> {
        for group in place(&self.network, &self.chosen(options)?) {
            let range = match self.channels(&group) {
                Some(channels) => {
                    let histogram =
                        Histogram::new(&channels, &vec![1.0; channels.len()], &vec![1.0; channels.len()]);
                    options.effective_calibrator().range(&histogram, Format::Int8)
                }
                None => self.unmeasured_range(&group).unwrap_or_default(),
            };
            let scale = crate::weights::scale_for(range, Format::Int8, DType::F32);
            cache.scales.extend(group.members.iter().map(|member| (member.name.to_owned(), scale)));
        }
        Ok(())
    }

    /// Writes the model with Q/DQ nodes.
    pub fn quantize(&self, options: &Options) -> Result<Quantized> {
        let (mut layers, mut notes) = (Vec::new(), Vec::new());
        let mut model = self.rewrite(options, &mut |graph, emitter| {
            layers.extend(graph.quantize_graph(options, emitter, &mut notes)?);
            Ok(())
        })?;
        layers.extend(self.layers_of_float_branches());
        if matches!(self.ranges, Ranges::Synthetic) {
            model.metadata.insert(Model::SYNTHETIC_SCALES.into(), "true".into());
        }
        Ok(Quantized { model, layers, notes })
    }

    /// The model after `edit` has been at each of its graphs, at an opset that has its Q/DQ nodes.
    pub(crate) fn rewrite(&self, options: &Options, edit: &mut Edit) -> Result<Model> {
        self.check_choice(options)?;
        let mut model = self.network.model.clone();
        model.graph = self.rewrite_graph(options.format, &mut HashSet::new(), edit)?;
        let is_all_f32 = self.all_gemms().all(|(_, gemm)| gemm.weights.tensor.dtype() == DType::F32);
        let opset = if options.format == Format::Int8 && is_all_f32 { 13 } else { 19 };
        truexec_model::raise_opset(&mut model, opset, &self.network.shapes)?;
        Ok(model)
    }

    fn rewrite_graph(&self, format: Format, taken: &mut HashSet<String>, edit: &mut Edit) -> Result<Graph> {
        let mut emitter = Emitter::new(&self.network, format, std::mem::take(taken));
        edit(self, &mut emitter)?;
        let mut graph;
        (graph, *taken) = emitter.finish();
        for branch in &self.branches {
            if let Ok(calibration) = &branch.calibration {
                branch.put_back(calibration.rewrite_graph(format, taken, edit)?, &mut graph);
            }
        }
        graph.sort()?;
        graph.remove_unused();
        Ok(graph)
    }

    fn quantize_graph(
        &self,
        options: &Options,
        emitter: &mut Emitter,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Layer>> {
        let mut groups = place(&self.network, &self.chosen(options)?);
        // A skip without a range is no loss: it is read in float.
        groups.retain(|group| self.has_range(group));
        let mut layers: BTreeMap<_, _> = self.float_layers(options).collect();

        for (group, (scales, weights)) in groups.iter().zip(self.solve(&groups, options)?) {
            notes.extend(self.doubt(group, &scales));
            emitter.activations(group, &scales)?;
            for ((gemm, _), (rounded, shift)) in group.gemms().zip(weights) {
                emitter.weights(gemm, rounded, scales.strength.is_some())?;
                shift.iter().try_for_each(|shift| emitter.correct_bias(gemm, shift))?;
                let corrected_bias = shift.is_some();
                let layer = Layer { smoothing: scales.strength, corrected_bias, ..self.layer(gemm.node) };
                layers.insert(gemm.node, layer);
            }
        }
        Ok(layers.into_values().collect())
    }

    /// Fails if `options` include or exclude a pattern that matches no layer.
    pub fn check_patterns(&self, options: &Options) -> Result<()> {
        let of_graph = |graph: &Self| {
            let Network { gemms, labels, unfit, .. } = &graph.network;
            gemms
                .iter()
                .map(|gemm| gemm.node)
                .chain(unfit.iter().map(|(node, _)| *node))
                .map(|node| labels[node].clone())
                .collect_vec()
        };
        let names = self
            .graphs()
            .into_iter()
            .flat_map(of_graph)
            .chain(self.layers_of_float_branches().map(|layer| layer.name))
            .collect_vec();
        for pattern in options.include.iter().chain(&options.exclude) {
            ensure!(
        names.iter().any(|name| matches_pattern(pattern, name)),
        ErrorKind::BadOption.error(format!("no convolution or matmul with weights is named `{pattern}`; `*` stands for any text, and the first is `{}`", names[0]))
    );
        }
        Ok(())
    }

    /// Fails unless `options` leave something to quantize.
    fn check_choice(&self, options: &Options) -> Result<()> {
        self.check_patterns(options)?;
        let float = |(graph, gemm): (&Self, &Gemm)| {
            Some((graph.network.labels[gemm.node].clone(), graph.float_because(gemm, options)?))
        };
        if let Some([(name, reason), ..]) = self.all_gemms().map(float).collect::<Option<Vec<_>>>().as_deref()
        {
            let nothing =
                format!("there is nothing to quantize: `{name}`, for one, stays in float because {reason}");
            bail!(ErrorKind::UnsupportedModel.error(nothing));
        }
        Ok(())
    }

    /// The GEMMs of this graph that are to be quantized.
    pub(crate) fn chosen(&self, options: &Options) -> Result<Vec<&Gemm>> {
        let chosen = self
            .network
            .gemms
            .iter()
            .filter(|gemm| self.float_because(gemm, options).is_none())
            .collect_vec();
        chosen.iter().try_for_each(|gemm| self.check_cached_scale(gemm))?;
        Ok(chosen)
    }

    fn check_cached_scale(&self, gemm: &Gemm) -> Result<()> {
        let (input, layer) = (&self.network.node(gemm.node).inputs[0], &self.network.labels[gemm.node]);
        if let Ranges::Cached(cache) = &self.ranges
            && let Some(scale) = cache.scale(input).filter(|&scale| !is_usable(scale))
        {
            let unusable =
                format!("the calibration cache gives `{input}` the scale {scale:e}, and `{layer}` reads it");
            bail!(
                ErrorKind::BadInput
                    .error(unusable)
                    .remedy("calibrate again, or use {}", [Opt::Exclude.set_to(layer)])
            );
        }
        Ok(())
    }

    fn float_because(&self, gemm: &Gemm, options: &Options) -> Option<&'static str> {
        let is_among = |patterns: &[String]| {
            patterns.iter().any(|pattern| matches_pattern(pattern, &self.network.labels[gemm.node]))
        };
        match &options.include[..] {
            _ if is_among(&options.exclude) => Some("it is excluded"),
            [] if gemm.too_small.is_some() => gemm.too_small,
            include @ [_, ..] if !is_among(include) => Some("it is not included"),
            _ if self.lacks_cached_range(gemm) => Some("the calibration cache has no scale for its input"),
            _ => None,
        }
    }

    fn lacks_cached_range(&self, gemm: &Gemm) -> bool {
        matches!(&self.ranges, Ranges::Cached(cache) if cache.scale(&self.network.node(gemm.node).inputs[0]).is_none())
    }

    fn float_layers(&self, options: &Options) -> impl Iterator<Item = (usize, Layer)> {
        let left = self
            .network
            .gemms
            .iter()
            .filter_map(|gemm| Some((gemm.node, self.float_because(gemm, options)?)));
        left.chain(self.network.unfit.iter().copied())
            .map(|(node, reason)| (node, Layer { float_because: Some(reason), ..self.layer(node) }))
    }

    fn layer(&self, node: usize) -> Layer {
        let operands =
            self.network.node(node).inputs.iter().take(2).filter_map(|name| self.network.facts(name));
        let weights = operands
            .filter(|facts| facts.is_constant)
            .map(|facts| facts.shape.iter().product::<usize>())
            .sum();
        Layer { name: self.network.labels[node].clone(), weights, ..Layer::default() }
    }

    pub(crate) fn solve(&self, groups: &[Group], options: &Options) -> Result<Vec<Solution>> {
        groups.par_iter().map(|group| self.solve_group(group, options)).collect()
    }

    fn solve_group(&self, group: &Group, options: &Options) -> Result<Solution> {
        let network = &self.network;
        let (scales, corrections) = if let Ranges::Measured(measurements) = &self.ranges {
            let trials = Trials::new(network, measurements, group, options)?;
            let (scales, outcome) = choose(network, group, &measurements.channels(group), &trials, options)?;
            let kept = trials.gemms.into_iter().zip(outcome.corrections);
            (scales, kept.map(|(trial, is_kept)| is_kept.then_some(trial)).collect())
        } else {
            (Scales::plain(self.unmeasured_range(group).unwrap_or_default(), group.channels), Vec::new())
        };
        let mut weights = Vec::new();
        for (position, (gemm, member)) in group.gemms().enumerate() {
            let (matrix, name) = (gemm.weights.matrix()?, &network.labels[gemm.node]);
            ensure!(matrix.is_finite(), "the weights of `{name}` hold NaN or an infinity");
            let rounded = matrix.round(&member.select(&scales.factors), options.format)?;
            let shift = match corrections.get(position) {
                Some(Some(trial)) => trial.shift(&matrix, &rounded, &scales)?,
                _ => None,
            };
            weights.push((rounded, shift));
        }
        Ok((scales, weights))
    }

    fn channels(&self, group: &Group) -> Option<Vec<&Channel>> {
        let Ranges::Measured(measurements) = &self.ranges else { return None };
        Some(measurements.channels(group))
    }

    pub(crate) fn has_range(&self, group: &Group) -> bool {
        self.is_measured() || self.unmeasured_range(group).is_some()
    }

    fn unmeasured_range(&self, group: &Group) -> Option<f32> {
        let Ranges::Cached(cache) = &self.ranges else { return Some(SYNTHETIC_RANGE) };
        let scales = group
            .members
            .iter()
            .filter_map(|member| cache.scale(member.name))
            .filter(|&scale| is_usable(scale));
        scales.map(|scale| scale * Format::Int8.max()).reduce(greater)
    }

    /// Why a group's scale may serve it badly.
    fn doubt(&self, group: &Group, scales: &Scales) -> Option<String> {
        let channels = self.channels(group)?;
        let range = |channel: &usize| channels[*channel].amax / scales.factors[*channel];
        let ranges =
            group.sources().map(|source| (source.name, source.channels.iter().map(range).fold(0.0, greater)));
        let ((small, smallest), (large, largest)) =
            ranges.minmax_by(|a, b| a.1.total_cmp(&b.1)).into_option()?;
        if largest == 0.0 {
            return Some(format!("`{large}` was zero in every sample, so its range is taken to be 1"));
        }
        (largest > MISMATCH * smallest).then(|| format!(
            "`{small}` (up to {smallest:.3}) is concatenated with `{large}` (up to {largest:.3}), and one scale serves it badly; consider excluding the convolution that reads them"
        ))
    }
}

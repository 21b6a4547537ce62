//! What an engine keeps of its model, to compile it for any shapes of its range.

use crate::backend::Effort;
use crate::compiled::{Footprint, plan};
use crate::range::Range;
use crate::specialization::{Recipe, Resumption, Values};
use crate::{BuildOptions, Origin, Shapes, samples};
use anyhow::{Context, Result, bail};
use rayon::prelude::*;
use std::collections::BTreeMap;
use truexec_error::{ErrorKind, Message, Opt, OrKind};
use truexec_import::limits::MAX_SIZE;
use truexec_import::{Bindings, BrokenAssumption, Imported, Liveness, Resolved, import};
use truexec_onnx::Model;
use truexec_plan::Plan;
use truexec_tensor::{DType, SourceFile};

/// All that a specialization is made from, but for its shapes.
#[derive(Clone)]
pub struct Source {
    pub model: Model,
    /// The model's own type of each weight that was loaded in a narrower one.
    pub weight_types: BTreeMap<String, DType>,
    pub options: BuildOptions,
    pub range: Range,
    /// The room that sizes without a bound start with, by node.
    pub capacities: BTreeMap<String, usize>,
    /// Where an engine that was loaded came from.
    pub origin: Option<Origin>,
    /// The files that the weights lie in.
    pub files: Vec<SourceFile>,
    pub notes: Vec<Message>,
}

impl Source {
    /// A model as it was loaded, for any shapes.
    pub fn of(model: Model, options: &BuildOptions) -> Self {
        Self {
            notes: model.notes.iter().map(Message::new).collect(),
            files: model.files().to_vec(),
            options: BuildOptions { inputs: Vec::new(), ..options.clone() }.suited_to(&model),
            model,
            weight_types: BTreeMap::new(),
            range: Range::default(),
            capacities: BTreeMap::new(),
            origin: None,
        }
    }

    pub fn import(&self, shapes: &Shapes, values: &Values) -> Result<Imported> {
        self.import_recipe(&Recipe::exact(self.bindings(shapes, values)))
    }

    /// The only way from the model to a graph, since an import reads weights, and their files must be whole.
    pub fn import_recipe(&self, Recipe { bindings, resumes, .. }: &Recipe) -> Result<Imported> {
        self.check_files()?;
        match resumes {
            Some(Resumption { tail, types }) => tail.resume(types, bindings, &truexec_cpu::evaluate),
            None => import(&self.model, bindings, &truexec_cpu::evaluate),
        }
    }

    pub fn bindings(&self, shapes: &Shapes, values: &Values) -> Bindings {
        let weight_types = self.weight_types.clone();
        let (shapes, capacities) = (shapes.0.clone(), self.capacities.clone());
        Bindings { shapes, values: values.clone(), weight_types, capacities, ..Bindings::default() }
    }

    /// Gives each size that nothing bounds half as much room again as it needs for the example `values`.
    pub fn fit_capacities(&mut self, shapes: &Shapes, values: &Values) {
        while let Some(BrokenAssumption { node, needed: Some(needed) }) = self.broken_by(shapes, values) {
            let capacity = needed
                .saturating_add(needed / 2)
                .checked_next_power_of_two()
                .filter(|&room| room <= MAX_SIZE);
            let Some(capacity) = capacity.filter(|&room| Some(room) > self.capacities.get(&node).copied())
            else {
                return;
            };
            self.capacities.insert(node, capacity);
        }
    }

    /// Computes only the counts, on the host. Whatever fails here fails again where it can be reported.
    fn broken_by(&self, shapes: &Shapes, values: &Values) -> Option<BrokenAssumption> {
        (!values.is_empty() && values.len() == self.model.graph.inputs.len()).then_some(())?;
        let mut imported = self.import(shapes, values).ok()?;
        imported.live.capacities().next()?;
        let inputs = imported.inputs_from(&self.bindings(shapes, values))?;
        imported.graph.outputs.retain(|(name, _)| name == Liveness::COUNTS);
        let counts = truexec_cpu::evaluate(&imported.graph, &inputs).ok()?;
        imported.live.output_shapes(&Resolved::default(), counts.first()).err()?.downcast().ok()
    }

    /// What a build spends on its kernels while no request waits.
    pub fn effort(&self) -> Effort {
        if self.options.skips_tuning { Effort::Untuned } else { Effort::Tuned }
    }

    /// Plans for a sample of the shapes that requests may bring and that are not prepared.
    pub fn sample_plans(&self, values: &Values, gpu: Option<u32>) -> Vec<Plan> {
        let has_no_sample = self.range.is_one_point() || self.range.is_unbounded();
        if has_no_sample || self.options.pad_to_prepared || self.options.skips_tuning {
            return Vec::new();
        }
        let plan_for =
            |shapes: Shapes| plan(&self.import(&shapes, values).ok()?.graph, &self.options, gpu).ok();
        samples::of_range(&self.model.graph.inputs, &self.range)
            .into_par_iter()
            .filter_map(plan_for)
            .collect()
    }

    /// Fails unless the weights can still be read as they were.
    pub fn check_files(&self) -> Result<()> {
        self.files.iter().try_for_each(SourceFile::check_unchanged)
    }

    /// An end that the model cannot take, or that exceeds the memory limit, is refused now and not when it comes.
    pub fn check_ends_of_range(&self, values: &Values) -> Result<()> {
        let check = |shapes: &Shapes| {
            let graph = self.import(shapes, values).or_kind(ErrorKind::UnsupportedModel)?.graph;
            self.options
                .memory_limit
                .map_or(Ok(()), |limit| Footprint::of(&plan(&graph, &self.options, None)?).check_limit(limit))
        };
        let ends = [("min", &self.range.min), ("max", &self.range.max)];
        for (end, shapes) in ends.into_iter().filter(|_| !self.range.is_one_point()) {
            let cannot = format!("cannot build the model for its {end} shapes, {shapes:#}");
            match check(shapes) {
                Err(error) if end == "min" && self.options.min_shapes.0.is_empty() => {
                    let refusal = ErrorKind::of(&error).error(format!("{cannot}: {error:#}"));
                    bail!(refusal.remedy("free sizes go down to 1 without {}", [Opt::MinShapes]));
                }
                checked => checked.context(cannot)?,
            }
        }
        Ok(())
    }
}

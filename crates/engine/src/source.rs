//! What an engine keeps of its model, to compile it for any shapes of its range.

use crate::compiled::check_limit;
use crate::range::Range;
use crate::specialization::Values;
use crate::{BuildOptions, Origin, Shapes};
use anyhow::{Context, Result};
use std::collections::BTreeMap;
use truexec_import::{Bindings, import};
use truexec_onnx::Model;
use truexec_tensor::{DType, SourceFile};

/// All that a specialization is made from, but for its shapes.
pub struct Source {
    pub model: Model,
    /// The model's own type of each weight that was loaded in a narrower one.
    pub weight_types: BTreeMap<String, DType>,
    pub options: BuildOptions,
    pub range: Range,
    /// Where an engine that was loaded came from.
    pub origin: Option<Origin>,
    /// The files that the weights lie in.
    pub files: Vec<SourceFile>,
    pub notes: Vec<String>,
}

impl Source {
    pub fn bindings(&self, shapes: &Shapes, values: Values) -> Bindings {
        Bindings { shapes: shapes.0.clone(), values, weight_types: self.weight_types.clone() }
    }

    /// Fails unless the weights can still be read as they were.
    pub fn check_files(&self) -> Result<()> {
        self.files.iter().try_for_each(SourceFile::check_unchanged)
    }

    /// An end that the model cannot take, or that exceeds the memory limit, is refused now and not when it comes.
    pub fn check_ends_of_range(&self, values: &Values) -> Result<()> {
        let check = |shapes: &Shapes| {
            let bindings = self.bindings(shapes, values.clone());
            let graph = import(&self.model, &bindings, &truexec_cpu::evaluate)?.graph;
            self.options.memory_limit.map_or(Ok(()), |limit| {
                check_limit(&truexec_plan::compile(&graph, &self.options.for_planner(&graph))?, limit)
            })
        };
        let ends = [("least", &self.range.min), ("greatest", &self.range.max)];
        for (end, shapes) in ends.into_iter().filter(|_| !self.range.is_one_point()) {
            check(shapes)
                .with_context(|| format!("cannot build the model for its {end} shapes, {shapes}"))?;
        }
        Ok(())
    }
}

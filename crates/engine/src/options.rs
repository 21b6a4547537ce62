//! What an engine is asked to be.

use crate::Shapes;
use anyhow::{Result, ensure};
use itertools::Itertools;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use truexec_error::{ErrorKind, Opt};
use truexec_import::{matches_pattern, nested_nodes};
use truexec_ir::Graph;
use truexec_onnx::Model;
use truexec_summary::Precision;
use truexec_tensor::{DType, Tensor};

/// The choices of a build. The default keeps the model's own types and shapes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BuildOptions {
    /// The type of GEMM operands. `Int8` and `Fp8` need a Q/DQ model, the rest of which runs in `Fp16`.
    pub precision: Option<Precision>,
    /// Whether 8 bits may be asked of a model without Q/DQ. It runs in `Fp16`, which its summary reports.
    pub allows_missing_scales: bool,
    /// Nodes that run in another float precision than the rest. In a name, `*` stands for any text.
    pub pins: BTreeMap<String, Precision>,
    /// The shapes of inputs. Others follow from the dimensions that they share.
    pub shapes: Shapes,
    /// The sizes of dimensions, by their names in the model.
    pub dims: BTreeMap<String, usize>,
    /// Examples of inputs. They settle shapes, and one whose values decide a shape is bound like a shape.
    pub inputs: Vec<(String, Tensor)>,
    /// The min shapes that the engine accepts. With only `max_shapes`, free sizes may go down to one.
    pub min_shapes: Shapes,
    /// The max shapes that the engine accepts.
    pub max_shapes: Shapes,
    /// More shapes of the range that get plans of their own, tuned for them alone.
    pub prepared_shapes: Vec<Shapes>,
    /// Whether other shapes are padded with zeros up to prepared ones. The build fails unless the
    /// graph shows that this leaves the outputs as they are.
    pub pad_to_prepared: bool,
    /// Whether the tokens that the model's mask marks as padding cost nothing. Outputs at masked positions are then
    /// zero. The build fails unless the graph shows that all others stay as they are.
    pub skips_padding: bool,
    /// A compute capability, such as 80, whose instructions the kernels must keep to.
    pub architecture: Option<u32>,
    /// The max bytes that the weights and one context may take on the device.
    pub memory_limit: Option<u64>,
    /// Whether a GPU's kernels are chosen by rule and not by timing them, for an engine that runs a few times.
    pub skips_tuning: bool,
    /// Whether the graph is planned as a decoder's step is.
    #[doc(hidden)]
    pub is_decoder: bool,
    /// Whether a graph's inputs and outputs are dense at their live sizes.
    #[doc(hidden)]
    pub has_dense_ports: bool,
    /// Which of a graph's tokens are packed.
    #[doc(hidden)]
    pub packing: Option<truexec_plan::Packing>,
    /// The graph's inputs that are states, with the types that they are stored in.
    pub(crate) states: HashMap<String, DType>,
    /// The model's file, which the engine's file records.
    pub source: Option<PathBuf>,
}

/// `label`, and then those of the nodes whose function or subgraph holds it, from the inside out.
pub fn enclosing_labels(label: &str) -> impl Iterator<Item = &str> {
    std::iter::once(label).chain(label.rmatch_indices('/').map(|(end, _)| &label[..end]))
}

impl BuildOptions {
    /// The planner's part of these options, with the pins spelled out for `graph`.
    #[doc(hidden)]
    pub fn for_planner(&self, graph: &Graph) -> truexec_plan::Options {
        let patterns = self.pins.iter().filter(|(name, _)| name.contains('*')).collect_vec();
        let pin = |origin: &str| {
            let matching =
                || patterns.iter().find(|(pattern, _)| matches_pattern(pattern, origin)).map(|pin| pin.1);
            let pinned = enclosing_labels(origin).find_map(|name| self.pins.get(name)).or_else(matching);
            Some((origin.to_owned(), *pinned?))
        };
        let origins = graph.nodes.iter().flat_map(|node| &node.origins).filter(|_| !self.pins.is_empty());
        truexec_plan::Options {
            precision: self.precision,
            architecture: self.architecture,
            states: self.states.clone(),
            is_decoder: self.is_decoder,
            has_dense_ports: self.has_dense_ports,
            packing: self.packing.clone(),
            pins: origins.filter_map(|origin| pin(origin)).collect(),
        }
    }

    /// The same for `model`. If that has a cache, its plans are a decoder's, so that they all share their weights.
    pub(crate) fn suited_to(self, model: &Model) -> Self {
        Self { is_decoder: self.is_decoder || crate::state::pairs::has_cache(&model.graph), ..self }
    }

    pub(crate) fn check_scales(&self, model: &Model) -> Result<()> {
        if let Some(precision) = self.precision.filter(|precision| precision.is_quantized()) {
            ensure!(
                self.allows_missing_scales || model.is_quantized(),
                ErrorKind::BadOption
                    .error(format!("{precision} needs scales, and the model has no Q/DQ nodes"))
                    .remedy("quantize it first, or use {}", [Opt::Precision.set_to("fp16")])
            );
        }
        Ok(())
    }

    pub(crate) fn check_pins(&self, model: &Model) -> Result<()> {
        let labels = nested_nodes(&model.graph.nodes).into_iter().map(|(label, _)| label).collect_vec();
        let known: HashSet<_> = labels.iter().map(String::as_str).collect();
        // Quantizing writes a function's call out as nodes of names such as `call/node`.
        let encloses =
            |name: &str| labels.iter().any(|label| enclosing_labels(label).any(|outer| outer == name));
        for (name, precision) in &self.pins {
            let matches = || name.contains('*') && labels.iter().any(|label| matches_pattern(name, label));
            ensure!(
                enclosing_labels(name).any(|label| known.contains(label)) || matches() || encloses(name),
                "no node is named `{name}`; `*` stands for any text, and a profile shows the names"
            );
            ensure!(
                !precision.is_quantized(),
                "`{name}` cannot be pinned to {precision}, which only Q/DQ nodes give"
            );
        }
        Ok(())
    }
}

//! Serves a shape with a larger one that is prepared: inputs are padded with zeros, and outputs cut back.
//!
//! No shape is padded without a proof that its outputs stay as they are. A build proves the shapes at which
//! models are known to differ, and refuses the model if one fails. Any other is proved at its first use.

use crate::specialization::{Specialization, Values};
use crate::variants::lock;
use crate::{Engine, Shapes};
use anyhow::{Result, bail, ensure};
use itertools::{Itertools, iproduct, izip};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use truexec_error::{ErrorKind, Opt};
use truexec_ir::Graph;
use truexec_model::padding::{Filler, compared_sizes, first_changed_node, unchanged_outputs};

/// Bounds the table of proofs, whose entries take a few dozen bytes.
const MAX_REMEMBERED: usize = 1 << 12;

/// How one set of shapes is served by a larger one.
#[derive(Clone)]
pub struct Padding {
    pub larger: Arc<Specialization>,
    /// The shapes that the model's outputs have without padding.
    pub outputs: Vec<Vec<usize>>,
}

/// For the shapes that have come so far: how they are padded, or `None` if that could not be proved right.
#[derive(Default)]
pub struct Proofs(Mutex<HashMap<Shapes, Option<Padding>>>);

impl Engine {
    /// The least prepared shapes that hold `shapes`, if the engine pads and these are not prepared themselves.
    pub(crate) fn padding(&self, shapes: &Shapes, values: &Values) -> Result<Option<Padding>> {
        let (source, prepared) = (&self.0.source, &self.0.prepared);
        if !source.options.pad_to_prepared {
            return Ok(None);
        }
        source.range.check(shapes)?;
        let holds = |larger: &&Arc<Specialization>| {
            larger.shapes.holds(shapes) && larger.serves(&larger.shapes, values)
        };
        let least = prepared.iter().filter(holds).min_by_key(|larger| larger.shapes.elements());
        let Some(larger) = least.filter(|larger| larger.shapes != *shapes).cloned() else { return Ok(None) };
        let known = || lock(&self.0.proofs.0);
        if let Some(padding) = known().get(shapes) {
            return Ok(padding.clone());
        }
        let (exact, is_for_any_values) = (source.import(shapes, values)?, larger.bound.is_empty());
        let padded = source.import(&larger.shapes, &larger.bound)?.graph;
        let is_proved = !exact.depends_on_data() && changed_output(&exact.graph, &padded)?.is_none();
        let outputs =
            exact.graph.outputs.iter().map(|(_, value)| exact.graph[*value].shape.clone()).collect();
        let padding = is_proved.then_some(Padding { larger, outputs });
        if is_for_any_values && known().len() < MAX_REMEMBERED {
            known().insert(shapes.clone(), padding.clone());
        }
        Ok(padding)
    }

    /// Fails, naming the node, unless the padding of each prepared shape's trial shapes is proved right.
    pub(crate) fn check_padding(&self) -> Result<()> {
        let (source, prepared) = (&self.0.source, &self.0.prepared);
        ensure!(
            !source.range.is_one_point(),
            ErrorKind::BadOption.error("it has no range of shapes").remedy("give {}", [Opt::MaxShapes])
        );
        ensure!(
            prepared.iter().all(|one| !one.depends_on_data()),
            "the shapes of its outputs depend on the data"
        );
        let compared = compared_sizes(&source.model);
        for larger in prepared {
            let padded = source.import(&larger.shapes, &larger.bound)?.graph;
            for shapes in self.trial_shapes(&larger.shapes, &compared) {
                // A shape that the model does not take is refused when it comes.
                let Ok(exact) = source.import(&shapes, &larger.bound) else { continue };
                ensure!(
                    !exact.depends_on_data(),
                    "at {shapes}, the shapes of its outputs depend on the data"
                );
                let Some(output) = changed_output(&exact.graph, &padded)? else { continue };
                let [exact, padded] =
                    [&shapes, &larger.shapes].map(|shapes| source.bindings(shapes, &larger.bound));
                let node = first_changed_node(&source.model, &exact, &padded, Filler::Zeros)?;
                bail!(
                    "{} may see the padding or the padded size, so nothing rules out that padding {shapes} to {} \
                     changes the output `{output}`; mask the padding before that, or build without padding",
                    node.map_or("the model".into(), |node| format!("node {node}")),
                    larger.shapes
                );
            }
        }
        Ok(())
    }

    /// Each size by itself at its min, short, halved, nearly whole and at each of `compared`; and all at once.
    ///
    /// A size of one hides misplaced rows, and a size near either end finds every threshold between them.
    fn trial_shapes(&self, larger: &Shapes, compared: &[usize]) -> Vec<Shapes> {
        let changed = |change: &dyn Fn(usize) -> usize| {
            let mut shapes = larger.clone();
            let sizes = izip!(shapes.0.values_mut().flatten(), self.0.source.range.min.0.values().flatten());
            sizes.for_each(|(size, &min)| *size = change(*size).clamp(min, *size));
            shapes
        };
        let rules: [fn(usize) -> usize; 4] = [|_| 3, |_| 0, |size| size / 2, |size| size.saturating_sub(1)];
        let lengths = || larger.0.values().flatten().copied().unique();
        let by_rule = iproduct!(rules, lengths().collect_vec()).map(|(rule, long)| (long, rule(long)));
        // Equal sizes change together, since the model may need them to be equal.
        let singly = by_rule
            .chain(iproduct!(lengths(), compared.iter().copied()))
            .map(|(long, short)| changed(&|size| if size == long { short } else { size }));
        let together = rules[1..3].iter().map(|rule| changed(rule));
        singly.chain(together).filter(|shapes| shapes != larger).unique().collect()
    }
}

/// The name of the first output that is not proved to stay as it is.
fn changed_output<'g>(exact: &'g Graph, padded: &Graph) -> Result<Option<&'g str>> {
    let mut verdicts = izip!(&exact.outputs, unchanged_outputs(exact, padded, Filler::Zeros)?);
    Ok(verdicts.find(|(_, is_unchanged)| !is_unchanged).map(|((name, _), _)| name.as_str()))
}

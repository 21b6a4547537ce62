//! Internal to truexec: turns ONNX into the tensor graph.
//!
//! A model is imported for concrete input shapes, so its shape arithmetic folds away, its functions
//! are inlined, and the branches and loops that shapes decide are resolved. A size that only a run can give is a
//! live axis with a static bound; see [`Liveness`]. What no bound will do for is left to a [`Tail`].
//!
//! ```
//! use truexec_import::{Bindings, import};
//! use truexec_ir::evaluate;
//! use truexec_onnx::{Graph, Model, Node, ValueInfo};
//! use truexec_tensor::{DType, Tensor};
//!
//! let graph = Graph::default()
//!     .with_input(ValueInfo::new("x", DType::F32, ["length"]))
//!     .with_node(Node::new("Relu", ["x"], ["positive"]))
//!     .with_node(Node::new("NonZero", ["positive"], ["places"]))
//!     .with_output(ValueInfo::untyped("places"));
//! let bindings = Bindings::default().with_shape("x", [3]);
//! let imported = import(&Model::new(graph, 17), &bindings, &evaluate)?;
//!
//! let outputs = evaluate(&imported.graph, &[Tensor::new([3], vec![4f32, -1.0, 2.0])?])?;
//! let resolved = imported.live.resolve(&bindings.shapes)?;
//! assert_eq!(imported.live.output_shapes(&resolved, outputs.last())?, [[1, 2]]);
//! assert_eq!(outputs[0].values::<i64>()?[..2], [0, 2]);
//! # anyhow::Ok(())
//! ```

mod call;
mod delegate;
mod demand;
mod expr;
mod inline;
mod known;
pub mod limits;
mod live;
mod ops;
mod pattern;
mod session;
mod support;
mod survey;
mod tail;
mod walk;

pub use inline::inline_functions;
pub use live::{BrokenAssumption, InputAxis, Liveness, NoRule, Resolved, Symbol};
pub use ops::operator_manual;
pub use pattern::{is_mask, matches_pattern};
pub use support::{Blocker, labels, nested_nodes, qualified_name, unsupported};
pub use survey::{import, survey};
pub use tail::{HostLoop, Tail};
pub use walk::Walk;

use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};
use truexec_ir::Graph;
use truexec_tensor::{DType, Tensor};

/// Computes a graph's outputs, like [`truexec_ir::evaluate`]. It is called only for work too large for that.
pub type Evaluator<'a> = &'a dyn Fn(&Graph, &[Tensor]) -> Result<Vec<Tensor>>;

/// What is settled about a model before it is imported.
#[derive(Clone, Debug, Default)]
pub struct Bindings {
    /// The shapes of inputs. One that is missing is taken from `values`, or else from the model.
    pub shapes: BTreeMap<String, Vec<usize>>,
    /// The values of any inputs. Only those that decide a shape are read; see [`Imported::bound_inputs`].
    pub values: BTreeMap<String, Tensor>,
    /// The type that the model means, for each initializer that is stored in a narrower one.
    pub weight_types: BTreeMap<String, DType>,
    /// The sizes of inputs that each run may choose. The shapes of these inputs are their bounds.
    pub live: Vec<Symbol>,
    /// The room for each node whose size the data decides and nothing bounds; see [`BrokenAssumption::needed`].
    pub capacities: BTreeMap<String, usize>,
    /// Whether all that has a size that the data decides is left to the tail, which assumes nothing.
    pub waits_for_data: bool,
}

impl Bindings {
    /// Sets the shape of an input.
    pub fn with_shape(mut self, name: impl Into<String>, shape: impl Into<Vec<usize>>) -> Self {
        self.shapes.insert(name.into(), shape.into());
        self
    }

    /// Makes an axis of an input live, from `min` up to its bound. Axes of one `symbol` have one size.
    pub fn with_live_axis(self, input: impl Into<String>, axis: usize, symbol: &str, min: usize) -> Self {
        self.with_live(InputAxis { input: input.into(), axis, excess: 0 }, symbol, min)
    }

    /// The same for an axis that may be longer than its symbol, as a mask is than a cache.
    pub fn with_live(mut self, at: InputAxis, symbol: &str, min: usize) -> Self {
        match self.live.iter_mut().find(|known| known.name == symbol) {
            Some(known) => {
                known.min = known.min.max(min);
                known.axes.push(at);
            }
            None => self.live.push(Symbol { name: symbol.into(), min, max: usize::MAX, axes: vec![at] }),
        }
        self
    }

    /// Sets the value of an input, and with it its shape.
    pub fn with_value(mut self, name: impl Into<String>, value: Tensor) -> Self {
        self.values.insert(name.into(), value);
        self
    }
}

/// A model at one set of input shapes.
#[derive(Clone, Debug)]
pub struct Imported {
    /// It has all of the model's inputs, in order. Its outputs are the model's, or else those that `tail` takes.
    /// Those of `live` follow.
    pub graph: Graph,
    /// The sizes that only a run knows.
    pub live: Liveness,
    /// The nodes that need run-time values, and all that follow from them.
    pub tail: Option<Tail>,
    /// The inputs whose values decided a shape or a branch. The result holds only for those values.
    pub bound_inputs: BTreeSet<String>,
    /// Small inputs that decide a shape or a branch and were given no value. Binding them shortens the tail.
    pub unbound_inputs: BTreeSet<String>,
    /// The weights that the import or the tail reads, which therefore must not be stored narrower.
    pub exact_weights: BTreeSet<String>,
    /// The main graph's tensors that an output depends on, but for those that the tail computes.
    pub tensors: BTreeMap<String, Facts>,
    /// Those that `tensors` lacks because they have live axes. Their shapes are their bounds.
    pub live_tensors: BTreeMap<String, Facts>,
    /// What was unusual and coped with, a sentence each.
    pub notes: Vec<String>,
}

impl Imported {
    /// Whether the data decides any shape.
    pub fn depends_on_data(&self) -> bool {
        self.tail.is_some() || self.live.has_counts
    }

    /// The graph's inputs for the values of `bindings`, if they have all of the model's.
    pub fn inputs_from(&self, bindings: &Bindings) -> Option<Vec<Tensor>> {
        let extra = self.live.extra_inputs(&self.live.resolve(&bindings.shapes).ok()?);
        let given = self.graph.inputs[..self.graph.inputs.len() - extra.len()].iter().map(|(name, input)| {
            bindings.values.get(name).filter(|tensor| tensor.shape() == self.graph[*input].shape).cloned()
        });
        given.chain(extra.into_iter().map(Some)).collect()
    }
}

/// What the import found out about one of the model's tensors.
#[derive(Clone, Debug, PartialEq)]
pub struct Facts {
    /// The type of its elements.
    pub dtype: DType,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Whether it is independent of the values of the inputs.
    pub is_constant: bool,
    /// Its elements, if the model stores them or the import worked them out, as it does for shapes.
    pub value: Option<Tensor>,
}

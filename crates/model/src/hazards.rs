//! Finds what would go wrong if a model were simply converted to FP16.

use itertools::Itertools;
use serde::Serialize;
use truexec_ir::{Graph, Op, ReduceOp, ScalarOp, Value};
use truexec_tensor::DType;

const GREATEST_FP16: f64 = 65504.0;
/// Half of the least positive FP16 number: anything below it becomes zero.
const VANISHING: f64 = 2.98e-8;

/// Something that a plain conversion to FP16 would break. An engine's arithmetic is FP32, so it is not affected.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Hazard {
    /// What is the matter.
    pub kind: HazardKind,
    /// The same in a sentence.
    pub message: String,
    /// The nodes where it occurs.
    pub nodes: Vec<String>,
}

/// The ways in which FP16 breaks a model that is right in FP32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum HazardKind {
    /// A finite constant, as in an attention mask, is beyond FP16's range.
    HugeConstant,
    /// A constant, such as an epsilon, would round to zero.
    TinyConstant,
    /// Squares are summed, as in a normalization, and overflow from 256 on.
    SumOfSquares,
}

pub fn fp16_hazards(graph: &Graph) -> Vec<Hazard> {
    let found = graph.values().filter(|&value| graph[value].dtype == DType::F32).flat_map(|value| {
        let node = &graph[value];
        // An epsilon inside an operator is an attribute, which stays FP32 in a converted model.
        let is_models_own =
            node.inputs.iter().all(|&input| graph[input].is_constant || graph[input].origins != node.origins);
        let numbers = node
            .inputs
            .iter()
            .filter(|_| matches!(node.op, Op::Map(_)))
            .filter_map(|&input| graph.uniform_value(input));
        let constants = numbers.filter_map(move |number| match number.to_f64().abs() {
            size if size.is_finite() && size > GREATEST_FP16 => {
                Some((HazardKind::HugeConstant, format!("the constant {number} is beyond FP16's range")))
            }
            size if size > 0.0 && size < VANISHING && is_models_own => {
                Some((HazardKind::TinyConstant, format!("the constant {number} is zero in FP16")))
            }
            _ => None,
        });
        let squares = sums_squares(graph, value)
            .then(|| (HazardKind::SumOfSquares, "squares are summed, and overflow FP16 from 256 on".into()));
        constants.chain(squares).map(|hazard| (hazard, node.origins.first().map(|origin| origin.to_string())))
    });
    let grouped = found.into_group_map().into_iter().sorted();
    grouped
        .map(|((kind, message), nodes)| Hazard {
            kind,
            message,
            nodes: nodes.into_iter().flatten().unique().collect(),
        })
        .collect()
}

/// Whether the model itself spells out a sum of squares. Within one operator, every runtime takes care of it.
fn sums_squares(graph: &Graph, value: Value) -> bool {
    let node = &graph[value];
    node.op == Op::Reduce(ReduceOp::Sum) && {
        let terms = &graph[node.inputs[0]];
        terms.op == Op::Map(ScalarOp::Mul)
            && terms.inputs[0] == terms.inputs[1]
            && terms.origins != node.origins
    }
}

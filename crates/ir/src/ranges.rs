//! Which numbers a graph's integer inputs may hold, so that valid ones can be invented.

use crate::{Graph, Op, ScalarOp, Value};

impl Graph {
    /// For each input whose elements pick from a table, the number of things that they may pick from.
    pub fn index_limits(&self) -> Vec<Option<i128>> {
        let mut limits: Vec<Option<i128>> = vec![None; self.nodes.len()];
        for value in self.values().rev() {
            let (node, own) = (&self[value], limits[value.0]);
            let uniform = |input: &Value| Some(self.uniform_value(*input)?.to_int());
            let mut restrict = |input: Value, limit: i128| {
                limits[input.0] = Some(limits[input.0].map_or(limit, |known| known.min(limit)));
            };
            match (&node.op, own) {
                (Op::Gather { sizes, .. }, _) => {
                    node.inputs[1..]
                        .iter()
                        .zip(sizes)
                        .for_each(|(&input, &size)| restrict(input, size as i128));
                    own.into_iter().for_each(|limit| restrict(node.inputs[0], limit));
                }
                (Op::Scatter(_), _) => restrict(node.inputs[1], node.shape[0] as i128),
                (&Op::Update(axis), _) => restrict(
                    node.inputs[1],
                    (node.shape[axis] - self[node.inputs[2]].shape[axis]) as i128 + 1,
                ),
                (Op::Map(ScalarOp::Add), Some(limit)) => {
                    let offset: i128 = node.inputs.iter().filter_map(uniform).sum();
                    node.inputs.iter().for_each(|&input| restrict(input, limit - offset.max(0)));
                }
                (Op::Map(ScalarOp::Select), Some(limit)) => {
                    node.inputs[1..].iter().for_each(|&input| restrict(input, limit))
                }
                (
                    Op::View { .. } | Op::Concat(_) | Op::Map(ScalarOp::Cast | ScalarOp::Sub | ScalarOp::Max),
                    Some(limit),
                ) => {
                    node.inputs.iter().for_each(|&input| restrict(input, limit));
                }
                _ => {}
            }
        }
        self.inputs
            .iter()
            .map(|(_, value)| limits[value.0].filter(|_| self[*value].dtype.is_integer()))
            .collect()
    }
}

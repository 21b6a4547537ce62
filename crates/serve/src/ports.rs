//! An engine's inputs and outputs over its whole range of shapes.

use anyhow::Result;
use itertools::{Itertools, izip};
use truexec_engine::{DType, Dim, Engine, Shapes, ValueInfo};
use truexec_ir::Graph;

/// An input or an output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The model's name for it.
    pub name: String,
    /// `None` for an output of a CPU segment whose type the model does not declare.
    pub dtype: Option<DType>,
    /// `None` for a size that varies, and for the whole if even the rank is unknown.
    pub shape: Option<Vec<Option<usize>>>,
}

impl Port {
    /// In the model's order.
    pub fn inputs(engine: &Engine) -> Vec<Self> {
        let (min, max) = engine.shape_range();
        let port = |input: &ValueInfo| Self {
            shape: Some(common_sizes(&min.0[&input.name], &max.0[&input.name])),
            ..Self::declared(input)
        };
        engine.inputs().iter().map(port).collect()
    }

    /// In the model's order. Their shapes are worked out where that is possible, since files have stale ones.
    pub fn outputs(engine: &Engine) -> Result<Vec<Self>> {
        if engine.needs_host_tensors() {
            return Ok(engine.outputs().iter().map(Self::declared).collect());
        }
        let (min, max) = engine.shape_range();
        let at_max = engine.import_at(max)?.graph;
        let at_min = if min == max { output_shapes(&at_max) } else { output_shapes_at(engine, min)? };
        let port = |((name, value), least): (&(String, _), Vec<usize>)| {
            let node = &at_max[*value];
            let shape = (least.len() == node.shape.len()).then(|| common_sizes(&least, &node.shape));
            Self { name: name.clone(), dtype: Some(node.dtype), shape }
        };
        Ok(izip!(&at_max.outputs, at_min).map(port).collect())
    }

    fn declared(info: &ValueInfo) -> Self {
        let shape = info.shape.as_ref().map(|dims| dims.iter().map(Dim::size).collect());
        Self { name: info.name.clone(), dtype: info.dtype, shape }
    }
}

fn common_sizes(one: &[usize], other: &[usize]) -> Vec<Option<usize>> {
    izip!(one, other).map(|(one, other)| (one == other).then_some(*one)).collect()
}

pub fn output_shapes(graph: &Graph) -> Vec<Vec<usize>> {
    graph.outputs.iter().map(|&(_, value)| graph[value].shape.clone()).collect_vec()
}

pub fn output_shapes_at(engine: &Engine, shapes: &Shapes) -> Result<Vec<Vec<usize>>> {
    Ok(output_shapes(&engine.import_at(shapes)?.graph))
}

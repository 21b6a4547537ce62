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
    /// With a CPU segment or a bound input, an output has the type and the shape that the model declares, if any.
    pub dtype: Option<DType>,
    /// `None` for a size that varies, and for the whole if even the rank is unknown.
    pub shape: Option<Vec<Option<usize>>>,
}

impl Port {
    /// In the model's order.
    pub fn inputs(engine: &Engine) -> Vec<Self> {
        let (min, max) = engine.shape_range();
        let port = |input: &ValueInfo| {
            let ends = izip!(&min.0[&input.name], &max.0[&input.name]);
            Self {
                shape: Some(ends.map(|(min, max)| (min == max).then_some(*max)).collect()),
                ..Self::declared(input)
            }
        };
        engine.inputs().iter().map(port).collect()
    }

    /// In the model's order. Their shapes are worked out where that is possible, since files have stale ones.
    pub fn outputs(engine: &Engine) -> Result<Vec<Self>> {
        if engine.needs_host_tensors() {
            return Ok(engine.outputs().iter().map(Self::declared).collect());
        }
        let (min, max) = engine.shape_range();
        let at_max = engine.import_at(max)?;
        let at_min =
            if min == max { at_max.live.fixed_sizes() } else { engine.import_at(min)?.live.fixed_sizes() };
        let port = |((name, value), least, most): (&(String, _), Vec<_>, Vec<_>)| {
            let common = izip!(&least, &most).map(|(least, most)| if least == most { *most } else { None });
            let shape = (least.len() == most.len()).then(|| common.collect());
            Self { name: name.clone(), dtype: Some(at_max.graph[*value].dtype), shape }
        };
        Ok(izip!(&at_max.graph.outputs, at_min, at_max.live.fixed_sizes()).map(port).collect())
    }

    fn declared(info: &ValueInfo) -> Self {
        let shape = info.shape.as_ref().map(|dims| dims.iter().map(Dim::size).collect());
        Self { name: info.name.clone(), dtype: info.dtype, shape }
    }
}

pub fn output_shapes(graph: &Graph) -> Vec<Vec<usize>> {
    graph.outputs.iter().map(|&(_, value)| graph[value].shape.clone()).collect_vec()
}

pub fn output_shapes_at(engine: &Engine, shapes: &Shapes) -> Result<Vec<Vec<usize>>> {
    Ok(output_shapes(&engine.import_at(shapes)?.graph))
}

//! Gives an engine's inputs and outputs other types than the model's, with a Cast between each and the model.

use anyhow::{Result, ensure};
use truexec_error::{ErrorKind, Message, OrKind};
use truexec_onnx::{DType, Graph, Model, Node, dtype_to_code};

/// The types of the inputs and of the outputs. Each list is empty, or has one entry for all, or one for each.
/// `None` keeps the model's type.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are the documentation")]
pub struct IoTypes {
    pub inputs: Vec<Option<DType>>,
    pub outputs: Vec<Option<DType>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Input,
    Output,
}

impl IoTypes {
    /// `model` with these types. `notes` are told of each tensor that keeps its own.
    #[doc(hidden)]
    pub fn apply(&self, mut model: Model, notes: &mut Vec<Message>) -> Result<Model> {
        for (side, types) in [(Side::Input, &self.inputs), (Side::Output, &self.outputs)] {
            cast(&mut model.graph, side, types, notes).or_kind(ErrorKind::BadOption)?;
        }
        Ok(model)
    }
}

fn cast(graph: &mut Graph, side: Side, types: &[Option<DType>], notes: &mut Vec<Message>) -> Result<()> {
    let (mut ports, role) = match side {
        Side::Input => (graph.inputs.clone(), "inputs"),
        Side::Output => (graph.outputs.clone(), "outputs"),
    };
    let (given, count) = (types.len(), ports.len());
    ensure!(
        [0, 1, count].contains(&given),
        "the {role} are given {given} types; give one, or one for each of the {count}"
    );

    for (port, &wanted) in ports.iter_mut().zip(types.iter().cycle()) {
        let Some((own, wanted)) = port.dtype.zip(wanted).filter(|(own, wanted)| own != wanted) else {
            continue;
        };
        // One entry is often given for all, and ids do not survive a float.
        if wanted.is_float() && !own.is_float() {
            notes.push(format!("`{}` keeps its type {own}, which {wanted} could not hold", port.name).into());
            continue;
        }
        let inner = format!("{} as {own}", port.name);
        ensure!(
            rename(graph, &port.name, &inner, side),
            "the type of `{}` cannot be changed, since the model passes it on as it is",
            port.name
        );
        let cast =
            |from: &str, to: &str, dtype| Node::new("Cast", [from], [to]).with("to", dtype_to_code(dtype));
        match side {
            Side::Input => graph.nodes.insert(0, cast(&port.name, &inner, own)),
            Side::Output => graph.nodes.push(cast(&inner, &port.name, wanted)),
        }
        port.dtype = Some(wanted);
    }
    *(if side == Side::Input { &mut graph.inputs } else { &mut graph.outputs }) = ports;
    Ok(())
}

/// Renames a tensor wherever a node has it. False if it is a port on the other side too, or a constant.
fn rename(graph: &mut Graph, old: &str, new: &str, side: Side) -> bool {
    fn in_nodes(nodes: &mut [Node], old: &str, new: &str) {
        for node in nodes {
            node.inputs
                .iter_mut()
                .chain(&mut node.outputs)
                .filter(|name| *name == old)
                .for_each(|name| *name = new.into());
            node.subgraphs_mut().for_each(|inner| in_nodes(&mut inner.nodes, old, new));
        }
    }
    in_nodes(&mut graph.nodes, old, new);
    graph.value_info.retain(|info| info.name != old);
    let other_side = if side == Side::Input { &graph.outputs } else { &graph.inputs };
    other_side.iter().all(|port| port.name != old) && !graph.has_initializer(old)
}

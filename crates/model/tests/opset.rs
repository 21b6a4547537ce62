//! A model computes the same after its opset is raised, and no longer has the old spellings.

use anyhow::Result;
use truexec_import::{Bindings, import};
use truexec_ir::evaluate;
use truexec_model::{InputShapes, raise_opset};
use truexec_onnx::{Dim, Graph, Model, Node, ValueInfo};
use truexec_tensor::{DType, Tensor};

const SHAPE: [usize; 4] = [2, 4, 1, 3];

fn run(model: &Model) -> Result<Vec<Tensor>> {
    let imported = import(model, &Bindings::default().with_shape("x", SHAPE), &evaluate)?;
    evaluate(&imported.graph, &[Tensor::from_fn(DType::F32, SHAPE, |k| (k as f64).sin().into())])
}

fn model(node: Node, opset: i64) -> Result<Model> {
    let graph = Graph::default()
        .with_input(ValueInfo::new("x", DType::F32, [Dim::from("batch"), 4.into(), 1.into(), 3.into()]))
        .with_initializer("pair", Tensor::new([2], vec![2f32, -3.0])?)
        .with_node(node.named("own"))
        .with_output(ValueInfo::untyped("y"));
    Ok(Model::new(graph, opset))
}

#[test]
fn each_old_spelling_keeps_its_meaning() -> Result<()> {
    let node = |op_type| Node::new(op_type, ["x"], ["y"]);
    let cases = [
        (7, node("Upsample").with("scales", vec![1.0, 1.0, 3.0, 2.0]), "scales"),
        (7, node("Upsample").with("scales", vec![1.0, 1.0, 1.0, 2.0]).with("mode", "linear"), "scales"),
        (9, node("Slice").with("starts", [1]).with("ends", [-1]).with("axes", [1]), "starts"),
        (9, Node::new("TopK", ["x"], ["y", "places"]).with("k", 2), "k"),
        (10, node("Clip").with("max", 0.5), "max"),
        (10, node("Pad").with("pads", [0, 1, 0, 0, 0, 0, 0, 2]).with("value", 7.0), "pads"),
        (11, node("Dropout").with("ratio", 0.5), "ratio"),
        (11, node("Squeeze").with("axes", [2]), "axes"),
        (11, node("Unsqueeze").with("axes", [0]), "axes"),
        (11, node("ReduceSum").with("axes", [1]), "axes"),
        (11, node("ReduceMean").with("axes", [-1]), "axes"),
        (11, Node::new("Split", ["x"], ["rest", "y"]).with("split", [1, 3]).with("axis", 1), "split"),
        (13, Node::new("Split", ["x"], ["rest", "y"]), ""),
        (11, node("Softmax"), ""),
        (11, node("LogSoftmax").with("axis", 3), ""),
        (18, Node::new("GroupNormalization", ["x", "pair", "pair"], ["y"]).with("num_groups", 2), ""),
    ];
    for (opset, node, gone) in cases {
        let old = model(node.clone(), opset)?;
        let mut new = old.clone();
        raise_opset(&mut new, 21, &InputShapes::from([("x".into(), SHAPE.into())]))?;
        assert_eq!(
            (new.opset(), &new.graph.inputs, run(&new)?),
            (21, &old.graph.inputs, run(&old)?),
            "{node:?}"
        );
        let own = new.graph.nodes.iter().find(|node| node.name == "own").expect("the node keeps its name");
        assert!(!own.attributes.contains_key(gone), "{own:?}");
    }
    Ok(())
}

#[test]
fn a_refusal_names_the_node_and_changes_nothing() -> Result<()> {
    let old = model(Node::new("TopK", ["x"], ["y", "places"]), 9)?;
    let mut new = old.clone();
    let error = raise_opset(&mut new, 13, &InputShapes::from([("x".into(), SHAPE.into())])).unwrap_err();
    assert!(error.to_string().contains("`own`") && new == old, "{error:#}");
    Ok(())
}

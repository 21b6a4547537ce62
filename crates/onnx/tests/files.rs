//! Saving and loading, also of bytes that no exporter wrote.

use anyhow::Result;
use truexec_onnx::{Graph, Model, Node, ValueInfo};
use truexec_tensor::{DType, Tensor};

fn branching(depth: usize) -> Graph {
    let leaf =
        Graph::default().with_node(Node::new("Neg", ["x"], ["y"])).with_output(ValueInfo::untyped("y"));
    (0..depth).fold(leaf.clone(), |inner, _| {
        let branch =
            Node::new("If", ["c"], ["y"]).with("then_branch", inner).with("else_branch", leaf.clone());
        Graph::default().with_node(branch).with_output(ValueInfo::untyped("y"))
    })
}

fn varied() -> Result<Model> {
    let graph = branching(2)
        .with_input(ValueInfo::new("x", DType::F32, ["batch"]))
        .with_initializer("c", Tensor::scalar(DType::Bool, true))
        .with_initializer("w", Tensor::new([300], vec![0.5f32; 300])?)
        .with_node(Node::constant("k", Tensor::new([2], vec![-1i64, 7])?))
        .with_node(
            Node::new("Pad", ["y", ""], ["z"]).with("pads", [1, -2]).with("mode", "edge").with("value", 1.5),
        );
    let mut model = Model::new(graph, 17);
    model.metadata.insert("names".into(), "cat".into());
    Ok(model)
}

#[test]
fn a_model_survives_each_way_of_saving_it() -> Result<()> {
    let (model, folder) = (varied()?, tempfile::tempdir()?);
    model.save_with_external_data(folder.path().join("m.onnx"))?;
    assert!(folder.path().join("m.onnx.data").exists());
    assert_eq!(Model::load(folder.path().join("m.onnx"))?, model);
    let (bytes, weights) = model.to_parts()?;
    assert_eq!(Model::from_parts(bytes, weights)?, model);
    Ok(())
}

#[test]
fn damaged_bytes_are_refused_or_read_and_never_panic() -> Result<()> {
    let (bytes, mut rng) = (varied()?.to_bytes()?, fastrand::Rng::with_seed(0));
    let mut refused = 0;
    for _ in 0..1000 {
        let (mut damaged, at) = (bytes.clone(), rng.usize(..bytes.len()));
        match rng.u8(..4) {
            0 => damaged.truncate(at),
            1 => _ = damaged.splice(at..at, [0xff; 9]),
            _ => damaged[at] = rng.u8(..),
        }
        match Model::from_bytes(damaged) {
            Ok(model) => _ = Model::from_bytes(model.to_bytes()?)?,
            Err(_) => refused += 1,
        }
    }
    assert!((200..1000).contains(&refused), "{refused} were refused");
    Ok(())
}

#[test]
fn deep_nesting_is_refused_before_it_can_overflow_the_stack() -> Result<()> {
    // A graph, its node, that node's attribute, and the graph in it: each is a length and a message.
    let wrap = |inner: Vec<u8>, tag: u8| {
        [&[tag, inner.len() as u8 | 0x80, (inner.len() >> 7) as u8], &inner[..]].concat()
    };
    let nested = [0x32, 0x2a, 0x0a].repeat(1000).into_iter().chain([0x3a]).fold(Vec::new(), wrap);
    let error = Model::from_bytes([vec![0x08, 8], nested].concat()).unwrap_err();
    assert!(format!("{error:#}").contains("nested more than"), "{error:#}");
    // Unknown fields may be groups, which a general protobuf parser skips by recursion.
    let groups = [Model::new(branching(0), 17).to_bytes()?, [0xa3, 0x06].repeat(1 << 20)].concat();
    assert!(Model::from_bytes(groups).is_err());
    Ok(())
}

//! The first thing that a newcomer runs: a real model, checked and measured on the best device present.

use crate::cargo;
use crate::fetch::Download;
use crate::process::{Run, in_target};
use crate::python::Environment;
use anyhow::Result;
use std::path::{Path, PathBuf};
use std::process::Command;
use truexec_onnx::{Dim, Graph, Model, Node, ValueInfo};
use truexec_tensor::{DType, Scalar, Tensor};

pub fn run() -> Result<()> {
    let (model, sizes) = match Download::Minilm.fetch_if_online()? {
        Some(minilm) => (minilm, "batch_size=8,sequence_length=128"),
        None => {
            eprintln!("note: MiniLM cannot be downloaded, so a small built-in model stands in for it");
            (write_stand_in()?, "batch=256")
        }
    };
    // With the whole workspace selected, `dist` can use the same build.
    let binary = cargo::truexec(&["build", "--release", "--workspace"])?;
    let (environment, has_gpu) = find_gpu(&binary)?;
    let precision = if has_gpu { "fp16" } else { "fp32" };
    let truexec = |job: &str| {
        let mut command = Command::new(&binary);
        command.arg(job).arg(&model).args(["--dim", sizes, "--precision", precision]);
        match &environment {
            Some(environment) => environment.activate(command)?.run(),
            None => command.run(),
        }
    };
    truexec("verify")?;
    truexec("bench")
}

/// Whether there is a GPU, and if NVRTC is all that it lacks, the tests' environment, which has it.
fn find_gpu(binary: &Path) -> Result<(Option<Environment>, bool)> {
    let found: serde_json::Value =
        serde_json::from_str(&Command::new(binary).args(["doctor", "--json", "-"]).read()?)?;
    let has = |name: &str| {
        found["parts"]
            .as_array()
            .into_iter()
            .flatten()
            .any(|part| part["name"] == name && part["found"] == true)
    };
    Ok(((has("cuda:0") && !has("nvrtc")).then(Environment::for_tests).transpose()?, has("cuda:0")))
}

/// Four residual feed-forward layers, with made-up weights.
fn stand_in() -> Model {
    const WIDTH: usize = 384;
    let weights = |shape: &[usize], seed: usize| {
        Tensor::from_fn(DType::F32, shape, |at| Scalar::Float(((at * at + seed) as f64).sin() / 20.0))
    };
    let mut graph =
        Graph::default().with_input(ValueInfo::new("x0", DType::F32, [Dim::from("batch"), WIDTH.into()]));
    for layer in 0..4 {
        let name = |part: &str| format!("{part}{layer}");
        graph = graph
            .with_initializer(name("up"), weights(&[WIDTH, 4 * WIDTH], layer))
            .with_initializer(name("down"), weights(&[4 * WIDTH, WIDTH], layer + 4))
            .with_initializer(name("gamma"), Tensor::from_fn(DType::F32, [WIDTH], |_| 1.0.into()))
            .with_node(Node::new("MatMul", [name("x"), name("up")], [name("expanded")]))
            .with_node(Node::new("Gelu", [name("expanded")], [name("active")]))
            .with_node(Node::new("MatMul", [name("active"), name("down")], [name("projected")]))
            .with_node(Node::new("Add", [name("projected"), name("x")], [name("sum")]))
            .with_node(Node::new(
                "LayerNormalization",
                [name("sum"), name("gamma")],
                [format!("x{}", layer + 1)],
            ));
    }
    Model::new(graph.with_output(ValueInfo::untyped("x4")), 20)
}

fn write_stand_in() -> Result<PathBuf> {
    let path = in_target("models/stand-in.onnx");
    stand_in().save(&path)?;
    Ok(path)
}

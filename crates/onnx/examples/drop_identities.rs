//! Edits a model without the compiler: removes its `Identity` nodes, and whatever no output needs.
//!
//!     cargo run -p truexec-onnx --example drop_identities -- IN.onnx OUT.onnx

use anyhow::{Result, bail};
use std::collections::HashMap;
use truexec_onnx::Model;

fn main() -> Result<()> {
    let [_, source, target] = &std::env::args().collect::<Vec<_>>()[..] else {
        bail!("give IN.onnx and OUT.onnx")
    };
    let mut model = Model::load(source)?;
    let (before, mut originals) = (model.graph.nodes.len(), HashMap::<String, String>::new());
    for node in &mut model.graph.nodes {
        for input in &mut node.inputs {
            *input = originals.get(input).unwrap_or(input).clone();
        }
        if let (true, [input], [output]) = (node.is("Identity"), &node.inputs[..], &node.outputs[..]) {
            originals.insert(output.clone(), input.clone());
        }
    }
    model.graph.remove_unused();
    println!("{before} nodes became {}", model.graph.nodes.len());
    model.save(target)
}

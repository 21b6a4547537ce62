//! Any bytes are refused, or are a model that can be saved again, and is refused or planned.

#![no_main]

use truexec_import::{Bindings, import, limits::MAX_BOUND_ELEMENTS};
use truexec_onnx::{Dim, Model};
use truexec_tensor::Tensor;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(model) = Model::from_bytes(bytes.to_vec()) else { return };
    Model::from_bytes(model.to_bytes().expect("it is saved")).expect("it is loaded again");

    let mut bindings = Bindings::default();
    for input in &model.graph.inputs {
        let shape: Vec<_> = input.shape.iter().flatten().map(|dim| Dim::size(dim).unwrap_or(2)).collect();
        let elements = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size.max(1)));
        // The graph's name is free for the fuzzer to put values in.
        let numbers = model.graph.name.as_bytes();
        let number = |k: usize| numbers.get(k).map_or(1, |&byte| i64::from(byte % 8) - 2).into();
        if let (Some(dtype), true) = (input.dtype, elements <= MAX_BOUND_ELEMENTS) {
            bindings.values.insert(input.name.clone(), Tensor::from_fn(dtype, shape.clone(), number));
        }
        bindings.shapes.insert(input.name.clone(), shape);
    }
    let too_large = |_: &truexec_ir::Graph, _: &[Tensor]| anyhow::bail!("it would slow the fuzzer down");
    if let Ok(imported) = import(&model, &bindings, &too_large) {
        let _ = truexec_plan::compile(&imported.graph, &truexec_plan::Options::default());
    }
});

//! Reads files of data for a model's inputs and outputs.

use crate::Prompts;
use anyhow::{Result, ensure};
use std::collections::BTreeMap;
use truexec_engine::{BuildOptions, Dim, Model, Shapes, ValueInfo};
use truexec_error::{ErrorKind, Opt};
use truexec_onnx::Graph;
use truexec_quant::Extent;
use truexec_tensor::{Data, DataReader, Dims, Wanted};

/// A reader of data for a model's inputs or outputs. `shapes` are those that raw bytes are read in.
pub fn data_reader(tensors: &[ValueInfo], shapes: &Shapes) -> DataReader {
    let wanted = tensors.iter().filter_map(|tensor| {
        let declared = tensor.shape.as_ref().map(|dims| dims.iter().map(Dim::size).collect());
        let settled = shapes.0.get(&tensor.name).map(|shape| shape.iter().copied().map(Some).collect());
        Some(Wanted::new(&tensor.name, tensor.dtype?, settled.or(declared)))
    });
    DataReader::new(wanted).with_proto_decoder(|bytes| Ok(truexec_onnx::tensor_from_bytes(bytes)?.1))
}

/// The inputs of `graph` that `files` hold. Raw bytes are read in `shapes`.
pub fn read_data(files: &str, graph: &Graph, shapes: &Shapes) -> Result<Data> {
    if graph.inputs.is_empty() {
        return Ok(Data::default());
    }
    data_reader(&graph.inputs, shapes).refusing_constants(graph.initializers.keys().cloned()).read(files)
}

/// Adds the example inputs in `files` to `options`, and returns the reader's notes.
pub fn read_inputs(files: &str, model: &Model, options: &mut BuildOptions) -> Result<Vec<String>> {
    let settled = options.settle_shapes(model).ok().filter(|settled| settled.notes().next().is_none());
    let data = read_data(files, &model.graph, &settled.map(|settled| settled.shapes).unwrap_or_default())?;
    let has_range = !options.max_shapes.0.is_empty() || !options.min_shapes.0.is_empty();
    let shapes = options.shapes.named(&model.graph.inputs).unwrap_or_default();
    for (name, tensor) in &data.tensors {
        let (asked, found) = (shapes.0.get(name), Dims(tensor.shape()));
        ensure!(
            has_range || asked.is_none_or(|asked| asked == found.0),
            ErrorKind::BadInput
                .error(format!("the data for `{name}` is {found}, which is not the shape asked for"))
                .remedy("leave {} out", [Opt::Shapes])
        );
    }
    // Without sizes for them, a decoder's caches can only be empty.
    let has_sizes = has_range || !options.shapes.0.is_empty() || !options.dims.is_empty();
    let prompts = if has_sizes { None } else { Prompts::of(model) };
    let completed = prompts.and_then(|prompts| prompts.complete(data.tensors.clone()).ok());
    options.inputs.extend(completed.unwrap_or(data.tensors));
    Ok(data.notes)
}

/// `graph` without its nodes, and with the sizes that `shapes` and `dims` give its inputs declared as fixed.
pub fn sized_inputs(graph: &Graph, shapes: &Shapes, dims: &BTreeMap<String, usize>) -> Graph {
    // A name that is no input's is reported when the shapes are settled.
    let shapes = shapes.named(&graph.inputs).unwrap_or_default();
    let given = |input: &ValueInfo| shapes.0.get(&input.name);
    let mut sizes = dims.clone();
    for input in &graph.inputs {
        let pairs = input.shape.iter().flatten().zip(given(input).into_iter().flatten());
        for (axis, (dim, &size)) in pairs.enumerate().filter(|(_, (dim, _))| dim.size().is_none()) {
            let names =
                [(axis == 0).then(|| "batch".into()), (*dim != Dim::Unknown).then(|| dim.to_string())];
            names.into_iter().flatten().for_each(|name| _ = sizes.entry(name).or_insert(size));
        }
    }
    let mut sized = Graph::default();
    (sized.inputs, sized.initializers) = (graph.inputs.clone(), graph.initializers.clone());
    for input in &mut sized.inputs {
        let own = given(input);
        for (axis, dim) in
            input.shape.iter_mut().flatten().enumerate().filter(|(_, dim)| dim.size().is_none())
        {
            let size = own.and_then(|shape| shape.get(axis)).or(sizes.get(&dim.to_string()));
            if let Some(&size) = size.or(sizes.get("batch").filter(|_| axis == 0)) {
                *dim = size.into();
            }
        }
    }
    sized
}

/// Has an engine built for a data set's first inference, and accept all of its shapes unless it was given a range.
pub fn take_extent(extent: Extent, options: &mut BuildOptions) {
    options.inputs = extent.first;
    if extent.min != extent.max && options.min_shapes.0.is_empty() && options.max_shapes.0.is_empty() {
        (options.min_shapes, options.max_shapes) = (Shapes(extent.min), Shapes(extent.max));
    }
}

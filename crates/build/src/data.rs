//! Reads files of data for a model's inputs and outputs.

use anyhow::{Result, ensure};
use truexec_engine::{BuildOptions, Dim, Model, Shapes, ValueInfo};
use truexec_error::{ErrorKind, Opt};
use truexec_onnx::Graph;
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
    for (name, tensor) in &data.tensors {
        let (asked, found) = (options.shapes.0.get(name), Dims(tensor.shape()));
        ensure!(
            has_range || asked.is_none_or(|asked| asked == found.0),
            ErrorKind::BadInput
                .error(format!("the data for `{name}` is {found}, which is not the shape asked for"))
                .remedy("leave {} out", [Opt::Shapes])
        );
    }
    options.inputs.extend(data.tensors);
    Ok(data.notes)
}

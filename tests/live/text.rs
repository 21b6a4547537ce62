//! Small models from a line of text: `y = Softmax(x) axis=1; z = Slice(y, [1], [-1], [0])`.

use truexec_onnx::{Graph, Model, Node, ValueInfo};
use truexec_tensor::{DType, Tensor};

/// Lists and whole numbers are `I64` constants, other numbers `F32`, and `w2x3` is a weight of that shape.
fn constant(text: &str) -> Option<Tensor> {
    if let Some(shape) = text.strip_prefix('w') {
        let shape: Vec<usize> = shape.split('x').map(|size| size.parse().ok()).collect::<Option<_>>()?;
        return Some(Tensor::from_fn(DType::F32, shape, |k| ((k * 7 % 11) as f64 / 8.0 - 0.6).into()));
    }
    let list = list(text).map(|list| Tensor::new([list.len()], list).unwrap());
    let whole = text.parse::<i64>().ok().map(|number| Tensor::scalar(DType::I64, number));
    list.or(whole).or(text.parse::<f64>().ok().map(|number| Tensor::scalar(DType::F32, number)))
}

fn list(text: &str) -> Option<Vec<i64>> {
    Some(
        text.strip_prefix('[')?.strip_suffix(']')?.split(',').map(|number| number.parse().unwrap()).collect(),
    )
}

/// The outputs are those of the last node.
pub fn model(inputs: impl IntoIterator<Item = ValueInfo>, text: &str) -> Model {
    let mut graph = inputs.into_iter().fold(Graph::default(), Graph::with_input);
    for line in text.split(';').map(str::trim) {
        let (outputs, call) = line.split_once(" = ").unwrap();
        let (operator, rest) = call.split_once('(').unwrap();
        let (operands, attributes) = rest.split_once(')').unwrap();
        let mut node = Node::new(operator, operands.split(", "), outputs.split(", "));
        for (name, value) in attributes.split_whitespace().filter_map(|pair| pair.split_once('=')) {
            node = match (list(value), value.parse::<i64>()) {
                (Some(list), _) => node.with(name, list),
                (_, Ok(number)) => node.with(name, number),
                _ => node.with(name, value),
            };
        }
        graph
            .initializers
            .extend(node.inputs.iter().filter_map(|name| Some((name.clone(), constant(name)?))));
        graph.outputs = node.outputs.iter().map(ValueInfo::untyped).collect();
        graph.nodes.push(node);
    }
    Model::new(graph, 23)
}

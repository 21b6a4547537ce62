//! The table of operators: a file for each family, and in it a row and a function for each operator.

mod activation;
mod arithmetic;
mod attention;
mod classical;
mod control;
mod convolution;
mod detection;
mod erfc;
mod indexing;
mod matrix;
mod microsoft;
mod microsoft_attention;
mod microsoft_diffusion;
mod microsoft_low_bit;
mod microsoft_quantized;
mod mmdeploy;
mod normalization;
mod packing;
mod pooling;
mod quantization;
mod random;
mod recurrent;
mod reduction;
mod resize;
mod sampling;
mod selection;
mod sequence;
mod shape;
mod signal;
mod tensorrt_nms;
mod tensorrt_quantized;
mod trees;
mod window;
mod withdrawn;

use crate::call::Call;
use crate::expr::Expr;
use crate::known::Deferred;
use crate::session::Item;
use anyhow::{Result, ensure};
use itertools::Itertools;
use std::collections::HashMap;
use std::sync::LazyLock;
use truexec_ir::{Graph, Op};
use truexec_onnx::Node;

/// The newest version of the standard operator set whose meanings are known.
pub const NEWEST_OPSET: i64 = 29;

const FAMILIES: &[(&str, &[Operator])] = &[
    ("Arithmetic and logic", arithmetic::OPERATORS),
    ("Activations", activation::OPERATORS),
    ("Shapes and constants", shape::OPERATORS),
    ("Indexing", indexing::OPERATORS),
    ("Reductions", reduction::OPERATORS),
    ("Matrices", matrix::OPERATORS),
    ("Convolutions", convolution::OPERATORS),
    ("Pooling", pooling::OPERATORS),
    ("Normalization", normalization::OPERATORS),
    ("Resizing", resize::OPERATORS),
    ("Sampling", sampling::OPERATORS),
    ("Attention", attention::OPERATORS),
    ("Signals", signal::OPERATORS),
    ("Bits", packing::OPERATORS),
    ("Quantization", quantization::OPERATORS),
    ("Recurrent layers", recurrent::OPERATORS),
    ("Control flow", control::OPERATORS),
    ("Sequences and optionals", sequence::OPERATORS),
    ("Selection", selection::OPERATORS),
    ("Detection", detection::OPERATORS),
    ("Random numbers", random::OPERATORS),
    ("Withdrawn from ONNX", withdrawn::OPERATORS),
    ("Classical machine learning", classical::OPERATORS),
    ("ONNX Runtime's fused operators", microsoft::OPERATORS),
    ("ONNX Runtime's attention", microsoft_attention::OPERATORS),
    ("ONNX Runtime's operators for diffusion models", microsoft_diffusion::OPERATORS),
    ("ONNX Runtime's quantized operators", microsoft_quantized::OPERATORS),
    (
        "ONNX Runtime's weight-only quantization, widened when the engine is built",
        microsoft_low_bit::OPERATORS,
    ),
    ("TensorRT's Q/DQ, in any domain", tensorrt_quantized::OPERATORS),
    ("TensorRT's NMS plugins, in any domain", tensorrt_nms::OPERATORS),
    ("MMDeploy's plugins", mmdeploy::OPERATORS),
];

/// One row of the table.
pub struct Operator {
    /// After its domain and a dot, if that is not the standard one.
    name: &'static str,
    function: Function,
    /// What a user should know of it.
    note: &'static str,
    /// The inputs whose first axis, like that of each output, counts samples that have nothing to do with each other.
    batched: &'static [usize],
}

enum Function {
    One(fn(Call) -> Result<Expr>),
    Wide(fn(Call) -> Result<Expr>),
    Many(fn(Call) -> Result<Vec<Expr>>),
    Items(fn(Call) -> Result<Vec<Item>>),
}

/// An operator with one output.
const fn one(name: &'static str, function: fn(Call) -> Result<Expr>) -> Operator {
    Operator { name, function: Function::One(function), note: "", batched: &[] }
}

/// A formula that is computed in `F32` at least, and whose result has the type of the first input.
const fn wide(name: &'static str, function: fn(Call) -> Result<Expr>) -> Operator {
    Operator { name, function: Function::Wide(function), note: "", batched: &[] }
}

/// An operator with several outputs.
const fn many(name: &'static str, function: fn(Call) -> Result<Vec<Expr>>) -> Operator {
    Operator { name, function: Function::Many(function), note: "", batched: &[] }
}

/// An operator whose outputs need not be tensors.
const fn items(name: &'static str, function: fn(Call) -> Result<Vec<Item>>) -> Operator {
    Operator { name, function: Function::Items(function), note: "", batched: &[] }
}

impl Operator {
    const fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }

    /// Lets the batch be live, though the function knows only fixed shapes.
    const fn batched(self, batched: &'static [usize]) -> Self {
        Self { batched, ..self }
    }

    pub fn import(&self, call: Call) -> Result<Vec<Item>> {
        let given = |&position: &usize| Some((position, call.session.expr(call.inputs.get(position)?)?));
        let samples = self.batched.iter().filter_map(given).collect_vec();
        let Some(batch) = samples.iter().filter_map(|(_, x)| x.size(0).ok()).find(|size| size.is_live())
        else {
            return self.apply(call);
        };
        let (mut inputs, first) = (call.inputs.to_vec(), call.session.builder.borrow().graph().nodes.len());
        for (position, x) in samples {
            let x = x.fitted(0, batch)?;
            inputs[position] = x.with_live(x.live_axes().into_iter().filter(|live| live.axis > 0)).into();
        }
        let outputs = self.apply(Call { inputs: &inputs, ..call })?;
        // The samples beyond the batch are unspecified, so a subscript that is made from them could be out of range.
        ensure!(!subscripts_vary(call.session.builder.borrow().graph(), first), Deferred);
        outputs.iter().map(|output| Ok(call.tensor_of(output)?.with_size(0, batch)?.into())).collect()
    }

    fn apply(&self, call: Call) -> Result<Vec<Item>> {
        Ok(match self.function {
            Function::One(function) => vec![function(call)?.into()],
            Function::Wide(function) => {
                let dtype = call.input(0)?.dtype();
                vec![function(Call { widens: true, ..call })?.cast(dtype).into()]
            }
            Function::Many(function) => function(call)?.into_iter().map(Item::from).collect(),
            Function::Items(function) => function(call)?,
        })
    }
}

/// Whether any node from `first` on has subscripts that are not constant.
fn subscripts_vary(graph: &Graph, first: usize) -> bool {
    let picking =
        graph.nodes[first..].iter().filter(|node| matches!(node.op, Op::Gather { .. } | Op::Scatter(_)));
    picking.flat_map(|node| &node.inputs[1..]).any(|&subscripts| !graph[subscripts].is_constant)
}

pub fn find(node: &Node) -> Option<&'static Operator> {
    static BY_NAME: LazyLock<HashMap<(&str, &str), &Operator>> = LazyLock::new(|| {
        let operators = FAMILIES.iter().flat_map(|(_, operators)| *operators);
        operators
            .map(|operator| (operator.name.rsplit_once('.').unwrap_or(("", operator.name)), operator))
            .collect()
    });
    let domain = if node.is_tensorrt_operator() { "" } else { &node.domain };
    BY_NAME.get(&(domain, &*node.op_type)).copied()
}

/// The table of operators as a Markdown page.
pub fn operator_manual() -> String {
    let count: usize = FAMILIES.iter().map(|(_, operators)| operators.len()).sum();
    let mut page = format!(
        "# Operators\n\n\
         These {count} operators run on both back ends, each with the meaning that it has in the model's opset, from 7\n\
         to {NEWEST_OPSET}. A model's own functions are inlined. An attribute or input that is not implemented is an error.\n\
         [models.md](models.md) has the types, the limits, and how to [define other operators](models.md#custom-operators).\n\
         This page is generated from the table in `crates/import/src/ops`.\n"
    );
    for (family, operators) in FAMILIES {
        let sorted = || operators.iter().sorted_by_key(|operator| operator.name);
        let mut lines = vec![String::new()];
        for operator in sorted() {
            if lines.last().is_some_and(|line| line.len() + operator.name.len() > 110) {
                lines.push(String::new());
            }
            lines.last_mut().into_iter().for_each(|line| *line += &format!("{}, ", operator.name));
        }
        let names = lines.iter().map(|line| line.trim_end()).join("\n");
        page += &format!("\n## {family}\n\n{}\n", names.trim_end_matches(','));
        let noted = sorted().filter(|operator| !operator.note.is_empty());
        let notes = noted.map(|operator| format!("- **{}**: {}\n", operator.name, operator.note)).join("");
        if !notes.is_empty() {
            page += &format!("\n{notes}");
        }
    }
    page
}

//! All readers of a node see the same bits, and the usual layers pay nothing for it.

use super::plan;
use anyhow::{Result, ensure};
use itertools::Itertools;
use truexec_engine::Compiled;
use truexec_ir::{Builder, Graph, Op, ScalarOp, Value};
use truexec_plan::{Action, Plan};
use truexec_tensor::{DType, Tensor};

/// Probing every node at once would store them all, and leave nothing to be fused or recomputed.
const PROBE_SPACING: usize = 3;

/// `graph` with outputs in pairs, that read one node each: where the planner likes, and from memory.
fn with_probes(graph: &Graph, inputs: &mut Vec<Tensor>, first: usize) -> Result<Graph> {
    let (mut builder, mut copies) = (Builder::default(), Vec::<Value>::new());
    for node in &graph.nodes {
        let operands = node.inputs.iter().map(|input| copies[input.0]).collect_vec();
        copies.push(match node.op {
            Op::Input(position) => builder.input(&graph.inputs[position].0, node.dtype, &node.shape),
            _ => builder.copy(node, &operands)?,
        });
    }
    // The planner cannot see that subscripts which start from an input pick every element in order.
    let start = builder.input("start", DType::I64, &[]);
    inputs.push(Tensor::scalar(DType::I64, 0));
    let is_probed = |value: &Value| {
        let node = &graph[*value];
        node.dtype.is_float() && node.dtype.size() > 1 && !node.is_constant && !node.shape.is_empty()
    };
    let mut outputs = Vec::new();
    for value in graph.values().filter(is_probed).skip(first).step_by(PROBE_SPACING) {
        let (value, rows) = (copies[value.0], builder.iota(graph[value].shape[0])?);
        let rows = builder.map(ScalarOp::Add, &[rows, start])?;
        for read in [value, builder.take(value, 0, rows)?] {
            outputs.push(builder.map(ScalarOp::Neg, &[read])?);
        }
    }
    outputs.extend(graph.outputs.iter().flat_map(|(_, value)| [copies[value.0]; 2]));
    Ok(builder.finish(outputs.into_iter().enumerate().map(|(number, value)| (format!("y{number}"), value))))
}

#[test]
fn see_the_same_bits() -> Result<()> {
    let (device, mut probes) = (truexec_engine::Device::open("cpu".parse()?)?, 0);
    let narrow =
        truexec_tests::cases().into_iter().filter(|case| case.precision.operand_type() != DType::F32);
    for (number, case) in narrow.enumerate() {
        let (graph, mut inputs) = case.graph()?;
        let probed = with_probes(&graph, &mut inputs, number % PROBE_SPACING)?;
        // What a case has proved of its padding does not hold for the probes.
        let mut options = case.options();
        options.packing = None;
        let compiled = Compiled::new(&probed, &device, &options)?;
        for (pair, (near, far)) in compiled.run(&inputs)?.iter().tuples().enumerate() {
            let is_same = |at: usize| {
                let [near, far] = [near, far].map(|tensor| tensor.get(at).to_f64());
                near == far || near.is_nan() && far.is_nan()
            };
            ensure!(
                (0..near.len()).all(is_same),
                "{}: pair {pair} differs in\n{probed}{}",
                case.name,
                compiled.plan
            );
        }
        probes += probed.outputs.len() / 2 - graph.outputs.len();
    }
    ensure!(probes > 1000, "only {probes} nodes were probed");
    Ok(())
}

/// The roundings to 16 bits that are not part of a store.
fn round_trips(plan: &Plan) -> usize {
    let programs = plan.kernels.iter().flat_map(|kernel| kernel.work.programs());
    let instructions = programs.flat_map(|program| &program.instructions);
    instructions.filter(|step| step.dtype == DType::F16 && matches!(step.action, Action::Apply(..))).count()
}

#[test]
fn round_only_what_its_own_kernel_reads_too() -> Result<()> {
    let layers = plan(&[2, 40, 128], |sketch, x| (0..3).try_fold(x, |y, _| sketch.transformer_layer(y, 2)))?;
    let blocks =
        plan(&[2, 64, 14, 14], |sketch, x| (0..3).try_fold(x, |y, _| sketch.residual_block(y, 128, 1)))?;
    let shared = plan(&[8, 64], |sketch, x| {
        let y = sketch.linear(x, 64)?;
        let gate = sketch.map(ScalarOp::Sigmoid, &[y])?;
        let gate = sketch.linear(gate, 64)?;
        sketch.map(ScalarOp::Mul, &[y, gate])
    })?;
    assert_eq!([&layers, &blocks, &shared].map(round_trips), [0, 0, 1]);
    Ok(())
}

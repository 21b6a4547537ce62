//! A `Loop` whose end the data decides, taken apart so that the host only counts, and a device runs its body.

use super::Tail;
use crate::Evaluator;
use crate::limits::check_steps;
use crate::session::{Item, Step};
use crate::support::labels;
use anyhow::{Context, Result, ensure};
use itertools::{Itertools, izip};
use std::collections::HashMap;
use truexec_onnx::Node;
use truexec_tensor::{DType, Tensor};

/// The first node of a tail, which is a `Loop`.
#[derive(Clone, Debug)]
pub struct HostLoop {
    /// Gives those of the node's inputs that are not left out.
    operands: Tail,
    has_trip_count: bool,
    has_condition: bool,
}

impl Tail {
    /// If its first node is a `Loop` with matmuls: that, and one iteration of it.
    ///
    /// The iteration is resumed with the head's outputs, and then the inputs of the loop's body.
    pub fn first_as_loop(&self) -> Option<(HostLoop, Self)> {
        let Step { node, label, opsets, reads } = self.steps.first()?;
        let body = node.subgraphs().next().filter(|_| node.is("Loop") && self.may_multiply(node))?;
        body.foreign_initializers.is_empty().then_some(())?;
        let mut items: HashMap<_, _> = reads.iter().cloned().collect();
        let given = node.inputs.iter().filter(|name| !name.is_empty());
        let operands =
            given.map(|name| Some((name.clone(), items.get(name)?.clone()))).collect::<Option<_>>()?;

        // What `resume` takes for the results of a first node are the body's inputs.
        let variables = Node::new("Loop", [""; 0], body.inputs.iter().map(|input| &input.name));
        let constants = body.initializers.iter().map(|(name, tensor)| Node::constant(name, tensor.clone()));
        let nodes = [variables].into_iter().chain(constants).chain(body.nodes.clone()).collect_vec();
        let own_labels =
            vec![String::new(); nodes.len() - body.nodes.len()].into_iter().chain(labels(&body.nodes));
        let mut steps = Vec::new();
        for (step, node, own) in izip!(0.., nodes, own_labels) {
            let read = |name: &str| Some((name.to_owned(), items.get(name)?.clone()));
            let reads = node.reads().filter_map(read).collect();
            items.extend(
                izip!(0.., &node.outputs).map(|(output, name)| (name.clone(), Item::Later { step, output })),
            );
            let label = if own.is_empty() { label.clone() } else { format!("{label}/{own}").into() };
            steps.push(Step { node, label, opsets: opsets.clone(), reads });
        }
        let result = |(position, name)| Some((format!("result {position}"), items.get(name)?.clone()));
        let outputs =
            body.outputs.iter().map(|output| &output.name).enumerate().map(result).collect::<Option<_>>()?;
        let host_loop = HostLoop {
            operands: Self { steps: Vec::new(), outputs: operands, ..self.clone() },
            has_trip_count: node.input(0).is_some(),
            has_condition: node.input(1).is_some(),
        };
        Some((host_loop, Self { steps, outputs, ..self.clone() }))
    }
}

impl HostLoop {
    /// The node's outputs. `iterate` gives the body's outputs for its inputs.
    ///
    /// It is `None` where only an import of the whole node will do: if `iterate` says so, if a variable is no tensor, or
    /// if no iteration shows the types of the outputs.
    pub fn run(
        &self,
        head_outputs: &[Tensor],
        evaluator: Evaluator,
        mut iterate: impl FnMut(Vec<Tensor>) -> Result<Option<Vec<Tensor>>>,
    ) -> Result<Option<Vec<Tensor>>> {
        let Ok(operands) = self.operands.run(head_outputs, evaluator) else { return Ok(None) };
        let mut operands = operands.into_iter();
        let mut operand = |is_given: bool| is_given.then(|| operands.next()).flatten();
        let max_trips = operand(self.has_trip_count).map_or(Ok(i64::MAX), |count| only(&count))?;
        let mut goes_on = operand(self.has_condition).unwrap_or(Tensor::scalar(DType::Bool, true));
        let (mut carried, mut collected) = (operands.collect_vec(), Vec::<Vec<Tensor>>::new());
        while (collected.len() as i64) < max_trips && only(&goes_on)? != 0 {
            check_steps(collected.len() + 1)?;
            let counters = [Tensor::scalar(DType::I64, collected.len() as i64), goes_on];
            let Some(mut results) = iterate([&counters[..], &carried].concat())? else { return Ok(None) };
            ensure!(results.len() > carried.len(), "the loop's body has too few outputs");
            collected.push(results.split_off(1 + carried.len()));
            (goes_on, carried) = (results.remove(0), results);
        }
        let Some(first) = collected.first() else { return Ok(None) };
        for (position, one) in first.iter().enumerate() {
            let parts = collected.iter().map(|results| &results[position]);
            ensure!(
                parts.clone().all(|part| part.shape() == one.shape()),
                "the loop's iterations differ in shape"
            );
            let (shape, bytes) =
                ([&[collected.len()], one.shape()].concat(), parts.map(|part| &part.bytes()[..]));
            carried.push(Tensor::from_bytes(one.dtype(), shape, bytes.collect_vec().concat())?);
        }
        Ok(Some(carried))
    }
}

fn only(tensor: &Tensor) -> Result<i64> {
    let number =
        tensor.scalars().exactly_one().ok().context("a loop's count or condition must be one number")?;
    Ok(number.to_int() as i64)
}

//! Branches and loops. A branch is chosen or selected and a loop is written out, so neither reaches the graph.

use super::{Operator, items};
use crate::call::{Call, axis};
use crate::expr::Expr;
use crate::known::Deferred;
use crate::limits::check_steps;
use crate::live::Size;
use crate::session::Item;
use anyhow::{Context, Result, bail};
use itertools::{Itertools, izip};
use truexec_onnx::ValueInfo;
use truexec_tensor::DType;

pub const OPERATORS: &[Operator] = &[
    items("If", branch).note(
        "folded where shapes or bound inputs decide it; otherwise both branches run, and a select chooses",
    ),
    items("Loop", repeat)
        .note("unrolled where shapes or bound inputs decide it; otherwise the host repeats its body"),
    items("Scan", scan).note("unrolled; in opset 8, without sequence lengths"),
];

fn branch<'a>(op: Call<'a>) -> Result<Vec<Item>> {
    let branches = [op.graph("else_branch")?, op.graph("then_branch")?];
    let holds = Size::Fixed(1) - op.input(0)?.to_size()?.equals(0);
    if let Some(taken) = holds.fixed() {
        return op.run(branches[taken as usize], Vec::new());
    }
    let run = |branch, is_taken: Size<'a>| {
        let outputs = op.predicated(is_taken.scalar(op.session), || op.run(branch, Vec::new()))?;
        outputs.iter().map(|output| op.tensor_of(output)).collect::<Result<Vec<_>>>()
    };
    // A branch that cannot be imported may never be taken.
    let both = [run(branches[1], holds), run(branches[0], holds.equals(0))];
    let [Ok(then), Ok(otherwise)] = both else { bail!(Deferred) };
    izip!(then, otherwise).map(|(then, otherwise)| Ok(then.or_else(holds, otherwise)?.into())).collect()
}

/// Joins what each step gave for `output`. After no step at all, only its declaration tells the type.
fn stacked<'a>(op: Call<'a>, steps: &[Item], output: &ValueInfo) -> Result<Expr<'a>> {
    if steps.is_empty() {
        let dtype =
            output.dtype.with_context(|| format!("it takes no step, and `{}` has no type", output.name))?;
        let sizes = output.shape.iter().flatten().map(|dim| dim.size().unwrap_or(0));
        return op.full(dtype, &[0].into_iter().chain(sizes).collect_vec(), 0);
    }
    Expr::stack(&steps.iter().map(|step| op.tensor_of(step)).collect::<Result<Vec<_>>>()?, 0)
}

fn repeat(op: Call) -> Result<Vec<Item>> {
    let (body, mut carried) = (op.graph("body")?, op.items_from(2));
    let max_trips = op.optional(0)?.map(Expr::int).transpose()?.unwrap_or(i64::MAX);
    let mut goes_on = op.optional(1)?.unwrap_or(op.scalar(DType::Bool, true));
    let collected = body.outputs.get(1 + carried.len()..).context("its body has too few outputs")?;
    let mut histories = vec![Vec::new(); collected.len()];
    for step in 0..max_trips {
        if goes_on.int()? == 0 {
            break;
        }
        check_steps(step as usize + 1)?;
        let counters = [op.scalar(DType::I64, step).into(), goes_on.number(true).into()];
        let outputs = op.run(body, counters.into_iter().chain(carried.iter().cloned()).collect())?;
        let (next, shown) = outputs[1..].split_at(carried.len());
        goes_on = op.tensor_of(&outputs[0])?;
        carried = next.iter().map(|item| settled(op, item)).try_collect()?;
        izip!(&mut histories, shown).for_each(|(history, item)| history.push(item.clone()));
    }
    for (history, output) in izip!(&histories, collected) {
        carried.push(stacked(op, history, output)?.into());
    }
    Ok(carried)
}

/// In a running tail, computes a loop's variable now, so that no later step goes back over this one.
fn settled(op: Call, item: &Item) -> Result<Item> {
    if matches!(item, Item::Tensor(_)) && op.session.knowledge.borrow().is_running {
        op.tensor_of(item)?.data()?;
    }
    Ok(item.clone())
}

fn scan(op: Call) -> Result<Vec<Item>> {
    if op.opset() >= 9 {
        return Ok(scan_one(op, &op.all_inputs()?, "scan_input_directions")?
            .into_iter()
            .map(Item::from)
            .collect());
    }
    // Opset 8 starts with the sequence lengths, and gives every tensor a batch axis.
    let inputs: Vec<_> = (1..op.inputs.len().max(2)).map(|position| op.input(position)).try_collect()?;
    let batch = inputs[0].shape_of_at_least(1)?[0];
    check_steps(batch)?;
    let sample = |k| {
        scan_one(op, &inputs.iter().map(|input| input.at(0, k)).collect::<Result<Vec<_>>>()?, "directions")
    };
    let samples: Vec<_> = (0..batch).map(sample).try_collect()?;
    let joined =
        |output| Expr::stack(&samples.iter().map(|outputs| outputs[output]).collect_vec(), 0).map(Item::from);
    (0..samples.first().map_or(0, Vec::len)).map(joined).collect()
}

fn scan_one<'a>(op: Call<'a>, inputs: &[Expr<'a>], directions: &'static str) -> Result<Vec<Expr<'a>>> {
    let (body, scanned) = (op.graph("body")?, op.count("num_scan_inputs", None)?);
    let (states, sequences) =
        inputs.split_at(inputs.len().checked_sub(scanned).context("it has too few inputs")?);
    let collected = body.outputs.get(states.len()..).context("its body has too few outputs")?;
    let setting = |name| op.ints(name).unwrap_or_default().into_iter().chain(std::iter::repeat(0));
    let oriented = |x: Expr<'a>, direction| if direction == 0 { Ok(x) } else { x.reversed(0) };
    let sequences: Vec<_> = izip!(sequences, setting("scan_input_axes"), setting(directions))
        .map(|(x, along, direction)| oriented(x.move_axis(axis(along, x.rank())?, 0)?, direction))
        .try_collect()?;
    let length = sequences
        .iter()
        .map(|x| x.shape()[0])
        .all_equal_value()
        .ok()
        .context("its sequences differ in length")?;
    check_steps(length)?;

    let mut states = states.iter().copied().map(Item::from).collect_vec();
    let mut histories = vec![Vec::new(); collected.len()];
    for step in 0..length {
        let elements: Vec<_> = sequences.iter().map(|x| x.at(0, step).map(Item::from)).try_collect()?;
        let mut outputs = op.run(body, [&states[..], &elements].concat())?;
        izip!(&mut histories, outputs.split_off(states.len())).for_each(|(history, item)| history.push(item));
        states = outputs;
    }
    let results =
        izip!(&histories, collected, setting("scan_output_axes"), setting("scan_output_directions")).map(
            |(history, output, along, direction)| {
                let x = oriented(stacked(op, history, output)?, direction)?;
                x.move_axis(0, axis(along, x.rank())?)
            },
        );
    states.iter().map(|state| op.tensor_of(state)).chain(results).collect()
}

//! The persistent kernel of `recurrent.cu`, and its plain reference.

use crate::scalar::{operation, storage_type};
use crate::source::Source;
use crate::{Generator, Grid, Launch, Machine, Tactic, epilogue};
use itertools::{Itertools, iproduct};
use std::fmt;
use truexec_ir::RecurrentSizes;
use truexec_plan::{Problem, Recurrent};
use truexec_tensor::DType;

/// The hidden units of one MMA's rows, and the sequences of its columns.
const GROUP: usize = 8;
/// The bytes of a weight's row that a warp takes at a time.
const CHUNK_BYTES: usize = 64;
/// The registers of a thread that hold no weights.
const OTHER_REGISTERS: usize = 72;

/// One variant of the kernel. `recurrent.cu` explains the terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    cluster: usize,
    warps: usize,
    sequences: usize,
    pub(crate) uses_mma: bool,
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cluster, warps, sequences, uses_mma } = *self;
        let unit = if uses_mma { "mma" } else { "simt" };
        write!(formatter, "persistent {unit}, {warps} warps, {sequences} sequences")?;
        crate::tactic::write_features(formatter, &[(cluster > 1, format!("cluster {cluster}"))])
    }
}

impl Config {
    fn groups_per_warp(self, work: &Recurrent) -> usize {
        (work.sizes.hidden / GROUP).div_ceil(self.cluster * self.warps)
    }

    /// The chunks of each row of the weights that stay in registers.
    fn resident_chunks(self, work: &Recurrent) -> usize {
        let (groups, gates) = (self.groups_per_warp(work), work.recurrence.cell.gates());
        let registers = (512 / self.warps.div_ceil(4)).min(255);
        let spare = registers.saturating_sub(OTHER_REGISTERS + 24 * (groups - 1));
        (spare / (4 * gates * groups)).min(chunks(work))
    }

    fn ctas(self, work: &Recurrent) -> usize {
        work.sizes.directions * work.sizes.sequences.div_ceil(self.sequences) * self.cluster
    }

    /// The time of one step on the busiest SM.
    fn estimated_cycles(self, machine: Machine, work: &Recurrent) -> usize {
        let rows = self.warps * self.groups_per_warp(work) * work.recurrence.cell.gates() * GROUP;
        let streamed = rows * (chunks(work) - self.resident_chunks(work)) * CHUNK_BYTES / 64;
        let products = rows * work.sizes.hidden * if self.uses_mma { 1 } else { self.sequences } / 128;
        let latency = 200 * self.groups_per_warp(work) + if self.cluster > 1 { 250 } else { 0 };
        self.ctas(work).div_ceil(machine.sm_count) * (streamed.max(products) + latency)
    }
}

fn chunks(work: &Recurrent) -> usize {
    (work.sizes.hidden * work.precision.operand_type().size()).div_ceil(CHUNK_BYTES)
}

/// The most promising first.
pub fn tactics(machine: Machine, work: &Recurrent) -> Vec<Tactic> {
    const CANDIDATES: usize = 6;
    let (groups, uses_mma) = (work.sizes.hidden / GROUP, machine.has_mma(work.precision));
    let clusters = [1, 2, 4, 8].into_iter().filter(|&cluster| cluster == 1 || machine.architecture >= 90);
    // An MMA takes eight sequences in the time of one. CUDA cores are better spread over more SMs.
    let tiles = [8, 4, 2, 1].into_iter().take(if uses_mma { 1 } else { 4 });
    let configs = iproduct!(clusters.filter(|&cluster| cluster <= groups), [8, 16], tiles);
    let configs = configs.map(|(cluster, max_warps, sequences)| {
        let per_cta = groups.div_ceil(cluster);
        let warps = per_cta.div_ceil(per_cta.div_ceil(max_warps));
        Config { cluster, warps, sequences: sequences.min(work.sizes.sequences), uses_mma }
    });
    let ranked = configs.unique().sorted_by_cached_key(|config| config.estimated_cycles(machine, work));
    ranked.take(CANDIDATES).map(Tactic::Recurrent).collect()
}

pub fn launch(generator: &Generator, work: &Recurrent, tactic: Tactic) -> Launch {
    let (mut source, cell) = (Source::new(generator), work.recurrence.cell);
    let RecurrentSizes { steps, sequences, directions, hidden } = work.sizes;
    let parameters = &mut source.parameters;
    let buffers = [work.x, work.weights, work.bias, work.initial, work.lengths];
    for (name, buffer) in ["x", "weights", "bias", "initial", "lengths"].into_iter().zip(buffers) {
        parameters.add(name, parameters.pointer(buffer, 0, false));
    }
    parameters.ints([("steps", steps), ("sequences", sequences), ("directions", directions)]);
    parameters.ints([("first_reversed", work.recurrence.first_reversed)]);
    source.alias("Input", storage_type(generator.buffers[work.x.0].dtype));
    source.alias("Operand", storage_type(work.precision.operand_type()));
    source.constants([("HIDDEN", hidden), ("GATES", cell.gates()), ("STATES", cell.states())]);
    define_step(&mut source, work);
    epilogue::define(&mut source, &work.epilogue, work.domain(), DType::F32, &[]);

    let Tactic::Recurrent(config) = tactic else {
        source.append(include_str!("cuda/recurrent_plain.cu"));
        return source.finish(Grid::new(directions * sequences, hidden.next_multiple_of(32)));
    };
    source.constants([
        ("WARPS", config.warps),
        ("SEQUENCES", config.sequences),
        ("GROUPS", config.groups_per_warp(work)),
        ("RESIDENT", config.resident_chunks(work)),
    ]);
    source.append(format!("#define CLUSTER {}", config.cluster));
    source.switch("USES_MMA", config.uses_mma);
    if config.uses_mma {
        source.include_mma_sync(work.precision);
    }
    if config.cluster > 1 {
        source.append(include_str!("cuda/sm90.cu"));
    }
    source.append(include_str!("cuda/recurrent.cu"));
    source.finish(Grid { cluster: config.cluster, ..Grid::new(config.ctas(work), 32 * config.warps) })
}

/// Defines `cell_step`, which takes one unit of one sequence through a step.
fn define_step(source: &mut Source, work: &Recurrent) {
    let (cell, is_approximate) = (work.recurrence.cell, source.generator.is_approximate);
    let array = |name: &str, count: usize| (0..count).map(|index| format!("{name}[{index}]")).collect_vec();
    let apply = |op, operands: &[String]| {
        let operands = operands.iter().map(String::as_str).collect_vec();
        format!("({})", operation(op, &operands, DType::F32, DType::F32, is_approximate))
    };
    let (x, recurred) = (array("x", cell.gates()), array("recurred", cell.gates()));
    let next = cell.step(&x, &recurred, &array("states", cell.states()), &apply);
    source.append(format!(
        "INLINE void cell_step(const float* x, const float* recurred, float* states, bool is_running) {{
  const float next[] = {{{}}};
  for (int state = 0; state < STATES; state++) states[state] = is_running ? next[state] : states[state];
}}",
        next.join(", ")
    ));
}

//! Splits long scans, sorts and scatters into several launches, since the CTAs of one cannot wait for each other.

use crate::{Action, Buffer, BufferId, COLUMN, Fused, Kernel, Order, Place, Program, ROW, Rows};
use crate::{Options, Scan, Scatter, Sort, Work, register_type, split_kv};
use truexec_ir::Index;
use truexec_tensor::DType;

/// So many CTAs fill any GPU.
const MIN_CTAS: usize = 256;

/// The kernels that do the work of `kernel`. What they pass on is added to `buffers`.
pub fn split(kernel: Kernel, options: &Options, buffers: &mut Vec<Buffer>) -> Vec<Kernel> {
    let passes = match &kernel.work {
        Work::Scan(scan) => Some(scan_passes(*scan, buffers)),
        Work::Sort(sort) => Some(sort_passes(*sort, buffers)),
        Work::Scatter(scatter) => Some(scatter_passes(*scatter, buffers)),
        Work::Attention(attention) => split_kv::passes(attention, options, buffers),
        _ => None,
    };
    let Some(passes) = passes else { return vec![kernel] };
    let pass = |work: Work| {
        let (bytes, origins) = (work.bytes(buffers), kernel.origins.clone());
        match work.problem().precision() {
            Some(_) => Kernel { bytes, work, live: None, ..kernel.clone() },
            None => Kernel { bytes, work, live: None, origins, flops: 0, precision: None, fallback: None },
        }
    };
    passes.into_iter().map(pass).collect()
}

pub fn scratch(buffers: &mut Vec<Buffer>, dtype: DType, elements: usize) -> BufferId {
    buffers.push(Buffer { dtype, elements, place: Place::Arena(0) });
    BufferId(buffers.len() - 1)
}

/// A few long rows are first reduced to the totals of their parts.
fn scan_passes(scan: Scan, buffers: &mut Vec<Buffer>) -> Vec<Work> {
    /// Up to here, a CTA sums up all that lies before its part in less time than a launch takes.
    const MAX_REREAD: usize = 1 << 17;
    const MIN_PART: usize = 1 << 13;
    const MAX_PARTS: usize = 1 << 10;
    let Rows { count, length, input, .. } = scan.rows;
    if length <= MAX_REREAD || count >= MIN_CTAS {
        return vec![Work::Scan(scan)];
    }
    let part = (length / MAX_PARTS).next_power_of_two().max(MIN_PART);
    let (summed, dtype) = (length.div_ceil(part) - 1, buffers[input.0].dtype);
    let (rows, held) = (count * summed, register_type(dtype));
    let (totals, row) = (scratch(buffers, held, rows), Index::var(ROW, rows));
    let address = Index::dot(&row.unflatten(&[count, summed]), &[length, part]) + Index::var(COLUMN, part);
    let mut program = Program::default();
    let element = program.push(Action::Load(input, address), dtype);
    let total = program.push(Action::Reduce(scan.op, element), held);
    program.push(Action::Store(totals, row, total), held);
    let reduction = Fused { rows, columns: part, program };
    vec![Work::Fused(reduction), Work::Scan(Scan { part, totals: Some(totals), ..scan })]
}

/// Each pass works on what the one before it kept, until a row is a single part.
fn sort_passes(whole: Sort, buffers: &mut Vec<Buffer>) -> Vec<Work> {
    let rank_type = whole.order.rank_type(buffers[whole.rows.input.0].dtype);
    let selects = whole.kept <= Sort::max_sorted(rank_type) / 2 && whole.kept <= whole.rows.length / 4;
    let (mut passes, mut rest) = (Vec::new(), whole);
    loop {
        let part = match rest.run {
            Some(run) => run * merged_runs(rest.rows, run),
            None if selects => searched_part(&rest, rank_type),
            None => sorted_part(rest.rows, rank_type),
        };
        if part >= rest.rows.length {
            passes.push(Work::Sort(rest));
            return passes;
        }
        let mut pass = Sort { part, kept: whole.kept.min(part), ..rest };
        let length = pass.output_length();
        let [ranks, positions] =
            [rank_type, DType::U32].map(|dtype| scratch(buffers, dtype, whole.rows.count * length));
        (pass.ranks, pass.rows.output) = (Some(ranks), positions);
        passes.push(Work::Sort(pass));
        rest = Sort {
            order: Order::Ascending,
            rows: Rows { length, input: ranks, ..whole.rows },
            part: length,
            run: (!selects).then_some(pass.kept),
            positions: Some(positions),
            ..whole
        };
    }
}

/// Balances the parts against the candidates that they leave for the next pass.
fn searched_part(sort: &Sort, rank_type: DType) -> usize {
    let (Rows { count, length, .. }, max) = (sort.rows, Sort::max_searched(rank_type));
    let balanced = (length * sort.kept).isqrt().max(count * length / MIN_CTAS).max(4 * sort.kept);
    if length <= max { length } else { balanced.next_power_of_two().clamp(max / 8, max) }
}

/// Short enough to occupy the GPU, unless that takes one more merge.
fn sorted_part(Rows { count, length, .. }: Rows, rank_type: DType) -> usize {
    const MIN_PART: usize = 2048;
    let part = (count * length / MIN_CTAS).max(length.div_ceil(MAX_MERGED_RUNS));
    part.next_power_of_two().clamp(MIN_PART, Sort::max_sorted(rank_type))
}

const MAX_MERGED_RUNS: usize = 8;

/// Each key searches every other run, so merging more at once saves launches and costs work.
fn merged_runs(Rows { count, length, .. }: Rows, run: usize) -> usize {
    const MAX_LAUNCH_BOUND: usize = 1 << 20;
    let max = if count * length <= MAX_LAUNCH_BOUND { MAX_MERGED_RUNS } else { MAX_MERGED_RUNS / 2 };
    let runs = length.div_ceil(run).max(2);
    let passes = (runs - 1).ilog(max) + 1;
    (2..max).find(|merged| merged.pow(passes) >= runs).unwrap_or(max)
}

/// Many updates are first sorted by their rows, so that each row finds its own by a search.
fn scatter_passes(scatter: Scatter, buffers: &mut Vec<Buffer>) -> Vec<Work> {
    // Every CTA reads all unsorted subscripts, and a row that combines several updates reads them once more.
    let max_unsorted = if scatter.op.is_some() { 128 } else { 1024 };
    let (length, order) = (scatter.count, Order::Subscripts(scatter.rows.count));
    if length <= max_unsorted {
        return vec![Work::Scatter(scatter)];
    }
    let [ranks, output] =
        [order.rank_type(DType::I64), DType::U32].map(|dtype| scratch(buffers, dtype, length));
    let rows = Rows { count: 1, length, input: scatter.subscripts, output };
    let sort =
        Sort { order, rows, part: length, kept: length, run: None, positions: None, ranks: Some(ranks) };
    let mut passes = sort_passes(sort, buffers);
    passes.push(Work::Scatter(Scatter { subscripts: ranks, positions: Some(output), ..scatter }));
    passes
}

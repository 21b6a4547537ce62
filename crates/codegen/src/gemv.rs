//! GEMVs: `gemv_mma.cu` for 16-bit operands, and `gemv_simt.cu` for any.

use crate::body::{Body, Frame, is_direct_load};
use crate::scalar::{held_type, literal, operation, storage_type};
use crate::source::Source;
use crate::{Generator, Grid, Launch, Machine, Tactic, epilogue};
use itertools::{Itertools, iproduct};
use std::fmt;
use truexec_ir::Index;
use truexec_plan::{Action, Gemv, Problem, Side, Twin};
use truexec_tensor::DType;

/// The rows that are one MMA's.
const MAX_ROWS: usize = 8;
/// What a prologue's reductions may take besides the dynamic shared memory.
const STATIC_SHARED_BYTES: usize = 5 << 10;
/// What a CTA has in flight. Either leaves room on the SM for the next kernel to fill its own pipeline meanwhile.
const PIPELINE_BYTES: [usize; 2] = [80 << 10, 40 << 10];

/// One variant of either kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    rows: usize,
    /// The rows of weights that a CTA takes, twins included.
    columns: usize,
    warps: usize,
    /// The depth of the pipeline that feeds the MMAs. Without one, the kernel runs on CUDA cores.
    stages: Option<usize>,
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rows, columns, warps, stages } = self;
        match stages {
            Some(stages) => write!(formatter, "gemv mma {rows}x{columns}, {warps} warps, {stages} stages"),
            None => write!(formatter, "gemv simt {rows}x{columns}"),
        }
    }
}

impl Config {
    pub fn uses_mma(self) -> bool {
        self.stages.is_some()
    }

    fn threads(self) -> usize {
        32 * self.warps
    }

    fn ctas(self, gemv: &Gemv) -> usize {
        gemv.m.div_ceil(self.rows) * gemv.n.div_ceil(self.columns / gemv.sides().count())
    }

    /// How often each warp takes 64 bytes of every column.
    fn steps(self, gemv: &Gemv) -> usize {
        gemv.column_bytes().div_ceil(64 * self.warps)
    }

    fn stage_bytes(self, gemv: &Gemv) -> usize {
        let per_block = gemv.packed.map_or(0, |packed| 1 + usize::from(packed.zeros.is_some()));
        2 * self.threads() * (16 + 4 * per_block)
    }

    fn shared_bytes(self, gemv: &Gemv) -> usize {
        let (results, width) = (self.rows * self.columns, gemv.precision.operand_type().size());
        let Some(stages) = self.stages else { return self.rows * gemv.k * width + 4 * results };
        let staged = self.steps(gemv) * self.warps * 64 * 8 / gemv.weight_bits();
        stages * self.stage_bytes(gemv) + self.rows * (staged * width + 64) + 4 * self.warps * results
    }

    /// The same with as many rows as fit, in even shares.
    fn with_rows(self, machine: Machine, gemv: &Gemv) -> Option<Self> {
        let shares =
            (gemv.m.div_ceil(MAX_ROWS)..=gemv.m).map(|down| Self { rows: gemv.m.div_ceil(down), ..self });
        shares
            .into_iter()
            .find(|config| config.shared_bytes(gemv) + STATIC_SHARED_BYTES <= machine.shared_bytes)
    }
}

const PLAIN: Config = Config { rows: 1, columns: 8, warps: 8, stages: None };

/// The most promising first: those that give each SM one CTA.
pub fn tactics(machine: Machine, gemv: &Gemv) -> Vec<Tactic> {
    const CANDIDATES: usize = 10;
    let pipelined = |(columns, warps, bytes): (usize, usize, usize)| {
        let config = Config { columns, warps, ..PLAIN };
        let stages = (bytes / config.stage_bytes(gemv)).min(config.steps(gemv) * columns / 16);
        // Sixteen warps have few registers each.
        let suits = warps == 8 || columns <= 64 && gemv.column_bytes() >= 64 * warps;
        suits.then_some(Config { stages: Some(stages), ..config })
    };
    let configs = match machine.has_16_bit_mma(gemv.precision) {
        true => iproduct!([16, 32, 64, 128], [16, 8], PIPELINE_BYTES).filter_map(pipelined).collect_vec(),
        false => [8, 16, 32, 64].map(|columns| Config { columns, ..PLAIN }).into(),
    };
    let misfit = |config: &Config| {
        let ctas = config.ctas(gemv);
        100 * ctas.max(machine.sm_count) / ctas.min(machine.sm_count)
    };
    let fitted = configs.into_iter().filter_map(|config| config.with_rows(machine, gemv)).unique();
    fitted.sorted_by_cached_key(misfit).take(CANDIDATES).map(Tactic::Gemv).collect()
}

pub fn launch(generator: &Generator, gemv: &Gemv, tactic: Tactic) -> Launch {
    let config = if let Tactic::Gemv(config) = tactic { config } else { PLAIN };
    let (mut source, dtype) = (Source::new(generator), gemv.precision.operand_type());
    describe_weights(&mut source, gemv);
    source.alias("Operand", storage_type(dtype));
    source.constants([
        ("THREADS", config.threads()),
        ("ROWS", config.rows),
        ("COLUMNS", config.columns / gemv.sides().count()),
    ]);
    source.constants([("K", gemv.k), ("BITS", gemv.weight_bits())]);
    source.constants([("BLOCK", gemv.packed.map_or(gemv.k, |packed| packed.blocks.size))]);
    source.append(include_str!("cuda/block_reduce.cu"));
    epilogue::define_up_to(1, &mut source, &gemv.epilogue, gemv.domain(), DType::F32, &[]);
    define_prologue(&mut source, gemv, config.threads());
    source.append(include_str!("cuda/gemv.cu"));
    if gemv.packed.is_some() || config.uses_mma() {
        source.append(include_str!("cuda/unpack.cu"));
    }
    if let Some(stages) = config.stages {
        source.constants([("STAGES", stages)]);
        source.include_mma_sync(gemv.precision);
        source.append(include_str!("cuda/gemv_mma.cu"));
    } else {
        source.append(include_str!("cuda/gemv_simt.cu"));
    }
    let grid = Grid::new(config.ctas(gemv), config.threads());
    source.finish(Grid { shared_bytes: config.shared_bytes(gemv), ..grid })
}

/// Adds the addresses of both sides. Without a twin they are the same.
fn describe_weights(source: &mut Source, gemv: &Gemv) {
    let (element, parameters) =
        (source.generator.buffers[gemv.weights.buffer.0].dtype, &mut source.parameters);
    parameters.longs([("column_bytes", gemv.weights.row_stride * element.size())]);
    for (prefix, Side { weights, packed }) in ["", "twin_"].into_iter().zip(gemv.sides().cycle()) {
        let zeros = packed.and_then(|packed| packed.zeros);
        let buffers = [
            ("weights", Some(weights.buffer)),
            ("scales", packed.map(|packed| packed.scales)),
            ("zeros", zeros),
        ];
        for ((name, buffer), offset) in buffers.into_iter().zip([weights.offset as i64, 0, 0]) {
            if let Some(buffer) = buffer {
                parameters.add(&format!("{prefix}{name}"), parameters.pointer(buffer, offset, false));
            }
        }
    }
    let has_zeros = gemv.packed.is_some_and(|packed| packed.zeros.is_some());
    source.switch("IS_PACKED", gemv.packed.is_some());
    source.switch("HAS_ZEROS", has_zeros);
    let distance = if let Some(Twin::Partner(distance)) = gemv.twin { distance } else { 0 };
    source.constants([("SIDES", gemv.sides().count()), ("PARTNER_DISTANCE", distance)]);
}

/// A vector of a row that a thread computes.
struct Share {
    frame: Frame,
    vector: String,
    /// Whether it exists. A thread beyond the row's end computes the last vector once more.
    exists: String,
}

/// Defines `prologue`. The row is unrolled, so that what a reduction has loaded is still in registers after it.
fn define_prologue(source: &mut Source, gemv: &Gemv, threads: usize) {
    let (program, vectors) = (&gemv.prologue, gemv.k / epilogue::VEC);
    source.flag("PROLOGUE_REDUCES", program.has_reduction());
    let mut body = Body::new(source, program, false);
    let row = body.variable("row", gemv.m);
    let share = |first: usize| {
        let vector = body.name("int", format!("imin(threadIdx.x + {first}, {})", vectors - 1));
        let start = body.variable(&vector, vectors) * epilogue::VEC as i64;
        let point = |lane: usize| [Index::default(), row.clone(), start.clone() + lane as i64];
        let exists = format!("threadIdx.x < {}", vectors - first);
        Share { frame: Frame::new((0..epilogue::VEC).map(point).collect()), vector, exists }
    };
    let mut shares = (0..vectors).step_by(threads).map(share).collect_vec();
    for (register, _) in program.iter().filter(|(register, _)| is_direct_load(program, *register)) {
        shares.iter().for_each(|share| _ = body.load(&share.frame, register));
    }
    for (register, instruction) in program.iter() {
        let Action::Reduce(op, operand) = instruction.action else { continue };
        let (dtype, kind, total) =
            (instruction.dtype, held_type(instruction.dtype), format!("total{}", register.0));
        let step = |x: &str, y: &str| operation(op.step(), &[x, y], dtype, dtype, false);
        body.line(format!("{kind} {total}[] = {{{}}};", literal(op.identity(dtype), dtype)));
        for Share { frame, exists, .. } in &mut shares {
            let terms = body.evaluate(frame, operand).into_iter();
            let own = terms.tree_reduce(|x, y| body.name(kind, step(&x, &y))).unwrap_or_default();
            body.line(format!("if ({exists}) {total}[0] = {};", step(&format!("{total}[0]"), &own)));
        }
        let combine = format!("[]({kind} x, {kind} y) -> {kind} {{ return {}; }}", step("x", "y"));
        body.line(format!("all_reduce<THREADS, 1>({total}, {combine});"));
        shares.iter_mut().for_each(|share| share.frame.set(register, [format!("{total}[0]")]));
    }
    for Share { frame, vector, exists } in &mut shares {
        let values = body.evaluate(frame, program.result()).join(", ");
        body.line(format!("if ({exists}) stage({vector}, {{{values}}});"));
    }
    body.finish("template <class Stage> INLINE void prologue(const Params& p, int row, Stage stage)");
}

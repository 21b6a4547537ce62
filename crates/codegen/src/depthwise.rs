//! The depthwise convolution of `depthwise.cu`, which is the same on every GPU.

use crate::epilogue::{self, VEC};
use crate::gemm::describe_window;
use crate::scalar::storage_type;
use crate::source::Source;
use crate::{Field, Generator, Grid, Launch, Machine, Tactic};
use itertools::{Itertools, iproduct};
use std::fmt;
use truexec_plan::{Depthwise, Problem};

const THREADS: usize = 128;
/// The input pixels that a thread holds at once.
const MAX_SPAN: usize = 20;
/// A longer line of the filter is taken in parts of eight.
const MAX_UNROLLED_TAPS: usize = 9;

/// One variant of the kernel. `depthwise.cu` explains the terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pixels: usize,
    taps: usize,
    channel_threads: usize,
}

const PLAIN: Config = Config { pixels: 1, taps: 1, channel_threads: 4 };

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "depthwise {} pixels/thread, {} channels/CTA",
            self.pixels,
            VEC * self.channel_threads
        )
    }
}

impl Config {
    fn span(self, work: &Depthwise) -> usize {
        let axis = work.window.axes[2];
        (self.pixels - 1) * axis.stride + (self.taps - 1) * axis.dilation + 1
    }

    fn strips_x(self, work: &Depthwise) -> usize {
        work.window.output[2].div_ceil(self.pixels)
    }

    fn strips(self, work: &Depthwise) -> usize {
        work.images * work.window.output[0] * work.window.output[1] * self.strips_x(work)
    }

    fn channel_blocks(self, work: &Depthwise) -> usize {
        work.channels.div_ceil(VEC * self.channel_threads)
    }

    fn ctas(self, work: &Depthwise) -> usize {
        self.channel_blocks(work) * self.strips(work).div_ceil(THREADS / self.channel_threads)
    }

    /// The instructions of the busiest SM. A few CTAs take as long as one.
    fn cost(self, machine: Machine, work: &Depthwise) -> usize {
        let load_cost = if self.channel_threads < 8 { 20 } else { 16 };
        let line = VEC * self.pixels * self.taps + load_cost * self.span(work) + 4 * self.taps;
        self.ctas(work).div_ceil(machine.sm_count).max(4) * line
    }
}

/// The most promising first.
pub fn tactics(machine: Machine, work: &Depthwise) -> Vec<Tactic> {
    const CANDIDATES: usize = 8;
    let taps = Some(work.window.taps[2]).filter(|&taps| taps <= MAX_UNROLLED_TAPS).unwrap_or(8);
    let configs = iproduct!([1, 2, 4, 7, 8], [2, 4, 8, 16]);
    let configs = configs.map(|(pixels, channel_threads)| Config { pixels, taps, channel_threads });
    let configs = configs
        .filter(|config| config.span(work) <= MAX_SPAN)
        .sorted_by_key(|config| config.cost(machine, work));
    // Short strips leave more threads in flight, which the cost does not show, so each length gets its turn.
    let by_length = configs.enumerate().into_group_map_by(|(_, config)| config.pixels);
    let best = by_length
        .into_values()
        .flat_map(|configs| configs.into_iter().take(2))
        .sorted_by_key(|(rank, _)| *rank);
    best.take(CANDIDATES).map(|(_, config)| Tactic::Depthwise(config)).collect()
}

pub fn launch(generator: &Generator, work: &Depthwise, tactic: Tactic) -> Launch {
    let config = if let Tactic::Depthwise(config) = tactic { config } else { PLAIN };
    let (mut source, axis) = (Source::new(generator), work.window.axes[2]);
    let accumulator = generator.buffers[work.filter.buffer.0].dtype;
    let parameters = &mut source.parameters;
    for (name, matrix) in [("image", work.image), ("filter", work.filter)] {
        parameters.add(name, parameters.pointer(matrix.buffer, matrix.offset as i64, false));
        parameters.ints([(&format!("{name}_stride"), matrix.row_stride)]);
    }
    parameters.add("backwards", Field::Backwards);
    parameters.ints([
        ("ctas", config.ctas(work)),
        ("channel_blocks", config.channel_blocks(work)),
        ("strips", config.strips(work)),
        ("strips_x", config.strips_x(work)),
    ]);
    describe_window(&mut source, &work.window);
    source.alias("Operand", storage_type(work.image_type));
    source.alias("Weight", storage_type(accumulator));
    source.constants([
        ("THREADS", THREADS),
        ("CHANNEL_THREADS", config.channel_threads),
        ("PIXELS", config.pixels),
        ("TAPS", config.taps),
        ("STRIDE_X", if config.pixels > 1 { axis.stride } else { 1 }),
        ("DILATION_X", if config.taps > 1 { axis.dilation } else { 1 }),
    ]);
    source.flag("HAS_RAGGED_TAPS", !work.window.taps[2].is_multiple_of(config.taps));
    epilogue::define(&mut source, &work.epilogue, work.domain(), accumulator, &[]);
    source.append(include_str!("cuda/depthwise.cu"));
    source.finish(Grid::new(config.ctas(work), THREADS))
}

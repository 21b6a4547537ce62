//! The depthwise convolution of `depthwise.cu`, which is the same on every GPU.

use crate::epilogue;
use crate::gemm::describe_window;
use crate::scalar::storage_type;
use crate::source::Source;
use crate::{Field, Generator, Grid, Launch, Machine, Tactic};
use itertools::{Itertools, iproduct};
use std::fmt;
use truexec_plan::{Depthwise, Problem};

const THREADS: usize = 128;
/// A longer line of the filter is taken in parts.
const MAX_UNROLLED_TAPS: usize = 16;
/// Bounds the compiler's time, and what the instruction cache must hold.
const MAX_UNROLLED_FMAS: usize = 3200;
const MAX_REGISTERS: usize = 232;

/// A height and a width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Extent {
    y: usize,
    x: usize,
}

/// One variant of the kernel. `depthwise.cu` explains the terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    tile: Extent,
    taps: Extent,
    channels: usize,
    channel_threads: usize,
}

const ONE: Extent = Extent { y: 1, x: 1 };
const PLAIN: Config = Config { tile: ONE, taps: ONE, channels: 8, channel_threads: 4 };

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tile, channels, channel_threads, .. } = self;
        write!(
            formatter,
            "depthwise {}x{}xv{channels}, {} channels/CTA",
            tile.y,
            tile.x,
            channels * channel_threads
        )
    }
}

impl Config {
    /// The input pixels of a tile.
    fn span(self, work: &Depthwise) -> Extent {
        let [_, y, x] = work.window.axes;
        Extent {
            y: (self.tile.y - 1) * y.stride + (self.taps.y - 1) * y.dilation + 1,
            x: (self.tile.x - 1) * x.stride + (self.taps.x - 1) * x.dilation + 1,
        }
    }

    fn tiles_per_plane(self, work: &Depthwise) -> Extent {
        Extent {
            y: work.window.output[1].div_ceil(self.tile.y),
            x: work.window.output[2].div_ceil(self.tile.x),
        }
    }

    fn tiles(self, work: &Depthwise) -> usize {
        let Extent { y, x } = self.tiles_per_plane(work);
        work.images * work.window.output[0] * y * x
    }

    fn channel_blocks(self, work: &Depthwise) -> usize {
        work.channels.div_ceil(self.channels * self.channel_threads)
    }

    fn ctas(self, work: &Depthwise) -> usize {
        self.channel_blocks(work) * self.tiles(work).div_ceil(THREADS / self.channel_threads)
    }

    fn accumulators(self) -> usize {
        self.tile.y * self.tile.x * self.channels
    }

    fn fmas(self) -> usize {
        self.accumulators() * self.taps.y * self.taps.x
    }

    /// The accumulators, the weights that a line needs, and that line and the next.
    fn registers(self, work: &Depthwise) -> usize {
        let weights = if self.tile.y > 1 { self.tile.y.min(self.taps.y) * self.taps.x } else { 2 };
        let pixels = self.span(work).x.min(self.tile.x * self.taps.x);
        self.accumulators() + self.channels * (weights + 3 * pixels / 2) + 28
    }

    /// The instructions of the busiest SM. A few CTAs take as long as one, and wait for their loads.
    fn cost(self, machine: Machine, work: &Depthwise) -> usize {
        let (Extent { y, x }, [_, taps_y, taps_x]) = (self.span(work), work.window.taps);
        let loads = (y * x).min(self.fmas() / self.channels) + self.taps.y * self.taps.x;
        let rounds = taps_y.div_ceil(self.taps.y) * taps_x.div_ceil(self.taps.x);
        let bytes = self.channels * self.channel_threads * work.image_type.size();
        let load_cost = 4 + self.channels * if bytes < 64 { 3 } else { 2 };
        let epilogue = self.tile.y * self.tile.x * (8 + 4 * self.channels);
        let per_thread = rounds * (self.fmas() + load_cost * loads + 20) + epilogue + 100;
        self.ctas(work).div_ceil(machine.sm_count).max(3) * per_thread
    }
}

/// The most promising first.
pub fn tactics(machine: Machine, work: &Depthwise) -> Vec<Tactic> {
    const CANDIDATES: usize = 8;
    let [_, taps_y, taps_x] = work.window.taps;
    let unrolled_x = taps_x.div_ceil(taps_x.div_ceil(MAX_UNROLLED_TAPS));
    // The pixels of a tile share nothing across a wide dilation.
    let is_dense = |axis: usize| work.window.axes[axis].dilation <= 2;
    let taps = Extent {
        y: if unrolled_x == taps_x && taps_y <= 9 && is_dense(1) { taps_y } else { 1 },
        x: if is_dense(2) { unrolled_x } else { 1 },
    };
    let taps = Extent { y: if taps.x == taps_x { taps.y } else { 1 }, ..taps };
    let configs = iproduct!([1, 2, 4, 7], [1, 2, 4, 7, 8, 16], [2, 4, 8], [16, 32, 64, 128]);
    let configs = configs.map(|(y, x, channels, per_cta)| Config {
        tile: Extent { y, x },
        taps,
        channels,
        channel_threads: per_cta / channels,
    });
    let fits =
        |config: &Config| config.registers(work) <= MAX_REGISTERS && config.fmas() <= MAX_UNROLLED_FMAS;
    let ranked = configs.filter(fits).sorted_by_cached_key(|config| config.cost(machine, work));
    // Small tiles leave more threads in flight, which the cost does not show, so each size gets its turn.
    let best = ranked.unique_by(|config| (config.channels, config.accumulators().next_power_of_two()));
    best.take(CANDIDATES).map(Tactic::Depthwise).collect()
}

pub fn launch(generator: &Generator, work: &Depthwise, tactic: Tactic) -> Launch {
    let config = if let Tactic::Depthwise(config) = tactic { config } else { PLAIN };
    let (mut source, [_, y, x]) = (Source::new(generator), work.window.axes);
    let (accumulator, tiles) = (generator.buffers[work.filter.buffer.0].dtype, config.tiles_per_plane(work));
    let parameters = &mut source.parameters;
    for (name, matrix) in [("image", work.image), ("filter", work.filter)] {
        parameters.add(name, parameters.pointer(matrix.buffer, matrix.offset as i64, false));
    }
    parameters.add("backwards", Field::Backwards);
    parameters.ints([("ctas", config.ctas(work)), ("tiles", config.tiles(work))]);
    parameters.divisors([
        ("channel_blocks", config.channel_blocks(work)),
        ("tiles_y", tiles.y),
        ("tiles_x", tiles.x),
    ]);
    describe_window(&mut source, &work.window);
    source.alias("Operand", storage_type(work.image_type));
    source.alias("Weight", storage_type(accumulator));
    let used = |count: usize, step: usize| if count > 1 { step } else { 1 };
    source.constants([
        ("THREADS", THREADS),
        ("CTAS_PER_SM", (512 / (config.registers(work) + 48)).clamp(1, 8)),
        ("CHANNELS", config.channels),
        ("CHANNEL_THREADS", config.channel_threads),
        ("TILE_Y", config.tile.y),
        ("TILE_X", config.tile.x),
        ("TAPS_Y", config.taps.y),
        ("TAPS_X", config.taps.x),
        ("STRIDE_Y", used(config.tile.y, y.stride)),
        ("STRIDE_X", used(config.tile.x, x.stride)),
        ("DILATION_Y", used(config.taps.y, y.dilation)),
        ("DILATION_X", used(config.taps.x, x.dilation)),
    ]);
    source.append(format!(
        "constexpr i64 IMAGE_PITCH = {}, FILTER_PITCH = {};",
        work.image.row_stride, work.filter.row_stride
    ));
    source.flag("HAS_RAGGED_TAPS", !work.window.taps[2].is_multiple_of(config.taps.x));
    epilogue::define_up_to(config.channels, &mut source, &work.epilogue, work.domain(), accumulator, &[]);
    source.append(include_str!("cuda/depthwise.cu"));
    source.finish(Grid::new(config.ctas(work), THREADS))
}

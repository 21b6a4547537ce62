//! The first convolution of `stem.cu`: which patches suit an image, and how one is launched.

use crate::gemm::{accumulator_type, include_im2col};
use crate::scalar::storage_type;
use crate::source::Source;
use crate::{Generator, Grid, Launch, Machine, Tactic, epilogue};
use itertools::{Itertools, iproduct};
use std::fmt;
use truexec_plan::{Precision, Problem, Stem};

const PLAIN_THREADS: usize = 128;
/// The bytes of K in one MMA.
const STEP_BYTES: usize = 32;

/// One variant of the kernel. A CTA computes a patch of one output plane at a time, with all of its channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    height: usize,
    width: usize,
    warps: usize,
}

impl fmt::Display for Config {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "direct mma, patch {}x{}, {} warps", self.height, self.width, self.warps)
    }
}

/// How a stem's operands lie in shared memory.
struct Staging {
    precision: Precision,
    /// The channels of a pixel, padded to a power of two of words.
    channels: usize,
    /// The MMAs along K.
    steps: usize,
    /// The columns that a warp accumulates at a time.
    tile_n: usize,
}

impl Staging {
    fn of(machine: Machine, stem: &Stem) -> Self {
        // Widening FP8 once is cheaper than what `mma.sync` would do at each step.
        let is_widened = stem.precision == Precision::Fp8 && !machine.has_fp8_mma_sync();
        let precision = if is_widened { Precision::Fp16 } else { stem.precision };
        let size = precision.operand_type().size();
        let channels = stem.channels.next_power_of_two().max(4 / size);
        let steps = (stem.window.taps.iter().product::<usize>() * channels * size).div_ceil(STEP_BYTES);
        let is_wide = stem.n.next_multiple_of(64) == stem.n.next_multiple_of(32);
        Self { precision, channels, steps, tile_n: if is_wide { 64 } else { 32 } }
    }

    fn pixel_bytes(&self) -> usize {
        self.channels * self.precision.operand_type().size()
    }

    /// An odd multiple of 16 puts neighbouring columns into different banks.
    fn column_bytes(&self) -> usize {
        self.steps * STEP_BYTES + 16
    }
}

impl Config {
    fn threads(self) -> usize {
        32 * self.warps
    }

    fn mmas_m(self) -> usize {
        self.height * self.width / self.warps / 16
    }

    /// The input pixels of a patch, in depth, height and width.
    fn halo(self, stem: &Stem) -> [usize; 3] {
        let patch = [1, self.height, self.width];
        std::array::from_fn(|axis| (patch[axis] - 1) * stem.window.axes[axis].stride + stem.window.taps[axis])
    }

    fn halo_pixels(self, stem: &Stem) -> usize {
        self.halo(stem).iter().product()
    }

    fn patches_y(self, stem: &Stem) -> usize {
        stem.window.output[1].div_ceil(self.height)
    }

    fn patches_x(self, stem: &Stem) -> usize {
        stem.window.output[2].div_ceil(self.width)
    }

    fn patches(self, stem: &Stem) -> usize {
        stem.images * stem.window.output[0] * self.patches_y(stem) * self.patches_x(stem)
    }

    fn shared_bytes(self, stem: &Stem, staging: &Staging) -> usize {
        stem.n.next_multiple_of(staging.tile_n) * staging.column_bytes()
            + self.halo_pixels(stem) * staging.pixel_bytes()
    }

    /// The accumulators, the next patch's pixels, the offsets of the taps, and the rest.
    fn registers(self, stem: &Stem, staging: &Staging) -> usize {
        let prefetched = self.halo_pixels(stem).div_ceil(self.threads()) * (stem.channels + 1);
        self.mmas_m() * staging.tile_n / 2 + prefetched + 2 * staging.steps + 32
    }

    /// The instructions that the busiest SM issues.
    fn cost(self, machine: Machine, stem: &Stem, staging: &Staging) -> usize {
        let per_output = stem.n.next_multiple_of(32) * (staging.steps + 16) / 4;
        let per_patch = self.height * self.width * per_output + 40 * self.halo_pixels(stem);
        let spills = self.registers(stem, staging) / 200;
        self.patches(stem).div_ceil(machine.sm_count) * per_patch * (1 + spills)
    }
}

/// The most promising first.
pub fn tactics(machine: Machine, stem: &Stem) -> Vec<Tactic> {
    let staging = &Staging::of(machine, stem);
    let configs = iproduct!([8, 4], [32, 16, 64], [8, 16, 32, 64, 128, 256]);
    let configs = configs.map(|(warps, rows, width)| Config { height: warps * rows / width, width, warps });
    let fits = |config: &Config| {
        config.height > 0
            && config.mmas_m() * staging.tile_n <= 128
            && config.shared_bytes(stem, staging) <= machine.shared_bytes
            && machine.has_mma(staging.precision)
    };
    let ranked = configs.filter(fits).sorted_by_cached_key(|config| config.cost(machine, stem, staging));
    // Of each size, the best squat patch and the best flat one, whose loads coalesce better.
    ranked.unique_by(|config| (config.warps, config.mmas_m(), config.width > 16)).map(Tactic::Stem).collect()
}

pub fn launch(generator: &Generator, stem: &Stem, tactic: Tactic) -> Launch {
    let mut source = Source::new(generator);
    let weights = source.parameters.pointer(stem.weights.buffer, stem.weights.offset as i64, false);
    source.parameters.add("weights", weights);
    source.alias("Element", storage_type(stem.precision.operand_type()));
    let [taps_z, taps_y, taps_x] = stem.window.taps;
    source.constants([
        ("CHANNELS", stem.channels),
        ("TAPS", taps_z * taps_y * taps_x),
        ("WEIGHT_PITCH", stem.weights.row_stride),
    ]);
    include_im2col(&mut source, &stem.window);
    epilogue::define_function(&mut source, "pixel", &stem.pixel, stem.pixel_domain(), stem.channels);
    epilogue::define(&mut source, &stem.epilogue, stem.domain(), accumulator_type(stem.precision), &[]);
    let Tactic::Stem(config) = tactic else {
        source.constants([("THREADS", PLAIN_THREADS)]);
        source.define_tf32_rounding(stem.precision);
        source.append(include_str!("cuda/stem_plain.cu"));
        let threads = stem.domain().rows * stem.n.div_ceil(epilogue::VEC);
        return source.finish(Grid::new(threads.div_ceil(PLAIN_THREADS), PLAIN_THREADS));
    };

    let staging = &Staging::of(generator.machine, stem);
    let ([halo_z, halo_y, halo_x], [_, y, x]) = (config.halo(stem), stem.window.axes);
    source.parameters.ints([("patches", config.patches(stem))]);
    source
        .parameters
        .divisors([("patches_y", config.patches_y(stem)), ("patches_x", config.patches_x(stem))]);
    source.constants([("PATCH_Y", config.height), ("PATCH_X", config.width), ("MMAS_M", config.mmas_m())]);
    source.constants([("HALO_Z", halo_z), ("HALO_Y", halo_y), ("HALO_X", halo_x)]);
    source.constants([
        ("TAPS_Y", taps_y),
        ("TAPS_X", taps_x),
        ("STRIDE_Y", y.stride),
        ("STRIDE_X", x.stride),
    ]);
    source.constants([
        ("PADDED_CHANNELS", staging.channels),
        ("STEPS", staging.steps),
        ("TILE_N", staging.tile_n),
        ("PADDED_N", stem.n.next_multiple_of(staging.tile_n)),
        ("COLUMN_WORDS", staging.column_bytes() / 4),
        ("THREADS", config.threads()),
        ("CTAS_PER_SM", ((1 << 16) / (config.threads() * config.registers(stem, staging))).clamp(1, 4)),
    ]);
    source.alias("Operand", storage_type(staging.precision.operand_type()));
    source.include_mma_sync(staging.precision);
    source.append(include_str!("cuda/stem.cu"));
    let grid = Grid::new(config.patches(stem), config.threads());
    source.finish(Grid { shared_bytes: config.shared_bytes(stem, staging), is_persistent: true, ..grid })
}

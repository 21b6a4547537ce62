//! The patches of the direct convolution in `conv_wgmma_mainloop.cu`.

use truexec_plan::{Gemm, Window};

/// TMA's limit on each side of a box.
const MAX_BOX: usize = 256;

/// The output pixels of one tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Patch {
    pub width: usize,
    pub height: usize,
}

impl Patch {
    /// The shape of `pixels` that loads the least, if `gemm` is a convolution whose taps can share a halo.
    pub fn best(gemm: &Gemm, pixels: usize) -> Option<Self> {
        let window = gemm.window.filter(|window| window.axes[1..].iter().all(|axis| axis.stride == 1))?;
        let shapes: Vec<_> = match window.output[1] {
            1 => vec![Self { width: pixels, height: 1 }],
            _ => (8..=pixels / 8)
                .filter(|width| width.is_power_of_two())
                .map(|width| Self { width, height: pixels / width })
                .collect(),
        };
        let loaded = |patch: &Self| patch.with_halo(&window).pixels();
        // A dilated filter's halo may be more than its taps would load by themselves.
        let is_worthwhile = |patch: &Self| {
            let halo = patch.with_halo(&window);
            halo.width.max(halo.height) <= MAX_BOX
                && 3 * halo.pixels() <= 2 * pixels * taps_per_plane(&window)
        };
        shapes.into_iter().filter(is_worthwhile).min_by_key(|patch| (patch.count(gemm), loaded(patch)))
    }

    pub fn pixels(self) -> usize {
        self.width * self.height
    }

    /// The input pixels that it reads.
    pub fn with_halo(self, window: &Window) -> Self {
        let reach = |axis: usize| (window.taps[axis] - 1) * window.axes[axis].dilation;
        Self { width: self.width + reach(2), height: self.height + reach(1) }
    }

    pub fn across(self, window: &Window) -> usize {
        window.output[2].div_ceil(self.width)
    }

    pub fn down(self, window: &Window) -> usize {
        window.output[1].div_ceil(self.height)
    }

    /// How many cover the output.
    pub fn count(self, gemm: &Gemm) -> usize {
        let count = |window: &Window| {
            gemm.m / (window.output[1] * window.output[2]) * self.across(window) * self.down(window)
        };
        gemm.window.as_ref().map_or(0, count)
    }
}

pub fn taps_per_plane(window: &Window) -> usize {
    window.taps[1] * window.taps[2]
}

//! A fixed loop that shows how fast the CPU is at the moment.
//!
//! On a shared host, a neighbour on the same core, or cores that share no cache, slow every sample alike for
//! seconds. Such a run looks steady, and only work that never changes tells it from a slower model.

use std::hint::black_box;
use std::time::Instant;

use rayon::prelude::*;
use truexec_stats::median;

use crate::phase::elapsed_ms;

/// Each thread's share of the numbers, and how often it goes over them.
const LENGTH: usize = 8192;
const PASSES: usize = 16;
const PROBE_MS: f64 = 15.0;

/// The median time of a step in which each thread computes on what another has written, as between two kernels.
pub fn cpu_probe_ms() -> f64 {
    let mut x = vec![1.0_f32; LENGTH * rayon::current_num_threads()];
    let (mut y, mut times, start) = (x.clone(), Vec::new(), Instant::now());
    rayon::scope(|_| {
        while times.is_empty() || elapsed_ms(start) < PROBE_MS {
            let step = Instant::now();
            y.par_chunks_mut(LENGTH).zip(x.par_chunks(LENGTH).rev()).for_each(|(y, x)| blend(y, x));
            times.push(elapsed_ms(step));
            std::mem::swap(&mut x, &mut y);
        }
    });
    median(times).expect("a step was timed")
}

fn blend(y: &mut [f32], x: &[f32]) {
    for _ in 0..PASSES {
        for (y, x) in black_box(&mut *y).iter_mut().zip(x) {
            *y = 0.5 * (*y + x);
        }
    }
}

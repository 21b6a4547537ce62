//! Where one bucket ends and the next begins.
//!
//! A bucket skips what is not live, so it need not be tight. But it is tuned when full, and a tile that suits 16,384
//! rows is poor for 20. So the steps are finest where a GPU goes from one wave of tiles to several.

use std::iter::successors;

/// Packed tokens.
const TOKENS: [usize; 13] = [64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 16384, 65536];
/// Where nothing is tuned. A short request would else spend most of its time on the masks of the max shapes.
const FEW_TOKENS: [usize; 2] = [64, 512];
const BATCHES: [usize; 7] = [1, 2, 4, 8, 32, 128, 1024];
/// Beside a ladder of lengths, which multiplies them.
const FEW_BATCHES: [usize; 3] = [1, 8, 128];
/// Below this, a sequence takes hardly less time.
const MIN_LENGTH: usize = 32;
const MAX_LENGTHS: usize = 6;

/// Each of these ends with `max`. A device that `is_tuned` has the whole ladder; any other has little of it.
pub fn tokens(min: usize, max: usize, is_tuned: bool) -> Vec<usize> {
    within(if is_tuned { &TOKENS } else { &FEW_TOKENS }, min, max)
}

pub fn batches(min: usize, max: usize, is_tuned: bool, has_lengths: bool) -> Vec<usize> {
    match (is_tuned, has_lengths) {
        (false, _) => vec![max],
        (true, false) => within(&BATCHES, min, max),
        (true, true) => within(&FEW_BATCHES, min, max),
    }
}

/// Lengths that are not packed are computed up to their bound, so every device has these. They halve from `max` down.
pub fn lengths(min: usize, max: usize) -> Vec<usize> {
    let halves = successors(Some(max.div_ceil(2)), |length| Some(length.div_ceil(2)));
    let shorter = halves.take(MAX_LENGTHS - 1).take_while(|&length| length >= min.max(MIN_LENGTH));
    let mut lengths: Vec<_> = std::iter::once(max).chain(shorter).collect();
    lengths.reverse();
    lengths
}

/// A step just below the top would only repeat it.
fn within(steps: &[usize], min: usize, max: usize) -> Vec<usize> {
    steps.iter().copied().filter(|&step| step >= min && step + step / 8 < max).chain([max]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ladders_end_at_the_max() {
        assert_eq!(tokens(100, 400, true), [128, 192, 256, 400]);
        assert_eq!(tokens(1, 16384, false), [64, 512, 16384]);
        assert_eq!(batches(2, 20, true, false), [2, 4, 8, 20]);
        assert_eq!(batches(1, 20, true, true), [1, 8, 20]);
        assert_eq!(lengths(1, 300), [38, 75, 150, 300]);
        assert_eq!(lengths(1, 9), [9]);
    }
}

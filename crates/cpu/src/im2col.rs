//! Which pixels of its input a convolution reads.

use std::ops::Range;
use truexec_plan::Window;

/// For each of `rows` and each of its taps, the `address` of the pixel there, or `None` in the padding.
pub fn addresses(
    window: Option<&Window>,
    rows: Range<usize>,
    address: impl Fn(usize) -> usize + Copy,
) -> Vec<Option<usize>> {
    let Some(window @ Window { input, taps, axes, .. }) = window else {
        return rows.map(|row| Some(address(row))).collect();
    };
    let mut addresses = Vec::with_capacity(rows.len() * taps.iter().product::<usize>());
    for row in rows {
        let (image, position) = output_pixel(window, row);
        let descend = |outer: Option<usize>, axis: usize, tap: usize| {
            let padded = position[axis] * axes[axis].stride + tap * axes[axis].dilation;
            let inside = padded.checked_sub(axes[axis].padding[0]).filter(|&inside| inside < input[axis]);
            Some(outer? * input[axis] + inside?)
        };
        for plane in (0..taps[0]).map(|tap| descend(Some(image), 0, tap)) {
            for line in (0..taps[1]).map(|tap| descend(plane, 1, tap)) {
                addresses.extend((0..taps[2]).map(|tap| descend(line, 2, tap).map(address)));
            }
        }
    }
    addresses
}

/// The image that `row` belongs to, and its place in it.
fn output_pixel(window: &Window, row: usize) -> (usize, [usize; 3]) {
    let [depth, height, width] = window.output;
    (row / width / height / depth, [row / width / height % depth, row / width % height, row % width])
}

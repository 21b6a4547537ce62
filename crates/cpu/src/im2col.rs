//! Which pixels of its input a convolution reads.

use std::ops::Range;
use truexec_plan::Window;

/// Shows `visit` each of `rows` and each of its taps in turn: the pixel there, or `None` in the padding.
#[inline(always)]
pub fn for_each_pixel(window: Option<&Window>, rows: Range<usize>, mut visit: impl FnMut(Option<usize>)) {
    let Some(window @ Window { input, taps, axes, .. }) = window else {
        return rows.map(Some).for_each(visit);
    };
    let (mut image, mut position) = output_pixel(window, rows.start);
    for row in rows {
        // Divisions would take most of the time.
        if position[2] == window.output[2] {
            (image, position) = output_pixel(window, row);
        }
        let descend = |outer: Option<usize>, axis: usize, tap: usize| {
            let padded = position[axis] * axes[axis].stride + tap * axes[axis].dilation;
            let inside = padded.checked_sub(axes[axis].padding[0]).filter(|&inside| inside < input[axis]);
            Some(outer? * input[axis] + inside?)
        };
        for plane in (0..taps[0]).map(|tap| descend(Some(image), 0, tap)) {
            for line in (0..taps[1]).map(|tap| descend(plane, 1, tap)) {
                (0..taps[2]).for_each(|tap| visit(descend(line, 2, tap)));
            }
        }
        position[2] += 1;
    }
}

/// The image that `row` belongs to, and its place in it.
fn output_pixel(window: &Window, row: usize) -> (usize, [usize; 3]) {
    let [depth, height, width] = window.output;
    (row / width / height / depth, [row / width / height % depth, row / width % height, row % width])
}

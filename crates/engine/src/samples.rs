//! A sample of the shapes in an engine's range, for which a GPU compiles its generic kernels.

use crate::Shapes;
use crate::range::Range;
use itertools::{Itertools, iproduct};
use std::collections::HashMap;
use truexec_onnx::{Dim, ValueInfo};

/// Which kernel a size gets depends on its factors of two, and many models take only multiples of one of these.
const ALIGNMENTS: [usize; 8] = [64, 32, 32, 16, 8, 2, 1, 1];
const DRAWS: usize = 4;

/// Tells which axes have one size.
#[derive(PartialEq, Eq, Hash)]
enum Size<'a> {
    Named(&'a str),
    Batch,
    Own { input: &'a str, axis: usize },
}

/// The ends, and seeded draws between them. The model may refuse some.
pub fn of_range(inputs: &[ValueInfo], range: &Range) -> Vec<Shapes> {
    let mut random = fastrand::Rng::with_seed(0);
    let draw = |(round, alignment): (usize, usize)| {
        let (mut shapes, mut sizes) = (range.min.clone(), HashMap::new());
        for input in inputs {
            let ends = shapes
                .0
                .get_mut(&input.name)
                .into_iter()
                .flatten()
                .zip(range.max.0.get(&input.name).into_iter().flatten());
            for (axis, (min, &max)) in ends.enumerate() {
                let size = match input.shape.as_ref().map(|dims| &dims[axis]) {
                    Some(Dim::Named(name)) => Size::Named(name),
                    _ if axis == 0 => Size::Batch,
                    _ => Size::Own { input: &input.name, axis },
                };
                let drawn =
                    *sizes.entry(size).or_insert_with(|| match axis == input.batch_axis().unwrap_or(0) {
                        // A batch of one drops out of every address.
                        true if round % 2 == 0 => *min,
                        true => random.usize(*min..=max),
                        false => random.usize(*min..=max).next_multiple_of(alignment),
                    });
                *min = drawn.clamp(*min, max);
            }
        }
        shapes
    };
    let drawn = iproduct!(0..DRAWS, ALIGNMENTS).map(draw).collect_vec();
    [range.min.clone(), range.max.clone()].into_iter().chain(drawn).unique().collect()
}

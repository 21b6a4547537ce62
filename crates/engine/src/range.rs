//! The shapes that an engine accepts.

use crate::shapes::complete;
use crate::{BuildOptions, Shapes};
use anyhow::{Context, Result, ensure};
use truexec_onnx::ValueInfo;
use truexec_tensor::Dims;

/// The least and the greatest size on each axis of each input.
#[derive(Clone, Debug)]
pub struct Range {
    pub min: Shapes,
    pub max: Shapes,
}

impl Range {
    /// The range that `options` ask for around the `usual` shapes.
    pub fn new(inputs: &[ValueInfo], options: &BuildOptions, usual: &Shapes) -> Result<Self> {
        let max = complete(inputs, &options.max_shapes, usual).context("in the greatest shapes")?;
        let mut min = complete(inputs, &options.min_shapes, usual).context("in the least shapes")?;
        for input in
            inputs.iter().filter(|_| options.min_shapes.0.is_empty() && !options.max_shapes.0.is_empty())
        {
            let sizes = min.0.get_mut(&input.name).into_iter().flatten().zip(input.shape.iter().flatten());
            sizes.filter(|(_, dim)| dim.size().is_none()).for_each(|(size, _)| *size = (*size).min(1));
        }
        let range = Self { min, max };
        range.check(usual).context("--shapes must lie between --min-shapes and --max-shapes")?;
        Ok(range)
    }

    pub fn is_one_point(&self) -> bool {
        self.min == self.max
    }

    /// Fails unless `shapes`, which are those of all inputs, lie in the range.
    pub fn check(&self, shapes: &Shapes) -> Result<()> {
        for (name, shape) in &shapes.0 {
            let (min, max) =
                self.min.0.get(name).zip(self.max.0.get(name)).context("an input has no range")?;
            let is_inside = [min, max].iter().all(|end| end.len() == shape.len())
                && (0..shape.len()).all(|axis| (min[axis]..=max[axis]).contains(&shape[axis]));
            let accepted = if min == max {
                format!("only {}", Dims(min))
            } else {
                format!("{} to {}", Dims(min), Dims(max))
            };
            ensure!(
                is_inside,
                "the input `{name}` is {}, and the engine takes {accepted}; build it with --min-shapes and --max-shapes that hold this shape",
                Dims(shape)
            );
        }
        Ok(())
    }
}

//! The shapes that an engine accepts.

use crate::shapes::complete;
use crate::{BuildOptions, Shapes};
use anyhow::{Context, Result, bail};
use truexec_error::{ErrorKind, Opt};
use truexec_onnx::ValueInfo;
use truexec_tensor::Dims;

/// The max of a size that has no bound.
pub const ANY_SIZE: usize = i32::MAX as usize;

/// The min and the max size on each axis of each input.
#[derive(Clone, Debug, Default)]
pub struct Range {
    pub min: Shapes,
    pub max: Shapes,
}

impl Range {
    /// The range that `options` ask for around the `opt` shapes.
    pub fn new(inputs: &[ValueInfo], options: &BuildOptions, opt: &Shapes) -> Result<Self> {
        let max = complete(inputs, &options.max_shapes, opt).context("in the max shapes")?;
        let mut min = complete(inputs, &options.min_shapes, opt).context("in the min shapes")?;
        for input in
            inputs.iter().filter(|_| options.min_shapes.0.is_empty() && !options.max_shapes.0.is_empty())
        {
            let sizes = min.0.get_mut(&input.name).into_iter().flatten().zip(input.shape.iter().flatten());
            sizes.filter(|(_, dim)| dim.size().is_none()).for_each(|(size, _)| *size = (*size).min(1));
        }
        let range = Self { min, max };
        if let Some(outside) = range.first_outside(opt)? {
            let outside = ErrorKind::BadOption
                .error(format!("the shapes to build for are outside the range: {outside}"));
            bail!(outside.remedy("they must lie between {} and {}", [Opt::MinShapes, Opt::MaxShapes]));
        }
        Ok(range)
    }

    pub fn is_one_point(&self) -> bool {
        self.min == self.max
    }

    /// Whether no plan and no memory could hold its max shapes.
    pub fn is_unbounded(&self) -> bool {
        self.max.0.values().flatten().any(|&size| size >= ANY_SIZE)
    }

    /// Fails unless `shapes`, which are those of all inputs, lie in the range.
    pub fn check(&self, shapes: &Shapes) -> Result<()> {
        let Some(outside) = self.first_outside(shapes)? else { return Ok(()) };
        let remedy = "build it with {} and {} that hold this shape";
        bail!(ErrorKind::BadInput.error(outside).remedy(remedy, [Opt::MinShapes, Opt::MaxShapes]))
    }

    /// The first of `shapes` that is outside the range, in words.
    fn first_outside(&self, shapes: &Shapes) -> Result<Option<String>> {
        for (name, shape) in &shapes.0 {
            let (min, max) =
                self.min.0.get(name).zip(self.max.0.get(name)).context("an input has no range")?;
            let is_inside = [min, max].iter().all(|end| end.len() == shape.len())
                && (0..shape.len()).all(|axis| (min[axis]..=max[axis]).contains(&shape[axis]));
            if !is_inside {
                let accepted = if min == max {
                    format!("only {}", Dims(min))
                } else {
                    format!("{} to {}", Dims(min), Dims(max))
                };
                return Ok(Some(format!(
                    "the input `{name}` is {}, and the engine takes {accepted}",
                    Dims(shape)
                )));
            }
        }
        Ok(None)
    }
}

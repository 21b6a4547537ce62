//! The shape flags, with their wildcards and defaults, as the engine's options.

use super::line::Line;
use super::values;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use truexec_engine::{BuildOptions, Shapes, Tensor};
use truexec_onnx::ValueInfo;

/// What one flag says of a model's inputs.
#[derive(Clone, Default)]
pub struct Sizes {
    pub shapes: Shapes,
    /// For an input that holds a shape, the flag gives its values.
    pub values: Vec<(String, Tensor)>,
}

impl Sizes {
    pub fn of(line: &Line, flag: &str, inputs: &[ValueInfo]) -> Result<Self> {
        let entries = line.text(flag).map(values::shapes).transpose()?.unwrap_or_default();
        for (pattern, _) in &entries {
            let names = truexec_tensor::quoted_names(inputs.iter().map(|input| &input.name));
            let is_known = inputs.iter().any(|input| matches(pattern, &input.name));
            ensure!(
                is_known,
                "--{flag} names `{pattern}`, which is no input of the model; its inputs are {names}"
            );
        }
        let mut sizes = Self::default();
        for input in inputs {
            let exact = entries.iter().find(|(name, _)| *name == input.name);
            let Some((_, shape)) =
                exact.or(entries.iter().rfind(|(pattern, _)| matches(pattern, &input.name)))
            else {
                continue;
            };
            let own_shape = input
                .fixed_shape()
                .filter(|own| own.len() <= 1 && own != shape && own.iter().product::<usize>() == shape.len());
            match own_shape.zip(input.dtype.filter(|dtype| dtype.is_integer())) {
                Some((own_shape, dtype)) => {
                    let values = Tensor::new(own_shape, shape.iter().map(|&size| size as i64).collect())?;
                    sizes.values.push((input.name.clone(), values.convert(dtype)?));
                }
                None => _ = sizes.shapes.0.insert(input.name.clone(), shape.clone()),
            }
        }
        Ok(sizes)
    }

    /// These sizes, and `other`'s for the inputs that these leave out.
    pub fn or(mut self, other: &Self) -> Self {
        self.shapes.0 = other.shapes.0.clone().into_iter().chain(self.shapes.0).collect();
        self.values =
            self.values.into_iter().chain(other.values.clone()).unique_by(|(name, _)| name.clone()).collect();
        self
    }
}

/// As in trtexec, a pattern may hold one `*`.
pub fn matches(pattern: &str, name: &str) -> bool {
    let around_star =
        |(start, end): (&str, &str)| name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end));
    pattern == name || pattern.split_once('*').is_some_and(around_star)
}

/// Sets the range that spans all profiles, and has each one's opt shapes compiled.
pub fn set_range(options: &mut BuildOptions, line: &Line, inputs: &[ValueInfo]) -> Result<()> {
    let run = Sizes::of(line, "shapes", inputs)?;
    for (position, profile) in line.groups("profile")?.iter().enumerate() {
        let [min, opt, max] =
            ["minShapes", "optShapes", "maxShapes"].map(|flag| Sizes::of(profile, flag, inputs));
        let (min, max) = (min?, max?);
        let opt = opt?.or(&max).or(&min).or(&run);
        widen(&mut options.min_shapes, min.or(&opt).shapes, usize::min)?;
        widen(&mut options.max_shapes, max.or(&opt).shapes, usize::max)?;
        match position {
            0 => (options.shapes, options.inputs) = (opt.shapes, opt.values),
            _ => options.prepared_shapes.push(opt.shapes),
        }
    }
    // With no shape given at all, `--batch` is the only word on a free batch size.
    if let Some(batch) = line.number("batch").filter(|_| options.shapes.0.is_empty()) {
        options.dims.insert("batch".into(), batch);
    }
    Ok(())
}

fn widen(bound: &mut Shapes, shapes: Shapes, farther: fn(usize, usize) -> usize) -> Result<()> {
    for (name, shape) in shapes.0 {
        let known = bound.0.entry(name.clone()).or_insert(shape.clone());
        ensure!(known.len() == shape.len(), "the profiles give `{name}` different numbers of axes");
        known.iter_mut().zip(shape).for_each(|(known, size)| *known = farther(*known, size));
    }
    Ok(())
}

/// The sizes to run at, given the options that the engine was built with.
pub fn for_run(line: &Line, inputs: &[ValueInfo], built: &BuildOptions) -> Result<Sizes> {
    let profile: usize = line.number("useProfile").unwrap_or(0);
    let mut opt = Sizes::default();
    if profile > 0 {
        let last = built.prepared_shapes.len();
        let shapes = built.prepared_shapes.get(profile - 1);
        opt.shapes = shapes
            .with_context(|| format!("there is no profile {profile}; the engine's last is {last}"))?
            .clone();
    } else if !line.has("profile") {
        opt = Sizes::of(line, "optShapes", inputs)?;
    }
    Ok(Sizes::of(line, "shapes", inputs)?.or(&opt))
}

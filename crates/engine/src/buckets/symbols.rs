//! The sizes that vary in a range, and the axes that share each.

use crate::Shapes;
use crate::range::Range;
use itertools::{Itertools, izip};
use truexec_import::{InputAxis, Symbol};
use truexec_onnx::{Dim, ValueInfo};

/// The varying sizes of a range.
#[derive(Clone, PartialEq)]
pub struct Symbols {
    pub batches: Vec<Symbol>,
    /// All others.
    pub lengths: Vec<Symbol>,
}

impl Symbols {
    /// Axes are one size if they have one range and one name. Without `by_name`, their position stands for the name.
    pub fn of(inputs: &[ValueInfo], range: &Range, by_name: bool) -> Self {
        let mut symbols = Self { batches: Vec::new(), lengths: Vec::new() };
        let mut keys = [Vec::new(), Vec::new()];
        for input in inputs {
            let ends = izip!(0.., &range.min.0[&input.name], &range.max.0[&input.name]);
            for (axis, &min, &max) in ends.filter(|(_, min, max)| min < max) {
                let named = match input.shape.as_ref().and_then(|dims| dims.get(axis)) {
                    Some(Dim::Named(name)) => Some(name),
                    _ => None,
                };
                let key = (named.filter(|_| by_name).ok_or(axis), min, max);
                let is_batch = axis == input.batch_axis().unwrap_or(0);
                let (known, keys) = (
                    if is_batch { &mut symbols.batches } else { &mut symbols.lengths },
                    &mut keys[usize::from(is_batch)],
                );
                let position = keys.iter().position(|known| *known == key).unwrap_or_else(|| {
                    let name = named.cloned().unwrap_or_else(|| format!("axis {axis} of {}", input.name));
                    known.push(Symbol { name, min, max, axes: Vec::new() });
                    keys.push(key);
                    keys.len() - 1
                });
                known[position].axes.push(InputAxis { input: input.name.clone(), axis, excess: 0 });
            }
        }
        symbols
    }

    pub fn all(&self) -> impl Iterator<Item = &Symbol> {
        self.batches.iter().chain(&self.lengths)
    }

    /// An input with two lengths, as an image has.
    pub fn image(&self) -> Option<&str> {
        let axes = self.lengths.iter().flat_map(|length| &length.axes);
        axes.map(|at| at.input.as_str()).duplicates().next()
    }

    /// The first input that starts with the batch, if that varies, and with the only length.
    pub fn sequences(&self) -> Option<&str> {
        let ([length], [] | [_]) = (&self.lengths[..], &self.batches[..]) else { return None };
        let starts_with_batch = |at: &&InputAxis| {
            self.batches.iter().all(|batch| batch.axes.contains(&InputAxis { axis: 0, ..(*at).clone() }))
        };
        length.axes.iter().filter(|at| at.axis == 1).find(starts_with_batch).map(|at| at.input.as_str())
    }

    /// `shapes` with each batch at `batch` and each length at `length`, or as near as its range lets it be.
    pub fn sized(&self, shapes: &Shapes, batch: usize, length: usize) -> Shapes {
        let mut shapes = shapes.clone();
        for (symbols, size) in [(&self.batches, batch), (&self.lengths, length)] {
            symbols.iter().for_each(|symbol| set(&mut shapes, symbol, size.clamp(symbol.min, symbol.max)));
        }
        shapes
    }

    /// Those that still vary up to `bounds`, with these as their max.
    pub fn up_to(&self, bounds: &Shapes) -> Vec<Symbol> {
        let bounded = self.all().map(|symbol| Symbol { max: size_in(bounds, symbol), ..symbol.clone() });
        bounded.filter(|symbol| symbol.min < symbol.max).collect()
    }
}

pub fn size_in(shapes: &Shapes, symbol: &Symbol) -> usize {
    shapes.0[&symbol.axes[0].input][symbol.axes[0].axis]
}

pub fn set(shapes: &mut Shapes, symbol: &Symbol, size: usize) {
    for at in &symbol.axes {
        shapes.0.entry(at.input.clone()).and_modify(|shape| shape[at.axis] = size);
    }
}

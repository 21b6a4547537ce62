//! The edits that take a baked-in batch size out of a node. Each returns what it changed, in words.
//!
//! A constant is never changed in place, since other nodes may share it.

use super::follow::Follower;
use super::{Batch, Place};
use crate::edit::{self, set_input};
use itertools::Itertools;
use truexec_import::Walk;
use truexec_onnx::{Attribute, Node, dtype_to_code};
use truexec_tensor::{DType, Scalar, Tensor};

/// The end of a Slice that lies beyond any batch, and that a 32-bit index holds too.
const OPEN_END: i64 = i32::MAX as i64;

fn ints(walk: &Walk, name: &str) -> Option<Vec<i64>> {
    Some(walk.value(name)?.scalars().map(|number| number.to_int() as i64).collect())
}

fn from_start(axis: i64, rank: usize) -> i64 {
    if axis < 0 { axis + rank as i64 } else { axis }
}

/// Edits that are made beforehand, because the node would succeed without them and be wrong.
impl Follower<'_> {
    pub fn prepare(&mut self, node: &mut Node) -> Option<String> {
        let place = *self.places.get(node.input(0)?)?;
        match node.op_type.as_str() {
            _ if !node.domain.is_empty() => None,
            "Reshape" => self.reshape(node),
            "ScatterND" | "GatherND"
                if place.axis == 0 && !place.is_new && node.int("batch_dims").unwrap_or(0) == 0 =>
            {
                let coordinates = self.old.facts(node.input(1)?)?.shape.pop()?;
                self.index_each_sample(node, 0, coordinates)
            }
            _ if place.is_new => self.past_new_axis(node),
            "Squeeze" => self.squeeze(node, place),
            "Gather" => self.gather(node, place),
            "Slice" => self.slice(node, place),
            _ => None,
        }
    }

    fn reshape(&mut self, node: &mut Node) -> Option<String> {
        let (input, result) = (node.input(0)?, self.old.facts(node.outputs.first()?)?.shape);
        let (before, after) = (ints(&self.old, node.input(1)?)?, ints(&self.new, node.input(1)?)?);
        let (places, from) = (self.places_after_reshape(input, &result), self.places[input]);
        let follows_batch = places.iter().any(|place| before.get(place.axis) != after.get(place.axis));
        let axis = places.first().filter(|_| !follows_batch)?.axis;
        match before[axis] {
            -1 => None,
            0 if from.axis == axis && !from.is_new => None,
            _ if self.target == Batch::Dynamic
                && before == after
                && !before.contains(&-1)
                && self.stored.contains(node.input(1)?) =>
            {
                let freed = before
                    .iter()
                    .enumerate()
                    .map(|(k, &size)| if k == axis { -1 } else { size })
                    .collect_vec();
                set_input(node, 1, self.editor.ints(&freed));
                Some(format!("target {before:?} -> {freed:?}"))
            }
            _ => self.scale_entry(node, 1, axis, "target"),
        }
    }

    fn squeeze(&mut self, node: &mut Node, place: Place) -> Option<String> {
        let shape = self.old.facts(node.input(0)?)?.shape;
        let all_ones = || shape.iter().positions(|&size| size == 1).map(|axis| axis as i64).collect();
        let given = self
            .axes(node)
            .unwrap_or_else(all_ones)
            .into_iter()
            .map(|axis| from_start(axis, shape.len()))
            .collect_vec();
        let kept = given.iter().copied().filter(|&axis| axis != place.axis as i64).collect_vec();
        (kept != given).then(|| self.set_axes(node, &kept))
    }

    /// A Slice that takes all of the export's batch is made to take all of any.
    fn slice(&mut self, node: &mut Node, place: Place) -> Option<String> {
        let shape = self.old.facts(node.input(0)?)?.shape;
        let list = |walk: &Walk, name: &str, position: usize| match node.input(position) {
            Some(input) => ints(walk, input),
            None => node.ints(name).map(Vec::from),
        };
        let (starts, ends) = (list(&self.old, "starts", 1)?, list(&self.old, "ends", 2)?);
        let axes = list(&self.old, "axes", 3).unwrap_or((0..starts.len() as i64).collect());
        let entry = axes.iter().position(|&axis| from_start(axis, shape.len()) == place.axis as i64)?;
        let (size, step) =
            (shape[place.axis] as i64, list(&self.old, "steps", 4).map_or(1, |steps| steps[entry]));
        let takes_all = (starts[entry] == 0 || starts[entry] <= -size) && ends[entry] >= size && step == 1;
        let is_baked_in = |name, position, old: &[i64]| {
            list(&self.new, name, position).is_some_and(|new| new[entry] == old[entry])
        };
        let frees_start = starts[entry] != 0 && is_baked_in("starts", 1, &starts);
        let frees_end = ends[entry] < OPEN_END && is_baked_in("ends", 2, &ends);
        (takes_all && (frees_start || frees_end)).then_some(())?;
        if frees_start {
            self.set_entry(node, "starts", 1, entry, 0)?;
        }
        if frees_end {
            self.set_entry(node, "ends", 2, entry, OPEN_END)?;
        }
        Some(format!("it now takes all of axis {}", place.axis))
    }

    /// Replaces one entry of a list that is the input at `position`, or else the attribute `name`.
    fn set_entry(
        &mut self,
        node: &mut Node,
        name: &str,
        position: usize,
        entry: usize,
        value: i64,
    ) -> Option<()> {
        let Some(list) = node.input(position).map(String::from) else {
            let Attribute::Ints(values) = node.attributes.get_mut(name)? else { return None };
            values[entry] = value;
            return Some(());
        };
        let old = self.old.value(&list)?;
        let changed = |new: i64, other: &dyn Fn(usize) -> Scalar| {
            Tensor::from_fn(old.dtype(), old.shape(), |k| if k == entry { new.into() } else { other(k) })
        };
        let edited = if self.stored.contains(&list) {
            self.editor.constant(changed(value, &|k| old.get(k)))
        } else {
            // The other entries may follow free sizes, so they are still computed.
            let [kept, added] = [changed(0, &|_| 1.into()), changed(value, &|_| 0.into())]
                .map(|tensor| self.editor.constant(tensor));
            let others = self.editor.apply("Mul", [&list, &kept]);
            self.editor.apply("Add", [&others, &added])
        };
        set_input(node, position, edited);
        Some(())
    }

    /// The original counted axes without the batch, which it had squeezed away.
    fn past_new_axis(&mut self, node: &mut Node) -> Option<String> {
        let shifted = |axis: i64| axis + i64::from(axis >= 0);
        if let Some(axes) = self.axes(node) {
            let restores = |axis: &i64| *axis == 0 && node.is("Unsqueeze");
            let step = i64::from(!axes.iter().any(restores));
            let moved = axes
                .iter()
                .filter(|axis| !restores(axis))
                .map(|&axis| axis + step * i64::from(axis >= 0))
                .collect_vec();
            return Some(self.set_axes(node, &moved));
        }
        let (name, value): (_, Attribute) = match (node.ints("perm"), node.int("axis")) {
            (Some(order), _) => {
                ("perm", [0].into_iter().chain(order.iter().copied().map(shifted)).collect_vec().into())
            }
            (_, Some(axis @ 0..)) => ("axis", shifted(axis).into()),
            (_, None) if node.is("Gather") || node.is("Split") => ("axis", 1.into()),
            _ => return None,
        };
        node.attributes.insert(name.into(), value);
        Some(format!("its {name} now counts the batch axis"))
    }

    /// Indices that were worked out for the export's batch point into the first sample. This moves each
    /// sample's to where its part of `axis` starts. An index has `coordinates` numbers, of which that is the first.
    fn index_each_sample(&mut self, node: &mut Node, axis: usize, coordinates: usize) -> Option<String> {
        let mut indices = node.input(1).filter(|&name| !self.counts_samples.contains(name))?.to_owned();
        let facts =
            self.old.facts(&indices).filter(|facts| facts.shape.first() == Some(&self.original.batch))?;
        if !self.places.contains_key(&indices) {
            let first = self.editor.ints(&[0]);
            indices = self.editor.apply("Gather", [&indices, &first]);
        }
        let [zero, one] = [0, 1].map(|number| self.editor.constant(Tensor::scalar(DType::I64, number)));
        let size = self.batched_sizes(&[1], 0);
        let end = self.editor.apply("Gather", [&size, &zero]);
        let samples = self.editor.apply("Range", [&zero, &end, &one]);
        let column = self.editor.ints(&[vec![-1], vec![1; facts.shape.len() - 1]].concat());
        // The length of a sample may be a free size, so it is read at run time.
        let (shape, axis) = (self.editor.apply("Shape", [node.input(0)?]), self.editor.ints(&[axis as i64]));
        let whole = self.editor.apply("Gather", [&shape, &axis]);
        let (length, unit) = (
            self.editor.apply("Div", [&whole, &size]),
            self.editor.ints(&(0..coordinates).map(|k| i64::from(k == 0)).collect_vec()),
        );
        let step = self.editor.apply("Mul", [&length, &unit]);
        let samples = self.editor.apply("Reshape", [&samples, &column]);
        let offsets = self.editor.apply("Mul", [&samples, &step]);
        let offsets = self.editor.add(edit::node("Cast", [&offsets]).with("to", dtype_to_code(facts.dtype)));
        set_input(node, 1, self.editor.apply("Add", [&indices, &offsets]));
        Some("its indices now point into each sample".into())
    }

    fn gather(&mut self, node: &mut Node, place: Place) -> Option<String> {
        let (data, indices) = (self.old.facts(node.input(0)?)?.shape, self.old.facts(node.input(1)?)?.shape);
        (from_start(node.int("axis").unwrap_or(0), data.len()) == place.axis as i64).then_some(())?;
        match (&indices[..], data[place.axis]) {
            ([], 1) if place.axis == 0 => Some(make_identity(node)),
            (_, size) if size == place.inner * self.original.batch => {
                self.index_each_sample(node, place.axis, 1)
            }
            _ => None,
        }
    }

    fn takes_axes_as_input(&self, node: &Node) -> bool {
        let since =
            if ["Squeeze", "Unsqueeze", "ReduceSum"].contains(&node.op_type.as_str()) { 13 } else { 18 };
        (since == 13 || node.op_type.starts_with("Reduce")) && self.original.model.opset() >= since
    }

    fn axes(&self, node: &Node) -> Option<Vec<i64>> {
        if self.takes_axes_as_input(node) {
            ints(&self.old, node.input(1)?)
        } else {
            node.ints("axes").map(Vec::from)
        }
    }

    fn set_axes(&mut self, node: &mut Node, axes: &[i64]) -> String {
        match axes {
            [] => return make_identity(node),
            _ if self.takes_axes_as_input(node) => set_input(node, 1, self.editor.ints(axes)),
            _ => _ = node.attributes.insert("axes".into(), axes.into()),
        }
        format!("its axes are now {axes:?}")
    }
}

fn make_identity(node: &mut Node) -> String {
    *node = Node::new("Identity", &node.inputs[..1], &node.outputs).named(&node.name);
    "removed, so that the batch axis stays".into()
}

/// Edits that are tried on a node that failed, or whose output did not grow.
impl Follower<'_> {
    pub fn repair(&mut self, node: &mut Node) -> Option<String> {
        if node.is("Expand") && !self.places.contains_key(node.input(0)?) {
            return self.repeat_before_expand(node);
        }
        let (carrier, place) = self.carrier(node)?;
        let shape = self.old.facts(carrier).filter(|_| !place.is_new)?.shape;
        // Where the batch axis is in a tensor or list of `rank`, if their last axes line up.
        let aligned = |rank: usize| (place.axis + rank).checked_sub(shape.len());
        if node.is("Expand") {
            return self.scale_entry(
                node,
                1,
                aligned(self.old.facts(node.input(1)?)?.shape.iter().product())?,
                "shape",
            );
        }
        if node.is("Resize") {
            return self.scale_entry(node, 3, place.axis, "sizes");
        }
        let mut repeated = Vec::new();
        for position in 0..node.inputs.len() {
            let Some(facts) = self
                .old
                .facts(&node.inputs[position])
                .filter(|_| !self.places.contains_key(&node.inputs[position]))
            else {
                continue;
            };
            let is_recurrent = ["LSTM", "GRU", "RNN"].contains(&node.op_type.as_str());
            let axis = match position {
                0..4 if is_recurrent => None,
                4 if is_recurrent => Some(0),
                _ => aligned(facts.shape.len()),
            };
            if let Some(axis) = axis.filter(|&axis| facts.shape.get(axis) == Some(&shape[place.axis])) {
                repeated.push(format!("`{}`", node.inputs[position]));
                node.inputs[position] =
                    self.repeat(&node.inputs[position].clone(), &facts.shape, Place { axis, ..place });
            }
        }
        (!repeated.is_empty()).then(|| format!("{} repeated for each sample", repeated.join(" and ")))
    }

    /// The shape follows the batch already, but what is expanded to it has the export's, as an initial state does.
    fn repeat_before_expand(&mut self, node: &mut Node) -> Option<String> {
        let (name, list) = (node.input(0)?.to_owned(), node.input(1)?);
        let (shape, before) = (self.old.facts(&name)?.shape, ints(&self.old, list)?);
        let grown = before.iter().zip(ints(&self.new, list)?).position(|(&before, after)| before != after)?;
        let axis = (grown + shape.len()).checked_sub(before.len())?;
        (shape[axis] == self.original.batch).then(|| {
            set_input(node, 0, self.repeat(&name, &shape, Place { axis, inner: 1, is_new: false }));
            format!("`{name}` repeated for each sample")
        })
    }

    /// A tensor that has the first sample's part of `name` for every sample.
    fn repeat(&mut self, name: &str, shape: &[usize], place: Place) -> String {
        if shape[place.axis] == 1 {
            let sizes = self.batched_sizes(&vec![1; shape.len()], place.axis);
            return self.editor.apply("Expand", [name, &sizes]);
        }
        let (inner, period) = (place.inner, place.inner * self.original.batch);
        let first = Tensor::from_fn(DType::I64, [shape[place.axis] / period, 1, inner], |k| {
            ((k / inner * period + k % inner) as i64).into()
        });
        let (first, sizes, flat) =
            (self.editor.constant(first), self.batched_sizes(&[1, 1, 1], 1), self.editor.ints(&[-1]));
        let every = self.editor.apply("Expand", [&first, &sizes]);
        let positions = self.editor.apply("Reshape", [&every, &flat]);
        self.editor.add(edit::node("Gather", [name, &positions]).with("axis", place.axis as i64))
    }

    /// Makes entry `axis` of the list at input `position` grow with the batch.
    fn scale_entry(&mut self, node: &mut Node, position: usize, axis: usize, what: &str) -> Option<String> {
        let list = node.input(position)?.to_owned();
        let (sizes, batch) = (ints(&self.old, &list)?, self.original.batch as i64);
        let mut per_sample = sizes.clone();
        *per_sample.get_mut(axis).filter(|size| **size > 0 && **size % batch == 0)? /= batch;
        let scaled = if self.stored.contains(&list) {
            self.batched_sizes(&per_sample, axis)
        } else {
            // The other entries may follow free sizes, so they are still computed.
            let divisors =
                self.editor.ints(&(0..sizes.len()).map(|k| if k == axis { batch } else { 1 }).collect_vec());
            let (divided, factors) = (
                self.editor.apply("Div", [&list, &divisors]),
                self.batched_sizes(&vec![1; sizes.len()], axis),
            );
            self.editor.apply("Mul", [&divided, &factors])
        };
        set_input(node, position, scaled);
        let shown = per_sample.iter().enumerate().map(|(k, &size)| match self.target {
            Batch::Fixed(batch) if k == axis => (size * batch as i64).to_string(),
            Batch::Dynamic if k == axis => format!("{size}*batch").trim_start_matches("1*").into(),
            _ => size.to_string(),
        });
        Some(format!("{what} {sizes:?} -> [{}]", shown.format(", ")))
    }

    /// The list `sizes`, with entry `axis` multiplied by the batch size.
    fn batched_sizes(&mut self, sizes: &[i64], axis: usize) -> String {
        let with = |own: i64, others: i64| {
            sizes
                .iter()
                .enumerate()
                .map(|(k, size)| size * if k == axis { own } else { others })
                .collect_vec()
        };
        if let Batch::Fixed(batch) = self.target {
            return self.editor.ints(&with(batch as i64, 1));
        }
        let (size, factors, rest) =
            (self.size_tensor(), self.editor.ints(&with(1, 0)), self.editor.ints(&with(0, 1)));
        let own = self.editor.apply("Mul", [&size, &factors]);
        self.editor.apply("Add", [&own, &rest])
    }

    fn size_tensor(&mut self) -> String {
        let (editor, mut inputs) = (&mut self.editor, self.original.axes.iter());
        let read = || {
            let (input, &axis) = inputs.next().expect("an input has the batch axis");
            let (shape, axis) = (editor.apply("Shape", [input]), editor.ints(&[axis as i64]));
            editor.apply("Gather", [&shape, &axis])
        };
        self.size_tensor.get_or_insert_with(read).clone()
    }
}

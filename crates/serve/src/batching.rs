//! Decides which requests run as one inference, and at which shapes.

use crate::Service;
use crate::service::{batch_size, with_batch};
use itertools::{Itertools, izip};
use truexec_engine::Shapes;

/// Requests that run as one inference.
#[derive(Debug)]
pub struct Group {
    /// Their positions, in the order in which their samples are stacked.
    pub members: Vec<usize>,
    /// The inference's shapes.
    pub shapes: Shapes,
}

impl Service {
    /// Puts each request in one group. One that is malformed, or outside the range, stays by itself.
    pub(crate) fn group(&self, requests: &[Shapes]) -> Vec<Group> {
        let mut groups: Vec<Group> = Vec::new();
        for (position, request) in requests.iter().enumerate() {
            let joined = groups.iter_mut().filter(|_| self.merges).find_map(|group| {
                let members = group.members.iter().map(|&member| &requests[member]).chain([request]);
                Some((self.shapes_for(&members.collect_vec())?, group))
            });
            match joined {
                Some((shapes, group)) => {
                    group.members.push(position);
                    group.shapes = shapes;
                }
                None => groups.push(Group { members: vec![position], shapes: self.shapes_alone(request) }),
            }
        }
        groups
    }

    /// The shapes at which `request` runs by itself.
    pub(crate) fn shapes_alone(&self, request: &Shapes) -> Shapes {
        (self.pads || self.merges)
            .then(|| self.shapes_for(&[request]))
            .flatten()
            .unwrap_or_else(|| request.clone())
    }

    /// The least shapes that hold all of `requests`, or if it pads, the least prepared ones that do.
    fn shapes_for(&self, requests: &[&Shapes]) -> Option<Shapes> {
        let needed = self.envelope(requests)?;
        let samples = requests.iter().map(|request| self.sample(request)).unique().collect_vec();
        let serves = |shapes: &&Shapes| {
            samples == [self.sample(shapes)]
                || samples.iter().chain([*shapes]).all(|one| self.proof(one).is_some())
        };
        let prepared = self.engine.prepared_shapes().filter(|prepared| self.pads && prepared.holds(&needed));
        prepared.sorted_by_key(|shapes| shapes.elements()).chain([&needed]).find(serves).cloned()
    }

    /// The least shapes of the range that hold all of `requests`.
    fn envelope(&self, requests: &[&Shapes]) -> Option<Shapes> {
        let (min, max) = self.engine.shape_range();
        let (mut envelope, mut samples) = (min.clone(), 0);
        for request in requests {
            if !max.holds(request) || !self.sample(request).holds(min) {
                return None;
            }
            izip!(envelope.0.values_mut().flatten(), request.0.values().flatten())
                .for_each(|(size, &needed)| *size = needed.max(*size));
            samples += if self.merges { batch_size(request).filter(|&size| size > 0)? } else { 0 };
        }
        if self.merges {
            envelope = with_batch(&envelope, samples.max(batch_size(min)?));
        }
        max.holds(&envelope).then_some(envelope)
    }

    /// The part of the output at `position` that belongs to `request`, if the inference gave the shape `whole`.
    pub(crate) fn own_shape(
        &self,
        request: &Shapes,
        run: &Shapes,
        position: usize,
        whole: &[usize],
    ) -> Vec<usize> {
        if request == run {
            return whole.into();
        }
        let proof = (self.sample(request) != self.sample(run)).then(|| self.proof(request)).flatten();
        let mut shape = proof.map_or(whole.into(), |shapes| shapes[position].clone());
        if let Some(samples) = batch_size(request).filter(|_| self.merges) {
            shape[0] = samples;
        }
        shape
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use anyhow::Result;
    use truexec_engine::{BuildOptions, DType, Device, Engine, Model, ValueInfo};
    use truexec_onnx::{Graph, Node};

    fn engine(node: Node) -> Result<Engine> {
        let graph = Graph::default()
            .with_input(ValueInfo::new("x", DType::F32, ["batch", "length"]))
            .with_node(node)
            .with_output(ValueInfo::untyped("y"));
        let mut options = BuildOptions::default();
        options.max_shapes = "x:6x256".parse()?;
        Engine::build(Model::new(graph, 17), &Device::cpu(), &options)
    }

    fn softmax(axis: i64) -> Node {
        Node::new("Softmax", ["x"], ["y"]).with("axis", axis)
    }

    fn groups(node: Node, requests: &str) -> Result<String> {
        let service = Service::batching(engine(node)?, Some(6))?;
        let requests: Vec<Shapes> = requests.split(' ').map(str::parse).try_collect()?;
        let groups = service.group(&requests).into_iter();
        Ok(groups.map(|Group { members, shapes }| format!("{members:?} at {shapes}")).join("; "))
    }

    #[test]
    fn lengths_are_merged_and_padded_only_where_that_is_proved_right() -> Result<()> {
        let relu = || Node::new("Relu", ["x"], ["y"]);
        for (node, requests, wanted) in [
            (relu(), "x:1x5", "[0] at x:1x5"),
            (relu(), "x:1x5 x:2x70", "[0, 1] at x:3x70"),
            (relu(), "x:4x5 x:3x5 x:1x200", "[0, 2] at x:5x200; [1] at x:3x5"),
            (relu(), "x:1x300 x:1x5 y:1x5 x:5", "[0] at x:1x300; [1] at x:1x5; [2] at y:1x5; [3] at x:5"),
            (softmax(1), "x:1x5 x:1x7 x:2x5 x:3x256", "[0, 2] at x:3x5; [1] at x:1x7; [3] at x:3x256"),
        ] {
            assert_eq!(groups(node, requests)?, wanted);
        }
        Ok(())
    }

    #[test]
    fn samples_that_see_each_other_are_no_batch() -> Result<()> {
        assert_eq!(Service::provable_batch(&engine(softmax(1))?), Some(6));
        assert_eq!(Service::provable_batch(&engine(softmax(0))?), None);
        let transposed = engine(Node::new("Transpose", ["x"], ["y"]))?;
        assert_eq!(Service::provable_batch(&transposed), None);
        let refusal = Service::batching(transposed, Some(4)).err().map(|error| error.to_string());
        assert!(refusal.is_some_and(|text| text.contains("the output `y` is not the batch")));
        Ok(())
    }
}

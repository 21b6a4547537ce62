//! Makes a kernel of a problem and the nodes that it must store.

use crate::emit::Emitter;
use crate::layout::Layout;
use crate::live::Extents;
use crate::precision::Precisions;
use crate::schedule::{KernelId, Root, Schedule, Source, score_sites};
use crate::sites::Sites;
use crate::stems::pixel_site;
use crate::{Fused, Kernel, Precision, Program, Work};
use itertools::Itertools;
use std::collections::HashMap;
use std::sync::Arc;
use truexec_ir::{Graph, Op, Value};
use truexec_tensor::DType;

pub struct Lowering<'a> {
    pub layout: &'a Layout<'a>,
    pub sites: &'a Sites,
    pub schedule: &'a Schedule,
    pub precisions: &'a Precisions<'a>,
    pub problems: &'a HashMap<Value, Work>,
    pub extents: &'a Extents,
    pub model_flops: &'a HashMap<Arc<str>, u64>,
}

/// Whether `reduction` is the second half of one that was split.
fn combines_parts(graph: &Graph, reduction: Value) -> bool {
    let terms = &graph[graph[reduction].inputs[0]];
    let source = if let Op::View { .. } = terms.op { &graph[terms.inputs[0]] } else { terms };
    matches!(source.op, Op::Reduce(_))
}

impl Lowering<'_> {
    pub fn kernel(&self, id: KernelId, roots: &[Root]) -> Kernel {
        let (graph, anchor) = (self.layout.graph, id.anchor);
        let mut emitter = Emitter::new(self.layout, self.sites, self.schedule);
        let mut work = match id.is_copy {
            true => Work::Fused(Fused { rows: id.points, columns: 1, program: Program::default() }),
            false => self.problems[&anchor].clone(),
        };
        if let Work::Attention(attention) = &mut work {
            let programs = [&mut attention.score, &mut attention.unmasked_score, &mut attention.key_ranges];
            for (program, (value, site)) in programs.into_iter().zip(score_sites(graph, anchor)) {
                let result = emitter.read(value, &site);
                *program = emitter.take_program(Some(result));
            }
        }
        if let Work::Stem(stem) = &mut work {
            let (input, site) = pixel_site(graph, anchor);
            let result = emitter.read(input, &site);
            stem.pixel = emitter.take_program(Some(result));
        }
        for root in roots.iter().rev() {
            let mut site = root.site.clone();
            let register = match (root.source, &self.schedule.homes[root.value.0]) {
                (Source::Loaded, Some(home)) => emitter.load(home, &site.coordinates),
                (Source::Updates(axis), _) => emitter.update(root.value, axis, &mut site),
                _ => emitter.compute(root.value, &site),
            };
            root.locations.iter().for_each(|location| emitter.store(register, location, &site));
        }
        if let Some(program) = work.epilogue_mut() {
            *program = emitter.take_program(None);
        }

        emitter.computed.insert(anchor);
        let nodes = emitter
            .computed
            .iter()
            .map(|&value| &graph[value])
            .filter(|node| node.is_constant != id.is_runtime);
        let origins = nodes.flat_map(|node| node.origins.iter().cloned()).unique().collect();
        let flops = if id.is_copy { 0 } else { self.flops(anchor) };
        let is_fp32 = flops > 0 && crate::register_type(graph[anchor].dtype) == DType::F32;
        let precision = work.problem().precision().or(is_fp32.then_some(Precision::Fp32));
        let fallback = if flops > 0 { self.precisions.fallback(anchor, precision) } else { None };
        let problem = work.problem();
        let live = self.extents.common(self.layout, roots, problem.domain()).filter(|_| problem.can_skip());
        Kernel { bytes: work.bytes(&self.layout.buffers), work, live, origins, flops, precision, fallback }
    }

    fn flops(&self, anchor: Value) -> u64 {
        let (graph, node) = (self.layout.graph, &self.layout.graph[anchor]);
        match (&node.op, node.origins.first().and_then(|origin| self.model_flops.get(origin))) {
            // A packed attention has fewer rows than its first matmul.
            (Op::Attention { .. }, _) => {
                let width = |value: Value| graph[value].shape.last().map_or(1, |&size| size as u64);
                graph.flops(anchor) / width(anchor) * (width(anchor) + width(graph[node.inputs[2]].inputs[0]))
            }
            // Padding and zeros are not the model's work, and what summed taps save is not the kernel's.
            (Op::Conv { .. }, Some(&flops)) => flops.min(graph.flops(anchor)),
            (Op::Reduce(_), Some(&flops)) if !combines_parts(graph, anchor) => flops,
            _ => graph.flops(anchor),
        }
    }
}

//! NonZero and non-maximum suppression. Both are sequential within a row, so they are the graph's own definitions.

use crate::memory::Memory;
use anyhow::Result;
use bytemuck::{cast_slice, pod_collect_to_vec};
use rayon::prelude::*;
use truexec_plan::{Nms, NonZero};

pub fn non_zero(NonZero { rows }: &NonZero, memory: &Memory) -> Result<()> {
    let mut result = vec![0; rows.length + 1];
    truexec_ir::find_non_zero(&memory[&rows.input].bytes()[..rows.length], &mut result);
    memory[&rows.output].write(0, cast_slice(&result));
    Ok(())
}

pub fn nms(work: &Nms, memory: &Memory) -> Result<()> {
    let Nms { rule, rows, max_kept, groups, group_length, .. } = *work;
    let [scores, boxes, threshold] = [rows.input, work.boxes, work.threshold]
        .map(|buffer| pod_collect_to_vec::<u8, f32>(memory[&buffer].bytes()));
    let output = memory[&rows.output];
    scores.par_chunks_exact(rows.length).enumerate().for_each(|(row, scores)| {
        let own = &boxes[row / (rows.count / groups) * group_length * 4..][..group_length * 4];
        let mut result = vec![0; max_kept + 1];
        rule.suppress(scores, own, threshold[0], &mut result);
        output.write(row * size_of_val(&result[..]), cast_slice(&result));
    });
    Ok(())
}

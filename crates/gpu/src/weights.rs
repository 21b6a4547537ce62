//! Puts a plan's weights on the GPU, unless another plan has put them there.

use crate::Device;
use crate::region::Block;
use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;
use std::collections::HashMap;
use std::sync::Arc;
use truexec_cuda::Stream;
use truexec_plan::{ALIGNMENT, BufferId, Plan};

pub type Weights = HashMap<BufferId, Arc<Block>>;

/// The caller must keep `plan` for as long as the result, since its tensors' addresses name the weights.
pub fn upload(device: &Device, plan: &Plan) -> Result<Weights> {
    let source = truexec_cpu::Weights::new(plan);
    let keyed: Vec<_> = plan.weights().into_par_iter().map(|id| (id, source.key(id))).collect();
    let (mut present, mut missing) = (HashMap::new(), Vec::new());
    for &(id, key) in keyed.iter().unique_by(|(_, key)| *key) {
        match device.weights.get(&key) {
            Some(weight) => _ = present.insert(key, weight),
            None => missing.push((id, key)),
        }
    }
    let sizes = missing.iter().map(|&(id, _)| plan[id].bytes().next_multiple_of(ALIGNMENT)).collect_vec();
    let (blocks, stream) = (Block::several(&device.gpu, &sizes)?, Stream::new(&device.gpu)?);
    (&missing, &blocks)
        .into_par_iter()
        .try_for_each(|(&(id, _), block)| block.write(&stream, 0, &source.bytes(id)?))?;
    for ((_, key), block) in missing.into_iter().zip(blocks) {
        present.insert(key, device.weights.insert(key, block));
    }
    Ok(keyed.into_iter().map(|(id, key)| (id, present[&key].clone())).collect())
}

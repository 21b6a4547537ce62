//! Puts a plan's weights on the GPU, unless another plan has put them there.

use crate::Device;
use crate::region::Region;
use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;
use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use truexec_cuda::{Address, Stream};
use truexec_plan::{ALIGNMENT, BufferId, Plan};

/// One constant buffer. Those of one upload share a region, since the driver would round each up.
pub struct Weight {
    memory: Arc<Region>,
    offset: usize,
}

pub type Weights = HashMap<BufferId, Arc<Weight>>;

impl Weight {
    pub fn address(&self) -> Address {
        self.memory.address(self.offset)
    }
}

/// The caller must keep `plan` for as long as the result, since its tensors' addresses name the weights.
pub fn upload(device: &Device, plan: &Plan) -> Result<Weights> {
    let source = truexec_cpu::Weights::new(plan);
    let keyed: Vec<_> = plan.weights().into_par_iter().map(|id| (id, source.key(id))).collect();
    let size = |id: BufferId| plan[id].bytes().next_multiple_of(ALIGNMENT);
    let (mut present, mut missing, mut bytes) = (HashMap::new(), Vec::new(), 0);
    // With the smallest last, the region can be cut close to where it should.
    for &(id, key) in keyed.iter().unique_by(|(_, key)| *key).sorted_by_key(|(id, _)| Reverse(size(*id))) {
        if let Some(weight) = device.weights.get(&key) {
            present.insert(key, weight);
        } else {
            missing.push((id, key, bytes));
            bytes += size(id);
        }
    }
    let ranges = missing.iter().map(|&(id, _, offset)| offset..offset + size(id)).collect_vec();
    let (memory, stream) = (Arc::new(Region::new(&device.gpu, &ranges)?), Stream::new(&device.gpu)?);
    missing.par_iter().try_for_each(|&(id, _, offset)| {
        let (memory, offset) = memory.locate(offset);
        stream.write(memory, offset, &source.bytes(id)?)
    })?;
    for (_, key, offset) in missing {
        present.insert(key, device.weights.insert(key, Weight { memory: memory.clone(), offset }));
    }
    Ok(keyed.into_iter().map(|(id, key)| (id, present[&key].clone())).collect())
}

//! Puts a plan's weights on the GPU, unless another plan has put them there.

use crate::Device;
use anyhow::Result;
use itertools::Itertools;
use rayon::prelude::*;
use std::collections::HashMap;
use std::sync::Arc;
use truexec_cuda::{Address, DeviceBuffer, Stream};
use truexec_plan::{ALIGNMENT, BufferId, Plan};

/// One constant buffer. Those of one upload share an allocation, since the driver rounds each up to 2 MiB.
pub struct Weight {
    memory: Arc<DeviceBuffer>,
    offset: usize,
}

pub type Weights = HashMap<BufferId, Arc<Weight>>;

impl Weight {
    pub fn address(&self) -> Address {
        self.memory.address() + self.offset as Address
    }
}

/// The caller must keep `plan` for as long as the result, since its tensors' addresses name the weights.
pub fn upload(device: &Device, plan: &Plan) -> Result<Weights> {
    let source = truexec_cpu::Weights::new(plan);
    let keyed: Vec<_> = plan.weights().into_par_iter().map(|id| (id, source.key(id))).collect();
    let (mut present, mut missing, mut bytes) = (HashMap::new(), Vec::new(), 0);
    for &(id, key) in keyed.iter().unique_by(|(_, key)| *key) {
        if let Some(weight) = device.weights.get(&key) {
            present.insert(key, weight);
        } else {
            missing.push((id, key, bytes));
            bytes += plan[id].bytes().next_multiple_of(ALIGNMENT);
        }
    }
    let (memory, stream) = (Arc::new(DeviceBuffer::new(&device.gpu, bytes)?), Stream::new(&device.gpu)?);
    missing.par_iter().try_for_each(|&(id, _, offset)| stream.write(&memory, offset, &source.bytes(id)?))?;
    for (_, key, offset) in missing {
        present.insert(key, device.weights.insert(key, Weight { memory: memory.clone(), offset }));
    }
    Ok(keyed.into_iter().map(|(id, key)| (id, present[&key].clone())).collect())
}

//! A plan's constant buffers, each made on demand by the setup kernels that lead to it.
//!
//! Nothing is kept, so a back end that uploads or packs one weight at a time never holds them all twice.

use crate::kernel::Runnable;
use crate::memory::{Block, Memory, Span};
use anyhow::Result;
use bytes::Bytes;
use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::hash::{Hash, Hasher};
use truexec_plan::{BufferId, Place, Plan};

/// Stored tensors of more bytes than this are told apart by their address, without being read.
const HASHED_BYTES: usize = 4096;

/// Equal for weights with equal contents, also of different plans, for as long as one of those plans lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightKey([u8; 32]);

/// The source of a plan's constant buffers.
pub struct Weights<'a> {
    plan: &'a Plan,
    writers: HashMap<BufferId, Vec<usize>>,
}

impl<'a> Weights<'a> {
    /// Runs nothing yet.
    pub fn new(plan: &'a Plan) -> Self {
        let mut writers: HashMap<_, Vec<_>> = HashMap::new();
        for (position, kernel) in plan.setup.iter().enumerate() {
            kernel.writes().into_iter().for_each(|buffer| writers.entry(buffer).or_default().push(position));
        }
        Self { plan, writers }
    }

    /// The contents of a constant buffer. It uses all cores, and may be called from several threads.
    pub fn bytes(&self, id: BufferId) -> Result<Bytes> {
        let plan = self.plan;
        if let Place::Stored(tensor) = &plan[id].place {
            return Ok(tensor.bytes().clone());
        }
        let mut blocks = HashMap::from([(id, Block::zeroed(plan[id].bytes())?)]);
        for kernel in self.recipe(id).into_iter().map(|position| &plan.setup[position]) {
            let (runnable, mut memory) = (Runnable::new(kernel, None), Memory::new());
            for &buffer in &runnable.buffers {
                if let Place::Stored(tensor) = &plan[buffer].place {
                    memory.insert(buffer, Span::readable(tensor.bytes()));
                } else if let Entry::Vacant(entry) = blocks.entry(buffer) {
                    entry.insert(Block::zeroed(plan[buffer].bytes())?);
                }
            }
            memory.extend(blocks.iter_mut().map(|(&buffer, block)| (buffer, Span::writable(block.as_mut()))));
            runnable.run(plan, kernel, &memory)?;
        }
        Ok(blocks.remove(&id).unwrap_or_default().into())
    }

    /// Names the contents of a constant buffer without making them.
    pub fn key(&self, id: BufferId) -> WeightKey {
        let (mut digest, mut met) = (Digest::default(), vec![id]);
        let mut numbers = HashMap::from([(id, BufferId(0))]);
        for position in self.recipe(id) {
            let mut number = |buffer| {
                *numbers.entry(buffer).or_insert_with(|| {
                    met.push(buffer);
                    BufferId(met.len() - 1)
                })
            };
            self.plan.setup[position].work.with_buffers(&mut number).hash(&mut digest);
        }
        for buffer in met.into_iter().map(|id| &self.plan[id]) {
            (buffer.dtype, buffer.elements).hash(&mut digest);
            match &buffer.place {
                Place::Stored(tensor) if buffer.bytes() > HASHED_BYTES => {
                    (0, tensor.bytes().as_ptr()).hash(&mut digest)
                }
                Place::Stored(tensor) => (1, tensor.bytes()).hash(&mut digest),
                _ => 2.hash(&mut digest),
            }
        }
        WeightKey(blake3::hash(&digest.0).into())
    }

    /// The setup kernels that `id` depends on, in order.
    fn recipe(&self, id: BufferId) -> BTreeSet<usize> {
        let (mut needed, mut pending) = (BTreeSet::new(), vec![id]);
        while let Some(buffer) = pending.pop() {
            for &position in self.writers.get(&buffer).into_iter().flatten() {
                if needed.insert(position) {
                    pending.extend(self.plan.setup[position].reads());
                }
            }
        }
        needed
    }
}

/// Collects what is hashed, for a hash that is wider than the standard one.
#[derive(Default)]
struct Digest(Vec<u8>);

impl Hasher for Digest {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.len() as u64
    }
}

//! A plan's constant buffers, each made on demand by the setup kernels that lead to it.
//!
//! No large one is kept, so a back end that uploads or packs one weight at a time never holds them all twice.

use crate::kernel::Runnable;
use crate::memory::{Block, Memory, Span};
use anyhow::Result;
use bytes::Bytes;
use itertools::Itertools;
use std::collections::{BTreeSet, HashMap};
use std::hash::{Hash, Hasher};
use std::sync::OnceLock;
use truexec_plan::{Buffer, BufferId, Place, Plan};

/// Stored tensors of more bytes than this are told apart by their address, without being read.
const HASHED_BYTES: usize = 4096;
/// Steps on the way to other constants are kept up to this size, so that a chain of them is run once.
const KEPT_BYTES: usize = 1 << 16;

/// Equal for weights with equal contents, also of different plans, for as long as one of those plans lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WeightKey([u8; 32]);

/// The source of a plan's constant buffers.
pub struct Weights<'a> {
    plan: &'a Plan,
    constants: Vec<Constant>,
}

struct Constant {
    key: WeightKey,
    /// The setup kernels that fill it, in order.
    writers: Vec<usize>,
    is_read_by_setup: bool,
    kept: OnceLock<Bytes>,
}

impl WeightKey {
    fn of(value: impl Hash) -> Self {
        let mut digest = Digest::default();
        value.hash(&mut digest);
        Self(blake3::hash(&digest.0).into())
    }

    /// Names a buffer as it is before the setup.
    fn at_first(buffer: &Buffer) -> Self {
        let size = (buffer.dtype, buffer.elements);
        match &buffer.place {
            Place::Stored(tensor) if buffer.bytes() > HASHED_BYTES => {
                Self::of((0, size, tensor.bytes().as_ptr()))
            }
            Place::Stored(tensor) => Self::of((1, size, tensor.bytes())),
            _ => Self::of((2, size)),
        }
    }
}

impl<'a> Weights<'a> {
    /// Runs nothing yet.
    pub fn new(plan: &'a Plan) -> Self {
        let constant = |buffer| Constant {
            key: WeightKey::at_first(buffer),
            writers: Vec::new(),
            is_read_by_setup: false,
            kept: OnceLock::new(),
        };
        let mut constants = plan.buffers.iter().map(constant).collect_vec();
        for (position, kernel) in plan.setup.iter().enumerate() {
            // Buffers are numbered as the kernel meets them, which is the same in every plan.
            let (mut numbers, mut keys) = (HashMap::new(), Vec::new());
            let work = kernel.work.with_buffers(&mut |id| {
                *numbers.entry(id).or_insert_with(|| {
                    keys.push(constants[id.0].key);
                    BufferId(keys.len() - 1)
                })
            });
            let step = WeightKey::of((work, keys));
            kernel.reads().into_iter().for_each(|id| constants[id.0].is_read_by_setup = true);
            for id in kernel.writes() {
                constants[id.0].key = WeightKey::of((step, numbers[&id]));
                constants[id.0].writers.push(position);
            }
        }
        Self { plan, constants }
    }

    /// Names the contents of a constant buffer without making them.
    pub fn key(&self, id: BufferId) -> WeightKey {
        self.constants[id.0].key
    }

    /// The contents of a constant buffer. It uses all cores, and may be called from several threads.
    pub fn bytes(&self, id: BufferId) -> Result<Bytes> {
        let plan = self.plan;
        let (recipe, ready) = self.recipe(id);
        if let Some(bytes) = ready.get(&id) {
            return Ok(bytes.clone());
        }
        let mut blocks = HashMap::new();
        for kernel in recipe.iter().map(|&position| &plan.setup[position]) {
            let (runnable, written) = (Runnable::new(plan, kernel, None), kernel.writes());
            let (mut lent, mut memory) = (Vec::new(), Memory::new());
            for &buffer in runnable.buffers.iter().unique() {
                match ready.get(&buffer).filter(|_| !written.contains(&buffer)) {
                    Some(bytes) => _ = memory.insert(buffer, Span::readable(bytes)),
                    None => {
                        let block =
                            blocks.remove(&buffer).map_or_else(|| Block::zeroed(plan[buffer].bytes()), Ok);
                        lent.push((buffer, block?));
                    }
                }
            }
            memory.extend(lent.iter_mut().map(|(buffer, block)| (*buffer, Span::writable(block.as_mut()))));
            runnable.run(&memory)?;
            drop(memory);
            blocks.extend(lent);
        }
        ready.values().for_each(|bytes| truexec_tensor::release_pages(bytes));
        for (buffer, block) in &blocks {
            let Constant { writers, is_read_by_setup, kept, .. } = &self.constants[buffer.0];
            if *is_read_by_setup && writers.len() == 1 && block.as_ref().len() <= KEPT_BYTES {
                kept.get_or_init(|| Bytes::copy_from_slice(block.as_ref()));
            }
        }
        blocks.remove(&id).map_or_else(|| Block::zeroed(plan[id].bytes()), Ok).map(Bytes::from)
    }

    /// The setup kernels that must run for `id`, in order, and the buffers on the way that are there already.
    fn recipe(&self, id: BufferId) -> (BTreeSet<usize>, HashMap<BufferId, Bytes>) {
        let (mut needed, mut ready, mut pending) = (BTreeSet::new(), HashMap::new(), vec![id]);
        while let Some(buffer) = pending.pop() {
            let Constant { writers, kept, .. } = &self.constants[buffer.0];
            let stored = if let Place::Stored(tensor) = &self.plan[buffer].place {
                Some(tensor.bytes())
            } else {
                None
            };
            if let Some(bytes) = stored.or(kept.get()) {
                ready.insert(buffer, bytes.clone());
                continue;
            }
            for &position in writers {
                if needed.insert(position) {
                    pending.extend(self.plan.setup[position].reads());
                }
            }
        }
        (needed, ready)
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

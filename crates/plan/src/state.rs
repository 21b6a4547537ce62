//! Gives each state its next value.
//!
//! An [`Op::Update`] of a state is stored in place, and so is the next value of a state that nothing reads. Any other
//! is written to the arena, and copied over the state when all kernels have read that.

use crate::layout::{Arrangement, Layout};
use crate::{Action, BufferId, Fused, Kernel, Options, Place, Program, ROW, Work};
use truexec_ir::{Index, Op, Value};

/// A state's next value, which waits in the arena.
pub struct Commit {
    next: BufferId,
    state: BufferId,
}

/// Decides where the outputs that are states are written.
pub fn place(layout: &mut Layout, options: &Options) -> Vec<Commit> {
    let (graph, mut commits) = (layout.graph, Vec::new());
    let is_read = |value: Value| {
        let mut readers = graph.nodes.iter().flat_map(|node| &node.inputs);
        readers.any(|&input| input == value) || graph.outputs.iter().any(|&(_, output)| output == value)
    };
    for (name, input) in graph.inputs.iter().filter(|(name, _)| options.states.contains_key(name)) {
        let Some(&(_, next)) = graph.outputs.iter().find(|(output, _)| output == name) else { continue };
        let state = layout.given[input.0].clone().expect("an input is given");
        match graph[next].op {
            _ if next == *input || graph[next].elements() == 0 => {}
            Op::Update(_) if graph[next].inputs[0] == *input => layout.given[next.0] = Some(state),
            _ if !is_read(*input) => layout.store_at(next, state),
            _ => {
                let arrangement = Arrangement::row_major(&graph[next].shape);
                let waiting = layout.locate(next, options.states[name], arrangement, Place::Arena(0));
                commits.push(Commit { next: waiting.buffer, state: state.buffer });
                layout.store_at(next, waiting);
            }
        }
    }
    commits
}

impl Commit {
    /// The kernel that makes the copy.
    pub fn kernel(&self, layout: &Layout) -> Kernel {
        let (state, mut program) = (&layout.buffers[self.state.0], Program::default());
        let element = Index::var(ROW, state.elements);
        let value = program.push(Action::Load(self.next, element.clone()), state.dtype);
        program.push(Action::Store(self.state, element, value), state.dtype);
        let work = Work::Fused(Fused { rows: state.elements, columns: 1, program });
        let bytes = work.bytes(&layout.buffers);
        Kernel { work, live: None, origins: Vec::new(), flops: 0, bytes, precision: None, fallback: None }
    }
}

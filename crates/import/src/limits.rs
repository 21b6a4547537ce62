//! The limits that turn a hostile or mistaken model into a quick refusal.

/// The most axes that a tensor may have.
pub const MAX_AXES: usize = 16;
/// How deep functions, branches and loops may lie within each other.
pub const MAX_NESTING: usize = 32;
/// The most steps of one loop or recurrent layer.
pub const MAX_STEPS: usize = 10_000;
/// The most nodes, once functions are inlined and loops unrolled.
pub const MAX_NODES: usize = 1_000_000;
/// The most elements of a tensor or table that is computed while importing.
pub const MAX_FOLDED_ELEMENTS: usize = 1 << 26;
/// The most elements of a tensor that a tail computes.
pub const MAX_TAIL_ELEMENTS: usize = 1 << 30;
/// The most elements that a tensor may have room for, if data decides how many it has.
pub const MAX_COUNTED_ELEMENTS: usize = 1 << 29;
/// The greatest size, stride or padding that a node may ask for.
pub const MAX_SIZE: usize = i32::MAX as usize;
/// The most elements of an input whose values may be bound like a shape.
pub const MAX_BOUND_ELEMENTS: usize = 2 * MAX_AXES;

/// Fails if a loop or a recurrent layer of so many `steps` is beyond [`MAX_STEPS`].
pub(crate) fn check_steps(steps: usize) -> anyhow::Result<()> {
    anyhow::ensure!(steps <= MAX_STEPS, "it takes over {MAX_STEPS} steps, which is the limit for unrolling");
    Ok(())
}

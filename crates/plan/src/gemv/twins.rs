//! Runs two GEMVs of the same activations and sizes as one, as the gate and the value of a gated MLP.

use crate::merge::appended;
use crate::{Action, Gemv, Twin, Work};

/// `first` with `next` as its twin. The epilogue of that may read what the first one stores at its own column.
pub fn joined(first: &Gemv, next: &Work) -> Option<Gemv> {
    let Work::Gemv(second) = next else { return None };
    let layout = |gemv: &Gemv| {
        let packing = gemv.packed.map(|packed| (packed.blocks, packed.zeros.is_some()));
        (gemv.precision, [gemv.m, gemv.n, gemv.k, gemv.weights.row_stride], packing)
    };
    (layout(first) == layout(second) && first.prologue == second.prologue).then_some(())?;
    let mut epilogue = second.epilogue.clone();
    let accumulators = epilogue.instructions.iter_mut().filter(|step| step.action == Action::Accumulator);
    accumulators.for_each(|step| step.action = Action::Twin);
    let twin = second.sides().next().map(Twin::Other);
    Some(Gemv { twin, epilogue: appended(&first.epilogue, &epilogue)?, ..first.clone() })
}

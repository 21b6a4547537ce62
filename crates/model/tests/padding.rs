//! The padding proof on tensor graphs. `tests/commands/test_padding.py` tries it on models.

use anyhow::Result;
use truexec_ir::{Builder, Graph, ReduceOp, ScalarOp};
use truexec_model::padding::{Filler, unchanged_outputs};
use truexec_tensor::DType;

/// The plain sum and the masked sum of `length` tokens.
fn sums(length: usize) -> Result<Graph> {
    let mut builder = Builder::default();
    let [x, mask] = ["x", "mask"].map(|name| builder.input(name, DType::F32, &[length]));
    let masked = builder.map(ScalarOp::Mul, &[x, mask])?;
    let [plain, masked] = [x, masked].map(|terms| builder.reduce(ReduceOp::Sum, terms, &[0], false));
    Ok(builder.finish([("plain".into(), plain?), ("masked".into(), masked?)]))
}

#[test]
fn only_a_mask_hides_tokens_that_are_not_zeros() -> Result<()> {
    let (exact, padded) = (sums(3)?, sums(8)?);
    assert_eq!(unchanged_outputs(&exact, &padded, Filler::Zeros)?, [true, true]);
    assert_eq!(unchanged_outputs(&exact, &padded, Filler::Anything)?, [false, true]);
    Ok(())
}

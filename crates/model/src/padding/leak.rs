//! How much of the masked tokens a term holds.

use truexec_ir::Value;
use truexec_tensor::DType;

/// From harmless to harmful.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Leak {
    None,
    /// Integers of a masked token. A plan has these whether or not it skips the token.
    Ids,
    /// An activation of a masked token.
    Activation,
    /// Activations of masked and of other tokens, which first met at this node.
    Mixed(Option<Value>),
}

impl Leak {
    pub fn of_input(dtype: DType) -> Self {
        if dtype.is_float() { Self::Activation } else { Self::Ids }
    }

    /// Of a formula on `operands`, that also runs over `pieces` of an axis.
    pub fn of_formula(dtype: DType, operands: impl Iterator<Item = Self>, pieces: &[Self]) -> Self {
        let of_pieces =
            match (pieces.iter().copied().max().unwrap_or(Self::None), pieces.contains(&Self::None)) {
                // A count over all tokens, such as RoBERTa's positions.
                (Self::Ids, true) => Self::None,
                (Self::Activation, true) => Self::Mixed(None),
                (worst, _) => worst,
            };
        match operands.fold(of_pieces, Self::max) {
            Self::Ids => Self::of_input(dtype),
            worst => worst,
        }
    }
}

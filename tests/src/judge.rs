//! Compares results element by element, so that one wrong corner of a tile cannot hide in a norm.

use anyhow::{Result, bail, ensure};
use truexec_tensor::{DType, Scalar, Tensor};

/// Integers must be equal, and so must floats that are not finite. Other floats may be off by
/// `tolerance` times their own size plus their tensor's typical one, and by a unit in their last place.
pub fn judge(outputs: &[Tensor], references: &[Tensor], tolerance: f64) -> Result<()> {
    ensure!(outputs.len() == references.len(), "{} outputs, not {}", outputs.len(), references.len());
    for (output, (got, wanted)) in outputs.iter().zip(references).enumerate() {
        let is_alike = (got.dtype(), got.shape()) == (wanted.dtype(), wanted.shape());
        ensure!(is_alike, "output {output} is {got:?}, not {wanted:?}");
        let (typical, last_place) = (typical_size(wanted), last_place(wanted.dtype()));
        let is_right = |got: Scalar, wanted: Scalar| match (got, wanted) {
            (Scalar::Float(got), Scalar::Float(wanted)) if wanted.is_finite() => {
                (got - wanted).abs() <= tolerance * (wanted.abs() + typical) + last_place * wanted.abs()
            }
            _ => got == wanted || got.to_f64().is_nan() && wanted.to_f64().is_nan(),
        };
        let mut wrong = (0..got.len()).filter(|&at| !is_right(got.get(at), wanted.get(at)));
        if let Some(at) = wrong.next() {
            let (count, element, reference) = (wrong.count() + 1, got.get(at), wanted.get(at));
            bail!(
                "{count} elements of output {output} are wrong; at {at}, {element} is not {reference}\n{got:?}"
            );
        }
    }
    Ok(())
}

/// The upper quartile of the sizes that are neither zero nor infinite.
fn typical_size(tensor: &Tensor) -> f64 {
    let mut sizes: Vec<_> =
        tensor.scalars().map(|x| x.to_f64().abs()).filter(|size| size.is_normal()).collect();
    sizes.sort_unstable_by(f64::total_cmp);
    sizes.get(sizes.len() * 3 / 4).copied().unwrap_or(1.0)
}

fn last_place(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 1.0 / 1024.0,
        DType::Bf16 => 1.0 / 128.0,
        _ => 0.0,
    }
}

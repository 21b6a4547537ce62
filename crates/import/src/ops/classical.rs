//! The numeric operators of `ai.onnx.ml`, which exports of scikit-learn and of boosted trees are made of.

use super::reduction::extreme_position;
use super::{Operator, many, one, trees};
use crate::call::{Call, missing};
use crate::expr::Expr;
use anyhow::{Context, Result, ensure};
use truexec_ir::ReduceOp::{Max, Sum};
use truexec_tensor::DType;

pub const OPERATORS: &[Operator] = &[
    one("ai.onnx.ml.ArrayFeatureExtractor", extract_features),
    one("ai.onnx.ml.Binarizer", binarize),
    one("ai.onnx.ml.Imputer", impute).note("of floats"),
    many("ai.onnx.ml.LinearClassifier", linear_classifier).note("with integer labels"),
    one("ai.onnx.ml.LinearRegressor", |op| transformed(op, linear(op, op.count("targets", Some(1))?)?)),
    one("ai.onnx.ml.Normalizer", normalize),
    one("ai.onnx.ml.Scaler", scale),
    many("ai.onnx.ml.TreeEnsembleClassifier", trees::classifier).note("with integer labels"),
    one("ai.onnx.ml.TreeEnsembleRegressor", trees::regressor),
    one("ai.onnx.ml.ZipMap", zip_map).note("its result stays a tensor, with a column for each class"),
];

/// The first input as `[samples, features]`.
pub fn samples(op: Call) -> Result<Expr> {
    let x = op.input(0)?.as_float();
    if x.rank() == 1 { x.unsqueeze(0) } else { x.dims::<2>().map(|_| x) }
}

/// A list of numbers in the type of `like`, or zero if the node has none.
pub fn list<'a>(op: Call<'a>, name: &'static str, like: Expr<'a>) -> Result<Expr<'a>> {
    match op.floats(name).filter(|numbers| !numbers.is_empty()) {
        Some(numbers) => op.table(like.dtype(), &[numbers.len()], |k| numbers[k]),
        None => Ok(like.number(0)),
    }
}

/// The integer labels of the classes, from the attribute `name`.
pub fn class_labels<'a>(op: Call<'a>, name: &'static str) -> Result<Expr<'a>> {
    let has_texts = op.texts("classlabels_strings").is_some_and(|texts| !texts.is_empty());
    ensure!(!has_texts, "its labels are strings, which are not supported; train it on integer labels");
    let labels = op.ints(name).with_context(|| missing(name))?;
    op.table(DType::I64, &[labels.len()], |k| labels[k])
}

/// Each sample's label with the greatest of `scores[samples, classes]`.
pub fn best_label<'a>(op: Call<'a>, labels: Expr<'a>, scores: Expr<'a>) -> Result<Expr<'a>> {
    labels.take(0, extreme_position(op, scores, 1, Max, false)?.at(1, 0)?)
}

pub fn transformed<'a>(op: Call<'a>, scores: Expr<'a>) -> Result<Expr<'a>> {
    let result = match op.choice("post_transform", &["NONE", "LOGISTIC", "SOFTMAX"])? {
        "LOGISTIC" => scores.sigmoid(),
        "SOFTMAX" => scores.softmax(&[1])?,
        _ => scores,
    };
    Ok(result.cast(DType::F32))
}

fn extract_features(op: Call) -> Result<Expr> {
    let [x, indices] = op.inputs()?;
    let x = if x.shape_of_at_least(1)?.len() == 1 { x.unsqueeze(0)? } else { x };
    x.take(x.rank() - 1, indices.flattened()?)
}

fn binarize(op: Call) -> Result<Expr> {
    let x = op.input(0)?;
    Ok(x.as_float().gt(op.float("threshold").unwrap_or(0.0)).cast(x.dtype()))
}

fn impute(op: Call) -> Result<Expr> {
    let (x, absent) = (op.input(0)?, op.float("replaced_value_float").unwrap_or(0.0));
    let is_absent = if absent.is_nan() { x.is_nan() } else { x.equals(absent) };
    Ok(x.unless(is_absent, list(op, "imputed_value_floats", x)?))
}

fn linear(op: Call, targets: usize) -> Result<Expr> {
    let x = samples(op)?;
    let weights = list(op, "coefficients", x)?.reshape(&[targets, x.shape()[1]])?;
    Ok(x.matmul_transposed(weights)? + list(op, "intercepts", x)?)
}

fn linear_classifier(op: Call) -> Result<Vec<Expr>> {
    op.ignore(&["multi_class"]);
    let labels = class_labels(op, "classlabels_ints")?;
    let scores = linear(op, labels.elements())?;
    Ok(vec![best_label(op, labels, scores)?, transformed(op, scores)?])
}

fn normalize(op: Call) -> Result<Expr> {
    let x = op.input(0)?.as_float();
    let last = [x.shape_of_at_least(1)?.len() - 1];
    let size = match op.choice("norm", &["MAX", "L1", "L2"])? {
        "MAX" => x.reduce(Max, &last)?,
        "L1" => x.abs().reduce(Sum, &last)?,
        _ => (x * x).reduce(Sum, &last)?.sqrt(),
    };
    Ok((x / size.unless(size.equals(0.0), 1.0)).cast(DType::F32))
}

fn scale(op: Call) -> Result<Expr> {
    ensure!(op.floats("scale").is_some(), missing("scale"));
    let x = op.input(0)?.as_float();
    Ok(((x - list(op, "offset", x)?) * list(op, "scale", x)?).cast(DType::F32))
}

fn zip_map(op: Call) -> Result<Expr> {
    op.ignore(&["classlabels_int64s", "classlabels_strings"]);
    op.note("ZipMap gives a tensor with a column for each class, and not a list of maps");
    op.input(0)
}

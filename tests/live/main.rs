//! One import with live axes against an import at each size, with NaNs and wild indices beyond the live extents.

mod text;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use itertools::{Itertools, izip};
use std::collections::BTreeMap;
use truexec_import::{Bindings, BrokenAssumption, Imported, NoRule, import};
use truexec_ir::evaluate;
use truexec_onnx::{Model, ValueInfo};
use truexec_tensor::{DType, Scalar, Tensor};
use truexec_tests::evaluate_live;

/// Each letter is a live size, with its min and its bound.
const SIZES: [(char, usize, usize); 4] = [('b', 1, 3), ('s', 3, 18), ('p', 0, 5), ('t', 3, 20)];
const INPUTS: [(&str, DType, &str); 6] = [
    ("x", DType::F32, "bs4"),
    ("past", DType::F32, "bp4"),
    ("total", DType::F32, "bt1"),
    ("ids", DType::I64, "bs"),
    ("rows", DType::F32, "s4"),
    ("image", DType::F32, "b466"),
];

const MODELS: &[&str] = &[
    "y = ReduceMean(x, [0,1])",
    "y = ReduceMax(past, [1]) keepdims=0",
    "y = ArgMin(x) axis=1",
    "y = LogSoftmax(x) axis=1",
    "y = CumSum(x, 1) reverse=1 exclusive=1",
    "y = LayerNormalization(x, w4, w4)",
    "k = Transpose(x) perm=[0,2,1]; s = MatMul(x, k); p = Softmax(s); y = MatMul(p, x)",
    "y = Gemm(rows, rows, w4) transA=1",
    "y = Einsum(x, past) equation=bsd,bpe->de",
    "y, keys = Attention(x, x, x) q_num_heads=2 kv_num_heads=2 is_causal=1",
    "r = Reshape(x, [-1,4]); h = MatMul(r, w4x4); s = Shape(x); y = Reshape(h, s)",
    "r = Reshape(x, [-1,4]); y = Gemm(r, w4x4, w4)",
    "r = Reshape(x, [-1,2,2]); p = Softmax(r); c = Concat(p, r) axis=1; s = Shape(ids); u = Concat(s, [8]) axis=0; y = Reshape(c, u)",
    "f = Reshape(ids, [-1]); e = Gather(w3x4, f); r = Reshape(x, [-1,4]); a = Add(e, r); s = Shape(x); y = Reshape(a, s)",
    "r = Reshape(x, [-1,4]); m = ReduceMax(r, [0]); d = Sub(r, m); c = CumSum(d, 0); s = Shape(x); y = Reshape(c, s)",
    "t = Transpose(x) perm=[1,0,2]; q = Reshape(t, [-1,4]); r = Reshape(x, [-1,4]); a = Add(q, r); s = Shape(t); y = Reshape(a, s)",
    "r = Reshape(x, [-1,4]); e = Exp(r); t = Transpose(x) perm=[1,0,2]; s = Shape(t); y = Reshape(e, s)",
    "y = Reshape(x, [0,-1,2])",
    "t = Transpose(x); y = Flatten(t) axis=1",
    "y = Concat(past, x, x) axis=1",
    "y = Concat(w2x4, rows, w1x4) axis=0",
    "n = Shape(rows) end=1; k = Sub([18], n); s = Concat(k, [4]) axis=0; z = Expand(0.5, s); y = Concat(rows, z) axis=0",
    "n = Shape(past) start=1 end=2; z = Slice(w5x4, n, [5]); p = ReduceSum(past, [0]) keepdims=0; y = Concat(p, z, p) axis=0",
    "j = Concat(past, x) axis=1; y = Mul(j, total)",
    "y = Slice(x, [-1,1], [9999,-1], [1,2])",
    "y = Slice(x, [-2], [-9999], [1], [-2])",
    "y = Slice(x, [1], [7], [1], [3])",
    "n = Shape(x) start=1 end=2; table = Slice(w18x4, [0], n); y = Add(x, table)",
    "n = Shape(past) start=1 end=2; short = Slice(x, [0], n, [1]); a = Exp(short); b = Exp(x); y = Concat(a, b) axis=1",
    "n = Shape(past) start=1 end=2; e = Add(n, [1]); short = Slice(image, [1], e, [2]); all = Slice(image, [1], [9], [2]); a = Softmax(short); b = Softmax(all); y = Concat(a, b) axis=2",
    "s = Cast([1,2,1]) to=1; y = Resize(past, , s) mode=linear",
    "a, b = Split(x) axis=1 num_outputs=2",
    "s = Shape(x); n = Gather(s, 1); r = Range(1, n, 2); y = Gather(x, r) axis=1",
    "s = Shape(x); n = Gather(s, 1); f = Cast(n) to=1; h = Div(f, 4.0); c = Ceil(h); y = Range(0.0, c, 1.0)",
    "s = Shape(ids); one = ConstantOfShape(s); e = Expand(one, [2,1,1]); y = Tile(e, [1,2,3])",
    "n = Size(x); f = Cast(n) to=1; y = Mul(rows, f)",
    "y = Pad(x, [0,2,1,1,3,0], 0.5)",
    "y = Pad(x, [0,2,0,0,1,0]) mode=reflect",
    "n = Shape(rows); pads = Concat(n, [1,0]) axis=0; y = Pad(rows, pads) mode=edge",
    "y = Trilu(x, 1)",
    "y = Gather(w3x4, ids)",
    "y = Gather(x, -1) axis=1",
    "i = Unsqueeze(ids, [2]); y = GatherElements(x, i) axis=1",
    "i = Unsqueeze(ids, [2]); y = GatherND(x, i) batch_dims=1",
    "i = Unsqueeze(ids, [2]); y = ScatterND(rows, i, x)",
    "i = Unsqueeze(ids, [2]); y = ScatterND(w3x4, i, x) reduction=add",
    "u = Unsqueeze(ids, [2]); i = Expand(u, [4]); y = ScatterElements(x, i, x) axis=1 reduction=max",
    "values, places = TopK(x, [3]) axis=1 largest=0",
    "n = Shape(x) end=1; values, places = TopK(x, n) axis=1",
    "y = NonZero(ids)",
    "g = Greater(x, 0.0); f = Reshape(g, [-1]); y = Compress(x, f)",
    "g = Greater(x, 0.0); n = NonZero(g); i = Transpose(n); s = Shape(i) end=1; u = Expand(9.0, s); y = ScatterND(x, i, u)",
    "s = Transpose(x) perm=[0,2,1]; y = NonMaxSuppression(x, s, [5], 0.1, -0.2)",
    "b = Unsqueeze(rows, [0]); r = ReduceSum(rows, [1]); s = Reshape(r, [1,1,-1]); k = NonMaxSuppression(b, s, [9], 0.1); n = Shape(k); y = ConstantOfShape(n)",
    "t = Transpose(x) perm=[0,2,1]; y = Conv(t, w2x4x3, w2) pads=[1,2] strides=[2]",
    "t = Transpose(x) perm=[0,2,1]; y = ConvTranspose(t, w4x2x4, w2) pads=[1,1] strides=[2]",
    "t = Transpose(x) perm=[0,2,1]; y = GroupNormalization(t, w4, w4) num_groups=2",
    "t = Transpose(x) perm=[0,2,1]; y = MaxPool(t) kernel_shape=[3] pads=[1,1] strides=[2]",
    "t = Transpose(x) perm=[0,2,1]; y = AveragePool(t) kernel_shape=[2] pads=[0,1] count_include_pad=1",
    "s = Concat([1], [3], [1]) axis=0; f = Cast(s) to=1; y = Resize(x, , f) mode=linear",
    "s = Cast([10,7,10]) to=1; f = Div(s, 10.0); y = Resize(x, , f) mode=cubic",
    "s = Shape(x); twice = Mul(s, [1,2,1]); y = Resize(x, , , twice)",
    "y = STFT(total, 2, w3)",
    "y, hidden = LSTM(x, w2x8x4, w2x8x2) direction=bidirectional layout=1 hidden_size=2",
    "c = Conv(image, w4x4x3x3); p = MaxPool(c) kernel_shape=[2,2]; g = GlobalAveragePool(p); y = Flatten(g)",
    "n = Shape(image) end=2; s = Concat(n, [9,4]) axis=0; y = Resize(image, , , s) mode=linear",
    "g = Reshape(x, [0,0,2,2]); y = GridSample(image, g)",
    "s = Shape(rows) end=1; i = Expand(0, s); y = RoiAlign(image, rows, i) sampling_ratio=2",
];

type Shapes = BTreeMap<String, Vec<usize>>;

fn shapes(size_of: impl Fn(char) -> usize) -> Shapes {
    let size = |letter: char| letter.to_digit(10).map_or_else(|| size_of(letter), |digit| digit as usize);
    INPUTS.iter().map(|(name, _, axes)| (name.to_string(), axes.chars().map(size).collect())).collect()
}

fn model(text: &str) -> Model {
    text::model(INPUTS.map(|(name, dtype, axes)| ValueInfo::new(name, dtype, vec!["any"; axes.len()])), text)
}

fn import_live(model: &Model) -> Result<Imported> {
    let size = |letter| SIZES.iter().find(|(own, ..)| *own == letter);
    let mut bindings = Bindings { shapes: shapes(|letter| size(letter).unwrap().2), ..Bindings::default() };
    for (name, _, axes) in INPUTS {
        for (axis, (letter, min, _)) in
            axes.chars().enumerate().filter_map(|(axis, letter)| Some((axis, size(letter)?)))
        {
            bindings = bindings.with_live_axis(name, axis, &letter.to_string(), *min);
        }
    }
    import(model, &bindings, &evaluate)
}

fn check(text: &str) -> Result<()> {
    let (model, mut rng) = (model(text), Rng::with_seed(7));
    let live = import_live(&model)?;
    ensure!(live.live.capacities().next().is_none(), "a size has lost its bound");
    for trial in 0..6 {
        let pick = |&(letter, min, max)| {
            (letter, [min, max].get(trial).copied().unwrap_or_else(|| rng.usize(min..=max)))
        };
        let mut sizes: BTreeMap<_, _> = SIZES.iter().map(pick).collect();
        sizes.insert('p', sizes[&'p'].min(20 - sizes[&'s']));
        sizes.insert('t', sizes[&'p'] + sizes[&'s']);
        let shapes = shapes(|letter| sizes[&letter]);
        let inputs = INPUTS.map(|(name, dtype, _)| {
            Tensor::from_fn(dtype, &shapes[name][..], |_| {
                if dtype.is_float() { (rng.f64() - 0.5).into() } else { rng.i64(-3..3).into() }
            })
        });
        let exact = import(
            &model,
            &Bindings { shapes: shapes.clone(), waits_for_data: true, ..Bindings::default() },
            &evaluate,
        )?;
        let head = evaluate(&exact.graph, &inputs)?;
        let wanted = exact.tail.map_or(Ok(head.clone()), |tail| tail.run(&head, &evaluate))?;
        for (found, wanted) in evaluate_live(&live, &shapes, &inputs)?.iter().zip_eq(&wanted) {
            let is_close = |(a, b): (Scalar, Scalar)| a == b || (a.to_f64() - b.to_f64()).abs() < 1e-5;
            let agrees =
                found.shape() == wanted.shape() && izip!(found.scalars(), wanted.scalars()).all(is_close);
            ensure!(agrees, "at {sizes:?} it gives {found:?}, and not {wanted:?}");
        }
    }
    Ok(())
}

#[test]
fn live_axes_change_no_result() {
    let failures = MODELS.iter().filter_map(|text| check(text).context(*text).err());
    assert_eq!(failures.map(|error| format!("{error:#}\n")).join(""), "");
}

#[test]
fn an_operator_without_a_rule_is_named() {
    for (text, operator) in [
        ("t = Transpose(x) perm=[0,2,1]; y = MaxPool(t) kernel_shape=[2] ceil_mode=1", "MaxPool"),
        ("r = Relu(x); y = Hardmax(r) axis=1", "Hardmax"),
        ("y = Add(x, w18x4)", "Add"),
    ] {
        let error = import_live(&model(text)).unwrap_err();
        assert_eq!(
            error.downcast_ref::<NoRule>().map(|refusal| &*refusal.operator),
            Some(operator),
            "{error:#}"
        );
    }
}

#[test]
fn sizes_that_break_an_assumption_are_refused() -> Result<()> {
    let live = import_live(&model("j = Concat(past, x) axis=1; y = Mul(j, total)"))?.live;
    let error = live.resolve(&shapes(|letter| if letter == 'b' { 1 } else { 4 })).unwrap_err();
    assert!(error.is::<BrokenAssumption>(), "{error:#}");
    Ok(())
}

"""Engines for a range of shapes, and `--skip-padding`: right at every shape, and no request compiles."""

import numpy as np
import pytest
from engine_models import attention, floats, model, sentences
from test_padding import RIGHT, WEIGHTS, WRONG, masked, sample

from driver import error, reference

RANGE = ["-o", "e", "--min-shapes", "x:1x1x4", "--shapes", "x:2x9x4", "--max-shapes", "x:3x70x4"]
SKIPPING = ["-o", "e", "--skip-padding", "--shapes", "x:3x24x4"]
FP16_ERROR = 5e-3
LEAKS = [
    "no mask",
    "a mask that is too mild",
    "an unmasked convolution",
    "a backward LSTM",
    "the places of the best tokens",
]


def compiling(truexec):
    return truexec.json("inspect", "e")["engine"]["compiling"]


def text(lengths, length, left=False):
    mask = (np.arange(length) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 2000, mask.shape)
    return {
        "input_ids": ids,
        "attention_mask": mask[:, :: -1 if left else 1].copy(),
        "token_type_ids": 0 * ids,
    }


def with_zeros(outputs, mask):
    """The outputs of an engine that skips padding."""
    return {name: (y.T * (mask != 0).T).T if y.shape[:2] == mask.shape else y for name, y in outputs.items()}


@pytest.mark.parametrize("name", [*RIGHT, *WRONG])
def test_every_shape_of_a_range_is_right(truexec, name):
    network = masked((RIGHT | WRONG)[name])
    truexec("build", truexec.save(network), *RANGE)
    for inputs in [sample(1, 1), sample(3, 7), sample(2, 41)]:
        got, wanted = truexec.run("e", inputs)["y"], reference(network, inputs)["y"]
        np.testing.assert_allclose(
            got, wanted, rtol=2e-3 if "lowered" in name else 1e-4, atol=1e-5, strict=True
        )


def test_no_request_of_a_range_compiles(truexec, minilm):
    truexec("build", minilm, "-o", "e", "--shapes", "*:2x8", "--max-shapes", "*:4x40")
    assert compiling(truexec) is None
    mix = [word for shape in ["1x1", "3x7", "4x40"] for word in ("--mix", f"*:{shape}")]
    report = truexec.json("bench", "e", *mix, "--iterations", 3, "--warm-up", 0)
    assert not report.get("compilations") and not report.get("padding")
    inputs = text([7, 0, 3], 7)
    assert error(truexec.run("e", inputs), reference(minilm, inputs)) < 1e-4


@pytest.mark.parametrize("order", ["0, 1, 2", "1, 0, 2"])
def test_tokens_that_are_flattened_for_a_gemm_are_packed(truexec, order):
    layer = f"""t = Transpose<perm = [{order}]>(x) sizes = Shape(t) f = Reshape(t, rows) g = Gemm(f, w, bias)
        r = Reshape(g, sizes) y = Transpose<perm = [{order}]>(r)"""
    network, inputs = masked(layer), sample(2, 11)
    truexec("build", truexec.save(network), *RANGE)
    assert "210 tokens" in truexec("inspect", "e").stdout
    assert error(truexec.run("e", inputs), reference(network, inputs)) < 1e-3
    assert "not all padding" not in truexec("build", "model.onnx", *SKIPPING).stderr


def test_the_build_says_what_will_compile(truexec):
    network = model("(float[batch, 4, h, w] x) => (y) { y = Relu(x) }")
    done = truexec("build", truexec.save(network), "-o", "e", "--max-shapes", "2x4x8x8")
    assert "two sizes of `x` vary" in done.stderr and "two sizes" in compiling(truexec)
    network = model("(float[batch, 4, n] x) => (y) { y = Conv(x, taps) }", **WEIGHTS)
    truexec("build", truexec.save(network), "-o", "e", "--min-shapes", "1x4x3", "--max-shapes", "2x4x80")
    assert "nothing: every shape of the range is ready" in truexec("inspect", "e").stdout


def test_an_empty_batch_gives_empty_outputs(truexec):
    network = masked(RIGHT["additive mask"])
    truexec("build", truexec.save(network), "-o", "e", "--min-shapes", "x:0x1x4", "--max-shapes", "x:3x9x4")
    assert truexec.run("e", sample(0, 5))["y"].shape == (0, 5, 4)


@pytest.mark.parametrize("name", ["additive mask", "causal without the mask", "mean pooling", "first token"])
def test_skipped_padding_changes_no_unmasked_output(truexec, name):
    network = masked(
        RIGHT[name].replace("MatMul(p, h)", "MatMul(p, g) ").replace("p = ", "g = MatMul(h, w) p = ")
    )
    truexec("build", truexec.save(network), *SKIPPING)
    mask = np.zeros((3, 24), np.int64)
    mask[0, :5], mask[1, 19:], mask[2, [3, 4, 9]] = 1, 1, 1
    inputs = {"x": floats(3, 24, 4), "mask": mask}
    assert error(truexec.run("e", inputs), with_zeros(reference(network, inputs), mask)) < 1e-5


@pytest.mark.parametrize(
    ("after", "is_packed"),
    [
        ("s = Where(is_row, scores, low) p = Softmax(s) y = MatMul(p, g)", True),
        # Here it matters what the padding was made.
        ("t = Transpose<perm = [0, 2, 1]>(g) y = Conv<pads = [1, 1]>(t, taps)", False),
        ("y = ReduceMax<axes = [1]>(g)", False),
    ],
)
def test_layers_after_a_product_with_the_mask_run_once(truexec, after, is_packed):
    layers = "a = MatMul(kept, w) b = Add(a, bias) r = Tanh(b) c = MatMul(r, w) g = Add(c, kept)"
    network, inputs = masked(f"{layers} {after}"), sample(3, 24)
    inputs["mask"][1, 5:] = 0
    done = truexec("build", truexec.save(network), *SKIPPING, "--dump-plan")
    assert done.stdout.count("matmul M=72 N=4 K=4") == 2
    assert ("not all padding is skipped" not in done.stderr) == is_packed
    assert error(truexec.run("e", inputs), with_zeros(reference(network, inputs), inputs["mask"])) < 1e-5


@pytest.mark.parametrize("name", LEAKS)
def test_padding_that_may_show_is_not_skipped(truexec, name):
    saying = ["the padding cannot be skipped", "`culprit`", "without --skip-padding"]
    truexec.fails("build", truexec.save(masked(WRONG[name])), *SKIPPING, saying=saying)


@pytest.mark.parametrize(
    "quotient", ["k = Mul(g, column) u = Div(k, norm)", "k = Div(column, norm) u = Mul(k, g)"]
)
def test_a_skipped_token_is_never_divided_by(truexec, quotient):
    network = masked(f"g = MatMul(h, w) norm = ReduceL2<axes = [2]>(g) {quotient} y = ReduceSum(u, ones)")
    truexec("build", truexec.save(network), *SKIPPING)
    assert error(truexec.run("e", sample(3, 24)), reference(network, sample(3, 24))) < 1e-5


@pytest.mark.parametrize(("name", "length"), [("targets", "m"), ("decoder_x", "24")])
def test_a_mask_is_not_taken_for_that_of_another_sequence(truexec, name, length):
    ports = f"(float[batch, n, 4] x, int64[batch, n] mask, float[batch, {length}, 4] {name})"
    body = f"""m = Cast<to = 1>(mask) column = Unsqueeze(m, twos) kept = Mul(x, column)
        all = ReduceSum(kept, ones) h = Add({name}, all) y = MatMul(h, w)"""
    path = truexec.save(model(f"{ports} => (y) {{ {body} }}", **WEIGHTS))
    words = ("-o", "e", "--skip-padding", "--shapes", f"x:3x24x4,{name}:3x24x4")
    truexec.fails("build", path, *words, saying=[f"`{name}` is a sequence of its own"])


def test_skipping_needs_a_mask(truexec):
    path = truexec.save(model("(float[2, 8] x) => (y) { y = Relu(x) }"))
    truexec.fails("build", path, "-o", "e", "--skip-padding", saying=["with `mask` in its name"])


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_eight_bits_give_the_same_with_skipped_padding(truexec, precision):
    inputs, path = sentences(3, 24), truexec.save(attention())
    words = ["--precision", precision, "--calib", truexec.save_arrays(inputs), "--shapes", "*:3x24"]
    truexec("build", path, "-o", "plain", *words)
    truexec("build", path, "-o", "e", "--skip-padding", *words)
    assert (
        error(truexec.run("e", inputs), with_zeros(truexec.run("plain", inputs), inputs["mask"])) < FP16_ERROR
    )


def test_minilm_skips_padding_on_either_side(truexec, minilm):
    sizes = ["--shapes", "*:3x20", "--max-shapes", "*:4x24"]
    truexec("build", minilm, "-o", "e", "--skip-padding", "--precision", "fp16", *sizes)
    for inputs in [text([20, 1, 9], 20), text([11, 0], 13, left=True)]:
        wanted = with_zeros(reference(minilm, inputs), inputs["attention_mask"])
        assert error(truexec.run("e", inputs), wanted) < FP16_ERROR
    data = truexec.save_arrays(text([20, 1, 2], 20))
    truexec("verify", "e", "--inputs", data, "--reference", minilm)
    report = truexec.json("bench", "e", "--inputs", data, "--iterations", 1, "--warm-up", 0)
    assert report["plan"]["skipped_padding"] == "both_sides" and not report.get("padding")

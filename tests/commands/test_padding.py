"""`--pad`: what the proof accepts is right at every shape, and what it refuses names the node."""

import numpy as np
import pytest
from engine_models import floats, model
from graphs import ints

from driver import error, reference

WEIGHTS = {
    **{name: ints(value) for name, value in {"zeros": 0, "ones": 1, "twos": 2, "sevens": 7}.items()},
    **{name: np.int64(value) for name, value in {"i0": 0, "i1": 1, "last": -1}.items()},
    **{name: np.float32(value) for name, value in {"zero": 0, "one": 1, "low": -1e4, "mild": -5}.items()},
    "minus_infinity": np.float32(-np.inf),
    "w": floats(4, 4),
    "taps": floats(4, 4, 3),
    "places": floats(64, 4),
    "token": floats(1, 1, 4),
    "cell": floats(1, 16, 4),
    "rows": ints(-1, 4),
    "bias": np.float32([5, 0, 0, 0]),
}
# What the cases are made of. Nodes that a case does not use are never imported.
PARTS = """
    shape = Shape(x) length = Gather(shape, i1) lengths = Unsqueeze(length, zeros) real = Cast<to = 1>(length)
    at = Range(i0, length, i1) own = Unsqueeze(at, ones) is_past = LessOrEqual(at, own)
    m = Cast<to = 1>(mask) column = Unsqueeze(m, twos) row = Unsqueeze(m, ones) gaps = Sub(one, row)
    is_row = Cast<to = 9>(row) is_column = Cast<to = 9>(column) count = ReduceSum<keepdims = 0>(mask, ones)
    h = Add(x, bias) kept = Mul(h, column) keys = Transpose<perm = [0, 2, 1]>(h) scores = MatMul(h, keys)
"""
ATTEND = "p = Softmax(s) y = MatMul(p, h)"
BRANCH = """is_special = Equal(lengths, {})
    [culprit] y = If(is_special) <then_branch = a () => (p) {{ p = Neg(x) }},
        else_branch = b () => (q) {{ q = Identity(x) }}>"""
RIGHT = {
    "additive mask": f"b = Mul(gaps, low) s = Add(scores, b) {ATTEND}",
    "mask of minus infinity": f"s = Where(is_row, scores, minus_infinity) {ATTEND}",
    "causal without the mask": f"s = Where(is_past, scores, minus_infinity) {ATTEND}",
    "a mask that is subtracted": f"big = Neg(low) b = Where(is_row, zero, big) s = Sub(scores, b) {ATTEND}",
    "capped scores": f"c = Tanh(scores) s = Where(is_row, c, low) {ATTEND}",
    "mean pooling": "t = ReduceSum(kept, ones) n = ReduceSum(column, ones) y = Div(t, n)",
    "max pooling": "s = Where(is_column, h, low) y = ReduceMax<axes = [1]>(s)",
    "first token": "y = Gather<axis = 1>(h, i0)",
    "last token by the mask": """end = Sub(count, i1) e = Unsqueeze(end, ones)
        y = GatherND<batch_dims = 1>(h, e)""",
    "flattened for a GEMM": "f = Reshape(x, rows) g = Gemm(f, w) y = Reshape(g, shape)",
    "positions from a range": "e = Gather(places, at) y = Add(x, e)",
    "positions from the mask": "c = CumSum(mask, i1) e = Gather(places, c) y = Add(x, e)",
    "masked convolution": "t = Transpose<perm = [0, 2, 1]>(kept) y = Conv<pads = [1, 1]>(t, taps)",
    "causal convolution": "y = Conv<pads = [2, 0]>(keys, taps)",
    "a class token in front": """b = Shape<end = 1>(x) size = Concat<axis = 0>(b, ones, ones)
        t = Expand(token, size) all = Concat<axis = 1>(t, kept) y = ReduceSum(all, ones)""",
    "forward LSTM": "t = Transpose<perm = [1, 0, 2]>(x) y = LSTM<hidden_size = 4>(t, cell, cell)",
    "sorted channels": "y, order = TopK(h, twos)",
}
WRONG = {
    "no mask": "[culprit] p = Softmax(scores) y = MatMul(p, h)",
    "a mask that is too mild": "b = Mul(gaps, mild) s = Add(scores, b) [culprit] y = Softmax(s)",
    "an inverted mask": "b = Mul(row, low) s = Add(scores, b) [culprit] y = Softmax(s)",
    "every score lowered": "s = Add(scores, low) [culprit] y = Softmax(s)",
    "masked queries": "s = Where(is_column, scores, low) [culprit] y = Softmax(s)",
    "a mean behind a label": """[culprit] mean = ReduceMean<axes = [1], keepdims = 0>(x) s = Add(mean, bias)
        y = ArgMax<axis = 1, keepdims = 0>(s)""",
    "a mean of weights that a mask may leave": """big = Neg(low) b = Where(is_column, zero, big) s = Sub(x, b)
        e = Exp(s) [culprit] y = ReduceMean<axes = [1]>(e)""",
    "a mean over the batch": "[culprit] mean = ReduceMean<axes = [0]>(x) y = Sub(x, mean)",
    "a max that zeros may win": "[culprit] y = ReduceMax<axes = [1]>(kept)",
    "a scale by the length": "[culprit] y = Div(x, real)",
    "the length itself": "[culprit] y = Identity(length)",
    "a branch at one": BRANCH.format("ones"),
    "a branch at seven": BRANCH.format("sevens"),
    "the last position": "[culprit] y = Gather<axis = 1>(kept, last)",
    "rows of all samples": "[culprit] y = Reshape(kept, rows)",
    "an unmasked convolution": "[culprit] y = Conv<pads = [1, 1]>(keys, taps)",
    "a token at the end": """b = Shape<end = 1>(x) size = Concat<axis = 0>(b, ones, ones)
        t = Expand(token, size) [culprit] y = Concat<axis = 1>(kept, t)""",
    "a backward LSTM": """t = Transpose<perm = [1, 0, 2]>(h)
        [culprit] y = LSTM<hidden_size = 4, direction = "reverse">(t, cell, cell)""",
    "zero times NaN": """n = ReduceL2<axes = [2]>(x) u = Div(x, n) k = Mul(u, column)
        [culprit] y = ReduceSum(k, ones)""",
    "the best of all pairs": """g = MatMul(h, w) e = Exp(g) a = Slice(e, zeros, ones, twos)
        b = Transpose<perm = [0, 2, 1]>(a) pairs = Add(a, b) [culprit] y = ReduceMin<axes = [1]>(pairs)""",
    "the places of the best tokens": "[culprit] best, y = TopK<axis = 1>(h, ones)",
    "sorted tokens": "[culprit] y, order = TopK<axis = 1>(kept, ones)",
}
PADDED = ["-o", "e", "--pad", "--shapes", "x:3x24x4", "--max-shapes", "x:3x24x4"]


def masked(body):
    return model(f"(float[batch, n, 4] x, int64[batch, n] mask) => (y) {{ {PARTS} {body} }}", **WEIGHTS)


def sample(batch, length):
    mask = np.arange(length) < np.maximum(length - np.arange(batch), 1)[:, None]
    return {"x": floats(batch, length, 4), "mask": mask.astype(np.int64)}


def is_padded(truexec, inputs):
    words = ["--inputs", truexec.save_arrays(inputs), "--iterations", 1, "--warm-up", 0]
    return any("was padded" in note for note in truexec.json("bench", "e", *words)["notes"])


@pytest.mark.parametrize("name", RIGHT)
def test_padding_that_changes_nothing_is_proved(truexec, name):
    network = masked(RIGHT[name])
    truexec("build", truexec.save(network), *PADDED)
    for inputs in [sample(1, 1), sample(2, 5)]:
        assert error(truexec.run("e", inputs), reference(network, inputs)) < 1e-5
    assert is_padded(truexec, sample(2, 5))


@pytest.mark.parametrize("name", WRONG)
def test_padding_that_may_show_is_refused_at_its_node(truexec, name):
    path = truexec.save(masked(WRONG[name]))
    truexec.fails("build", path, *PADDED, saying=["changes the output `y`", "`culprit`"])


def test_a_size_that_the_build_did_not_foresee_is_compiled_and_not_padded(truexec):
    network = masked("five = Sub(sevens, twos) " + BRANCH.format("five"))
    truexec("build", truexec.save(network), *PADDED)
    assert is_padded(truexec, sample(2, 4)) and not is_padded(truexec, sample(2, 5))
    assert np.array_equal(truexec.run("e", sample(2, 5))["y"], -sample(2, 5)["x"])


def test_a_batch_is_padded_without_a_mask(truexec):
    text = """(float[batch, 4, 9] x) => (y) {
        c = Conv<pads = [1, 1]>(x, taps) p = MaxPool<kernel_shape = [3]>(c) y = GlobalAveragePool(p) }"""
    network, inputs = model(text, **WEIGHTS), {"x": floats(3, 4, 9)}
    truexec("build", truexec.save(network), "-o", "e", "--pad", "--shapes", "8x4x9", "--max-shapes", "8x4x9")
    assert is_padded(truexec, inputs) and error(truexec.run("e", inputs), reference(network, inputs)) < 1e-5


def test_minilm_is_padded(truexec, minilm):
    sizes = ["--shapes", "input_ids:2x32", "--max-shapes", "input_ids:2x32"]
    truexec("build", minilm, "-o", "e", "--pad", *sizes)
    ids = ints([101, 7, 8, 9, 102])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    assert is_padded(truexec, inputs) and error(truexec.run("e", inputs), reference(minilm, inputs)) < 1e-4

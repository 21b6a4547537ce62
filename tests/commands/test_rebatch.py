"""`truexec rebatch`: the result is checked again here, by ONNX Runtime."""

import numpy as np
import onnx
import pytest
from engine_models import floats, model
from graphs import ints

from driver import reference

ROWS = "(float[1, 2, 3] x) => (float[1, 6] y) { y = Reshape(x, target) }"
ATTENTION = """(float[B, 5, 8] x) => (float[B, 5, 8] y) {
    a = Transpose<perm = [1, 0, 2]>(x)
    b = Reshape(a, flat)
    c = Gemm(b, w)
    d = Reshape(c, heads)
    e = Transpose<perm = [1, 0, 2]>(d)
    f = Transpose<perm = [1, 2, 0]>(d)
    g = MatMul(queries, f)
    h = MatMul(g, e)
    i = Transpose<perm = [1, 0, 2]>(h)
    j = Reshape(i, whole)
    y = Transpose<perm = [1, 0, 2]>(j)
}"""


def attention(batch, declared):
    sizes = {"flat": ints(5 * batch, 8), "heads": ints(5, 2 * batch, 4), "whole": ints(5, batch, 8)}
    queries = np.tile(floats(2, 5, 4), (batch, 1, 1))
    return model(ATTENTION.replace("B", declared), w=floats(8, 8), queries=queries, **sizes)


MODELS = {
    "baked": model(ROWS, target=ints(1, 6)),
    "inferred": model(ROWS, target=ints(1, -1)),
    "constant node": model(ROWS.replace("{", "{ target = Constant<value_ints = [1, 6]>()")),
    "shared target": model(
        "(float[1, 2, 3] x) => (float[1, 6] y) { a = Reshape(x, t) b = Reshape(w, t) y = Add(a, b) }",
        t=ints(1, 6),
        w=floats(6),
    ),
    "computed target": model(
        """(float[1, 2, 3] x) => (float[1, 3, 2] y) {
            s = Shape<start = 2>(x)
            t = Concat<axis = 0>(one, s, rest)
            y = Reshape(x, t)
        }""",
        one=ints(1),
        rest=ints(-1),
    ),
    "slice of every axis": model(
        "(float[1, 6, 5] x) => (float[1, 3, 5] y) { y = Slice(x, starts, ends) }",
        starts=ints(0, 2, 0),
        ends=ints(1, 5, 5),
    ),
    "slice with a generous end": model(
        "(float[1, 6] x) => (float[1, 3] y) { y = Slice(x, starts, ends, axes) }",
        starts=ints(2, -1, dtype=np.int32),
        ends=ints(5, 100, dtype=np.int32),
        axes=ints(1, -2, dtype=np.int32),
    ),
    "slice by attributes": model(
        "(float[1, 6] x) => (float[1, 3] y) { y = Slice<starts = [0, 2], ends = [1, 5]>(x) }", opset=9
    ),
    "slice with computed ends": model(
        """(float[1, 6] x) => (float[1, 4] y) {
            s = Shape<start = 1>(x)
            ends = Concat<axis = 0>(one, s)
            y = Slice(x, starts, ends)
        }""",
        one=ints(1),
        starts=ints(0, 2),
    ),
    "class token": model(
        "(float[1, 2, 3] x) => (float[1, 3, 3] y) { y = Concat<axis = 1>(token, x) }", token=floats(1, 1, 3)
    ),
    "resize": model(
        '(float[1, 2, 3, 3] x) => (float[1, 2, 6, 6] y) { y = Resize(x, "", "", sizes) }',
        sizes=ints(1, 2, 6, 6),
    ),
    "squeeze": model(
        "(float[1, 2, 3] x) => (float[2, 3] y) { a = Squeeze(x, zero) y = Softmax<axis = 0>(a) }",
        zero=ints(0),
    ),
    "squeeze all": model(
        "(float[1, 4, 1, 1] x) => (float[1, 4] y) { a = Squeeze(x) y = Unsqueeze(a, zero) }", zero=ints(0)
    ),
    "merged axes": attention(1, "1"),
    "free in name only": attention(1, "batch"),
    "from four": attention(4, "4"),
    "slice assignment": model(
        "(float[1, 3] x) => (float[1, 3] y) { a = Slice(x, zero, one, one) y = ScatterND(x, at, a) }",
        zero=ints(0),
        one=ints(1),
        at=ints([[0, 2]]),
    ),
    "flat lookup": model(
        "(float[1, 4] x) => (float[1, 2] y) { a = Reshape(x, flat) y = Gather(a, at) }",
        flat=ints(4),
        at=ints([3, 1]),
    ),
    "lookup by coordinates": model(
        "(float[1, 4] x) => (float[1, 1] y) { y = GatherND(x, at) }", at=ints([[0, 2]])
    ),
    "initial state of two samples, expanded to the batch": model(
        """(float[2, 4, 3] x) => (float[2, 1, 2] y) {
            a = Transpose<perm = [1, 0, 2]>(x)
            batch = Shape<end = 1>(x)
            sizes = Concat<axis = 0>(one, batch, two)
            first = Expand(s, sizes)
            all, h = RNN<hidden_size = 2>(a, w, r, "", "", first)
            y = Transpose<perm = [1, 0, 2]>(h)
        }""",
        w=floats(1, 2, 3),
        r=floats(1, 2, 2),
        s=floats(1, 1, 2).repeat(2, 1),
        one=ints(1),
        two=ints(2),
    ),
    "initial state": model(
        """(float[1, 4, 3] x) => (float[1, 1, 2] y) {
            a = Transpose<perm = [1, 0, 2]>(x)
            all, h = RNN<hidden_size = 2>(a, w, r, "", "", s)
            y = Transpose<perm = [1, 0, 2]>(h)
        }""",
        w=floats(1, 2, 3),
        r=floats(1, 2, 2),
        s=floats(1, 1, 2),
    ),
}


@pytest.mark.parametrize("batch", [2, "dynamic"])
@pytest.mark.parametrize("name", MODELS)
def test_a_batch_equals_single_runs(truexec, name, batch):
    original, size = MODELS[name], 5 if batch == "dynamic" else batch
    assert "Proved" in truexec("rebatch", truexec.save(original), "-o", "new.onnx", "--batch", batch).stdout
    onnx.checker.check_model(truexec.folder / "new.onnx", full_check=True)
    own, *rest = [dim.dim_value or 1 for dim in original.graph.input[0].type.tensor_type.shape.dim]
    x = floats(size, *rest)
    alone = [reference(original, {"x": np.stack([sample] * own)})["y"] for sample in x]
    wanted = np.stack([y if name == "squeeze" else y[0] for y in alone])
    np.testing.assert_allclose(
        reference(truexec.folder / "new.onnx", {"x": x})["y"], wanted, rtol=1e-4, atol=1e-4
    )


def test_each_edit_is_listed_and_metadata_survives(truexec):
    original = attention(1, "1")
    onnx.helper.set_model_props(original, {"names": "cat,dog"})
    shown = truexec("rebatch", truexec.save(original), "-o", "new.onnx", "--batch", 3).stdout
    assert "target [5, 8] -> [15, 8]" in shown and "target [5, 1, 8] -> [5, 3, 8]" in shown
    described = truexec.json("inspect", "new.onnx")["model"]
    assert described["metadata"] == {"names": "cat,dog"} and described["outputs"][0]["declared"] == [
        "3",
        "5",
        "8",
    ]


def test_other_free_sizes_stay_free(truexec):
    text = "(float[1, length] x) => (y) { a = Reshape(x, flat) b = Gather(a, at) y = Reshape(b, row) }"
    path = truexec.save(model(text, flat=ints(-1), at=ints([2, 0]), row=ints(1, -1)))
    truexec("rebatch", path, "-o", "new.onnx", "--batch", "dynamic", "--dim", "length=4")
    assert np.array_equal(truexec.run("new.onnx", {"x": floats(5, 9)})["y"], floats(5, 9)[:, [2, 0]])


@pytest.mark.parametrize("batch", [1, 8])
def test_a_bound_that_cuts_off_a_larger_batch_is_named(truexec, batch):
    cut = model(
        f"""(float[{batch}, 8] x) => (y) {{
            s = Shape(x) capped = Min(s, end) [culprit] y = Slice(x, start, capped) }}""",
        start=ints(0, 0),
        end=ints(8, 4),
    )
    truexec.fails("rebatch", truexec.save(cut), "-o", "new.onnx", "--batch", "dynamic", saying=["`culprit`"])


def test_a_huge_batch_says_what_was_proved(truexec):
    shown = truexec("rebatch", truexec.save(MODELS["baked"]), "-o", "new.onnx", "--batch", 10**6).stdout
    assert "a batch of 3 gives" in shown and "only its shapes were checked" in shown


@pytest.mark.parametrize(
    "node",
    [
        "ReduceMean<axes = [0]>(a)",
        "Softmax<axis = 0>(a)",
        "CumSum(a, zero)",
        'Einsum<equation = "ij,kj->ik">(a, a)',
    ],
)
def test_a_node_that_mixes_samples_is_named(truexec, node):
    mixing = model(
        f"(float[1, 4] x) => (y) {{ a = Relu(x) [culprit] b = {node} y = Neg(b) }}", zero=np.int64(0)
    )
    truexec.fails(
        "rebatch", truexec.save(mixing), "-o", "new.onnx", "--batch", 3, saying=["`culprit`", "mixes"]
    )
    assert not (truexec.folder / "new.onnx").exists()


def test_inputs_may_hold_the_batch_elsewhere_or_not_at_all(truexec):
    path = truexec.save(model("(float[5, 1, 4] x, float[1] gain) => (float[5, 1, 4] y) { y = Mul(x, gain) }"))
    truexec("rebatch", path, "-o", "new.onnx", "--batch", 2, "--axis", "x=1", "--axis", "gain=none")
    assert [port["shape"] for port in truexec.json("inspect", "new.onnx")["model"]["inputs"]] == [
        [5, 2, 4],
        [1],
    ]


def test_mistakes_leave_the_model_alone(truexec):
    path = truexec.save(MODELS["baked"])
    truexec.fails("rebatch", path, "-o", path, "--batch", 2, saying=["is being read"], status=2)
    truexec.fails("rebatch", path, "-o", "new.onnx", "--batch", 0, saying=["positive number"], status=2)
    assert onnx.load(path) == MODELS["baked"]

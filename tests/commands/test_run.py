"""`truexec run`: real models, the forms that inputs come in, and shapes that depend on data."""

import numpy as np
import pytest
from engine_models import attention, floats, model, perceptron, sentences
from onnx import numpy_helper

from driver import error, reference

SUBTRACT = "(float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Sub(a, b) }"
A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = np.ones((2, 3), np.float32)


def tokens():
    ids = np.random.default_rng(0).integers(0, 4096, (3, 29))
    mask = (np.arange(29) < np.array([[29], [4], [17]])).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 1 - mask}


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", 1e-5), ("tf32", 3e-3), ("fp16", 3e-3)])
def test_minilm_matches_onnx_runtime(truexec, minilm, precision, allowed):
    truexec("build", minilm, "-o", "e", "--precision", precision, "--shapes", "input_ids:3x29")
    assert error(truexec.run("e", tokens()), reference(str(minilm), tokens())) < allowed


FORMS = {
    "big-endian": lambda array: array.astype(">f4"),
    "fortran": np.asfortranarray,
    "float64": lambda array: array.astype(np.float64),
    "float16": lambda array: array.astype(np.float16),
    "int32": lambda array: array.astype(np.int32),
}


@pytest.mark.parametrize("form", FORMS)
def test_arrays_in_any_form_give_the_same_result(truexec, form):
    np.savez_compressed(truexec.folder / "data", b=FORMS[form](B), a=FORMS[form](A))
    done = truexec("run", truexec.save(model(SUBTRACT)), "--inputs", "data.npz", "--outputs", "y.npz")
    assert np.array_equal(np.load(truexec.folder / "y.npz")["y"], A - B)
    assert ("converted from" in done.stderr) == (form in ("float64", "float16", "int32"))


def test_each_way_of_naming_files(truexec):
    path = truexec.save(model(SUBTRACT))
    (truexec.folder / "data").mkdir()
    np.save(truexec.folder / "data/a.npy", A)
    np.save(truexec.folder / "data/b.npy", B)
    (truexec.folder / "a:1.pb").write_bytes(numpy_helper.from_array(A).SerializeToString())
    B.tofile(truexec.folder / "b,1.bin")
    for source in ("data", "b:data/b.npy,a:data/a.npy", "a:a:1.pb,b:b,1.bin"):
        assert np.array_equal(truexec.run(path, source)["y"], A - B), source


def test_awkward_names_and_scalars(truexec):
    awkward = model("(float[n] a, float b) => (float[n] y) { y = Mul(a, b) }")
    node, (first, second), (output,) = awkward.graph.node[0], awkward.graph.input, awkward.graph.output
    first.name, second.name, output.name = node.input[0], node.input[1], node.output[0] = (
        "input:0",
        "0",
        "a/b.c",
    )
    truexec("build", truexec.save(awkward), "-o", "e", "--shapes", "'input:0':3")
    assert truexec.run("e", {"input:0": A[1], "0": np.float32(2)})["a/b.c"].tolist() == [6, 8, 10]


def test_wrong_inputs_name_the_input_and_the_remedy(truexec):
    path = truexec.save(model(SUBTRACT))
    for arrays, phrases in [
        ({"a": A}, ["no data was given for the input `b`"]),
        ({"a": A, "c": B}, ["nothing named `c`", "`a`, `b`"]),
        ({"a": A.T, "b": B}, ["`a` is n x 3", "3x2"]),
        ({"a": A * np.float64(1e300), "b": B}, ["`a`", "float32 cannot"]),
    ]:
        truexec.fails(
            "run", path, "--inputs", truexec.save_arrays(arrays), "--outputs", "y.npz", saying=phrases
        )
    truexec.fails("run", path, "--outputs", "y.npz", saying=["--inputs"], status=2)
    assert not (truexec.folder / "y.npz").exists()


def test_a_missing_input_is_refused_before_the_build(truexec):
    path = truexec.save(model(SUBTRACT.replace("Sub", "Unheard")))
    (truexec.folder / "data").mkdir()
    np.save(truexec.folder / "data/a.npy", A)
    truexec.fails("run", path, "--inputs", "data", saying=["no data was given for the input `b`"])
    truexec.fails("run", path, saying=["the inputs `a`, `b` with --inputs"], status=2)


def test_raw_bytes_of_the_wrong_type_are_noticed(truexec):
    path = truexec.save(model("(int64[4] ids) => (int64[4] y) { y = Neg(ids) }"))
    np.int32([1, 2, 3, 4]).tofile(truexec.folder / "ids.bin")
    truexec.fails("run", path, "--inputs", "ids.bin", saying=["factor of 2"])


def test_a_batch_that_follows_from_a_raw_files_length_is_noted(truexec):
    floats(1, 256).astype(np.float64).tofile(truexec.folder / "x.bin")
    for data in ("x.bin", "x:x.bin"):
        assert (
            "were taken to be float32 2x256"
            in truexec("run", truexec.save(perceptron()), "--inputs", data).stderr
        )


def test_a_value_for_an_input_with_an_initializer_is_not_ignored(truexec):
    scaling = model("(float[2] x, float[2] s) => (float[2] y) { y = Mul(x, s) }", s=floats(2))
    truexec("build", truexec.save(scaling), "-o", "e")
    data = truexec.save_arrays({"x": floats(2), "s": floats(2, seed=5)})
    for name in "xs":
        np.save(truexec.folder / name, floats(2))
    for path, source in [("model.onnx", data), ("e", data), ("e", ".")]:
        truexec.fails("run", path, "--inputs", source, saying=["`s` is a constant"])
    truexec.fails("quantize", "model.onnx", "-o", "q.onnx", "--calib", data, saying=["`s` is a constant"])


def test_an_npy_file_takes_a_lone_output(truexec):
    words = ["--inputs", truexec.save_arrays({"x": np.float32([-1, 2])}), "--outputs", "y.npy"]
    truexec("run", truexec.save(model("(float[2] x) => (float[2] y) { y = Relu(x) }")), *words)
    assert np.load(truexec.folder / "y.npy").tolist() == [0, 2]
    two = model("(float[2] x) => (float[2] y, float[2] z) { y = Relu(x) z = Neg(x) }")
    truexec.fails("run", truexec.save(two), *words, saying=["has 2 outputs"], status=2)


def test_an_engine_refuses_other_shapes(truexec):
    truexec("build", truexec.save(perceptron()), "-o", "e")
    inputs = truexec.save_arrays({"x": floats(2, 256)})
    truexec.fails("run", "e", "--inputs", inputs, saying=["`x` is 2x256", "only 1x256", "--max-shapes"])


def test_an_index_out_of_range_is_an_error(truexec):
    text = "(int64[3] ids) => (float[3] y) { [lookup] y = Gather(table, ids) }"
    path = truexec.save(model(text, table=np.float32([10, 20, 30, 40])))
    assert truexec.run(path, {"ids": np.array([0, 3, -1])})["y"].tolist() == [10, 40, 40]
    stray = truexec.save_arrays({"ids": np.array([0, 4, 1])})
    truexec.fails("run", path, "--inputs", stray, saying=["out of range", "lookup"])


def test_an_empty_batch_gives_empty_outputs(truexec):
    assert truexec.run(truexec.save(attention()), sentences(0, 5))["y"].shape == (0, 5, 32)


def test_an_input_that_decides_a_shape_is_bound_like_one(truexec):
    path = truexec.save(model("(float[2, 3] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"))
    bound = truexec.save_arrays({"shape": np.array([3, 2])}, "bound.npz")
    assert "CPU segment" not in truexec("build", path, "-o", "bound", "--inputs", bound).stderr
    assert (
        "`shape` decide a shape or a branch; giving them with --inputs"
        in truexec("build", path, "-o", "free").stderr
    )
    assert truexec.run("bound", {"x": A})["y"].shape == (3, 2)
    for engine in ("bound", "free"):
        assert truexec.run(engine, {"x": A, "shape": np.array([1, -1])})["y"].tolist() == [list(range(6))]


def test_a_large_max_pool_is_exact(truexec):
    window = "kernel_shape = [9, 8], strides = [2, 3], pads = [4, 1, 2, 3], ceil_mode = 1"
    pool = model(f"(float[2, 3, 20, 23] x) => (float[n, c, h, w] y) {{ y = MaxPool<{window}>(x) }}")
    inputs = {"x": floats(2, 3, 20, 23)}
    assert np.array_equal(truexec.run(truexec.save(pool), inputs)["y"], reference(pool, inputs)["y"])


def test_outputs_that_are_not_finite_get_a_note(truexec):
    path = truexec.save(model("(float[2] x) => (float[2] y) { y = Sqrt(x) }"))
    for x, is_noted in [([1, -1], True), ([1, 4], False)]:
        done = truexec("run", path, "--inputs", truexec.save_arrays({"x": np.float32(x)}))
        assert ("1 of the 2 values of `y` are NaN or infinite" in done.stderr) == is_noted

"""`truexec build`, and the engine files that it writes."""

import os
import re
import resource
import signal
import struct
import subprocess

import numpy as np
import pytest
from engine_models import attention, floats, model, perceptron, sentences
from graphs import graph

from driver import BINARY, error, reference


@pytest.mark.parametrize(
    ("precision", "allowed", "size"), [("fp32", 1e-5, 1.02), ("fp16", 2e-3, 0.55), ("bf16", 2e-2, 0.55)]
)
def test_an_engine_stands_alone_with_weights_as_narrow_as_they_run(truexec, precision, allowed, size):
    path, inputs = truexec.save(perceptron()), {"x": floats(3, 256)}
    direct = truexec.run(path, inputs, "--precision", precision)
    done = truexec("build", path, "-o", "e.onnx", "--precision", precision, "--dim", "batch=3")
    assert f"100% {precision}" in done.stdout
    cache = 150_000 if "cuda" in done.stdout else 0
    assert (truexec.folder / "e.onnx").stat().st_size <= size * path.stat().st_size + cache
    path.unlink()
    outputs = truexec.run("e.onnx", inputs)
    assert error(outputs, reference(perceptron(), inputs)) < allowed
    assert error(outputs, direct) < allowed / 2


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_weights_that_a_norm_is_folded_into_are_stored_narrow_and_give_the_same(truexec, dtype):
    shapes = {"v": (512, 512), "w": (512, 512), "gain": (512,), "shift": (512,)}
    weights = {name: (floats(*shape) / len(shape) ** 4).astype(dtype) for name, shape in shapes.items()}
    inputs = {"x": floats(6, 512).astype(dtype)}
    body = "h = MatMul(x, v) n = LayerNormalization(h, gain, shift) y = Gemm(n, w, shift)"
    source = graph(body, inputs, **weights)
    path = truexec.save(source)
    plan = truexec("build", path, "-o", "e", "--precision", "fp16", "--device", "cpu", "--dump-plan").stdout
    statistics = plan.split("\nreduction 6x512")[1].split("\nmatmul")[0]
    assert re.findall(r"^  b\d+\[(.*)\] =", statistics, re.MULTILINE) == ["i1"]
    assert (truexec.folder / "e").stat().st_size < 1.05 * 2 * 2 * 512 * 512
    outputs = truexec.run("e", inputs, "--device", "cpu")
    assert np.array_equal(
        outputs["y"], truexec.run(path, inputs, "--precision", "fp16", "--device", "cpu")["y"]
    )
    assert error(outputs, reference(source, inputs)) < 2e-3


def test_embeddings_that_are_also_weights_are_held_once(truexec):
    text = """(int64[5] ids) => (float[5, 1001] y) {
        e = Gather(table, ids) t = Transpose(table) y = MatMul(e, t) }"""
    tied, inputs = model(text, table=floats(1001, 100)), {"ids": np.array([0, 1000, 7, -1, 500])}
    limit = int(1.25 * 2 * 1001 * 100)
    truexec("build", truexec.save(tied), "-o", "e", "--precision", "fp16", "--memory-limit", limit)
    assert error(truexec.run("e", inputs), reference(tied, inputs)) < 2e-3


def test_changed_weights_are_never_mistaken_for_the_old_ones(truexec):
    inputs = {"x": floats(4, 64)}
    for seed in (1, 2):
        changed = model(
            "(float[4, 64] x) => (float[4, 64] y) { y = MatMul(x, w) }", w=floats(64, 64, seed=seed)
        )
        truexec("build", truexec.save(changed), "-o", "e")
        assert error(truexec.run("e", inputs), reference(changed, inputs)) < 1e-5


def test_a_pinned_node_runs_wider(truexec):
    path = truexec.save(perceptron())
    assert "% fp32" in truexec("build", path, "-o", "e", "--precision", "fp16", "--pin", "sec*=fp32").stdout
    truexec.fails("build", path, "-o", "e", "--pin", "third=fp32", saying=["no node is named `third`"])


def test_each_kind_of_damage_has_its_own_message(truexec):
    truexec("build", truexec.save(perceptron()), "-o", "e")
    good = (truexec.folder / "e").read_bytes()
    inputs = truexec.save_arrays({"x": floats(1, 256)})

    def flipped(at):
        return good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]

    for damaged, phrase in [
        (good[:8] + struct.pack("<I", 99) + good[12:], "has format 99"),
        (flipped(60), "header is damaged"),
        (flipped(100_000), "checksum of the tensor `w1`"),
        (good[:-1], "truncated"),
        (good[:20], "truncated"),
        (good.replace(b"\r\n", b"\n"), "text mode"),
    ]:
        (truexec.folder / "bad").write_bytes(damaged)
        truexec.fails("run", "bad", "--inputs", inputs, saying=["bad", phrase])


def test_an_engine_moves_between_devices(truexec):
    inputs = {"x": floats(1, 256)}
    truexec("build", truexec.save(perceptron()), "-o", "here")
    truexec("build", "model.onnx", "-o", "host", "--device", "cpu")
    for outputs in (truexec.run("here", inputs, "--device", "cpu"), truexec.run("host", inputs)):
        assert error(outputs, reference(perceptron(), inputs)) < 1e-5


def test_an_engine_keeps_the_precision_that_it_was_built_in(truexec):
    truexec("build", truexec.save(perceptron()), "-o", "e", "--precision", "fp16")
    inputs = truexec.save_arrays({"x": floats(1, 256)})
    truexec("run", "e", "--inputs", inputs, "--precision", "fp16")
    truexec.fails("run", "e", "--inputs", inputs, "--precision", "fp32", saying=["not built with"], status=2)
    truexec.fails("run", "e", "--inputs", inputs, "--max-error", 0.1, saying=["were settled"], status=2)
    truexec.fails("run", "e", "--inputs", inputs, "--memory-limit", "1K", saying=["the limit is 1024"])
    truexec("run", "e", "--inputs", inputs, "--memory-limit", "1M")


def test_the_memory_limit_holds_for_the_whole_range(truexec):
    words = ["build", truexec.save(perceptron()), "-o", "e", "--dim", "batch=1", "--max-shapes", "x:4096x256"]
    too_large = ["max shapes", "the limit is 1048576"]
    truexec.fails(*words, "--memory-limit", "1M", saying=too_large)
    truexec(*words, "--memory-limit", "1G")
    truexec.fails("bench", "e", "--dim", "batch=4096", "--memory-limit", "1M", saying=too_large)
    truexec("run", "e", "--inputs", truexec.save_arrays({"x": floats(1, 256)}), "--memory-limit", "1G")


def test_a_name_gets_one_value(truexec):
    words = ["build", truexec.save(perceptron()), "-o", "e", "--dim", "batch=2,batch=3"]
    truexec.fails(*words, saying=["`batch` as 2 and as 3"], status=2)
    truexec.fails(
        *words[:4], "--pin", "*=fp16", "--pin", "*=bf16", saying=["`*` as fp16 and as bf16"], status=2
    )
    truexec.fails("sweep", truexec.save(attention()), "--dim", "length=4,length=8", saying=["given twice"])


def test_a_failed_build_leaves_every_file_as_it_was(truexec):
    path = truexec.save(perceptron())
    (truexec.folder / "e").write_text("old")
    before = {file: file.read_bytes() for file in truexec.folder.iterdir()}
    truexec.fails("build", path, "-o", "e", "--memory-limit", "1K", saying=["needs 5", "the limit is 1024"])
    truexec.fails("build", path, "-o", "e", "--dim", f"batch={2**28}", saying=["bytes", "smaller batch"])
    truexec.fails("build", path, "-o", "e", "--dim", f"batch={2**62}", saying=["2^40 elements"])
    truexec.fails("build", path, "-o", "no/e", saying=["does not exist"])
    truexec.fails("build", "none.onnx", "-o", "e", saying=["none.onnx"])
    truexec.fails("build", path, "-o", path.name, saying=["is being read"], status=2)
    truexec.fails("build", path, "-o", "e", "--device", "cuda:99", saying=["cannot use cuda:99"])
    assert {file: file.read_bytes() for file in truexec.folder.iterdir()} == before


def test_free_sizes_are_asked_for_by_name(truexec):
    path = truexec.save(attention())
    truexec.fails("build", path, "-o", "e", saying=["--dim length=N", "--shapes ids:1xN,mask:1xN"])
    done = truexec("build", path, "-o", "e", "--dim", "length=7")
    assert "taken to be 1" in done.stderr and "ids:1x7,mask:1x7" in done.stdout
    assert "mask:4x16" in truexec("build", path, "-o", "e", "--shapes", "ids:4x16").stdout
    truexec.fails(
        "build", path, "-o", "e", "--shapes", "ids:4x16,mask:2x16", saying=["`batch` is 2 in `mask`"]
    )
    truexec.fails("build", path, "-o", "e", "--shapes", "ids:[4,16]", saying=["NAME:1x3x224x224"], status=2)


def test_a_fixed_batch_points_to_rebatch(truexec):
    path = truexec.save(model("(float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }"))
    truexec.fails("build", path, "-o", "e", "--shapes", "8x4", saying=["truexec rebatch", "--batch 8"])


@pytest.mark.parametrize("padding", [[], ["--pad"]])
def test_one_engine_serves_a_range_of_shapes(truexec, padding):
    sizes = ["--shapes", "ids:2x16", "--max-shapes", "ids:4x96", "--prepare", "ids:4x64"]
    truexec("build", truexec.save(attention()), "-o", "e", *sizes, *padding)
    for batch, length in [(2, 16), (1, 1), (3, 40), (4, 96)]:
        inputs = sentences(batch, length)
        assert error(truexec.run("e", inputs), reference(attention(), inputs)) < 1e-5
    beyond = truexec.save_arrays(sentences(1, 97))
    truexec.fails("run", "e", "--inputs", beyond, saying=["`ids` is 1x97", "1x1 to 4x96"])


def test_padding_is_refused_where_it_would_change_the_outputs(truexec):
    words = ["-o", "e", "--pad", "--max-shapes"]
    truexec.fails(
        "build", truexec.save(attention(masked=False)), *words, "ids:1x32", saying=["changes the output"]
    )


@pytest.mark.parametrize(
    ("tail", "sizes"),
    [
        ("y = Reshape(kept, flat)", "--max-shapes x:2x16x4"),
        (
            "y = Gather<axis = 1>(kept, last)",
            "--min-shapes x:1x8x4 --shapes x:1x32x4 --max-shapes x:8x32x4 --prepare x:8x8x4",
        ),
        (
            "a = Transpose<perm = [0, 2, 1]>(kept) b = Exp(a) y = Conv<pads = [1, 1]>(b, w)",
            "--max-shapes x:1x8192x4",
        ),
    ],
)
def test_padding_is_tried_on_each_axis_and_on_short_ones(truexec, tail, sizes):
    text = f"""(float[b, s, 4] x, float[b, s] mask) => (y) {{
        column = Unsqueeze(mask, two) kept = Mul(x, column) {tail} }}"""
    path = truexec.save(
        model(text, two=np.array([2]), flat=np.array([-1, 4]), last=np.int64(-1), w=floats(4, 4, 3))
    )
    truexec.fails("build", path, "-o", "e", "--pad", *sizes.split(), saying=["changes the output"])


def test_an_impossible_end_of_the_range_is_found_at_once(truexec):
    text = """(float[1, 1, h, 8] x) => (float[1, 2, h, 8] y) {
        small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        large = Resize(small, , scales)
        [join] y = Concat<axis = 1>(large, x)
    }"""
    path = truexec.save(model(text, scales=np.float32([1, 1, 2, 2])))
    sizes = ["--min-shapes", "x:1x1x7x8", "--max-shapes", "x:1x1x16x8"]
    truexec.fails("build", path, "-o", "e", *sizes, saying=["min shapes", "join", "1x1x6x8", "1x1x7x8"])


def test_a_closed_pipe_loses_nothing(truexec):
    reader, writer = os.pipe()
    os.close(reader)
    command = [BINARY, "build", truexec.save(perceptron()), "-o", truexec.folder / "e", "--device", "cpu"]
    assert subprocess.run(command, stdout=writer, stderr=writer, env=truexec.environment).returncode == 0
    os.close(writer)
    assert truexec.run("e", {"x": floats(1, 256)})["y"].shape == (1, 10)


def test_doctor_names_what_is_missing_and_what_auto_takes(truexec):
    found = truexec.json("doctor")
    parts = {part["name"]: part for part in found["parts"]}
    assert parts["cpu"]["found"] and parts["cache"]["detail"] == truexec.environment["TRUEXEC_CACHE"]
    assert (found["device"]["kind"] == "cpu") == (found["why_no_gpu"] is not None)
    assert parts["driver"]["found"] or "driver" in parts["driver"]["detail"]
    assert f"--device auto takes {found['device']['kind']}" in truexec("doctor").stdout


def test_a_name_cannot_steer_the_terminal(truexec):
    source = perceptron()
    source.graph.input[0].name = source.graph.node[0].input[0] = "\x1b[2J\nx"
    done = truexec("build", truexec.save(source), "-o", "e", "--dump-plan")
    assert "\x1b" not in done.stdout + done.stderr and r"shapes   \u{1b}[2J\nx:1x256" in done.stdout


def test_a_save_that_is_killed_leaves_no_file_for_good(truexec):
    """A limit on a file's size has the kernel kill the command in the middle of its write."""
    path = truexec.save(perceptron())

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    killed = subprocess.run(
        [BINARY, "build", path, "-o", "e", "--device", "cpu"],
        cwd=truexec.folder,
        preexec_fn=limit,
    )
    assert killed.returncode == -signal.SIGXFSZ and not (truexec.folder / "e").exists()
    truexec("build", path, "-o", "e")
    assert sorted(file.name for file in truexec.folder.iterdir()) == ["e", "model.onnx"]


@pytest.mark.parametrize(
    ("words", "remedy"),
    [(["--fp16"], "--precision fp16"), (["--precision", "int4"], "truexec quantize")],
)
def test_a_precision_asked_for_in_the_wrong_way_is_told_the_right_one(truexec, words, remedy):
    truexec.fails("build", truexec.save(perceptron()), "-o", "e", *words, saying=[remedy], status=2)


def test_a_model_that_cannot_take_a_size_of_one_is_told_of_min_shapes(truexec):
    source = model("(float[1, 2, n] x) => (float[1, 2, m] y) { y = Conv(x, w) }", w=floats(2, 2, 8))
    words = ("build", truexec.save(source), "-o", "e", "--shapes", "x:1x2x32", "--max-shapes", "x:1x2x64")
    truexec.fails(*words, saying=["--min-shapes"])
    truexec(*words, "--min-shapes", "x:1x2x8")

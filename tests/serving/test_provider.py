"""The execution provider in the plain CPU wheel of ONNX Runtime, through its Python API."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from engine_models import attention, floats, model, perceptron, sentences
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from provider import NAME, run, session

import stand_in
from driver import error, reference
from serving import LIBRARY, check_minilm_from_many_clients, needs_library

pytestmark = needs_library


def agrees(runtime, graph, inputs):
    return error(run(runtime, inputs), reference(graph, inputs)) < 1e-5


def test_minilm_agrees_with_onnx_runtime_from_eight_clients(minilm):
    runtime = session(minilm)
    check_minilm_from_many_clients(minilm, lambda _, inputs: run(runtime, inputs))


def test_it_takes_the_options_of_build():
    inputs = {"x": floats(3, 256)}
    narrow = session(perceptron(), precision="fp16", max_shapes="x:4x256")
    assert 1e-5 < error(run(narrow, inputs), reference(perceptron(), inputs)) < 3e-3
    assert agrees(session(perceptron(), precision="fp16", pins="*=fp32"), perceptron(), inputs)
    with pytest.raises(InvalidArgument, match="takes 1x256 to 4x256"):
        run(narrow, {"x": floats(5, 256)})
    for options, phrase in [({"speed": "9"}, "cannot set speed"), ({"shapes": "z:1"}, "no input `z`")]:
        with pytest.raises(Exception, match=phrase):
            session(perceptron(), **options)


@pytest.mark.parametrize("options", [{"dims": "n=2,k=4"}, {"max_shapes": "x:4x3,unread:9"}])
def test_options_may_name_an_input_that_nothing_reads(options):
    graph = model("(float[n, 3] x, float[k] unread) => (float[n, 3] y) { y = Neg(x) }")
    assert agrees(session(graph, **options), graph, {"x": floats(2, 3), "unread": floats(4)})


def test_a_bad_run_leaves_the_session_good():
    runtime = session(attention(), shapes="ids:2x8", max_shapes="ids:4x16", prepare="ids:4x16", pad="true")
    with pytest.raises(InvalidArgument, match="out of range"):
        run(runtime, sentences(1, 2) | {"ids": np.array([[1, 50]])})
    assert all(agrees(runtime, attention(), sentences(*shape)) for shape in [(2, 8), (1, 3), (3, 11)])


MIXED = """(float[n, 3] x) => (float[n, 3] y) {
    a = Exp(x)
    whole = Cast<to = 7>(a)
    [text] t = Cast<to = 8>(whole)
    [joined] j = StringConcat(t, t)
    [number] b = Cast<to = 1>(j)
    y = Add(a, b)
}"""


def test_nodes_that_it_cannot_build_are_left_to_the_runtime_and_named(capfd, tmp_path):
    graph = model(MIXED, opset=20)
    runtime = session(graph, cpu_fallback=True)
    warning = capfd.readouterr().err
    assert warning.count("truexec leaves 3 of 6 nodes to the runtime. Engines for the rest: 2") == 1
    assert all(f"node `{name}`" in warning for name in ["text", "joined", "number"])
    assert all(agrees(runtime, graph, {"x": floats(rows, 3)}) for rows in (2, 5))

    cached = str(tmp_path / "cached.onnx")
    session(graph, {"ep.context_enable": "1", "ep.context_file_path": cached}, cpu_fallback=True, dims="n=2")
    assert [node.op_type for node in onnx.load(cached).graph.node].count("EPContext") == 2
    assert agrees(session(cached, cpu_fallback=True), graph, {"x": floats(4, 3)})


def test_options_for_the_whole_model_reach_its_parts_or_are_refused(tmp_path):
    graph, cached = model(MIXED, opset=20), str(tmp_path / "cached.onnx")
    config = {"ep.context_enable": "1", "ep.context_file_path": cached}
    assert agrees(session(graph, config, cpu_fallback=True, shapes="*:2x3"), graph, {"x": floats(2, 3)})
    with pytest.raises(Exception, match="skip_padding needs the whole model"):
        session(graph, cpu_fallback=True, skip_padding="true")


def test_an_attribute_that_it_lacks_is_found_behind_another(capfd):
    text = """(float[n, 3] x) => (float[n, 3] y) {
        [first] a = Cast<to = 17, saturate = 0>(x)
        b = Cast<to = 1>(a)
        c = Exp(b)
        [second] d = Cast<to = 17, saturate = 0>(c)
        e = Cast<to = 1>(d)
        y = Neg(e)
    }"""
    graph = model(text, opset=21)
    runtime = session(graph, cpu_fallback=True)
    warning = capfd.readouterr().err
    assert all(f"node `{name}`: saturate=0 is not supported" in warning for name in ["first", "second"])
    assert agrees(runtime, graph, {"x": floats(4, 3)})


def test_branches_take_weights_and_tensors_from_around_them():
    text = """(float[n, 3] x, bool flag) => (float[n, 3] y) {
        y = If(flag)<
            then_branch = g1 () => (float[n, 3] a) { a = Mul(x, w) },
            else_branch = g2 () => (float[n, 3] b) { c = Constant<value = float[1] {2}>() b = Add(x, c) }
        >
    }"""
    graph = model(text, w=floats(3))
    runtime = session(graph)
    assert all(agrees(runtime, graph, {"x": floats(2, 3), "flag": np.array(flag)}) for flag in (True, False))


@pytest.mark.parametrize("embeds", ["0", "1"])
def test_engines_are_cached_as_ep_context_nodes(tmp_path, embeds):
    onnx.save(attention(), tmp_path / "model.onnx")
    config = {"ep.context_enable": "1", "ep.context_embed_mode": embeds}
    with pytest.raises(Exception, match="leaves sizes open"):
        session(tmp_path / "model.onnx", config)
    session(tmp_path / "model.onnx", config, shapes="ids:2x8")
    (tmp_path / "model.onnx").unlink()
    moved = tmp_path.rename(tmp_path.with_name(f"moved{embeds}"))
    cached = onnx.load(moved / "model_ctx.onnx")
    assert [node.op_type for node in cached.graph.node] == ["EPContext"] and not cached.graph.initializer
    assert len(list(moved.glob("*.engine"))) == (embeds == "0")
    runtime = session(moved / "model_ctx.onnx")
    assert all(agrees(runtime, attention(), sentences(*shape)) for shape in [(2, 8), (3, 21)])

    content = next(
        attribute for attribute in cached.graph.node[0].attribute if attribute.name == "ep_cache_context"
    )
    content.s = b"../" + content.s if embeds == "0" else content.s[:-1]
    onnx.save(cached, moved / "damaged.onnx")
    with pytest.raises(Exception, match="outside the model's folder" if embeds == "0" else "truncated"):
        session(moved / "damaged.onnx")


def test_a_chosen_device_is_added_to_the_options():
    session(perceptron())
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(
        [next(one for one in onnxruntime.get_ep_devices() if one.ep_name == NAME)], {}
    )
    runtime = onnxruntime.InferenceSession(perceptron().SerializeToString(), options)
    assert runtime.get_providers()[0] == NAME and agrees(runtime, perceptron(), {"x": floats(2, 256)})


@pytest.mark.skipif(not stand_in.is_available(), reason=stand_in.NEEDS)
def test_bound_cuda_buffers_are_not_copied(truexec):
    variables = stand_in.environment([80, 90], "13.0") | {
        "STAND_IN_LOG": str(truexec.folder / "calls.log"),
        "TRUEXEC_TUNING": "1",
    }
    script = Path(__file__).with_name("bound_buffers.py")
    text = "(float[n, 256] x, int64[1] k) => (float[n, found] y) { y, places = TopK(x, k) }"
    command = [
        sys.executable,
        script,
        LIBRARY,
        truexec.save(perceptron()),
        truexec.save(model(text), "k.onnx"),
    ]
    subprocess.run(command, env=truexec.environment | variables, check=True)

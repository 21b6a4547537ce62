"""The backend in the real Triton server, driven over HTTP and gRPC."""

import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from decoder_models import decoder
from engine_models import attention, floats, model, perceptron, sentences

import stand_in
from driver import error, reference
from serving import at_once, check_minilm_from_many_clients, needs_library

if "TRUEXEC_TEST_TRITON" not in os.environ:
    pytest.skip("TRUEXEC_TEST_TRITON is not set; `cargo xtask test` sets it", allow_module_level=True)

from triton_server import Server  # noqa: E402
from tritonclient.utils import InferenceServerException as Refusal  # noqa: E402

pytestmark = needs_library


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("triton"))
    yield server
    server.stop()


def in_batches_of(size):
    """Has Triton wait until that many samples have come."""
    wait = f"preferred_batch_size: [{size}] max_queue_delay_microseconds: 20000000"
    return f"max_batch_size: 8 dynamic_batching {{ {wait} }}"


def outcomes(server, name, requests):
    """The output `y` or the error of each request, when all are sent at once."""

    def send(inputs):
        try:
            return server.infer(name, inputs, ["y"], "grpc")
        except Refusal as refusal:
            return refusal

    return at_once(send, requests)


def test_minilm_agrees_with_onnx_runtime_from_eight_clients(server, minilm):
    config = server.load("minilm", minilm, instances=2, max_shapes="input_ids:4x32")
    assert config["max_batch_size"] == 4 and "dynamic_batching" in config
    assert [
        (port["name"], port["data_type"], port["dims"], port["allow_ragged_batch"])
        for port in config["input"]
    ] == [(name, "TYPE_INT64", [-1], True) for name in ["input_ids", "attention_mask", "token_type_ids"]]
    assert [(port["name"], port["dims"]) for port in config["output"]] == [("last_hidden_state", [-1, 384])]

    def infer(client, inputs):
        return server.infer("minilm", inputs, ["last_hidden_state"], ["http", "grpc"][client % 2])

    check_minilm_from_many_clients(minilm, infer)
    assert server.statistics("minilm")["inference_count"] == 20
    assert re.search(r'nv_inference_request_success\{model="minilm".*\} 16\n', server.metrics())


@pytest.mark.parametrize(("masked", "executions"), [(True, 1), (False, 3)])
def test_lengths_share_an_inference_only_if_padding_changes_nothing(server, masked, executions):
    name, graph = f"ragged_{masked}", attention(masked)
    server.load(name, graph, in_batches_of(5), max_shapes="ids:8x200")
    requests = [sentences(1, 7), sentences(2, 90), sentences(1, 1), sentences(1, 7)]
    for inputs, outputs in zip(requests, outcomes(server, name, requests), strict=True):
        assert error(outputs, reference(graph, inputs)) < 1e-5
    statistics = server.statistics(name)
    assert (statistics["inference_count"], statistics["execution_count"]) == (5, executions)
    times = statistics["inference_stats"]
    assert 0 < times["compute_infer"]["ns"] < times["success"]["ns"] < 100e9
    assert (f"{name}: padding is not proved" in server.log.read_text()) != masked


def test_a_batch_skips_its_padding(server):
    graph, requests = attention(), [sentences(1, 7), sentences(2, 90), sentences(2, 3)]
    server.load("skipping", graph, in_batches_of(5), max_shapes="*:8x200", skip_padding="true")
    for inputs, outputs in zip(requests, outcomes(server, "skipping", requests), strict=True):
        is_unmasked = inputs["mask"][..., None] == 1
        assert error(outputs, {"y": reference(graph, inputs)["y"] * is_unmasked}) < 1e-5
    assert server.statistics("skipping")["execution_count"] == 1


def test_a_bad_request_fails_alone(server):
    server.load("faults", attention(), in_batches_of(5), max_shapes="ids:8x16")
    good = [sentences(1, 5), sentences(1, 16)]
    bad = {
        "out of range": sentences(1, 4) | {"ids": np.array([[1, 2, 50, 3]])},
        "1x1 to 8x16": sentences(1, 17),
        "ids:1x3,mask:1x5": sentences(1, 5) | {"ids": np.array([[1, 2, 3]])},
    }
    answers = outcomes(server, "faults", [*good, *bad.values()])
    for inputs, outputs in zip(good, answers, strict=False):
        assert error(outputs, reference(attention(), inputs)) < 1e-5
    for phrase, refusal in zip(bad, answers[2:], strict=True):
        assert phrase in refusal.message() and refusal.status() == "StatusCode.INVALID_ARGUMENT"
    counts = server.statistics("faults")["inference_stats"]
    assert (counts["success"]["count"], counts["fail"]["count"]) == (2, 3)


def test_a_free_batch_needs_no_configuration_and_large_inputs_come_in_pieces(server):
    assert server.load("default", perceptron())["max_batch_size"] == 4
    server.load("large", perceptron(), "max_batch_size: 3000")
    for name, inputs in [("default", {"x": floats(3, 256)}), ("large", {"x": floats(2500, 256)})]:
        assert error(server.infer(name, inputs, ["y"]), reference(perceptron(), inputs)) < 1e-5


def test_an_engine_is_served_with_the_shapes_that_it_has_prepared(server, truexec):
    shapes = ["--shapes", "ids:2x8", "--max-shapes", "ids:6x24", "--prepare", "ids:6x24"]
    truexec("build", truexec.save(attention()), "-o", "a.engine", *shapes)
    assert server.load("engine", truexec.folder / "a.engine")["max_batch_size"] == 6
    assert 'prepared for ids:2x8,mask:2x8; ids:6x24,mask:6x24"' in server.log.read_text()
    assert (
        error(server.infer("engine", sentences(3, 9), ["y"]), reference(attention(), sentences(3, 9))) < 1e-5
    )
    with pytest.raises(Refusal, match="is built already, so precision can have no effect"):
        server.load("rebuilt", truexec.folder / "a.engine", precision="fp16")


UNBATCHED = {
    "mixes_samples": "(float[n, 3] x) => (float[n, 3] y) { y = Softmax<axis = 0>(x) }",
    "fixed": "(float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }",
    "counted": "(float[n, 3] x) => (int64[2, found] y) { r = Relu(x) y = NonZero(r) }",
}


@pytest.mark.parametrize("name", UNBATCHED)
def test_a_model_that_is_not_proved_to_keep_samples_apart_is_not_batched(server, name):
    graph, inputs = model(UNBATCHED[name]), {"x": floats(2, 3)}
    config = server.load(name, graph)
    assert config["max_batch_size"] == 0 and "dynamic_batching" not in config
    assert error(server.infer(name, inputs, ["y"]), reference(graph, inputs)) < 1e-5


def test_a_size_that_the_data_decides_is_left_open_whatever_the_file_claims(server):
    config = server.load("stale", model("(float[2, 3] x) => (int64[2, 4] y) { y = NonZero(x) }"))
    assert list(map(int, config["output"][0]["dims"])) == [2, -1]


def test_a_decoder_needs_its_range_like_any_other_model(server):
    with pytest.raises(Refusal, match="leaves sizes open"):
        server.load("decoder", decoder("plain"))


def test_a_scalar_for_each_sample_and_only_the_outputs_that_are_asked_for(server):
    server.load("scalars", model("(float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Abs(x) }"))
    outputs = server.infer("scalars", {"x": np.float32([[1], [-2]])}, ["z"])
    assert outputs["z"].tolist() == [[1], [2]]


INPUT = 'max_batch_size: 2 input {{ name: "{}" data_type: TYPE_{} dims: [{}] }}'


@pytest.mark.parametrize(
    ("graph", "config", "parameters", "phrase"),
    [
        (attention(), "", {}, "bound them with the option max_shapes"),
        (attention(), "max_batch_size: 9", {"max_shapes": "ids:8x4"}, "cannot run batches of 9"),
        (perceptron(), "", {"speed": "11"}, "cannot set speed"),
        (perceptron(), "", {"device": "cuda:99"}, "cannot use cuda:99"),
        (perceptron(), INPUT.format("z", "FP32", 256), {}, "no input `z`; it has `x`"),
        (perceptron(), INPUT.format("x", "FP16", 256), {}, "has TYPE_FP32, not TYPE_FP16"),
        (perceptron(), INPUT.format("x", "FP32", 255), {}, "[256], not [255]"),
        (perceptron(), 'default_model_filename: "other.onnx"', {}, "has no other.onnx"),
    ],
    ids=range(8),
)
def test_a_wrong_configuration_is_refused_with_its_cause(server, graph, config, parameters, phrase):
    with pytest.raises(Refusal, match=re.escape(phrase)):
        server.load("wrong", graph, config, **parameters)


def test_a_model_is_reloaded_under_load(server):
    def load(factor):
        graph = model("(float[n, 2] x) => (float[n, 2] y) { y = Mul(x, factor) }", factor=np.float32(factor))
        server.load("reloaded", graph, instances=2)

    def job(role):
        if role == "loader":
            try:
                return [load(factor) for factor in (2, 3, 4)]
            finally:
                reloaded.set()
        while not reloaded.is_set():
            assert factor(role) in (1, 2, 3, 4)
        assert factor(role) == 4

    def factor(protocol):
        return server.infer("reloaded", {"x": np.ones((1, 2), np.float32)}, ["y"], protocol)["y"][0, 0]

    reloaded = threading.Event()
    load(1)
    at_once(job, ["http", "grpc", "http", "grpc", "loader"])


@pytest.mark.skipif(not stand_in.is_available(), reason=stand_in.NEEDS)
def test_on_a_gpu_no_request_loads_a_kernel(tmp_path):
    calls = tmp_path / "calls.log"
    server = Server(
        tmp_path, **stand_in.environment([80, 90], "13.0"), STAND_IN_LOG=str(calls), TRUEXEC_TUNING="1"
    )
    try:
        server.load("gpu", attention(), instances=2, max_shapes="ids:2x128", device="cuda:1")
        at_start = calls.read_text().count("cubin ")
        requests = [sentences(batch, length) for batch in (1, 2) for length in (1, 30, 64, 65, 128)]
        for inputs, outputs in zip(requests, outcomes(server, "gpu", requests), strict=True):
            assert outputs["y"].shape == (*inputs["ids"].shape, 32)
        assert (
            calls.read_text().count("cubin ") == at_start > 0 and "gpu: on cuda:1" in server.log.read_text()
        )
    finally:
        server.stop()


def test_the_manuals_configuration_loads(server, minilm):
    page = Path(__file__).parents[2] / "docs/serving.md"
    if not page.exists():
        pytest.skip("the bundle has no manual")
    config = re.search(r"```protobuf\n(.*?)```", page.read_text(), re.S)[1]
    config = re.sub(r"(?m)^(backend|instance_group).*", "", config).replace("16x512", "2x8")
    assert server.load("manual", minilm, config)["max_batch_size"] == 2

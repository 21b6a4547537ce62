"""Contexts that keep state, and `Engine.generate`, against ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import truexec

FIXTURES = Path(__file__).parents[3] / "tests/fixtures/state"
PROMPT = [3, 1, 4, 1, 5, 9]


def session(name):
    return onnxruntime.InferenceSession(FIXTURES / name, providers=["CPUExecutionProvider"])


def next_logits(ids):
    """ONNX Runtime's, from the whole sequence."""
    inputs = {"input_ids": np.array([ids]), "past.0": np.zeros((1, 1, 0, 8), np.float32)}
    return session("decoder.onnx").run(["logits"], inputs)[0][0, -1]


def continued(ids, count):
    for _ in range(count):
        ids = [*ids, int(next_logits(ids).argmax())]
    return ids[-count:]


@pytest.fixture(scope="module")
def decoder(device):
    return truexec.build(FIXTURES / "decoder.onnx", device=device)


@pytest.mark.parametrize("pairs", [None, {"h_in": "h_out"}])
def test_a_recurrent_model_streams_in_chunks_of_any_length_and_is_reset(device, pairs):
    x = np.random.default_rng(0).standard_normal((7, 2, 4), np.float32)
    y, last = session("recurrent.onnx").run(None, {"x": x, "h_in": np.zeros((1, 2, 8), np.float32)})
    engine = truexec.build(FIXTURES / "recurrent.onnx", device=device, dims={"time": 3, "batch": 2})
    context = engine.stateful_context(pairs)
    assert context.pairs == {"h_in": "h_out"}
    for _ in range(2):
        chunks = [context.run({"x": chunk})["y"] for chunk in np.split(x, [3, 6])]
        np.testing.assert_allclose(np.concatenate(chunks), y, atol=1e-5)
        np.testing.assert_allclose(context.state("h_in"), last, atol=1e-5)
        with pytest.raises(truexec.InputError, match="reset the context"):
            context.run({"x": x[:, :1]})
        context.reset()
    assert context.run({"x": x[:, :1]})["y"].shape == (7, 1, 1, 8)


def test_a_cache_grows_until_it_is_full(decoder):
    context = decoder.stateful_context(capacity=6)
    for start, end in [(0, 2), (2, 3), (3, 5), (5, 6)]:
        outputs = context.run({"input_ids": np.array([PROMPT[start:end]])})
        assert list(outputs) == ["logits"] and context.cached == end
        np.testing.assert_allclose(outputs["logits"][0, -1], next_logits(PROMPT[:end]), atol=1e-4)
    assert context.state("past.0").shape == (1, 1, 6, 8)
    with pytest.raises(truexec.InputError, match="need 7 positions, and the cache has 6"):
        context.run({"input_ids": np.array([[2]])})


def test_generate_streams_the_tokens_of_onnx_runtime(decoder):
    shown = []
    assert decoder.generate(PROMPT, 8, on_token=shown.extend).tolist() == [shown] == [continued(PROMPT, 8)]
    prompts = np.array([PROMPT[:3], PROMPT[3:]])
    assert decoder.generate(prompts, 4).tolist() == [continued(ids, 4) for ids in prompts.tolist()]
    assert decoder.generate(PROMPT, 8, stop=shown[0]).tolist() == [shown[:1]]


def test_an_exception_of_the_callback_ends_the_generation(decoder):
    with pytest.raises(ZeroDivisionError):
        decoder.generate(PROMPT, 8, on_token=lambda _: 1 / 0)
    with pytest.raises(truexec.OptionError, match="tokenizer"):
        decoder.generate("text", 8)

"""`truexec generate` on every form of a decoder, and `quantize --precision int4`."""

import json

import numpy as np
import onnx
import pytest
from decoder_models import (
    FORMS,
    HIDDEN,
    LAYERS,
    POSITIONS,
    STATIC_CACHE,
    WIDTH,
    WORDS,
    decoder,
    logits_of,
    regret,
)
from graphs import graph
from onnx import TensorProto, helper, numpy_helper

from driver import error, reference

PROMPTS = np.random.default_rng(1).integers(0, WORDS, (3, 21))


def generate(truexec, model, inputs, tokens, *words):
    words = ("--inputs", truexec.save_arrays(inputs), "--tokens", tokens, "--outputs", "out.npz", *words)
    report = truexec.json("generate", model, *words)
    return np.load(truexec.folder / "out.npz")["tokens"], report


def without_cache(model, ids):
    """All inputs of a pass over one prompt."""
    made = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    return {port.name: made.get(port.name, np.zeros((1, 2, 0, 32), np.float32)) for port in model.graph.input}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_continues_as_the_reference_does_with_its_cache_in_place(truexec, form):
    tokens, report = generate(truexec, truexec.save(decoder(form)), {"input_ids": PROMPTS[:1]}, 40)
    assert (tokens.shape, tokens.dtype) == ((1, 40), np.int64)
    assert regret(PROMPTS[0], tokens[0]) <= 0.05
    generation, kernels = report["generation"], report["plan"]["kernels"]
    assert generation["token_ms"]["max"] >= generation["token_ms"]["median"] > 0
    assert generation["first_token_ms"] > 0 and len(report["samples"]["compute_ms"]) == 39
    kinds = [kernel["name"].split()[1] for kernel in kernels]
    assert (kinds.count("gemv"), kinds.count("attention")) == (4 * LAYERS + 1, LAYERS)
    others = [
        kernel for kernel, kind in zip(kernels, kinds, strict=True) if kind not in ("gemv", "attention")
    ]
    one_cache = generation["cache_bytes"] // (2 * LAYERS)
    assert max(kernel["bytes"] for kernel in others) < one_cache / 2


@pytest.mark.parametrize("form", ["plain", "fused"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_prompts_of_different_lengths_go_on_as_each_would_alone(truexec, form, side):
    mask = np.arange(21) < np.array([[21], [2], [13]])
    mask = (mask[:, ::-1] if side == "left" else mask).astype(np.int64)
    model = truexec.save(decoder(form, np.float32))
    tokens, _ = generate(truexec, model, {"input_ids": PROMPTS, "attention_mask": mask}, 12)
    for prompt, own, new in zip(PROMPTS, mask, tokens, strict=True):
        assert regret(prompt[own == 1], new) <= 1e-3


def keeping_logits(form, kept):
    """A decoder that gives the logits of only the last `kept` positions, which is a number or an input."""
    model = decoder(form, np.float32)
    model.graph.node[-1].output[0] = "all"
    model.graph.node.append(helper.make_node("Neg", ["logits_to_keep"], ["first"]))
    model.graph.node.append(helper.make_node("Slice", ["all", "first", "end", "axis"], ["logits"]))
    numbers = {"end": 2**62, "axis": 1} | ({"logits_to_keep": kept} if kept else {})
    model.graph.initializer.extend(
        helper.make_tensor(n, TensorProto.INT64, [1], [v]) for n, v in numbers.items()
    )
    if not kept:
        model.graph.input.append(helper.make_tensor_value_info("logits_to_keep", TensorProto.INT64, [1]))
    return model


@pytest.mark.parametrize("kept", [1, None])
def test_a_model_may_give_only_the_last_logits(truexec, kept):
    tokens, _ = generate(truexec, truexec.save(keeping_logits("plain", kept)), {"input_ids": PROMPTS[:1]}, 4)
    assert regret(PROMPTS[0], tokens[0]) <= 1e-3


def test_padding_is_never_taken_for_the_last_token(truexec):
    mask = (np.arange(21) < np.array([[21], [2], [13]])).astype(np.int64)
    words = ("--inputs", truexec.save_arrays({"input_ids": PROMPTS, "attention_mask": mask}), "--tokens", 2)
    truexec.fails(
        "generate", truexec.save(keeping_logits("fused", 1)), *words, saying=["prompts of one length"]
    )


def test_the_memory_limit_counts_the_cache_of_an_engine(truexec):
    truexec("build", truexec.save(decoder("fused")), "-o", "e")
    words = (
        "--inputs",
        truexec.save_arrays({"input_ids": PROMPTS[:1]}),
        "--tokens",
        2,
        "--memory-limit",
        "4M",
    )
    truexec("generate", "e", *words)
    truexec.fails("generate", "e", *words, "--capacity", 2**16, saying=["the limit is 4194304"])


def test_a_sequence_repeats_its_stop_until_all_have_ended(truexec):
    model, inputs = truexec.save(decoder("plain", np.float32)), {"input_ids": PROMPTS[:2, :1]}
    free, _ = generate(truexec, model, inputs, 9)
    stopped, _ = generate(truexec, model, inputs, 9, "--stop", f"{free[0, 1]},{free[1, 3]}")
    assert stopped.tolist() == [[*free[0, :2], free[0, 1], free[0, 1]], free[1, :4].tolist()]


def test_an_engine_needs_no_sizes_and_its_page_has_the_tokens_a_second(truexec):
    truexec("build", truexec.save(decoder("int4")), "-o", "model.engine")
    tokens, report = generate(
        truexec, "model.engine", {"input_ids": PROMPTS[:1]}, 5, "--html", "page.html", "--profile"
    )
    assert regret(PROMPTS[0], tokens[0]) <= 0.05
    assert "tokens/s" in (truexec.folder / "page.html").read_text()
    assert report["plan"]["weight_bytes"] < 1.05 * (truexec.folder / "model.onnx").stat().st_size


def test_text_is_continued_as_text(truexec):
    words = {f"w{number}": number for number in range(WORDS)}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "w0"}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": model,
    }
    (truexec.folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    options = ("--tokenizer", "tokenizer.json", "--tokens", 6, "--prompt", "w7 w8 w9")
    first_line = truexec("generate", truexec.save(decoder("fused")), *options).stdout.splitlines()[0]
    tokens = [words[word] for word in first_line.split()]
    assert len(tokens) == 6 and regret([7, 8, 9], tokens) <= 0.05


def test_caches_under_other_names_are_found_by_the_graph(truexec):
    model = decoder("plain")
    text = onnx.printer.to_text(model).replace("past_key_values.", "a").replace("present.", "b")
    tokens, _ = generate(truexec, truexec.save(onnx.parser.parse_model(text)), {"input_ids": PROMPTS[:1]}, 4)
    assert regret(PROMPTS[0], tokens[0]) <= 0.05


@pytest.mark.parametrize("built", [False, True])
def test_the_size_of_a_head_that_is_left_open_follows_from_the_attention(truexec, built):
    model = decoder("fused")
    for port in model.graph.input[-2 * LAYERS :]:
        port.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    for result in (node.output[0] for node in model.graph.node if node.op_type == "GroupQueryAttention"):
        model.graph.value_info.append(
            helper.make_tensor_value_info(result, TensorProto.FLOAT16, ["b", "s", WIDTH])
        )
    path = truexec.save(model)
    if built:
        truexec("build", path, "-o", "e")
    tokens, _ = generate(truexec, "e" if built else path, {"input_ids": PROMPTS[:1]}, 4)
    assert regret(PROMPTS[0], tokens[0]) <= 0.05


@pytest.mark.parametrize(
    ("form", "words", "saying"),
    [
        (
            "plain",
            ("--tokens", 20, "--capacity", 32),
            ["need 40 positions", "the cache has 32", "--capacity"],
        ),
        ("scatter", ("--tokens", 70), [f"the cache has {STATIC_CACHE}", "export it with a longer one"]),
        ("plain", ("--tokens", POSITIONS), [f"the model has {POSITIONS} positions"]),
        ("fused", ("--tokens", POSITIONS), ["after 280 new tokens", "out of range"]),
        ("plain", ("--tokens", 2, "--state", "past=present"), ["no input `past`"]),
    ],
)
def test_what_cannot_be_generated_is_refused(truexec, form, words, saying):
    inputs = truexec.save_arrays({"input_ids": PROMPTS[:1]})
    truexec.fails("generate", truexec.save(decoder(form)), "--inputs", inputs, *words, saying=saying)


def test_a_model_without_a_cache_is_refused(truexec):
    inputs = {"input_ids": PROMPTS}
    model = truexec.save(graph("y = Neg(input_ids)", inputs))
    words = ("--inputs", truexec.save_arrays(inputs), "--tokens", 2)
    truexec.fails("generate", model, *words, saying=["export it with its cache", "--state"])


def test_logits_that_overflow_are_an_error(truexec):
    model = decoder("plain")
    model.graph.node[-1].CopyFrom(
        helper.make_node("Mul", [model.graph.node[-1].input[0], "huge"], ["logits"])
    )
    model.graph.initializer.append(helper.make_tensor("huge", TensorProto.FLOAT16, [], [np.inf]))
    words = ("--inputs", truexec.save_arrays({"input_ids": PROMPTS[:1]}), "--tokens", 2)
    truexec.fails("generate", truexec.save(model), *words, saying=["not finite", "bf16"])


def test_a_build_with_prompts_pins_a_residual_that_overflows(truexec):
    model, inputs = decoder("plain", np.float32), {"input_ids": PROMPTS[:1]}
    down = next(weights for weights in model.graph.initializer if weights.dims == [HIDDEN, WIDTH])
    down.CopyFrom(numpy_helper.from_array(1e5 * numpy_helper.to_array(down), down.name))
    source, prompts = truexec.save(model), truexec.save_arrays(inputs)
    words = ("--inputs", prompts, "--tokens", 2, "--precision", "fp16")
    truexec.fails("generate", source, *words, saying=["not finite", "--calib"])
    truexec("build", source, "-o", "model.engine", "--precision", "fp16", "--calib", prompts)
    tokens, report = generate(truexec, "model.engine", inputs, 8)
    assert np.array_equal(tokens, generate(truexec, source, inputs, 8)[0])
    assert report["precision"]["flops_share"]["fp16"] > 0.5


def test_inspect_counts_packed_weights_and_folds_the_caches(truexec):
    counts = [truexec.json("inspect", truexec.save(decoder(form)))["model"] for form in ("fused", "int4")]
    assert counts[0]["parameters"] == counts[1]["parameters"]
    model = decoder("int4")
    extra = (
        helper.make_tensor_value_info(f"past_key_values.{n}.key", TensorProto.FLOAT, [1])
        for n in range(2, 60)
    )
    model.graph.input.extend(extra)
    page = truexec("inspect", truexec.save(model)).stdout
    assert "in 4 bits: 11 tensors, in blocks of 32" in page and "past_key_values.* (58 tensors)" in page


def outlier_layer():
    """A matmul with bell-shaped weights, a few of whose inputs are large, as in a trained decoder."""
    random = np.random.default_rng(2)
    x = (random.standard_normal((64, 256)) * np.where(np.arange(256) % 37, 1, 20)).astype(np.float32)
    weights = random.standard_normal((256, 48)).astype(np.float32)
    return graph("y = MatMul(x, w)", {"x": x}, w=weights), {"x": x}, weights


def test_int4_errs_less_than_rounding_to_nearest_and_less_still_with_samples(truexec):
    model, inputs, weights = outlier_layer()
    blocks = weights.reshape(-1, 32, 48)
    low, step = blocks.min(1, keepdims=True), np.ptp(blocks, axis=1, keepdims=True) / 15
    zeros = np.round(-low / step)
    nearest = ((np.clip(np.round(blocks / step) + zeros, 0, 15) - zeros) * step).reshape(weights.shape)
    wanted, errors = reference(model, inputs), []
    for words in ((), ("--calib", truexec.save_arrays(inputs, "calib.npz"))):
        truexec("quantize", truexec.save(model), "-o", "int4.onnx", "--precision", "int4", *words)
        theirs = reference(truexec.folder / "int4.onnx", inputs)
        assert error(truexec.run("int4.onnx", inputs), theirs) < 1e-5
        errors.append(error(theirs, wanted))
    assert error({"y": inputs["x"] @ nearest}, wanted) > errors[0] > 1.5 * errors[1]


def test_a_decoder_is_calibrated_on_prompts_and_stays_packed(truexec):
    model = decoder("plain", np.float32)
    words = ("--precision", "int4", "--calib", truexec.save_arrays({"input_ids": PROMPTS}, "calib.npz"))
    assert "11 of 11 matmuls" in truexec("quantize", truexec.save(model), "-o", "int4.onnx", *words).stdout
    onnx.checker.check_model(truexec.folder / "int4.onnx")
    logits = reference(truexec.folder / "int4.onnx", without_cache(model, PROMPTS[:1]))["logits"][0]
    assert error({"logits": logits}, {"logits": logits_of(PROMPTS[0]).astype(np.float32)}) < 0.1
    tokens, report = generate(truexec, "int4.onnx", {"input_ids": PROMPTS[:1]}, 2)
    assert tokens[0, 0] == logits[-1].argmax()
    assert sum("int4/32" in kernel["name"] for kernel in report["plan"]["kernels"]) == 4 * LAYERS + 1


@pytest.mark.parametrize("rows", [1, 8, 70])
def test_large_weights_stay_packed(truexec, rows):
    x = np.random.default_rng(3).standard_normal((rows, 512)).astype(np.float32)
    model = graph("y = MatMul(x, w)", {"x": x}, w=np.outer(x[0], x[0]))
    truexec("quantize", truexec.save(model), "-o", "int4.onnx", "--precision", "int4")
    plan = truexec.json("bench", "int4.onnx", "--iterations", 1, "--warm-up", 0)["plan"]
    assert plan["weight_bytes"] < 512 * 512
    assert [kernel["name"].endswith("int4/32") for kernel in plan["kernels"]] == [True]
    assert error(truexec.run("int4.onnx", {"x": x}), reference(truexec.folder / "int4.onnx", {"x": x})) < 1e-5


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_a_decoder_is_quantized_and_verified_on_prompts_alone(truexec, precision):
    source, prompts = truexec.save(decoder("plain", np.float32)), truexec.folder / "prompts"
    prompts.mkdir()
    for length, ids in zip((5, 13, 21), PROMPTS, strict=True):
        np.savez(prompts / f"{length}.npz", input_ids=ids[None, :length])
    truexec("quantize", source, "-o", "small.onnx", "--precision", precision, "--calib", prompts)
    verdict = truexec.json("verify", "small.onnx", "--reference", source, "--inputs", prompts)
    logits, *caches = verdict["outputs"]
    assert 1e-3 < logits["relative_error"] < 0.2 and logits["top1_agreement"] > 0.5
    assert len(caches) == 2 * LAYERS and all(cache["top1_agreement"] is None for cache in caches)


def test_one_half_of_a_merged_decoder_is_refused(truexec):
    model = decoder("plain")
    model.graph.input.append(
        helper.make_tensor_value_info("past_key_values.0.encoder.key", TensorProto.FLOAT, [1])
    )
    words = ("--inputs", truexec.save_arrays({"input_ids": PROMPTS[:1]}), "--tokens", 2)
    truexec.fails(
        "generate", truexec.save(model), *words, saying=["encoder.key", "decoder_model_merged.onnx"]
    )

"""Greedy decoding of trained models on the CPU beside ONNX Runtime, and the error of their INT4 files.

    python benchmarks/decoders.py TRUEXEC FOLDER [gpt2|smol|whisper|t5|int4 ...]

FOLDER holds Optimum's exports under those names, as docs/decoders.md makes them. `int4` quantizes `smol`.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from transformers import AutoTokenizer

Arrays = dict[str, np.ndarray]

TOKENS = 48
PROMPT = "The lighthouse keeper opened the door, looked out at the sea, and said that"
WHISPER_START = [50258, 50259, 50359, 50363]
DOCS = Path(__file__).parents[1] / "docs"


def session(path: Path) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def first_inputs(decoder: onnxruntime.InferenceSession, given: Arrays) -> Arrays:
    ids = given["input_ids"]
    made = {"attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    made |= {"use_cache_branch": np.array([False]), **given}
    return {
        port.name: made[port.name]
        if port.name in made
        else np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
        for port in decoder.get_inputs()
    }


def peer(path: Path, given: Arrays) -> tuple[list[int], float]:
    """ONNX Runtime's tokens, and the median milliseconds between them."""
    decoder, tokens, times = session(path), [], []
    feed, names = first_inputs(decoder, given), [port.name for port in decoder.get_outputs()]
    for step in range(TOKENS):
        outputs = dict(zip(names, decoder.run(None, feed), strict=True))
        tokens.append(int(outputs.pop("logits")[0, -1].argmax()))
        times.append(time.perf_counter())
        length = given["input_ids"].size + step
        made = {name.replace("present", "past_key_values"): cache for name, cache in outputs.items()}
        made = {name: cache for name, cache in made.items() if step == 0 or ".encoder." not in name}
        made |= {"input_ids": np.array([tokens[-1:]]), "position_ids": np.array([[length]])}
        made |= {"attention_mask": np.ones((1, length + 1), np.int64), "use_cache_branch": np.array([True])}
        feed = {name: made.get(name, array) for name, array in feed.items()}
    return tokens, 1e3 * float(np.median(np.diff(times)))


def request(folder: Path) -> tuple[Path, Arrays]:
    """The decoder in `folder`, and what it is given."""
    ids = np.array([AutoTokenizer.from_pretrained(folder)(PROMPT)["input_ids"]])
    if not (folder / "encoder_model.onnx").exists():
        return folder / "model.onnx", {"input_ids": ids}
    encoder, decoder = session(folder / "encoder_model.onnx"), folder / "decoder_model_merged.onnx"
    if encoder.get_inputs()[0].name == "input_features":
        features = np.random.default_rng(0).standard_normal((1, 80, 3000), np.float32)
        hidden = encoder.run(None, {"input_features": features})[0]
        return decoder, {"input_ids": np.array([WHISPER_START]), "encoder_hidden_states": hidden}
    mask = np.ones_like(ids)
    hidden = encoder.run(None, {"input_ids": ids, "attention_mask": mask})[0]
    return decoder, {
        "input_ids": np.array([[0]]),
        "encoder_hidden_states": hidden,
        "encoder_attention_mask": mask,
    }


def call(*words: object) -> str:
    return subprocess.run(
        [*map(str, words), "--device", "cpu"], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def compare_tokens(truexec: Path, folder: Path, scratch: Path) -> str:
    model, given = request(folder)
    np.savez(scratch / "in.npz", **given)  # type: ignore[arg-type]
    words = (
        "--inputs",
        scratch / "in.npz",
        "--tokens",
        TOKENS,
        "--outputs",
        scratch / "out.npz",
        "--json",
        "-",
    )
    ms = json.loads(call(truexec, "generate", model, *words))["generation"]["token_ms"]["median"]
    wanted, peer_ms = peer(model, given)
    same = np.load(scratch / "out.npz")["tokens"][0].tolist() == wanted
    return f"same tokens: {same}; {ms:.2f} ms a token against {peer_ms:.2f}, {peer_ms / ms:.2f} of its speed"


def log_probabilities(path: Path, samples: np.ndarray) -> np.ndarray:
    decoder = session(path)
    logits = np.concatenate(
        [decoder.run(["logits"], first_inputs(decoder, {"input_ids": ids[None]}))[0] for ids in samples]
    )
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def compare_int4(truexec: Path, folder: Path, scratch: Path) -> str:
    """The mean KL divergence from the float model, on other text than the calibration's."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), folder / "model.onnx"
    calibration, held_out = (
        np.reshape(tokenizer((DOCS / page).read_text())["input_ids"][: 8 * 128], (8, 128))
        for page in ("architecture.md", "measuring.md")
    )
    np.savez(scratch / "calib.npz", input_ids=calibration)
    files = {name: scratch / f"{name}.onnx" for name in ("round-to-nearest", "ours", "ours-calibrated")}
    nearest = MatMulNBitsQuantizer(onnx.load(model), block_size=32, is_symmetric=False)
    nearest.process()
    onnx.save(nearest.model.model, files["round-to-nearest"])
    call(truexec, "quantize", model, "-o", files["ours"], "--precision", "int4")
    call(
        truexec,
        "quantize",
        model,
        "-o",
        files["ours-calibrated"],
        "--precision",
        "int4",
        "--calib",
        scratch / "calib.npz",
    )
    wanted = log_probabilities(model, held_out)
    divergences = {
        name: (np.exp(wanted) * (wanted - log_probabilities(path, held_out))).sum(-1).mean()
        for name, path in files.items()
    }
    return "KL divergence: " + ", ".join(
        f"{name} {divergence:.3f}" for name, divergence in divergences.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("truexec", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", default=["gpt2", "smol", "whisper", "t5", "int4"])
    arguments = parser.parse_args()
    for row in arguments.rows:
        compare, name = (compare_int4, "smol") if row == "int4" else (compare_tokens, row)
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{row:8}", compare(arguments.truexec, arguments.folder / name, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()

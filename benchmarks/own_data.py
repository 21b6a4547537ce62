"""Judges trained models on photographs and text, and measures data sets' cost and the noise between runs.

    python benchmarks/own_data.py target/release/truexec [photographs|text|scale|noise]

Prints a line for each figure, and exits with 1 if one misses its target.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx

SAMPLES = int(os.environ.get("SAMPLES", 64))


def call(*words: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([BINARY, *map(str, words)], capture_output=True, text=True)
    if done.returncode in (1, 2):
        sys.exit(done.stderr)
    return done


def document(*words: object) -> Any:
    return json.loads(call(*words, "--json", "-").stdout)


def save_model(name: str, text: str, **weights: np.ndarray) -> str:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, key) for key, value in weights.items())
    onnx.save(model, name)
    return name


def as_given(kind: str, source: str, *words: object) -> np.ndarray:
    """What a model with one input of this kind is given."""
    echo = save_model("echo.onnx", f"({kind} x) => ({kind} y) {{ y = Identity(x) }}")
    call("run", echo, "--inputs", source, "--outputs", "given.npy", *words)
    return np.asarray(np.load("given.npy"))


def quantize_and_gate(name: str, model: object, calib: str, inputs: str, *words: object) -> bool:
    call("quantize", model, "-o", "int8.onnx", "--calib", calib, *words)
    result = document("verify", "int8.onnx", "--reference", model, "--inputs", inputs, *words)
    output = result["outputs"][0]
    spread = f"median {output['spread']['median']:.3f}, max {output['spread']['max']:.3f}"
    print(
        f"{name} in INT8 on {result['samples']} samples: error {spread}; top-1 {output['top1_agreement']:.1%}"
    )
    return bool(result["passed"])


def photographs() -> bool:
    import skimage.data
    import timm
    import torch
    from PIL import Image
    from torchvision import transforms

    photos = [getattr(skimage.data, name)() for name in ("astronaut", "chelsea", "coffee", "rocket")]
    random = np.random.default_rng(0)
    for folder, number in itertools.product(("calib", "test"), range(SAMPLES)):
        photo = photos[number % len(photos)]
        top, left, bottom, right = random.integers(1, min(photo.shape[:2]) // 4, 4)
        Path(folder).mkdir(exist_ok=True)
        Image.fromarray(photo[top:-bottom, left:-right]).save(f"{folder}/{number:03}.jpg")
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), normalize]
    theirs = [transforms.Compose(steps)(Image.open(file)).numpy() for file in sorted(Path("test").iterdir())]
    ours = as_given("float[n, 3, 224, 224]", "test", "--preprocess", "imagenet")
    worst = max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours, theirs, strict=True))
    print(f"preprocessing against torchvision: at most {worst:.2%} apart")
    net = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    torch.onnx.export(net, (torch.zeros(1, 3, 224, 224),), "resnet18.onnx", opset_version=17, dynamo=False)
    return quantize_and_gate(
        "ResNet-18", "resnet18.onnx", "calib", "test", "--preprocess", "imagenet"
    ) and bool(worst < 0.01)


def text() -> bool:
    from pydoc_data.topics import topics

    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    prose = sorted(
        {line.strip() for topic in topics.values() for line in topic.splitlines() if len(line) > 60}
    )
    lines = [
        *np.random.default_rng(0).permutation(prose)[:500],
        "Ça coûte 5 €, naïve 東京 🙂",
        "a\tb  [SEP]  İ",
    ]
    Path("all.txt").write_text("\n".join(lines))
    equal = True
    for name in (
        "Xenova/all-MiniLM-L6-v2",
        "openai-community/gpt2",
        "FacebookAI/roberta-base",
        "google-t5/t5-small",
    ):
        ours = as_given("int64[n, length]", "all.txt", "--tokenizer", hf_hub_download(name, "tokenizer.json"))
        theirs = AutoTokenizer.from_pretrained(name)(lines)["input_ids"]
        same = sum(
            row.tolist() == ids + [0] * (len(row) - len(ids)) for row, ids in zip(ours, theirs, strict=True)
        )
        print(f"{name}: {same} of {len(lines)} lines have Hugging Face's ids")
        equal &= same == len(lines)
    Path("calib.txt").write_text("\n".join(lines[:SAMPLES]))
    Path("test.txt").write_text("\n".join(lines[SAMPLES : 2 * SAMPLES]))
    model, tokenizer = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", file) for file in ("onnx/model.onnx", "tokenizer.json")
    )
    return quantize_and_gate("MiniLM", model, "calib.txt", "test.txt", "--tokenizer", tokenizer) and equal


def chain(name: str, layers: int, rows: object = 64) -> str:
    body = " ".join(f"h{at + 1} = MatMul(h{at}, w)" for at in range(layers))
    weights = np.random.default_rng(0).standard_normal((256, 256), np.float32) / 16
    return save_model(
        name, f"(float[1, {rows}, 256] h0) => (float[1, {rows}, 256] h{layers}) {{ {body} }}", w=weights
    )


def scale() -> bool:
    model, random, costs = chain("chain.onnx", 4, "n"), np.random.default_rng(0), []
    for count in (1_000, 10_000):
        Path(str(count)).mkdir()
        for number in range(count):
            np.save(f"{count}/{number}.npy", random.standard_normal((8 + number % 24, 256), np.float32))
        words = ["/usr/bin/time", "-f", "%M", BINARY, "verify", model, "--inputs", str(count)]
        began = time.monotonic()
        done = subprocess.run(words, capture_output=True, text=True, check=True)
        costs.append((int(done.stderr.split()[-1]) / 1024, time.monotonic() - began))
        print(f"verifying {count} samples of 24 shapes: {costs[-1][0]:.0f} MiB, {costs[-1][1]:.1f} s")
    return costs[1][0] < 1.1 * costs[0][0] and costs[1][1] < 12 * costs[0][1]


def noise() -> bool:
    base, slower = chain("base.onnx", 10), chain("slower.onnx", 13)
    for number in range(10):
        for model in (base, slower):
            call("bench", model, "--device", "cpu", "--duration", 1, "--json", f"{model}.{number}")

    def verdict(new: str, first: int, second: int) -> str:
        return str(document("compare", f"{base}.{first}", f"{new}.{second}")["verdict"])

    pairs = list(itertools.combinations(range(10), 2))
    false = sum(verdict(base, *pair) in ("faster", "slower") for pair in pairs)
    found = sum(verdict(slower, *pair) == "slower" for pair in pairs)
    print(f"of 45 pairs of runs, {false} are called faster or slower; with 30% more work, {found} slower")
    return false <= 1 and found > len(pairs) / 2


if __name__ == "__main__":
    BINARY = str(Path(sys.argv[1]).resolve())
    parts = [
        part
        for part in (photographs, text, scale, noise)
        if part.__name__ in (sys.argv[2:] or [part.__name__])
    ]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        sys.exit(not all([part() for part in parts]))

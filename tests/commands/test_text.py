"""`--tokenizer`: lines of text as a model's inputs."""

import json

import numpy as np
import pytest
from engine_models import attention, model

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "the", "cat", "sat", "##s", "cafe"]
LINES = ["The cats sat", "Café", "the dog"]
IDS = [[2, 4, 5, 7, 6, 3], [2, 8, 3, 0, 0, 0], [2, 4, 0, 3, 0, 0]]
WITH_TEXT = ["--tokenizer", "tokenizer.json"]


@pytest.fixture(autouse=True)
def tokenizer(truexec):
    steps = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    pieces = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    config = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "BertNormalizer", **steps},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {"type": "WordPiece", "vocab": {word: at for at, word in enumerate(WORDS)}, **pieces},
    }
    (truexec.folder / "tokenizer.json").write_text(json.dumps(config))
    (truexec.folder / "lines.txt").write_text("\n".join(LINES), "utf-8")


def echo(sizes="batch, length"):
    inputs = f"int64[{sizes}] input_ids, int32[{sizes}] attention_mask, int64[{sizes}] token_type_ids"
    body = "ids = Add(input_ids, token_type_ids)   mask = Identity(attention_mask)"
    return model(f"({inputs}) => (int64[{sizes}] ids, int32[{sizes}] mask) {{ {body} }}")


@pytest.mark.parametrize(
    ("ending", "encoding"),
    [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "utf-8"), ("\n\n \t\n", "utf-8"), ("\r\n", "utf-16")],
)
def test_lines_as_people_save_them(truexec, ending, encoding):
    (truexec.folder / "lines.txt").write_bytes("".join(line + ending for line in LINES).encode(encoding))
    assert truexec.run(truexec.save(echo()), "lines.txt", *WITH_TEXT)["ids"].tolist() == IDS


def test_a_fixed_length_pads_and_cuts(truexec):
    wanted = [[2, 4, 5, 7, 3], [2, 8, 3, 1, 1], [2, 4, 0, 3, 1]]
    truexec("build", truexec.save(echo()), "-o", "e", "--dim", "length=5")
    for path, words in [
        ("e", []),
        ("model.onnx", ["--dim", "length=5"]),
        (truexec.save(echo("2, 5"), "f.onnx"), []),
    ]:
        outputs = truexec.run(path, "lines.txt", *WITH_TEXT, *words)
        assert outputs["ids"].tolist() == wanted
        np.testing.assert_array_equal(outputs["mask"], outputs["ids"] != 1)
    assert "over 5 tokens were cut" in truexec("verify", "e", "--inputs", "lines.txt", *WITH_TEXT).stderr


def test_what_is_wrong_is_named(truexec):
    words = ["verify", truexec.save(echo()), "--inputs", "lines.txt"]
    truexec.fails(*words, saying=["--tokenizer"])
    truexec.fails(*words, "--tokenizer", "lines.txt", saying=["as a tokenizer.json"])
    truexec.fails(*words[:2], *WITH_TEXT, saying=["--inputs"], status=2)
    for content, cause in [
        ("cat\nCafé".encode("cp1252"), "line 2 of lines.txt is not UTF-8"),
        (b"\n \n", "no text"),
    ]:
        (truexec.folder / "lines.txt").write_bytes(content)
        truexec.fails(*words, *WITH_TEXT, saying=[cause])
    truexec.save(model("(float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }"))
    truexec.fails(*words, *WITH_TEXT, saying=["text cannot give the input `x`"])


def test_text_is_calibrated_on_verified_and_swept(truexec):
    path = truexec.save(attention())
    truexec("quantize", path, "-o", "q.onnx", "--calib", "lines.txt", *WITH_TEXT)
    result = truexec.json("verify", "q.onnx", "--reference", path, "--inputs", "lines.txt", *WITH_TEXT)
    assert {sample["name"] for sample in result["worst_samples"]} == {
        f"lines.txt:{line}" for line in (1, 2, 3)
    }
    words = ["--batch", "1,2", "--dim", "length=6,32", "--iterations", 3, "--warm-up", 0]
    sweep = truexec.json("sweep", path, "--inputs", "lines.txt", *words, *WITH_TEXT)
    waste = [point["report"]["padding"]["masked_share"] for point in sweep["points"] if point["batch"] == 1]
    assert waste == pytest.approx([5 / 18, 83 / 96])

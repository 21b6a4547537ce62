"""`--preprocess`: the pixels are Pillow's, however the files were saved."""

import json

import numpy as np
import pytest
from engine_models import floats, model

Image = pytest.importorskip("PIL.Image")
IMAGENET = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
CLIP = np.float32([0.48145466, 0.4578275, 0.40821073]), np.float32([0.26862954, 0.26130258, 0.27577711])


def photo(width=75, height=50, seed=0):
    coarse = np.random.default_rng(seed).integers(30, 226, (7, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.BICUBIC)


def pixels(truexec, source, recipe="imagenet", declared="float[batch, 3, 28, 28]", *words):
    path = truexec.save(model(f"({declared} x) => ({declared} y) {{ y = Identity(x) }}"))
    return truexec.run(path, source, "--preprocess", recipe, *words)["y"]


def by_pillow(image, size, corner, resample, mean=0.0, deviation=1.0):
    left, top = corner
    crop = np.asarray(image.resize(size, resample))[top : top + 28, left : left + 28]
    return ((crop / 255 - mean) / deviation).transpose(2, 0, 1)[None]


def distance(found, wanted):
    assert found.shape == wanted.shape
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@pytest.mark.parametrize(
    ("recipe", "steps"),
    [
        ("imagenet", ((48, 32), (10, 2), 2, *IMAGENET)),
        ("clip", ((42, 28), (7, 0), 3, *CLIP)),
        (
            {"size": 28, "feature_extractor_type": "ViTFeatureExtractor", **HALVES},
            ((28, 28), (0, 0), 2, 0.5, 0.5),
        ),
        ({"size": 28, "crop_pct": 0.875, "resample": 3, **HALVES}, ((48, 32), (10, 2), 3, 0.5, 0.5)),
        ({"size": {"shortest_edge": 33}, "crop_size": 28, "do_normalize": False}, ((49, 33), (10, 2), 2)),
    ],
)
def test_each_recipe_is_pillows(truexec, recipe, steps):
    photo().save(truexec.folder / "a.png")
    if isinstance(recipe, dict):
        (truexec.folder / "config.json").write_text(json.dumps(recipe), "utf-8-sig")
        recipe = "config.json"
    assert distance(pixels(truexec, "a.png", recipe), by_pillow(photo(), *steps)) < 0.01


def test_yolo_pads_with_grey_and_does_not_smooth(truexec):
    photo(56, 28).save(truexec.folder / "a.png")
    wanted = np.full((28, 28, 3), 114.0)
    wanted[7:21] = np.asarray(photo(56, 28)).reshape(14, 2, 28, 2, 3).mean((1, 3))
    assert distance(pixels(truexec, "a.png", "yolo"), wanted.transpose(2, 0, 1)[None] / 255) < 0.01


def test_the_layout_size_and_type_follow_from_the_model(truexec):
    photo().save(truexec.folder / "a.png")
    usual = pixels(truexec, "a.png")
    last = pixels(truexec, "a.png", "imagenet", "float[1, 28, 28, 3]")
    np.testing.assert_array_equal(last.transpose(0, 3, 1, 2), usual)
    free = pixels(truexec, "x:a.png", "imagenet", "float[n, 3, h, w]", "--shapes", "x:1x3x28x28")
    np.testing.assert_array_equal(free, usual)
    assert pixels(truexec, "a.png", "imagenet", "float[n, 3, h, w]").shape == (1, 3, 224, 224)
    raw = pixels(truexec, "a.png", "imagenet", "uint8[1, 28, 28, 3]")
    np.testing.assert_allclose((raw / 255 - IMAGENET[0]) / IMAGENET[1], last, atol=1e-5)
    assert pixels(truexec, "a.png", "yolo", "float[1, 1, 20, 30]").shape == (1, 1, 20, 30)


def test_files_as_people_save_them(truexec):
    folder, image, grey = truexec.folder / "photos", photo(), photo().convert("L")
    (folder / "more").mkdir(parents=True)
    turned, fine = Image.Exif(), {"quality": 100, "subsampling": 0}
    turned[0x0112] = 6
    image.save(folder / "a.png")
    image.save(folder / "b.JPG", **fine)
    image.convert("CMYK").save(folder / "c.jpeg", **fine)
    image.convert("RGBA").save(folder / "d.PNG")
    image.transpose(Image.ROTATE_90).save(folder / "e.jpg", exif=turned, **fine)
    image.save(folder / "f.jpg", "PNG")
    image.save(folder / "g.jpg", progressive=True, **fine)
    grey.convert("RGB").save(folder / "more/h.png")
    grey.save(folder / "more/i.jpg", quality=100)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(folder / "more/j.png")
    for stray in ("Thumbs.db", "._a.jpg", ".DS_Store", "notes.txt"):
        (folder / stray).write_bytes(b"\0stray")
    np.save(folder / "labels.npy", np.arange(10))
    found = pixels(truexec, "photos")
    assert len(found) == 10
    assert max(distance(one, found[0]) for one in found[:7]) < 0.02
    assert max(distance(one, found[7]) for one in found[7:]) < 0.02


def test_what_cannot_be_read_is_named(truexec):
    (folder := truexec.folder / "photos").mkdir()
    path = truexec.save(model("(float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Relu(x) }"))
    words = ["verify", path, "--inputs", "photos", "--preprocess"]
    (folder / "a.heic").write_bytes(b"....ftypheic")
    truexec.fails(*words, "imagenet", saying=["no JPEG or PNG", "a.heic"])
    photo(300, 200).save(folder / "b.jpg")
    assert "a.heic" in truexec(*words, "imagenet").stderr
    truexec.fails(*words[:-1], saying=["--preprocess"])
    truexec.fails(*words, "resnet", saying=["imagenet, clip, yolo"])
    (truexec.folder / "c.json").write_text('{"size": 8, "do_thumbnail": true}')
    truexec.fails(*words, "c.json", saying=["do_thumbnail"])
    whole = (folder / "b.jpg").read_bytes()
    for damaged in (b"", b"<html>Not found</html>", whole[: len(whole) // 2]):
        (folder / "c.jpg").write_bytes(damaged)
        truexec.fails(*words, "imagenet", saying=["c.jpg"])


def test_one_command_quantizes_and_one_gates(truexec):
    (folder := truexec.folder / "photos").mkdir()
    for number in range(6):
        photo(seed=number).save(folder / f"{number}.jpg")
    text = """(float[4, 3, 16, 16] x) => (float[4, 20] y) {
        a = Conv(x, w)   b = GlobalAveragePool(a)   y = Flatten(b) }"""
    path, recipe = truexec.save(model(text, w=floats(20, 3, 3, 3))), ["--preprocess", "imagenet"]
    assert "from 6 samples" in truexec("quantize", path, "-o", "q.onnx", "--calib", "photos", *recipe).stdout
    result = truexec.json(
        "verify", "q.onnx", "--reference", path, "--inputs", "photos", "--min-top1", 0.8, *recipe
    )
    assert result["samples"] == 6 and 0 < result["outputs"][0]["relative_error"] < 0.1
    report = truexec.json("bench", path, "--inputs", "photos", "--iterations", 4, "--streams", 2, *recipe)
    assert report["batch"] == 4 and "6 samples" in report["inputs"][0]["values"]

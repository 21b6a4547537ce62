"""The model that travels with the GPU tests differs from the original only as it says."""

import numpy as np
import onnx
from onnx import numpy_helper

import portable_model


def test_only_the_stated_changes_are_made(minilm, tmp_path):
    portable_model.pack(minilm, tmp_path / "packed.npz")
    portable_model.unpack(tmp_path / "packed.npz", tmp_path / "unpacked.onnx")
    before, after = onnx.load(minilm).graph, onnx.load(tmp_path / "unpacked.onnx").graph
    assert (tmp_path / "packed.npz").stat().st_size < 25e6
    assert before.node == after.node
    for old, new in zip(before.initializer, after.initializer, strict=True):
        rounded = numpy_helper.to_array(old)[: portable_model.VOCABULARY].astype(np.float16)
        assert np.array_equal(rounded, numpy_helper.to_array(new)), old.name

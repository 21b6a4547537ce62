"""Writes the operator cases of the installed onnx package into a folder, a subfolder each.

    python cases.py FOLDER

It takes those whose inputs and outputs are tensors of NumPy's own types, and whose result is not random.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

LEFT_OUT = ("bernoulli", "random", "training", "image_decoder")


def is_numeric(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype.char in "?bBhHiIlLqQefd"


def main(folder):
    warnings.simplefilter("ignore")
    for case in load_model_tests(kind="node"):
        model = case.model or onnx.load(Path(case.model_dir, "model.onnx"))
        graph = model.graph
        if not case.data_sets or any(word in case.name for word in LEFT_OUT):
            continue
        sides = dict(
            zip(
                ("inputs", "outputs"),
                zip((graph.input, graph.output), case.data_sets[0], strict=True),
                strict=True,
            )
        )
        is_plain = all(is_numeric(value) for _, values in sides.values() for value in values)
        has_tensors = all(info.type.HasField("tensor_type") for info in [*graph.input, *graph.output])
        if is_plain and has_tensors and all(node.domain in ("", "ai.onnx") for node in graph.node):
            own = folder / case.name.removeprefix("test_")
            own.mkdir(parents=True)
            onnx.save(model, own / "model.onnx")
            for side, (infos, values) in sides.items():
                np.savez(own / side, **{info.name: value for info, value in zip(infos, values, strict=False)})
    (folder / "version").write_text(onnx.__version__)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

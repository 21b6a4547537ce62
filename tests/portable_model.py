"""Shrinks a trained text model to about a quarter, so that it can travel with the GPU tests.

    python portable_model.py MODEL.onnx PACKED.npz

The graph stays as it is. Weights are rounded to FP16 and widened again on arrival, and the vocabulary
table keeps its first rows. The model's metadata says so, and the tests run this same file in both runtimes.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

VOCABULARY = 4096
CHANGES = f"weights rounded to FP16, vocabulary cut to its first {VOCABULARY} rows"


def pack(source: Path, packed: Path) -> None:
    model = onnx.load(source)
    tables = {node.input[0] for node in model.graph.node if node.op_type == "Gather"}
    weights = []
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            values = numpy_helper.to_array(tensor)
            values = values[:VOCABULARY] if tensor.name in tables else values
            weights.append(values.astype(np.float16).ravel())
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=values.shape))
    model.metadata_props.add(key="changes", value=CHANGES)
    # Exponent bytes compress only when they are kept apart from the mantissas' noise.
    planes = np.concatenate(weights).view(np.uint8).reshape(-1, 2).T.copy()
    np.savez_compressed(packed, graph=np.frombuffer(model.SerializeToString(), np.uint8), planes=planes)


def unpack(packed: Path, target: Path) -> None:
    arrays = np.load(packed)
    model = onnx.load_from_string(arrays["graph"].tobytes())
    weights = arrays["planes"].T.copy().view(np.float16).ravel().astype(np.float32)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            values, weights = np.split(weights, [int(np.prod(tensor.dims))])
            tensor.raw_data = values.tobytes()
    onnx.save(model, target)


if __name__ == "__main__":
    pack(Path(sys.argv[1]), Path(sys.argv[2]))

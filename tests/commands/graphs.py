"""Models of a few nodes, whose inputs take their types from arrays."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from driver import reference


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


def reals(*values):
    return np.array(values, np.float32)


def graph(body, inputs, outputs="y", opset=17, **weights):
    """`body` is nodes in ONNX's text form. The outputs have no declared type."""
    others = ", ".join(f'"{domain}" : 1' for domain in ("com.microsoft", "ai.onnx.ml", "trt", "mmdeploy"))
    header = f'<ir_version: 10, opset_import: ["" : {opset}, {others}]>'
    model = onnx.parser.parse_model(f"{header} g () => ({outputs}) {{ {body} }}")
    for name, value in inputs.items():
        dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, dtype, value.shape))
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items()
    )
    return model


def run(truexec, body, inputs, outputs="y", opset=17, **weights):
    return truexec.run(truexec.save(graph(body, inputs, outputs, opset, **weights)), inputs)


def assert_like_onnx_runtime(truexec, model, inputs, atol=1e-4):
    found, wanted = truexec.run(truexec.save(model), inputs), reference(model, inputs)
    makers = {name: node for node in model.graph.node for name in node.output}
    for name, expected in wanted.items():
        context = onnx.printer.to_text(makers[name])
        assert (found[name].shape, found[name].dtype) == (expected.shape, expected.dtype), context
        np.testing.assert_allclose(found[name].astype(float), expected, rtol=1e-4, atol=atol, err_msg=context)

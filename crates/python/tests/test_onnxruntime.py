"""The wheel as an execution provider. tests/serving has the provider's own tests."""

import os

import numpy as np

import truexec


def test_a_program_changes_two_lines(fixtures, device):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    truexec.register_with_onnxruntime()
    truexec.register_with_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    providers = [("TruexecExecutionProvider", {"precision": "fp16", "device": device})]
    session = onnxruntime.InferenceSession(fixtures / "model.onnx", options, providers, enable_fallback=0)
    x = np.arange(-48, 48, dtype=np.float32).reshape(3, 32)
    assert session.get_providers()[0] == "TruexecExecutionProvider"
    assert np.array_equal(session.run(None, {"x": x})[0], np.maximum(2 * x, 0))

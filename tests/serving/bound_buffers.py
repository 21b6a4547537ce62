"""Run by test_provider.py on the stand-in's two GPUs: LIBRARY MODEL TOP_K, which take batch x 256."""

import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime

NAME = "TruexecExecutionProvider"
CALLS = Path(os.environ["STAND_IN_LOG"])


def copies(job, size=""):
    before = CALLS.read_text().count(f"copy bytes={size}")
    job()
    return CALLS.read_text().count(f"copy bytes={size}") - before


def main(library, model, top_k):
    onnxruntime.register_execution_provider_library(NAME, library)
    offered = [
        device.ep_options["device_id"] for device in onnxruntime.get_ep_devices() if device.ep_name == NAME
    ]
    assert offered == ["0", "1"]
    runtime = onnxruntime.InferenceSession(model, providers=[(NAME, {"device_id": "1"})], enable_fallback=0)
    host = np.arange(3 * 256, dtype=np.float32).reshape(3, 256)
    assert runtime.run(None, {"x": host})[0].shape == (3, 10)

    x = onnxruntime.OrtValue.ortvalue_from_numpy(host, "gpu", 1, 0x10DE)
    y = onnxruntime.OrtValue.ortvalue_from_shape_and_type([3, 10], np.float32, "gpu", 1, 0x10DE)
    assert np.array_equal(x.numpy(), host)
    binding = runtime.io_binding()
    binding.bind_input("x", "cuda", 1, np.float32, x.shape(), x.data_ptr())
    binding.bind_output("y", "cuda", 1, np.float32, y.shape(), y.data_ptr())
    # Addresses get a CUDA graph of their own when they come back.
    counts = [copies(lambda: runtime.run_with_iobinding(binding)) for _ in range(3)]
    assert counts[1:] == [0, 0] and copies(lambda: runtime.run(None, {"x": host})) >= 2, counts

    # Where the data decides a size, the input still stays where it is, and `k` is data too.
    runtime = onnxruntime.InferenceSession(top_k, providers=[(NAME, {"device_id": "1"})], enable_fallback=0)
    binding = runtime.io_binding()
    binding.bind_input("x", "cuda", 1, np.float32, x.shape(), x.data_ptr())
    counts, k = [], onnxruntime.OrtValue.ortvalue_from_numpy(np.array([0]), "gpu", 1, 0x10DE)
    binding.bind_ortvalue_input("k", k)
    for value in (3, 4, 5):
        k.update_inplace(np.array([value]))
        binding.bind_output("y")
        counts.append(copies(lambda: runtime.run_with_iobinding(binding), f"{host.nbytes}\n"))
    assert counts[1:] == [0, 0], counts

    on_cpu = onnxruntime.InferenceSession(model, providers=[(NAME, {"device": "cpu"})], enable_fallback=0)
    plain = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(on_cpu.run(None, {"x": host})[0], plain.run(None, {"x": host})[0], rtol=1e-3)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Sessions that run on the provider, and never fall back."""

import functools
import os

import onnx
import onnxruntime

from driver import DEVICE
from serving import LIBRARY

NAME = "TruexecExecutionProvider"


@functools.cache
def register():
    onnxruntime.register_execution_provider_library(NAME, str(LIBRARY))


def session(model, config=None, cpu_fallback=False, **options):
    register()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    for key, value in {
        "session.disable_cpu_ep_fallback": str(int(not cpu_fallback)),
        **(config or {}),
    }.items():
        settings.add_session_config_entry(key, value)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else os.fspath(model)
    runtime = onnxruntime.InferenceSession(
        source, settings, [(NAME, {"device": DEVICE, **options})], enable_fallback=0
    )
    assert runtime.get_providers()[0] == NAME
    return runtime


def run(runtime, inputs):
    return dict(
        zip([output.name for output in runtime.get_outputs()], runtime.run(None, inputs), strict=True)
    )

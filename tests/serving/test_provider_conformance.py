"""ONNX's operator cases through the provider, with the runtime's CPU fallback off.

Each case that the command passes must be right, unless the runtime refuses the model itself.
"""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from provider import run, session

from serving import needs_library

CONFORMANCE = Path(__file__).parents[1] / "conformance"
pytestmark = [
    needs_library,
    pytest.mark.skipif(
        not (CONFORMANCE / "refused.txt").exists(), reason="the bundle has no list of refused cases"
    ),
]


def outcome(case):
    try:
        runtime = session(case / "model.onnx")
    except Exception as ours:
        try:
            onnxruntime.InferenceSession(case / "model.onnx", providers=["CPUExecutionProvider"])
        except Exception as theirs:
            # Without a kernel of its own, the runtime fails differently, and the provider should have run it.
            if str(theirs) == str(ours):
                return "refused by the runtime"
        raise
    outputs = run(runtime, dict(np.load(case / "inputs.npz")))
    for name, wanted in np.load(case / "outputs.npz").items():
        relative, absolute = (4e-3, 2e-3) if wanted.dtype == np.float16 else (1e-3, 1e-5)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(outputs[name], wanted, relative, absolute, strict=True)
        else:
            np.testing.assert_array_equal(outputs[name], wanted, strict=True)
    return "right"


def test_the_provider_passes_the_cases_that_the_command_passes(tmp_path):
    folder = Path(os.environ.get("TRUEXEC_TEST_CASES", tmp_path))
    if folder == tmp_path:
        subprocess.run([sys.executable, CONFORMANCE / "cases.py", folder], check=True)
    refused, counts, failures = (CONFORMANCE / "refused.txt").read_text().split(), Counter(), []
    for case in sorted(path for path in folder.iterdir() if path.is_dir() and path.name not in refused):
        try:
            counts[outcome(case)] += 1
        except Exception as failure:
            failures.append(f"{case.name}: {failure}")
    print(dict(counts))
    assert not failures, "\n".join(failures)
    assert counts["right"] > 0.8 * counts.total() > 1000, counts

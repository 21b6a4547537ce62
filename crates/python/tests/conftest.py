"""These tests run against the installed wheel, in an environment with only NumPy, pytest and onnxruntime."""

import os
from pathlib import Path

import pytest

import truexec


@pytest.fixture(scope="session")
def device():
    return os.environ.get("TRUEXEC_TEST_DEVICE", "cpu")


@pytest.fixture(scope="session")
def fixtures():
    return Path(__file__).parents[3] / "tests/fixtures/format-1"


@pytest.fixture(scope="session")
def engine(fixtures, device):
    """y = relu(x @ w), where x is batch x 32 and w is twice the identity."""
    return truexec.build(fixtures / "model.onnx", device=device, dims={"batch": 4}, max_shapes="x:64x32")

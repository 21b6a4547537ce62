"""Fixtures for the suite that drives the truexec binary. docs/testing.md lists the variables it reads."""

import os
import warnings
from pathlib import Path

# ONNX Runtime reads this when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest

import portable_model
from driver import Truexec


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def truexec(tmp_path, cache):
    return Truexec(tmp_path, cache)


def downloaded(variable):
    if variable not in os.environ:
        pytest.skip(f"{variable} is not set; `cargo xtask test` sets it when it can download the model")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def minilm(tmp_path_factory):
    path = downloaded("TRUEXEC_TEST_MINILM")
    if path.suffix != ".npz":
        return path
    warnings.warn(f"MiniLM was changed to fit the bundle: {portable_model.CHANGES}", stacklevel=1)
    unpacked = tmp_path_factory.mktemp("minilm") / "minilm.onnx"
    portable_model.unpack(path, unpacked)
    return unpacked


@pytest.fixture(scope="session")
def minilm_quantized():
    return downloaded("TRUEXEC_TEST_MINILM_QUANTIZED")

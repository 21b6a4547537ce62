"""What the tests of the C API, the Triton backend and the ONNX Runtime provider share."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from driver import error, reference

PREFIX = Path(os.environ.get("TRUEXEC_TEST_PREFIX", "")).resolve()
LIBRARY = PREFIX / "lib/libtruexec.so"
needs_library = pytest.mark.skipif(
    "TRUEXEC_TEST_PREFIX" not in os.environ,
    reason="TRUEXEC_TEST_PREFIX is not set; `cargo xtask test` sets it",
)
CLIENTS = 8


def tokens(batch, length):
    """MiniLM's inputs, with ids that the bundle's shortened vocabulary has too."""
    ids = np.random.default_rng([batch, length]).integers(1000, 4000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def at_once(job, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(job, arguments))


def check_minilm_from_many_clients(minilm, infer):
    """`infer(client, inputs)` gives the outputs by name. Each client has lengths of its own."""
    requests = [[tokens(1, 3 + 3 * client), tokens(1 + client % 2, 32 - client)] for client in range(CLIENTS)]
    answers = at_once(lambda client: [infer(client, inputs) for inputs in requests[client]], range(CLIENTS))
    for inputs, outputs in zip(sum(requests, []), sum(answers, []), strict=True):
        assert error(outputs, reference(str(minilm), inputs)) < 1e-5

"""Seeded random ONNX graphs against ONNX Runtime. `TRUEXEC_TEST_GRAPHS` asks for another number of them."""

import os

import pytest

from random_graphs import NOISE_FACTORS, RandomGraph

GRAPHS = int(os.environ.get("TRUEXEC_TEST_GRAPHS", 120))


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_a_random_graph_agrees_with_onnx_runtime(truexec, seed):
    graph = RandomGraph(seed, rare=seed % 6 == 5)
    path, inputs = truexec.save(graph.model), truexec.save_arrays(graph.inputs)
    for precision in NOISE_FACTORS:
        assert not graph.mismatches(truexec.run(path, inputs, "--precision", precision), precision)

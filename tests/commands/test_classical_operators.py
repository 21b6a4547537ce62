"""The operators of `ai.onnx.ml`, against ONNX Runtime."""

import numpy as np
import pytest
from engine_models import floats
from graphs import assert_like_onnx_runtime, graph, ints, reals, run

X = np.vstack([floats(40, 3), reals([0.5, 0, -1], [0, 0, 0])])
GAPS = np.vstack([X, reals([np.nan, 1, 1], [1, np.nan, np.nan])])
# A tree of two levels, a stump whose ids are out of order, and a lone leaf.
TREES = """nodes_treeids = [0, 0, 0, 0, 0, 1, 1, 1, 2], nodes_nodeids = [0, 1, 2, 3, 4, 0, 2, 1, 0],
    nodes_featureids = [0, 1, 0, 0, 0, 2, 0, 0, 0], nodes_values = [0.5, 0.0, 0, 0, 0, -1.0, 0, 0, 0],
    nodes_modes = ["BRANCH_LEQ", "BRANCH_LT", "LEAF", "LEAF", "LEAF", "BRANCH_GT", "LEAF", "LEAF", "LEAF"],
    nodes_truenodeids = [1, 3, 0, 0, 0, 1, 0, 0, 0], nodes_falsenodeids = [2, 4, 0, 0, 0, 2, 0, 0, 0],
    nodes_missing_value_tracks_true = [1, 0, 0, 0, 0, 1, 0, 0, 0]"""
SHARES, MARGINS = [0.1, 0.6, 0.3, 0.25, 0.02, 0.05], [-1.5, 0.6, 0.3, 0.25, -0.5, 0.05]
LINES = "coefficients = [1.0, -2.0, 0.5, 0.25, 1.0, -1.0], intercepts = [0.1, -0.3]"


def forest(kind, columns, weights, rest):
    prefix = {"Regressor": "target", "Classifier": "class"}[kind]
    leaves = {
        "treeids": [0, 0, 0, 1, 1, 2],
        "nodeids": [2, 3, 4, 1, 2, 0],
        "ids": columns,
        "weights": weights,
    }
    listed = ", ".join(f"{prefix}_{name} = {values}" for name, values in leaves.items())
    return f"TreeEnsemble{kind}<{TREES}, {listed}, {rest}>(x)"


BINARY, LOGISTIC = "classlabels_int64s = [0, 1]", 'post_transform = "LOGISTIC"'
NODES = {
    "features": "ArrayFeatureExtractor(x, picked)",
    "binarizer": "Binarizer<threshold = 0.5>(x)",
    "imputer": "Imputer<imputed_value_floats = [1.0, 2.0, 3.0], replaced_value_float = nan>(x)",
    "scaler": "Scaler<offset = [1.0, 2.0, 3.0], scale = [0.5, 2.0, -1.0]>(x)",
    **{norm: f'Normalizer<norm = "{norm}">(x)' for norm in ("MAX", "L1", "L2")},
    "line": f"LinearRegressor<{LINES}, targets = 2>(x)",
    "logistic classes": f"LinearClassifier<{LINES}, classlabels_ints = [7, 3], {LOGISTIC}>(x)",
    "forest": forest("Regressor", [0, 1, 0, 1, 1, 0], MARGINS, "n_targets = 2, base_values = [1.0, 2.0]"),
    "forest's mean": forest("Regressor", [0] * 6, MARGINS, 'n_targets = 1, aggregate_function = "AVERAGE"'),
    "forest of classes": forest(
        "Classifier",
        [0, 1, 2, 1, 0, 2],
        SHARES,
        'classlabels_int64s = [5, 6, 9], post_transform = "SOFTMAX", base_values = [0.0, 0.1, 0.0]',
    ),
    "forest of two classes": forest("Classifier", [0] * 6, SHARES, BINARY),
    "boosted forest of two classes": forest(
        "Classifier", [0] * 6, MARGINS, f"{BINARY}, {LOGISTIC}, base_values = [-0.3]"
    ),
}


@pytest.mark.parametrize("name", NODES)
def test_an_operator_matches_onnx_runtime(truexec, name):
    outputs = "label, y" if "classes" in name else "y"
    inputs = {"x": GAPS if "forest" in name or name == "imputer" else X}
    model = graph(f"{outputs} = ai.onnx.ml.{NODES[name]}", inputs, outputs, picked=ints(2, 0))
    assert_like_onnx_runtime(truexec, model, inputs)


def test_a_map_of_classes_stays_a_tensor(truexec):
    found = run(truexec, 'y = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b", "c"]>(x)', {"x": X})
    assert np.array_equal(found["y"], X)
    assert "a column for each class" in truexec("build", "model.onnx", "-o", "e").stderr


def test_a_tree_with_a_cycle_is_refused(truexec):
    node = NODES["forest"].replace("nodes_truenodeids = [1, 3", "nodes_truenodeids = [1, 0")
    truexec.fails(
        "build", truexec.save(graph(f"y = ai.onnx.ml.{node}", {"x": X})), "-o", "e", saying=["cycle"]
    )

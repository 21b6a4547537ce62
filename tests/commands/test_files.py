"""ONNX files as people really have them. Each gives what a clean one gives, or says what it is."""

import gzip
import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
from engine_models import floats, model
from graphs import graph, ints, reals, run
from onnx import TensorProto, helper, numpy_helper

X, W = {"x": reals([1, 2])}, reals([10, 20])
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90387606\n"


def adder():
    return model("(float[1, 2] x) => (float[1, 2] y) { n = Neg(x) y = Sub(w, n) }", w=W)


def zipped():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", "")
    return content.getvalue()


OTHER_FILES = {
    "Git LFS": LFS,
    "web page": b"\xef\xbb\xbf\n<!DOCTYPE html><html></html>",
    "empty": b"",
    "truncated": adder().SerializeToString()[:60],
    "PyTorch checkpoint": zipped(),
    "pickle": pickle.dumps({}),
    "gzip": gzip.compress(adder().SerializeToString()),
    "safetensors": (2).to_bytes(8, "little") + b"{}",
    "TensorRT plan": b"ftrt\0\0\0\0",
}


@pytest.mark.parametrize("kind", OTHER_FILES)
def test_another_kind_of_file_is_named(truexec, kind):
    (truexec.folder / "model.onnx").write_bytes(OTHER_FILES[kind])
    truexec.fails("inspect", "model.onnx", saying=["model.onnx", kind])


def weights_as_inputs(own):
    own.ir_version = 3
    own.graph.input.insert(0, helper.make_tensor_value_info("w", TensorProto.FLOAT, [1, 2]))


def unsorted(own):
    own.graph.node.append(own.graph.node.pop(0))


def typed_data(own):
    own.graph.initializer[0].CopyFrom(helper.make_tensor("w", TensorProto.FLOAT, [1, 2], [10, 20]))


def narrow_typed_data(own):
    own.graph.initializer[0].CopyFrom(helper.make_tensor("half", TensorProto.FLOAT16, [2, 1], [10, 20]))
    for node in [("Cast", ["half"], ["a"]), ("Identity", ["a"], ["b"]), ("Transpose", ["b"], ["w"])]:
        own.graph.node.append(helper.make_node(*node, **({"to": 1} if node[0] == "Cast" else {})))


def other_narrow_types(own):
    del own.graph.initializer[:]
    parts = {"BFLOAT16": [7.0, 1.0], "INT8": [-128, -128], "UINT8": [130, 147], "BOOL": [True, False]}
    for kind, values in parts.items():
        own.graph.initializer.append(helper.make_tensor(kind, getattr(TensorProto, kind), [2], values))
        own.graph.node.append(helper.make_node("Cast", [kind], [kind.lower()], to=1))
    own.graph.node.append(helper.make_node("Sum", [kind.lower() for kind in parts], ["w"]))


def constant_node(own):
    del own.graph.initializer[:]
    own.graph.node.append(helper.make_node("Constant", [], ["w"], value_floats=[10.0, 20.0]))


def sparse(own):
    del own.graph.initializer[:]
    values, indices = numpy_helper.from_array(W[0], "w"), numpy_helper.from_array(ints(0, 1))
    own.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1, 2]))


def unused_parts(own):
    own.graph.initializer.append(helper.make_tensor("words", TensorProto.STRING, [1], [b"cat"]))
    own.graph.node.append(helper.make_node("Unheard", ["x"], ["idle"]))
    own.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))


def long_domain(own):
    for part in [own.opset_import[0], *own.graph.node]:
        part.domain = "ai.onnx"


def repeated_names(own):
    for node in own.graph.node:
        node.name = "0"


def stale_annotations(own):
    own.graph.value_info.append(helper.make_tensor_value_info("n", TensorProto.INT8, [7]))
    own.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, ["unk__7", "a.b + 1"]))


def odd_dimensions(own):
    own.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", TensorProto.FLOAT, [-1, "?"]))


def unknown_rank(own):
    own.graph.input[0].type.tensor_type.ClearField("shape")


def from_the_future(own):
    own.ir_version, own.opset_import[0].version = 99, 99


FORMS = [
    weights_as_inputs,
    unsorted,
    typed_data,
    narrow_typed_data,
    other_narrow_types,
    constant_node,
    sparse,
    unused_parts,
    long_domain,
    repeated_names,
    stale_annotations,
    odd_dimensions,
    unknown_rank,
    from_the_future,
]


@pytest.mark.parametrize("form", FORMS)
def test_an_unusual_form_gives_the_same_result(truexec, form):
    form(own := adder())
    assert truexec.run(truexec.save(own), X)["y"].tolist() == [[11, 22]]
    truexec("rebatch", "model.onnx", "-o", "new.onnx", "--batch", 2, "--shapes", "x:1x2")
    assert truexec.run("new.onnx", {"x": reals([1, 2], [3, 4])})["y"].tolist() == [[11, 22], [13, 24]]


def test_a_newer_file_is_taken_with_a_warning(truexec):
    from_the_future(own := adder())
    notes = truexec("inspect", truexec.save(own)).stderr
    assert "IR version 99" in notes and "opset 99" in notes


def test_weights_listed_as_inputs_take_one_note_and_are_not_asked_for(truexec):
    weights_as_inputs(own := adder())
    assert truexec("inspect", truexec.save(own)).stderr.count("have initializers") == 1
    assert [port["name"] for port in truexec.json("inspect", "model.onnx")["model"]["inputs"]] == ["x"]
    truexec("rebatch", "model.onnx", "-o", "new.onnx", "--batch", 2)
    onnx.checker.check_model(truexec.folder / "new.onnx")


def test_repeated_fields_are_read_packed_or_not(truexec):
    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    # Python writes sizes one by one and floats packed. This is the other way round.
    numbers = b"".join(b"\x25" + number.tobytes() for number in W[0])
    weight = field(1, b"\x01\x02") + b"\x10\x01" + numbers + field(8, b"w")
    del (own := adder()).graph.initializer[:]
    content, own_graph = own.SerializeToString(), own.graph.SerializeToString()
    content = content.replace(field(7, own_graph), field(7, own_graph + field(5, weight)))
    (truexec.folder / "model.onnx").write_bytes(content)
    assert truexec.run("model.onnx", X)["y"].tolist() == [[11, 22]]


def test_unknown_fields_survive_a_rewrite(truexec):
    unknown = b"\xc2\x3e\x05hello"
    (truexec.folder / "model.onnx").write_bytes(adder().SerializeToString() + unknown)
    truexec("extract", "model.onnx", "-o", "part.onnx", "--to", "n")
    assert unknown in (truexec.folder / "part.onnx").read_bytes()


def test_an_output_may_be_an_input_a_constant_or_read_again(truexec):
    inputs = X | {"idle": ints(1)}
    found = run(truexec, "a = Add(x, x) y = Neg(a)", inputs, "x, w, a, y", w=W)
    assert {name: value.tolist() for name, value in found.items()} == {
        "x": [[1, 2]],
        "w": [[10, 20]],
        "a": [[2, 4]],
        "y": [[-2, -4]],
    }


def external(folder, location, offset=None):
    """Saves the adder with its weight in `location`, which the caller writes."""
    weight = (own := adder()).graph.initializer[0]
    onnx.external_data_helper.set_external_data(weight, location, offset)
    weight.ClearField("raw_data")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "m.onnx").write_bytes(own.SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize("offset", [None, 3, 4096, 5 << 30])
def test_external_data_is_found_beside_the_model(truexec, offset):
    path = external(truexec.folder / "elsewhere", "any name.bin", offset)
    with open(path.with_name("any name.bin"), "wb") as data:
        data.seek(offset or 0)
        data.write(W.tobytes())
    assert truexec.run(path, X)["y"].tolist() == [[11, 22]]


def test_each_tensor_may_have_its_own_file_also_in_an_attribute(truexec):
    own = graph("s = Add(x, w) y = Mul(s, c)", X, w=W)
    own.graph.node.append(helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(W, "c")))
    apart = {"all_tensors_to_one_file": False, "size_threshold": 0, "convert_attribute": True}
    onnx.save(own, truexec.folder / "m.onnx", save_as_external_data=True, **apart)
    truexec("extract", "m.onnx", "-o", "part.onnx", "--to", "y")
    assert truexec.run("m.onnx", X)["y"].tolist() == [[110, 440]]
    for name in "wc":
        (truexec.folder / name).unlink()
    assert truexec.run("part.onnx", X)["y"].tolist() == [[110, 440]]


def test_hugging_faces_links_are_followed(truexec):
    blobs, snapshot = truexec.folder / "blobs", truexec.folder / "snapshots/r"
    external(blobs, "m.onnx_data").rename(blobs / "a1")
    (blobs / "b2").write_bytes(W.tobytes())
    snapshot.mkdir(parents=True)
    (snapshot / "m.onnx").symlink_to("../../blobs/a1")
    (snapshot / "m.onnx_data").symlink_to("../../blobs/b2")
    assert truexec.run(snapshot / "m.onnx", X)["y"].tolist() == [[11, 22]]


def test_bad_external_data_is_refused_by_name(truexec):
    folder, outside = truexec.folder / "own", truexec.folder / "x.bin"
    outside.write_bytes(W.tobytes())
    external(folder, "unused")
    (folder / "link").symlink_to(outside)
    (folder / "short").write_bytes(b"1234")
    (folder / "pointer").write_bytes(LFS)
    cases = {
        "../x.bin": "outside",
        str(outside): "outside",
        "link": "outside",
        "gone": "missing",
        "short": "only 4 bytes",
        "pointer": "Git LFS",
    }
    for location, phrase in cases.items():
        truexec.fails("inspect", external(folder, location), saying=["`w`", phrase])


def test_weights_past_2_gb_are_inspected_without_being_read(truexec):
    path = external(truexec.folder, "big.bin")
    own = onnx.load(path, load_external_data=False)
    own.graph.initializer[0].dims[0] = 1 << 33
    path.write_bytes(own.SerializeToString())
    with open(truexec.folder / "big.bin", "wb") as data:
        data.truncate(1 << 36)
    assert truexec.json("inspect", path)["model"]["weight_bytes"] == {"float32": 1 << 36}


FOREVER = 'y = Loop<body = b (i, c, v) => (c, w) { w = Neg(v) }>("", yes, x)'
REFUSED = {
    "cycle": "a = Neg(y) y = Add(a, x)",
    "produced twice": "y = Neg(x) y = Abs(x)",
    "gives the tensor `nowhere`": "y = Add(x, nowhere)",
    "the limit is 16": "y = Reshape(x, ones)",
    "over 2^40 elements": "y = Expand(x, huge)",
    "the limit is 67108864": "a = ConstantOfShape(large) b = ReduceSum<keepdims = 0>(a) y = Range(b, b, b)",
    "over 10000 steps": FOREVER,
    "its input has 40 axes": "y = Reshape(deep, large)",
    "the limit is 131072": "j0 = Neg(x) y = Neg(j30) "
    + " ".join(f"j{k + 1} = Concat<axis = 0>(j{k}, j{k})" for k in range(30)),
}


@pytest.mark.parametrize("phrase", REFUSED)
def test_a_broken_or_endless_graph_is_refused(truexec, phrase):
    sizes = {
        "ones": np.ones(40, np.int64),
        "huge": ints(1 << 30, 1 << 30, 2),
        "large": ints(1 << 30),
        "yes": True,
        "deep": np.ones([1] * 40),
    }
    truexec.fails(
        "build", truexec.save(graph(REFUSED[phrase], {"x": floats(2)}, **sizes)), "-o", "e", saying=[phrase]
    )


def test_a_function_that_calls_itself_is_refused(truexec):
    own = graph("y = own.Again(x)", X)
    own.functions.append(onnx.parser.parse_function('<domain: "own"> Again (a) => (b) { b = own.Again(a) }'))
    truexec.fails("build", truexec.save(own), "-o", "e", saying=["nested over 32 deep"])

"""Each flag that the help calls honoured has a case here: an effect that a run without the flag lacks."""

import json
import re
import time
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from engine_models import model

import stand_in
from driver import Truexec


@dataclass
class Case:
    """`sign` is a pattern that the evidence of a run with `flag` has, and one with only `beside` lacks."""

    flag: str
    sign: str
    beside: str = "--onnx=m.onnx"
    needs_gpu: bool = False

    @property
    def name(self):
        return re.match(r"--(\w+)", self.flag)[1]


def on_gpu(flag, sign, beside="--onnx=m.onnx"):
    """For a flag that makes no difference on the CPU. It runs on the stand-in for the driver."""
    return Case(flag, sign, beside, needs_gpu=True)


RANGE = "--onnx=m.onnx --optShapes=x:2x16 --dumpOptimizationProfile"
PROFILES = "--onnx=m.onnx --profile=0 --optShapes=x:1x16 --profile=1 --optShapes=x:3x16"
# The model doubles its input. These references are off by a half, of 2.5.
OFF = "--onnx=m.onnx --loadInputs=x:ones --loadRefOutputs=y:off --accuracyThreshold=2"
ELEVEN = "--onnx=m.onnx --noSpinWait"

CASES = [
    Case("--onnx=m.onnx", "Engine built", beside=""),
    Case("--functions=twice.onnx", "^PASSED", "--onnx=custom.onnx"),
    Case("--saveEngine=e", "^wrote e$"),
    Case("--loadEngine=m.engine", "x with dimensions 7x16"),
    Case("--shapes=x:3x16", "x with dimensions 3x16"),
    Case("--optShapes=x:3x16", "x with dimensions 3x16"),
    Case("--minShapes=x:1x16", "min=1x16", RANGE),
    Case("--maxShapes=x:4x16", "max=4x16", RANGE),
    Case("--profile=2 --optShapes=x:3x16", "^PASSED", f"{PROFILES} --useProfile=2"),
    Case("--useProfile=1", "x with dimensions 3x16", PROFILES),
    Case("--batch=3", "x with dimensions 3x16"),
    on_gpu("--device=cpu", "Back end: cpu"),
    Case("--skipInference", r"\A(?![\s\S]*Throughput)[\s\S]*^PASSED"),
    Case("--buildOnly", r"\A(?![\s\S]*Throughput)[\s\S]*^PASSED"),
    on_gpu("--noBuilderCache", "^cached nothing"),
    on_gpu("--noCompilationCache", "^cached nothing"),
    Case("--inputIOFormats=fp16:chw", '"name": "x", "dtype": "float16"'),
    Case("--outputIOFormats=fp16:chw", '"name": "y", "dtype": "float16"'),
    *(Case(f"--{name}", f"{name} = 100%") for name in ["fp16", "bf16", "int8", "fp8"]),
    Case("--best", "int8 = 100%"),
    Case("--calib=cache", '"synthetic_scales": false', "--onnx=m.onnx --int8"),
    on_gpu("--noTF32", "fp32 = 100%"),
    Case("--stronglyTyped", "fp32 = 100%", "--onnx=m.onnx --fp16"),
    Case("--layerPrecisions=layer:bf16", "bf16 = 100%"),
    Case("--loadInputs=x:ones", "( 2){16}$", "--onnx=m.onnx --dumpOutput"),
    Case("--warmUp=1", "Warmup completed [1-9]"),
    Case("--duration=0.2", r"Timing trace has \d\d+ queries", "--onnx=m.onnx --iterations=1"),
    Case("--iterations=13", "Timing trace has 13 queries"),
    Case("--idleTime=2", '"idle_ms": 2'),
    Case("--infStreams=2", r'"stream": \[[^]]*1', "--onnx=m.onnx --idleTime=20"),
    Case("--streams=2", r'"stream": \[[^]]*1', "--onnx=m.onnx --idleTime=20"),
    on_gpu("--exposeDMA", '"serial"'),
    on_gpu("--useCudaGraph", '"cuda_graph": true'),
    on_gpu("--noCudaGraph", '"cuda_graph": false', ELEVEN),
    on_gpu("--noDataTransfers", '"transfers": "none"'),
    on_gpu("--includeDataTransfers", '"transfers": "pinned"', ELEVEN),
    Case("--loadRefOutputs=y:off", r"\(l0\): 1.0", "--onnx=m.onnx --accuracyThreshold=2"),
    Case("--accuracyThreshold=0.5", "not below the threshold of 0.5", "--onnx=m.onnx --loadRefOutputs=y:off"),
    Case("--accuracyAlgorithm=l2", r"\(l2\): 0.25", OFF),
    Case("--atol=0.6", r"\(l0\): 0.0", OFF),
    Case("--rtol=0.3", r"\(l0\): 0.0", OFF),
    Case(
        "--refPair=1 --loadInputs=x:off --loadRefOutputs=y:ones",
        r"\(l1\): 4.0",
        f"--refPair=0 {OFF} --accuracyAlgorithm=l1",
    ),
    Case("--help", "Usage: trtexec"),
    Case("--verbose", "Name: layer, LayerType: matmul"),
    Case("--dumpLayerInfo", "Name: layer, LayerType: matmul"),
    Case("--avgRuns=5", "Average on 5 runs"),
    Case("--percentile=42", r"percentile\(42%\) = "),
    Case("--dumpOutput", r"y: \(1x16\)"),
    Case("--dumpProfile", r"100.0 +layer$"),
    Case("--dumpOptimizationProfile", "min=1x16, opt=1x16"),
    Case("--dumpRawBindingsToFile", "^wrote y.output.1.16.fp32.raw"),
    Case("--exportTimes=out.json", '"computeMs"'),
    Case("--exportOutput=out.json", '"dimensions": "1x16"'),
    Case("--exportProfile=out.json", '"averageMs"'),
    Case("--exportLayerInfo=out.json", '"TacticName"'),
    Case("--json=out.json", "^wrote out.json"),
    Case("--html=out.html", "^wrote out.html"),
]


def prepared(folder):
    """The command, in a folder that has the files which the cases name."""
    truexec = Truexec(folder, folder / "kernels")
    text = "(float[n, 16] x) => (float[n, 16] y) { [layer] y = MatMul(x, w) }"
    truexec.save(model(text, w=2 * np.eye(16, dtype=np.float32)), "m.onnx")
    custom = model("(float[4] x) => (float[4] y) { y = acme.Twice(x) }")
    custom.opset_import.append(onnx.helper.make_opsetid("acme", 1))
    truexec.save(custom, "custom.onnx")
    twice = '<domain: "acme", opset_import: ["" : 17]> Twice (x) => (y) { y = Add(x, x) }'
    (folder / "twice.onnx").write_bytes(onnx.parser.parse_function(twice).SerializeToString())
    for name, value in [("ones", 1), ("off", 2.5)]:
        np.full(16, value, np.float32).tofile(folder / name)
    (folder / "cache").write_text("TRT-8601-EntropyCalibration2\nx: 3d010204\n")
    return truexec


def evidence(folder, flags, needs_gpu=False):
    """All that a run leaves: its status, its log without the echo of its flags, its files, and their JSON."""
    folder.mkdir()
    truexec = prepared(folder)
    if "m.engine" in flags:
        truexec("build", "m.onnx", "-o", "m.engine", "--dim", "n=7", "--device", "cpu")
    if needs_gpu:
        truexec.environment |= stand_in.environment([80], "13.0") | {"TRUEXEC_TUNING": "1"}
    defaults = ["--duration=0", "--warmUp=0", "--json=report.json", *([] if needs_gpu else ["--device=cpu"])]
    words = flags.split() + [word for word in defaults if word.split("=")[0] not in flags]
    given = set(folder.iterdir())
    done = truexec(*words, status=None)
    written = sorted(set(folder.iterdir()) - given)
    lines = ["FAILED" if done.returncode else "PASSED", *(f"wrote {path.name}" for path in written)]
    lines += [line for line in (done.stdout + done.stderr).splitlines() if not line.startswith("&&&&")]
    lines += [json.dumps(json.loads(path.read_text())) for path in written if path.suffix == ".json"]
    is_cached = any(path.is_file() for path in (folder / "kernels").rglob("*"))
    return "\n".join([*lines, "cached kernels" if is_cached else "cached nothing"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_flag_has_its_effect(tmp_path, case):
    if case.needs_gpu and not stand_in.is_available():
        pytest.skip("the stand-in needs its sources, and the wheels of requirements.txt")
    found = evidence(tmp_path / "with", f"{case.beside} {case.flag}", case.needs_gpu)
    assert re.search(case.sign, found, re.M), found
    assert not re.search(case.sign, evidence(tmp_path / "without", case.beside, case.needs_gpu), re.M)


def test_sleep_time_delays_the_start(tmp_path):
    """A sleep never ends early, so this holds on a machine of any speed."""
    began = time.monotonic()
    assert evidence(tmp_path / "run", "--onnx=m.onnx --sleepTime=1500").startswith("PASSED")
    assert time.monotonic() - began >= 1.5


def test_every_honoured_flag_has_a_case(truexec):
    rows = re.findall(r"^  (--.*)\n      (.*)$", truexec("--onnx=m.onnx", "--help").stdout, re.M)
    honoured = [flags for flags, effect in rows if not effect.startswith(("no effect:", "refused:"))]
    assert set(re.findall(r"--(\w+)", " ".join(honoured))) == {case.name for case in CASES} | {"sleepTime"}

"""Requests as a service gets them on a GPU: of many shapes, padded, and with sizes that the data decides.

    python traffic.py TRUEXEC [--json FILE] [ROW ...]

lengths    one BERT-base engine for 1x1 to 32x512, given 48 shapes in rotation
images     one YOLOv7 engine for batches of 1 to 8 and sides of 320 to 640, given 24 shapes
  stall_ms        the most by which a shape's first use exceeds its compute time
  overhead_ms     the same for its median latency in later rounds. Both allow for copies at 4 GB/s
  against_static  the worst compute time over that of an engine for one shape alone, on three shapes
padding    BERT-large 64x384 with lengths like SQuAD's: a plain engine's time over one's with --skip-padding
squad      the sequences a second of the latter in INT8, at several batches
nms        what NonMaxSuppression and its gathers add to YOLOv7, with about a thousand candidates
two-stage  torchvision's Faster R-CNN at 800x800, against eager PyTorch under autocast by the wall clock.
           Only its scores are compared, since boxes of nearly equal score change places
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torchvision
from torch import Tensor, nn

import command
import peers
import workloads
from command import Command, Row
from families import Call
from speed import ALLOWED
from workloads import SCRATCH, Workload

COPIED_BYTES_PER_MS = 4e6
FP16 = ("--precision", "fp16")


def reference(network: str, inputs: dict[str, Tensor], device: str) -> Tensor:
    return workloads.network(network).to(device)(*(x.to(device) for x in inputs.values())).cpu()


def error(outputs: dict[str, np.ndarray], wanted: Tensor, kept: object = ...) -> float:
    return peers.error([torch.from_numpy(outputs["output0"])[kept]], [wanted[kept]])


def static_ms(truexec: Command, model: Path, inputs: dict[str, Tensor]) -> float:
    """From a cache of its own, or it would take the tactics of the engine that it is compared with."""
    with tempfile.TemporaryDirectory() as folder:
        return Command(truexec.binary, truexec.device, Path(folder)).compute_ms(model, inputs, *FP16)


def ranged(truexec: Command, loads: list[Workload], *, min_shape: str, opt_shape: str, max_shape: str) -> Row:
    network, first, engine = loads[0].network, next(iter(loads[0].inputs())), truexec.folder / "engine"
    model = workloads.exported(network)
    ends = {"min-shapes": min_shape, "shapes": opt_shape, "max-shapes": max_shape}
    flags = [f"--{flag}={first}:{shape}" for flag, shape in ends.items()]
    build_s = truexec.seconds("build", model, "-o", engine, *FP16, *flags)
    mix = [f"--mix={load.name.replace(network, first)}" for load in loads]
    rounds = ("--serial", "--no-transfers", "--iterations", 3 * len(loads))
    rows = truexec.report("bench", engine, *mix, *rounds)["mix"]
    ratios, errors, bytes_per_element = [], [], []
    for load in loads[:3]:
        inputs, full = load.inputs(), load.inputs(padded=False)
        outputs = truexec.run(engine, inputs)
        copied = sum(x.nbytes for x in (*inputs.values(), *outputs.values()))
        bytes_per_element.append(copied / np.prod(load.shape))
        errors.append(error(outputs, reference(network, inputs, truexec.device)))
        ratios.append(truexec.compute_ms(engine, full) / static_ms(truexec, model, full))
    stalls, overheads = [], []
    for load, row in zip(loads, rows, strict=True):
        copies_ms = float(min(bytes_per_element) * np.prod(load.shape) / COPIED_BYTES_PER_MS)
        due = row["compute_ms"]["median"] + copies_ms
        stalls.append((row["first_use_ms"] or 0.0) - due)
        overheads.append(row["latency_ms"]["median"] - due)
    figures = dict(stall_ms=max(stalls), overhead_ms=max(overheads), against_static=max(ratios))
    return dict(figures, build_s=build_s, error=max(errors), right=max(errors) <= ALLOWED[network]["fp16"])


def lengths(truexec: Command) -> Row:
    draw = np.random.default_rng(0).integers
    loads = [Workload("bert-base", (int(draw(1, most + 1)), int(draw(20, 513)))) for most in [1, 8, 32] * 16]
    return ranged(truexec, loads, min_shape="1x1", opt_shape="8x128", max_shape="32x512")


def images(truexec: Command) -> Row:
    draw = np.random.default_rng(0).integers
    loads = [
        Workload("yolov7", (int(draw(1, 9)), 3, *sides)) for sides in (32 * draw(10, 21, (24, 2))).tolist()
    ]
    return ranged(truexec, loads, min_shape="1x3x320x320", opt_shape="4x3x640x640", max_shape="8x3x640x640")


def questions(batch: int) -> dict[str, Tensor]:
    """BERT's inputs at a length of 384, of which 177 tokens are real on average."""
    used = np.random.default_rng(0).lognormal(np.log(166), 0.36, (batch, 1)).clip(40, 384)
    mask = (torch.arange(384) < torch.from_numpy(used)).long()
    return Workload("bert-large", (batch, 384)).inputs() | {"input_mask": mask}


def packed(truexec: Command, model: Path, precision: str, inputs: dict[str, Tensor]) -> Row:
    engine, options = truexec.folder / "engine", ("--precision", precision, "--skip-padding")
    truexec.seconds("build", model, "-o", engine, "--inputs", truexec.save(inputs), *options)
    wanted = reference("bert-large", inputs, truexec.device)
    found = error(truexec.run(engine, inputs), wanted, inputs["input_mask"] == 1)
    ms = truexec.compute_ms(engine, inputs, seconds=1)
    return dict(ms=ms, error=found, right=found <= ALLOWED["bert-large"][precision])


def padding(truexec: Command) -> Row:
    inputs, model = questions(64), workloads.exported("bert-large")
    row = packed(truexec, model, "fp16", inputs)
    return {"gain": truexec.compute_ms(model, inputs, *FP16, seconds=1) / row["ms"], **row}


def squad(truexec: Command) -> Row:
    model, calibration = truexec.folder / "int8.onnx", ("--calib", truexec.save(questions(8)))
    truexec.seconds(
        "quantize", workloads.exported("bert-large"), "-o", model, "--precision", "int8", *calibration
    )
    rows = {batch: packed(truexec, model, "int8", questions(batch)) for batch in (64, 128, 256)}
    rates = {f"per_second_at_{batch}": 1e3 * batch / row["ms"] for batch, row in rows.items()}
    return rates | {"right": all(row["right"] for row in rows.values())}


def nms(truexec: Command) -> Row:
    inputs, net = Workload("yolov7", (1, 3, 640, 640)).inputs(), workloads.network("yolov7")
    min_score = net(inputs["images"])[0, :, 5:].amax(1).topk(1000)[0][-1].item()

    def detect(net: nn.Module, images: Tensor) -> Tensor:
        rows = net(images)[0]
        (scores, labels), centres = rows[:, 5:].max(1), 640 * (1000 * rows[:, :2]).sin().abs()
        corners = [centres - 80 * rows[:, 2:4], centres + 80 * rows[:, 2:4]]
        found = torch.cat([*corners, scores[:, None], labels[:, None]], 1)[scores > min_score]
        return found[torchvision.ops.nms(found[:, :4], found[:, 4], 0.45)[:300]]

    engine = built(truexec, Call(net, detect), inputs["images"])
    ms, [boxes] = truexec.compute_ms(engine, inputs), truexec.run(engine, inputs).values()
    added_ms = ms - truexec.compute_ms(workloads.exported("yolov7"), inputs, *FP16)
    return dict(added_ms=added_ms, ms=ms, boxes=len(boxes), right=50 <= len(boxes) <= 300)


def two_stage(truexec: Command) -> Row:
    torch.manual_seed(0)
    net = torchvision.models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=5)
    for name, weight in net.named_parameters():
        if name.endswith("bn3.weight"):  # untrained residuals would grow beyond FP16
            weight.fill_(0.1)
    net, image = Call(net, lambda net, x: net([x[0]])[0]["scores"]), torch.rand(1, 3, 800, 800)
    engine, on_device, times = built(truexec, net, image), image.to(truexec.device), []
    wanted = net.to(truexec.device)(on_device).cpu().numpy()
    for _ in range(20):
        started = time.perf_counter()
        with torch.autocast(truexec.device, torch.float16):
            net(on_device).cpu()
        times.append(1e3 * (time.perf_counter() - started))
    [scores] = truexec.run(engine, {"images": image}).values()
    ms, peer_ms = truexec.compute_ms(engine, {"images": image}), statistics.median(times)
    right = scores.shape == wanted.shape and bool(np.allclose(scores, wanted, rtol=0.02))
    return dict(speedup=peer_ms / ms, peer_ms=peer_ms, ms=ms, right=right)


def built(truexec: Command, net: nn.Module, image: Tensor) -> Path:
    model, engine = truexec.folder / "model.onnx", truexec.folder / "engine"
    torch.onnx.export(net.eval(), (image,), model, input_names=["images"], opset_version=17, dynamo=False)
    truexec.seconds("build", model, "-o", engine, *FP16)
    return engine


ROWS = {row.__name__.replace("_", "-"): row for row in (lengths, images, padding, squad, nms, two_stage)}


@torch.no_grad()
def main() -> int:
    arguments = command.parser(__doc__, ROWS, SCRATCH / "traffic.json").parse_intermixed_args()
    torch.backends.cudnn.allow_tf32 = False
    card = torch.cuda.get_device_name()
    return int(not command.table(arguments, card, lambda truexec, name: ROWS[name](truexec)))


if __name__ == "__main__":
    sys.exit(main())

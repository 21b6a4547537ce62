"""The networks and shapes that the product is measured on, with seeded random weights.

Random weights need no download, so a GPU machine without a network can run them.
accuracy.py measures quantization on trained weights.
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

SCRATCH = Path(tempfile.gettempdir()) / "truexec-benchmarks"
VOCABULARY = 30522


class Bert(nn.Module):
    """Hugging Face's BERT under a question-answering or a classification head."""

    def __init__(self, layers: int, width: int, head: str, attention: str) -> None:
        import transformers

        super().__init__()
        config = transformers.BertConfig(
            num_hidden_layers=layers,
            hidden_size=width,
            num_attention_heads=width // 64,
            intermediate_size=4 * width,
            attn_implementation=attention,
        )
        self.bert = transformers.BertModel(config, add_pooling_layer=head == "class")
        self.head = nn.Linear(width, 2 if head == "span" else 64)

    def forward(self, input_ids: Tensor, input_mask: Tensor, segment_ids: Tensor) -> Tensor:
        bias = (1 - input_mask[:, None, None, :].to(self.head.weight.dtype)) * -10000.0
        hidden = self.bert.embeddings(input_ids=input_ids, token_type_ids=segment_ids)
        hidden = self.bert.encoder(hidden, attention_mask=bias)[0]
        return self.head(hidden if self.bert.pooler is None else self.bert.pooler(hidden))


def resnet(depth: int) -> nn.Module:
    """A ResNet whose residual branches start small, so that rounding noise is not amplified."""
    import torchvision

    net = getattr(torchvision.models, f"resnet{depth}")()
    for name, module in net.named_modules():
        if name.endswith("bn3"):
            nn.init.constant_(module.weight, {50: 0.2, 101: 0.05}[depth])
    return net


class RetinaNet(nn.Module):
    """ResNet-101, a feature pyramid and the two raw heads, as in the model zoo's retinanet-9."""

    def __init__(self) -> None:
        super().__init__()
        self.body = resnet(101)
        self.lateral = nn.ModuleList(nn.Conv2d(c, 256, 1) for c in (512, 1024, 2048))
        self.smooth = nn.ModuleList(nn.Conv2d(256, 256, 3, padding=1) for _ in range(3))
        self.p6 = nn.Conv2d(2048, 256, 3, 2, 1)
        self.p7 = nn.Conv2d(256, 256, 3, 2, 1)
        self.classes, self.boxes = self.tower(720), self.tower(36)

    @staticmethod
    def tower(outputs: int) -> nn.Module:
        hidden = [m for _ in range(4) for m in (nn.Conv2d(256, 256, 3, padding=1), nn.ReLU())]
        tower = nn.Sequential(*hidden, nn.Conv2d(256, outputs, 3, padding=1))
        for conv in tower[::2]:
            nn.init.kaiming_normal_(conv.weight)
        return tower

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        body, double = self.body, functools.partial(nn.functional.interpolate, scale_factor=2.0)
        c3 = body.layer2(body.layer1(body.maxpool(body.relu(body.bn1(body.conv1(images))))))
        c4 = body.layer3(c3)
        c5 = body.layer4(c4)
        p5 = self.lateral[2](c5)
        p4 = self.lateral[1](c4) + double(p5)
        p3 = self.lateral[0](c3) + double(p4)
        p6 = self.p6(c5)
        levels = [s(p) for s, p in zip(self.smooth, (p3, p4, p5), strict=True)] + [p6, self.p7(p6.relu())]
        return (*(self.classes(p).sigmoid() for p in levels), *(self.boxes(p) for p in levels))


def unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    norm = nn.BatchNorm2d(outputs)
    nn.init.constant_(norm.weight, 0.1)  # keeps SiLU near linear: a hundred layers stay stable
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, norm, nn.SiLU())


class Elan(nn.Module):
    """YOLOv7's aggregation block. `tap` is how often the chain of 3x3 units is concatenated."""

    def __init__(self, inputs: int, split: int, chain: int, outputs: int, tap: int) -> None:
        super().__init__()
        self.left, self.right, self.tap = unit(inputs, split), unit(inputs, split), tap
        self.chain = nn.ModuleList(unit(chain if i else split, chain, 3) for i in range(4))
        self.merge = unit(2 * split + 4 // tap * chain, outputs)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.left(x), self.right(x)]
        x = parts[-1]
        for i, step in enumerate(self.chain, 1):
            x = step(x)
            if i % self.tap == 0:
                parts.append(x)
        return self.merge(torch.cat(parts[::-1], 1))


class Halve(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.pooled = nn.Sequential(nn.MaxPool2d(2), unit(inputs, width))
        self.strided = nn.Sequential(unit(inputs, width), unit(width, width, 3, 2))

    def forward(self, x: Tensor, *more: Tensor) -> Tensor:
        return torch.cat([self.strided(x), self.pooled(x), *more], 1)


class PyramidPool(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before = nn.Sequential(unit(1024, 512), unit(512, 512, 3), unit(512, 512))
        self.after = nn.Sequential(unit(2048, 512), unit(512, 512, 3))
        self.skip, self.merge = unit(1024, 512), unit(1024, 512)

    def forward(self, x: Tensor) -> Tensor:
        y = self.before(x)
        pools = [nn.functional.max_pool2d(y, k, 1, k // 2) for k in (5, 9, 13)]
        return self.merge(torch.cat([self.after(torch.cat([y, *pools], 1)), self.skip(x)], 1))


class YoloV7(nn.Module):
    """YOLOv7 in its deployed form: 36.9 M parameters, 25,200 candidates at 640x640."""

    def __init__(self) -> None:
        super().__init__()
        stem = [unit(3, 32, 3), unit(32, 64, 3, 2), unit(64, 64, 3), unit(64, 128, 3, 2)]
        self.c3 = nn.Sequential(
            *stem, Elan(128, 64, 64, 256, 2), Halve(256, 128), Elan(256, 128, 128, 512, 2)
        )
        self.c4 = nn.Sequential(Halve(512, 256), Elan(512, 256, 256, 1024, 2))
        self.c5 = nn.Sequential(Halve(1024, 512), Elan(1024, 256, 256, 1024, 2), PyramidPool())
        self.up4 = nn.Sequential(unit(512, 256), nn.Upsample(scale_factor=2))
        self.up3 = nn.Sequential(unit(256, 128), nn.Upsample(scale_factor=2))
        self.side4, self.side3 = unit(1024, 256), unit(512, 128)
        self.mix4, self.out3 = Elan(512, 256, 128, 256, 1), Elan(256, 128, 64, 128, 1)
        self.down4, self.out4 = Halve(128, 128), Elan(512, 256, 128, 256, 1)
        self.down5, self.out5 = Halve(256, 256), Elan(1024, 512, 256, 512, 1)
        self.heads = nn.ModuleList(
            nn.Sequential(unit(c, 2 * c, 3), nn.Conv2d(2 * c, 255, 1)) for c in (128, 256, 512)
        )

    def forward(self, images: Tensor) -> Tensor:
        c3 = self.c3(images)
        c4 = self.c4(c3)
        c5 = self.c5(c4)
        m4 = self.mix4(torch.cat([self.side4(c4), self.up4(c5)], 1))
        p3 = self.out3(torch.cat([self.side3(c3), self.up3(m4)], 1))
        p4 = self.out4(self.down4(p3, m4))
        p5 = self.out5(self.down5(p4, c5))
        levels = [head(p) for head, p in zip(self.heads, (p3, p4, p5), strict=True)]
        rows = [y.view(y.shape[0], 3, 85, -1).transpose(2, 3).flatten(1, 2) for y in levels]
        return torch.cat(rows, 1).sigmoid()


NETWORKS: dict[str, Callable[[str], nn.Module]] = {
    "bert-large": lambda attention: Bert(24, 1024, "span", attention),
    "bert-base": lambda attention: Bert(12, 768, "class", attention),
    "resnet50": lambda _: resnet(50),
    "retinanet": lambda _: RetinaNet(),
    "yolov7": lambda _: YoloV7(),
}


@dataclass(frozen=True)
class Workload:
    network: str
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.network}:{'x'.join(map(str, self.shape))}"

    @staticmethod
    def parse(name: str) -> Workload:
        network, shape = name.split(":")
        return Workload(network, tuple(map(int, shape.split("x"))))

    def inputs(self, seed: int = 1, padded: bool = True) -> dict[str, Tensor]:
        """Padded text is mostly masked, so that a dropped mask shows. Timing uses full text."""
        random = torch.Generator().manual_seed(seed)
        if not self.network.startswith("bert"):
            return {"images": torch.randn(self.shape, generator=random)}
        batch, length = self.shape
        used = torch.randint(length // 16, length // 4, (batch, 1), generator=random)
        used = used if padded else torch.full_like(used, length)
        position = torch.arange(length)[None]
        return {
            "input_ids": torch.randint(VOCABULARY, self.shape, generator=random),
            "input_mask": (position < used).long(),
            "segment_ids": (position >= used // 2).long(),
        }


def network(name: str, attention: str = "sdpa") -> nn.Module:
    """The same weights on every call, with batch-norm statistics fitted to random images."""
    torch.manual_seed(0)
    net = NETWORKS[name](attention)
    norms = [m for m in net.modules() if isinstance(m, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = None
    with torch.no_grad():
        if norms:
            net.train()(torch.randn(4, 3, 256, 256))
        for module in net.modules():  # a zero bias or a unit gamma would hide a dropped one
            if isinstance(module, (nn.Linear, nn.LayerNorm)):
                module.bias.normal_(std=0.02)
            if isinstance(module, nn.LayerNorm):
                module.weight.normal_(mean=1.0, std=0.1)
    return net.eval().requires_grad_(False)


def export(name: str, path: Path) -> None:
    """Writes the network in FP32 at opset 17, with a free batch and free sequence or image size."""
    text = name.startswith("bert")
    inputs = Workload(name, (2, 16) if text else (2, 3, 128, 128)).inputs()
    axes = {0: "batch", 1: "sequence"} if text else {0: "batch", 2: "height", 3: "width"}
    torch.onnx.export(
        network(name, attention="eager"),
        tuple(inputs.values()),
        str(path),
        input_names=list(inputs),
        output_names=[f"output{i}" for i in range(10 if name == "retinanet" else 1)],
        dynamic_axes={key: axes for key in inputs},
        opset_version=17,
        dynamo=False,
    )


def exported(name: str) -> Path:
    """The network's file in the scratch folder. An export that was cut short leaves none."""
    if not (model := SCRATCH / f"{name}.onnx").exists():
        export(name, model.with_suffix(".partial"))
        model.with_suffix(".partial").rename(model)
    return model


WORKLOADS = [
    Workload.parse(name)
    for name in (
        "bert-large:1x384",
        "bert-large:32x384",
        "bert-base:1x64",
        "bert-base:32x128",
        "resnet50:1x3x224x224",
        "resnet50:1x3x352x672",
        "resnet50:32x3x224x224",
        "retinanet:1x3x480x640",
        "yolov7:1x3x640x640",
        "yolov7:8x3x640x640",
    )
]

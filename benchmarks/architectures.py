"""Architectures beyond the timed workloads, at their usual sizes, with seeded random weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from workloads import unit


class Outputs(nn.Module):
    """A Hugging Face model that takes its inputs by position, and returns the named fields."""

    def __init__(self, net: nn.Module, inputs: tuple[str, ...], fields: tuple[str, ...]) -> None:
        super().__init__()
        self.net, self.inputs, self.fields = net, inputs, fields

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        result = self.net(**dict(zip(self.inputs, inputs, strict=True)))
        return tuple(result[field] for field in self.fields)


def vit() -> nn.Module:
    import transformers

    net = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
    return Outputs(net, ("pixel_values",), ("logits",))


def gpt2(*inputs: str) -> nn.Module:
    import transformers

    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    return Outputs(net, inputs, ("logits",))


def whisper_encoder() -> nn.Module:
    import transformers

    sizes = {"d_model": 512, "encoder_layers": 6, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
    config = transformers.WhisperConfig(**sizes, decoder_layers=1, decoder_attention_heads=8)
    return Outputs(transformers.WhisperModel(config).encoder, ("input_features",), ("last_hidden_state",))


def detr() -> nn.Module:
    import transformers

    backbone = transformers.ResNetConfig(out_features=["stage4"])
    net = transformers.DetrForObjectDetection(
        transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    )
    for (
        name,
        gamma,
    ) in net.named_buffers():  # its frozen batch norms would let the activations grow without bound
        if name.endswith("layer.2.normalization.weight"):
            gamma.fill_(0.1)
    return Outputs(net, ("pixel_values",), ("logits", "pred_boxes"))


def mobilenet() -> nn.Module:
    import torchvision

    return torchvision.models.mobilenet_v3_large()


class Split(nn.Module):
    """YOLOv8's block: half of the channels go through a chain of residual units, and all steps are joined."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.enter, self.leave = unit(inputs, outputs), unit((2 + depth) * half, outputs)
        self.chain = nn.ModuleList(
            nn.Sequential(unit(half, half, 3), unit(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for step in self.chain:
            parts.append(parts[-1] + step(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class YoloV8(nn.Module):
    """A detector like YOLOv8n, with its decoding: distributions over 16 bins become boxes around anchors."""

    def __init__(self) -> None:
        super().__init__()
        self.c3 = nn.Sequential(
            unit(3, 16, 3, 2), unit(16, 32, 3, 2), Split(32, 32), unit(32, 64, 3, 2), Split(64, 64, 2)
        )
        self.c4 = nn.Sequential(unit(64, 128, 3, 2), Split(128, 128, 2))
        self.c5 = nn.Sequential(unit(128, 256, 3, 2), Split(256, 256), unit(256, 128))
        self.pooled, self.up4, self.up3 = unit(512, 256), Split(384, 128), Split(192, 64)
        self.down4, self.out4 = unit(64, 64, 3, 2), Split(192, 128)
        self.down5, self.out5 = unit(128, 128, 3, 2), Split(384, 256)
        self.boxes, self.classes = self.heads(64), self.heads(80)
        self.bins = nn.Conv2d(16, 1, 1, bias=False)
        self.bins.weight.data = torch.arange(16.0).view(1, 16, 1, 1)

    @staticmethod
    def heads(width: int) -> nn.ModuleList:
        return nn.ModuleList(
            nn.Sequential(unit(c, width, 3), unit(width, width, 3), nn.Conv2d(width, width, 1))
            for c in (64, 128, 256)
        )

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        c3 = self.c3(images)
        c4 = self.c4(c3)
        pools = [self.c5(c4)]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        c5 = self.pooled(torch.cat(pools, 1))
        m4 = self.up4(torch.cat([functional.interpolate(c5, scale_factor=2.0), c4], 1))
        p3 = self.up3(torch.cat([functional.interpolate(m4, scale_factor=2.0), c3], 1))
        p4 = self.out4(torch.cat([self.down4(p3), m4], 1))
        p5 = self.out5(torch.cat([self.down5(p4), c5], 1))

        rows, anchors, strides = [], [], []
        for level, boxes, classes, stride in zip(
            (p3, p4, p5), self.boxes, self.classes, (8, 16, 32), strict=True
        ):
            rows.append(torch.cat([boxes(level), classes(level)], 1).view(images.shape[0], 144, -1))
            ys, xs = (
                torch.arange(size, device=level.device).to(level.dtype) + 0.5 for size in level.shape[2:]
            )
            anchors.append(torch.stack(torch.meshgrid(xs, ys, indexing="xy")).flatten(1))
            strides.append(torch.full_like(anchors[-1][:1], stride))
        spread, scores = torch.cat(rows, 2).split((64, 80), 1)
        spread = spread.view(images.shape[0], 4, 16, -1).transpose(1, 2).softmax(1)
        before, after = self.bins(spread).view(images.shape[0], 4, -1).chunk(2, 1)
        centres = torch.cat(anchors, 1) + (after - before) / 2
        return torch.cat([centres, before + after], 1) * torch.cat(strides, 1), scores.sigmoid()


class Denoise(nn.Module):
    """A residual block that is told the time step, followed by attention to itself and to the text."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, c), nn.SiLU(), nn.Conv2d(c, width, 3, padding=1))
            for c in (inputs, width)
        )
        self.time, self.skip = nn.Linear(512, width), nn.Conv2d(inputs, width, 1)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.own = nn.MultiheadAttention(width, 8, batch_first=True)
        self.cross = nn.MultiheadAttention(width, 8, batch_first=True, kdim=768, vdim=768)
        self.expand, self.project = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
        x = self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])
        tokens = x.flatten(2).transpose(1, 2)
        normed = self.norms[0](tokens)
        tokens = tokens + self.own(normed, normed, normed, need_weights=False)[0]
        tokens = tokens + self.cross(self.norms[1](tokens), text, text, need_weights=False)[0]
        values, gates = self.expand(self.norms[2](tokens)).chunk(2, -1)
        return (tokens + self.project(values * functional.gelu(gates))).transpose(1, 2).reshape(x.shape)


class UNet(nn.Module):
    """A small text-conditioned diffusion UNet, with Stable Diffusion's head sizes of 40 and 80."""

    def __init__(self) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(320, 512), nn.SiLU(), nn.Linear(512, 512), nn.SiLU())
        self.enter, self.halve = nn.Conv2d(4, 320, 3, padding=1), nn.Conv2d(320, 320, 3, 2, 1)
        self.down, self.middle, self.up = Denoise(320, 320), Denoise(320, 640), Denoise(960, 320)
        self.leave = nn.Sequential(nn.GroupNorm(32, 320), nn.SiLU(), nn.Conv2d(320, 4, 3, padding=1))

    def forward(self, sample: Tensor, step: Tensor, text: Tensor) -> Tensor:
        angles = step[:, None].float() * torch.exp(
            torch.arange(160, device=step.device) * -math.log(1e4) / 160
        )
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1).to(sample.dtype))
        skip = self.down(self.enter(sample), time, text)
        middle = functional.interpolate(self.middle(self.halve(skip), time, text), scale_factor=2.0)
        return self.leave(self.up(torch.cat([middle, skip], 1), time, text))


class Detections(nn.Module):
    """torchvision's RetinaNet with its resizing, thresholds and suppression, on one image."""

    def __init__(self) -> None:
        import torchvision

        super().__init__()
        options: dict[str, Any] = {
            "min_size": 320,
            "max_size": 480,
            "score_thresh": 0.1,
            "detections_per_img": 50,
        }
        self.net = torchvision.models.detection.retinanet_resnet50_fpn(weights_backbone=None, **options)
        for conv in self.net.head.classification_head.modules():
            if isinstance(conv, nn.Conv2d):
                nn.init.kaiming_normal_(conv.weight)
        for name, module in self.net.named_modules():
            if name.endswith("bn3"):
                nn.init.constant_(module.weight, 0.2)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if self.training:  # fits the scores, so that they differ and only some pass
            head = self.net.head.classification_head
            logits = head(list(self.net.backbone(images).values()))
            head.cls_logits.weight /= logits.std()
            return (logits,)
        found = self.net([images[0]])[0]
        return found["boxes"], found["scores"], found["labels"]


@dataclass(frozen=True)
class Architecture:
    make: Callable[[], nn.Module]
    inputs: Callable[[], dict[str, Tensor]]
    has_fixed_outputs: bool = True

    def network(self) -> nn.Module:
        """The same weights on every call, with batch-norm statistics fitted to random images."""
        torch.manual_seed(0)
        net = self.make().requires_grad_(False)
        if norms := [module for module in net.modules() if isinstance(module, nn.BatchNorm2d)]:
            for norm in norms:
                norm.momentum = None
            net.train()(torch.randn(4, 3, 256, 256))
        return net.eval()

    def sample(self) -> dict[str, Tensor]:
        torch.manual_seed(1)
        return self.inputs()


def images(size: int) -> Callable[[], dict[str, Tensor]]:
    return lambda: {"images": torch.randn(1, 3, size, size)}


def tokens() -> dict[str, Tensor]:
    return {"input_ids": torch.randint(50257, (1, 128))}


ARCHITECTURES = {
    "vit": Architecture(vit, images(224)),
    "gpt2": Architecture(lambda: gpt2("input_ids"), tokens),
    "gpt2-masked": Architecture(
        lambda: gpt2("input_ids", "attention_mask"),
        lambda: tokens() | {"mask": (torch.arange(128) < 100).long()[None]},
    ),
    "whisper-encoder": Architecture(whisper_encoder, lambda: {"features": torch.randn(1, 80, 3000)}),
    "mobilenetv3": Architecture(mobilenet, images(224)),
    "detr": Architecture(detr, images(480)),
    "yolov8": Architecture(YoloV8, images(640)),
    "unet": Architecture(
        UNet,
        lambda: {
            "sample": torch.randn(1, 4, 32, 32),
            "step": torch.tensor([500]),
            "text": torch.randn(1, 77, 768),
        },
    ),
    "retinanet-nms": Architecture(
        Detections, lambda: {"images": torch.rand(1, 3, 300, 400)}, has_fixed_outputs=False
    ),
}

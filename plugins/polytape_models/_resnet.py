"""ResNet, with the state dict keys of torchvision and timm."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import polytape as pt
from polytape import nn
from polytape.nn import functional as F
from polytape_models._images import Preprocessing


@dataclass(frozen=True, kw_only=True)
class ResNetConfig:
    """The hyperparameters of a ResNet. The defaults are those of ResNet-18.

    Attributes:
        depths: The number of blocks in each stage.
        widths: The output channels of each stage.
        stem: The output channels of the first convolution.
        bottleneck: A bottleneck block's inner channels as a fraction of its output channels, or
            None for basic blocks.
        groups: The groups of a bottleneck block's 3x3 convolution, as in ResNeXt.
        num_classes: The number of classes.
        labels: The names of the classes, if known.
        multi_label: Whether an image can belong to any number of classes.
        preprocessing: How to prepare an image for the model.
    """

    depths: tuple[int, ...] = (2, 2, 2, 2)
    widths: tuple[int, ...] = (64, 128, 256, 512)
    stem: int = 64
    bottleneck: float | None = None
    groups: int = 1
    num_classes: int = 1000
    labels: tuple[str, ...] = field(default=(), repr=False)
    multi_label: bool = False
    preprocessing: Preprocessing = field(default_factory=Preprocessing)

    def __post_init__(self) -> None:
        if len(self.depths) != len(self.widths) or not self.depths:
            raise pt.ArgumentError(f"the depths {self.depths} do not fit the widths {self.widths}")
        if self.bottleneck is not None and min(self.widths) * self.bottleneck < 1:
            raise pt.ArgumentError(f"the widths {self.widths} leave a bottleneck with no channels")
        if len(self.labels) not in (0, self.num_classes):
            raise pt.ArgumentError(f"{self.num_classes} classes have {len(self.labels)} labels")


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)


class _Block(nn.Module):
    def __init__(self, config: ResNetConfig, inputs: int, outputs: int, stride: int) -> None:
        if config.bottleneck is None:
            convs = [_conv(inputs, outputs, 3, stride), _conv(outputs, outputs, 3)]
        else:
            inner = int(outputs * config.bottleneck)
            middle = _conv(inner, inner, 3, stride, config.groups)
            convs = [_conv(inputs, inner, 1), middle, _conv(inner, outputs, 1)]
        self.depth = len(convs)
        for number, conv in enumerate(convs, 1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(conv.weight.shape[0]))
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or inputs != outputs:
            shortcut = _conv(inputs, outputs, 1, stride)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x: pt.Tensor) -> pt.Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            y = F.relu(y + self.downsample(x) if number == self.depth else y)
        return y


class ResNet(nn.Module):
    """A ResNet image classifier, with torchvision's state dict keys.

    The constructor gives random weights; use `load` for trained ones.
    """

    def __init__(self, config: ResNetConfig) -> None:
        self.config, channels = config, config.stem
        self.conv1, self.bn1 = _conv(3, channels, 7, 2), nn.BatchNorm2d(channels)
        for stage, (depth, width) in enumerate(zip(config.depths, config.widths, strict=True), 1):
            first = _Block(config, channels, width, 1 if stage == 1 else 2)
            rest = (_Block(config, width, width, 1) for _ in range(depth - 1))
            self.add_module(f"layer{stage}", nn.Sequential(first, *rest))
            channels = width
        self.fc = nn.Linear(channels, config.num_classes)

    def forward(self, pictures: Any) -> pt.Tensor:
        """Return logits of shape `(batch, classes)`.

        Args:
            pictures: Normalized images of shape `(batch, 3, height, width)`. They are converted to
                the dtype and device of the weights.
        """
        x = pt.asarray(pictures, dtype=self.conv1.weight.dtype, device=self.conv1.weight.device)
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x))), 3, 2, 1)
        for stage in range(1, len(self.config.depths) + 1):
            x = getattr(self, f"layer{stage}")(x)
        return self.fc(x.mean(axis=(2, 3)))

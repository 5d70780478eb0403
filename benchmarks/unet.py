"""A latent diffusion U-Net in PyTorch, like Stable Diffusion's but smaller."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

_GROUPS = 32
_HEAD_SIZE = 64
_BLOCKS_A_LEVEL = 2


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, time_width: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(_GROUPS, inputs), nn.Conv2d(inputs, outputs, 3, 1, 1)
        self.time = nn.Linear(time_width, outputs)
        self.norm2 = nn.GroupNorm(_GROUPS, outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Any, time: Any) -> Any:
        h = self.conv1(F.silu(self.norm1(x))) + self.time(F.silu(time))[:, :, None, None]
        return self.shortcut(x) + self.conv2(F.silu(self.norm2(h)))


class _Attention(nn.Module):
    def __init__(self, width: int, source_width: int) -> None:
        super().__init__()
        self.q, self.out = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.k, self.v = (nn.Linear(source_width, width, bias=False) for _ in range(2))

    def forward(self, x: Any, source: Any) -> Any:
        projected = self.q(x), self.k(source), self.v(source)
        q, k, v = (y.unflatten(-1, (-1, _HEAD_SIZE)).transpose(1, 2) for y in projected)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class _Transformer(nn.Module):
    """Self-attention among the pixels, cross-attention to the text, and a GEGLU layer."""

    def __init__(self, width: int, text_width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(_GROUPS, width)
        self.enter, self.leave = (nn.Linear(width, width) for _ in range(2))
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.to_self, self.to_text = _Attention(width, width), _Attention(width, text_width)
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)

    def forward(self, x: Any, text: Any) -> Any:
        h = self.enter(self.norm(x).flatten(2).transpose(1, 2))
        normalized = self.norm1(h)
        h = h + self.to_self(normalized, normalized)
        h = h + self.to_text(self.norm2(h), text)
        value, gate = self.up(self.norm3(h)).chunk(2, -1)
        h = h + self.down(value * F.gelu(gate))
        return x + self.leave(h).transpose(1, 2).reshape(x.shape)


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, time_width: int, text_width: int | None) -> None:
        super().__init__()
        self.residual = _Residual(inputs, outputs, time_width)
        self.transformer = _Transformer(outputs, text_width) if text_width else None

    def forward(self, x: Any, time: Any, text: Any) -> Any:
        x = self.residual(x, time)
        return x if self.transformer is None else self.transformer(x, text)


class UNet(nn.Module):
    """Predicts the noise in latents of 4 channels. Every level but the first has attention."""

    def __init__(self, widths: tuple[int, ...], text_width: int) -> None:
        super().__init__()
        first, time_width = widths[0], 4 * widths[0]
        self.time = nn.Sequential(
            nn.Linear(first, time_width), nn.SiLU(), nn.Linear(time_width, time_width)
        )
        self.enter = nn.Conv2d(4, first, 3, 1, 1)
        self.down, self.up, skips = nn.ModuleList(), nn.ModuleList(), [first]
        for level, width in enumerate(widths):
            if level:
                self.down.append(nn.Conv2d(skips[-1], skips[-1], 3, 2, 1))
                skips.append(skips[-1])
            for _ in range(_BLOCKS_A_LEVEL):
                self.down.append(
                    _Block(skips[-1], width, time_width, text_width if level else None)
                )
                skips.append(width)
        channels = widths[-1]
        self.middle = nn.ModuleList(
            _Block(channels, channels, time_width, text) for text in (text_width, None)
        )
        for level, width in reversed(list(enumerate(widths))):
            for _ in range(_BLOCKS_A_LEVEL + 1):
                inputs, channels = channels + skips.pop(), width
                self.up.append(_Block(inputs, width, time_width, text_width if level else None))
            if level:
                convolution = nn.Conv2d(width, width, 3, 1, 1)
                self.up.append(nn.Sequential(nn.Upsample(scale_factor=2), convolution))
        self.leave = nn.Sequential(
            nn.GroupNorm(_GROUPS, first), nn.SiLU(), nn.Conv2d(first, 4, 3, 1, 1)
        )

    def forward(self, latents: Any, timesteps: Any, text: Any) -> Any:
        count = self.enter.out_channels // 2
        exponents = torch.arange(count, device=latents.device) / count
        angles = timesteps[:, None].float() * torch.exp(-math.log(10000) * exponents)
        time = self.time(torch.cat([angles.cos(), angles.sin()], -1).to(latents.dtype))
        x = self.enter(latents)
        skips = [x]
        for layer in self.down:
            x = layer(x, time, text) if isinstance(layer, _Block) else layer(x)
            skips.append(x)
        for layer in self.middle:
            x = layer(x, time, text)
        for layer in self.up:
            if isinstance(layer, _Block):
                x = layer(torch.cat([x, skips.pop()], 1), time, text)
            else:
                x = layer(x)
        return self.leave(x)

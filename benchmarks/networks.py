"""The PyTorch modules that are exported to ONNX. `shrink` divides their depths and widths.

transformers and timm take seconds to import, so each is imported by the networks that need it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.unet import UNet


class _HiddenStates(torch.nn.Module):
    """Returns only the last hidden states of a model from transformers."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> Any:
        return self.model(*inputs).last_hidden_state


def _bert(shrink: int) -> Any:
    from transformers import BertConfig, BertModel

    count = max(12 // shrink, 2)
    config = BertConfig(
        vocab_size=30522 // shrink,
        hidden_size=64 * count,
        intermediate_size=256 * count,
        num_hidden_layers=count,
        num_attention_heads=count,
    )
    return _HiddenStates(BertModel(config, add_pooling_layer=False))


def _whisper(shrink: int) -> Any:
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    count = max(12 // shrink, 2)
    config = WhisperConfig(
        d_model=64 * count,
        encoder_ffn_dim=256 * count,
        encoder_layers=count,
        encoder_attention_heads=count,
        max_source_positions=1500 // shrink,
    )
    return _HiddenStates(WhisperEncoder(config))


def _vit(shrink: int) -> Any:
    count, side = max(12 // shrink, 2), max(224 // shrink, 32)
    sizes = {"img_size": side, "embed_dim": 64 * count, "depth": count, "num_heads": count}
    return _timm("vit_base_patch16_224", **sizes)


def _convnext(shrink: int) -> Any:
    depths = tuple(max(depth // shrink, 1) for depth in (3, 3, 9, 3))
    widths = tuple(max(width // shrink, 16) for width in (96, 192, 384, 768))
    return _timm("convnext_tiny", depths=depths, dims=widths)


def _mobilenet(shrink: int) -> Any:
    return _timm("mobilenetv2_100" if shrink == 1 else "mobilenetv2_035")


def _unet(shrink: int) -> Any:
    widths = (128, 256, 512) if shrink == 1 else (64, 128)
    return UNet(widths, 768 // shrink)


def _timm(name: str, **sizes: Any) -> Any:
    import timm

    return timm.create_model(name, **sizes)


NETWORKS: dict[str, Callable[[int], Any]] = {
    "bert": _bert,
    "whisper": _whisper,
    "vit": _vit,
    "convnext": _convnext,
    "mobilenet": _mobilenet,
    "unet": _unet,
}

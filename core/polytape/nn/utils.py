"""Gradient clipping and `skip_init`, under the same module name as in PyTorch."""

from polytape.nn._clipping import clip_grad_norm_, clip_grad_value_
from polytape.nn._layer import skip_init

__all__ = ["clip_grad_norm_", "clip_grad_value_", "skip_init"]

"""Gradient clipping, where PyTorch has it."""

from polytape.nn._clipping import clip_grad_norm_, clip_grad_value_

__all__ = ["clip_grad_norm_", "clip_grad_value_"]

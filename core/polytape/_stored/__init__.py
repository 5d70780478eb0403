"""Tensors and checkpoints in safetensors files."""

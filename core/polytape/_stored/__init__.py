"""Saving and loading tensors and checkpoints as safetensors files."""

"""Buffers, and shaders that users write in a device's own language."""

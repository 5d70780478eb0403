"""The opcodes, with one module for each family. Importing this package registers them all."""

from polytape_commands._opcodes import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    data_movement,
    losses,
    matrices,
    norms,
    optimizers,
    pooling,
    sequences,
)
from polytape_commands._registry import OPCODES

__all__ = ["OPCODES"]

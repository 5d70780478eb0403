"""The opcodes, a file a family. Importing this fills the table."""

from polytape_commands._opcodes import (  # noqa: F401
    activations,
    arithmetic,
    convolution,
    losses,
    matrices,
    moving,
    norms,
    pooling,
    sequences,
    training,
)
from polytape_commands._table import OPCODES

__all__ = ["OPCODES"]

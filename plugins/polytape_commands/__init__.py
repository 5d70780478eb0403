"""Command buffers in the binary format of the Dart package flutter_ml 3.0.

Write commands with `CommandBuffer`, and execute them with `run`. Each opcode's number is a constant
such as `OP_ADD`.
"""

from typing import TYPE_CHECKING

from polytape.plugin import lazy_exports

if TYPE_CHECKING:
    from polytape_commands._api import *  # noqa: F403

# Type checkers must see `__getattr__` too, because the `OP_*` constants are generated.
__getattr__, __dir__ = lazy_exports(__name__, "_api")

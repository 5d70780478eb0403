"""Limits on the importer's work, because a model of a few bytes can declare any size or count."""

from __future__ import annotations

import polytape as pt

MAX_FILE_BYTES = 2**31 - 1  # Protobuf's own limit.
MAX_NODES = 1_000_000  # With functions inlined.
MAX_NESTING = 64  # Levels of branches and functions.
MAX_INLINED_BYTES = 1 << 28  # Of the nodes and tensors that repeated function calls copy.
MAX_REREADS = 16  # Tensors may overlap in an external file, up to this multiple of its size.
MAX_AXES = 32  # The limit for any Polytape tensor.
MAX_FIXED_ELEMENTS = 256  # A larger input is data, not a shape or a list of axes.
MAX_UNROLL = 1 << 16  # Iterations, pieces or terms that one node is unrolled into.
MAX_SEQUENCE_ITEMS = 1 << 24  # Summed over all nodes that read a sequence.
MAX_HOST_ELEMENTS = 1 << 25  # Computed on the host for one shape or index table.


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise pt.UnsupportedError(f"{count:,} {what} are not supported; the limit is {limit:,}")


class Budget:
    """Counts one recording's nodes, which loops repeat, and the sequence items that they read."""

    def __init__(self) -> None:
        self._nodes = self._items = 0

    def add_node(self, items: int) -> None:
        self._nodes, self._items = self._nodes + 1, self._items + items
        check_limit(self._nodes, 2 * MAX_NODES, "nodes after expanding ops and unrolling loops")
        check_limit(self._items, MAX_SEQUENCE_ITEMS, "items in the sequences that its nodes read")


def check_unroll(count: int, what: str) -> None:
    """Call this before a loop that records ops in each iteration."""
    check_limit(count, MAX_UNROLL, what)


def check_index_table(count: int) -> None:
    """Call this before a converter builds an array of indices on the host."""
    check_limit(count, MAX_HOST_ELEMENTS, "elements in a table of indices")

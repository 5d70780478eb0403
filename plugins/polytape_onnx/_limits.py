"""How much a model may ask of the importer. A few bytes can name any size or count."""

from __future__ import annotations

import polytape as pt

MOST_FILE_BYTES = 2**31 - 1  # Of any protocol buffer.
MOST_NODES = 1_000_000  # With functions inlined.
DEEPEST = 64  # Branches and functions within each other.
MOST_COPIED_BYTES = 1 << 28  # Of the nodes and tensors of functions that are called again.
MOST_REREADS = 16  # Times the size of an external file, whose bytes tensors may share.
MOST_AXES = 32  # As of any tensor.
MOST_PARTS = 1 << 16  # Steps, pieces or terms of one node.
MOST_SEQUENCE_ITEMS = 1 << 24  # That all nodes read, each the whole of its sequence.
MOST_HOST_ELEMENTS = 1 << 25  # That are computed for one shape or table while recording.


def at_most(count: int, most: int, what: str) -> None:
    if count > most:
        raise pt.UnsupportedError(f"{count:,} {what} are not supported; {most:,} is the most")


class SequenceReads:
    """Counts the items for one recording. Nodes times items would grow as the square of a file."""

    def __init__(self) -> None:
        self._items = 0

    def add(self, items: int) -> None:
        self._items += items
        at_most(self._items, MOST_SEQUENCE_ITEMS, "items in the sequences that its nodes read")


def check_parts(count: int, what: str) -> None:
    """Before a loop that records something at each turn."""
    at_most(count, MOST_PARTS, what)


def check_table(count: int) -> None:
    """Before a converter makes an array of its own."""
    at_most(count, MOST_HOST_ELEMENTS, "elements in a table of positions")

"""Writes a network to a file."""

from __future__ import annotations

import json
import os
from pathlib import Path

from polytape.plugin import write_atomically
from polytape_pipeline._json.reading import Document
from polytape_pipeline._json.validation import valid


def save_network(document: Document, path: str | os.PathLike[str]) -> None:
    """Validate a network and write it. If that fails, a file that was there stays whole."""
    text = json.dumps(valid(document)[0].saved(), indent=2, ensure_ascii=False) + "\n"
    # Half a surrogate pair has no UTF-8, and so gets the escape that JSON has for it.
    write_atomically(Path(path).resolve(), [text.encode(errors="backslashreplace")], sync=True)

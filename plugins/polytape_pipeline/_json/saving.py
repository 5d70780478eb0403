"""Writes a network to a file."""

from __future__ import annotations

import json
import os
from pathlib import Path

from polytape.plugin import write_atomically
from polytape_pipeline._json.reading import Document, size_problem
from polytape_pipeline._json.report import Issue, NetworkError, Report
from polytape_pipeline._json.validation import valid


def save_network(document: Document, path: str | os.PathLike[str]) -> None:
    """Validate a network and write it. If that fails, a file that was there stays whole."""
    data = (json.dumps(valid(document)[0].saved(), indent=2, ensure_ascii=False) + "\n").encode()
    if problem := size_problem(data):  # It could not be loaded again.
        raise NetworkError(os.fspath(path), Report([Issue("JSON_INVALID", "", problem)]))
    write_atomically(Path(path).resolve(), [data], sync=True)

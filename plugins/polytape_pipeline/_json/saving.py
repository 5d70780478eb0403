"""Writes a network to a file."""

from __future__ import annotations

import json
import os
from pathlib import Path

from polytape.plugin import write_atomically
from polytape_pipeline._json.reading import Document, size_problem
from polytape_pipeline._json.report import Issue, NetworkError, Report
from polytape_pipeline._json.validation import parse_valid


def save_network(document: Document, path: str | os.PathLike[str]) -> None:
    """Validate a network and write it to a file atomically.

    The saved form keeps the keys that have no effect, drops unknown keys and empty optional ones,
    writes links with flat keys, and adds the `type` of pipelines, stages and operations.

    Args:
        document: The network, as a dict or a file path.
        path: Where to write. An existing file is left unchanged if saving fails.

    Raises:
        NetworkError: If the network could not be loaded again, because it is invalid or the file
            would exceed the size limits.
    """
    data = (
        json.dumps(parse_valid(document)[0].saved(), indent=2, ensure_ascii=False) + "\n"
    ).encode()
    if problem := size_problem(data):
        raise NetworkError(os.fspath(path), Report([Issue("JSON_INVALID", "", problem)]))
    write_atomically(Path(path).resolve(), [data], sync=True)

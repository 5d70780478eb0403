"""The support matrix, as Markdown: `python -m polytape_conformance.matrix REPORT.json...`."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from polytape_conformance._cases.samples import DTYPES

__all__: list[str] = []

_FAMILIES = {"f": "floats", "i": "signed", "u": "unsigned", "c": "complex", "b": "bool"}
_HEAD = """# Support matrix

`python -m polytape_conformance.matrix REPORT.json...` writes this page from the reports of
[`polytape conform`](conformance.md).
"""
_OPS = """## Ops

"yes" means that every case of every listed dtype passed. A dtype after "not" is refused by name on
a strict engine, and runs on the host on any other. Ops with the same entries share a row. A
function that is not listed, such as `einsum`, is made of these ops. The dtypes are those that were
sampled: an op that only moves elements takes all.
"""


def _table(rows: Sequence[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]]) + "\n"


def _names(dtypes: Iterable[str]) -> str:
    """Whole families by their own name."""
    present, words = set(dtypes), list[str]()
    for kind, names in DTYPES.items():
        words += [_FAMILIES[kind]] if present >= {*names} else [n for n in names if n in present]
    return "all" if len(present) == sum(map(len, DTYPES.values())) else ", ".join(words)


def _cell(statuses: dict[str, set[str]]) -> str:
    failed, refused = (
        [d for d in statuses if word in statuses[d]] for word in ("failed", "skipped")
    )
    if failed:
        return f"**fails** {_names(failed)}"
    return f"not {_names(refused)}" if refused else "yes" if statuses else "not run"


def render(reports: Sequence[dict[str, Any]]) -> str:
    titles = [f"{report['device'].partition(':')[0]} on {report['name']}" for report in reports]
    counts = [
        (title, *(report[key] for key in ("driver", "passed", "failed", "skipped")))
        for title, report in zip(titles, reports, strict=True)
    ]
    found: dict[str, list[dict[str, set[str]]]] = defaultdict(
        lambda: [defaultdict(set) for _ in reports]
    )
    for column, report in enumerate(reports):
        for case in report["cases"]:
            match case["id"].split("/"):
                case ["op", name, dtype, _]:
                    found[name][column][dtype].add(case["status"])
    rows = defaultdict(list)
    for name, columns in sorted(found.items()):
        rows[_names(d for column in columns for d in column), *map(_cell, columns)].append(
            f"`{name}`"
        )
    return "\n".join(
        [
            _HEAD,
            _table([("Device", "Driver", "Passed", "Failed", "Skipped"), *counts]),
            _OPS,
            _table(
                [
                    ("Ops", "dtypes", *titles),
                    *((", ".join(ops), *cells) for cells, ops in rows.items()),
                ]
            ),
        ]
    )


def main(paths: Sequence[str]) -> None:
    try:
        if not paths:
            raise ValueError("none was named")
        sys.stdout.write(render([json.loads(Path(path).read_bytes()) for path in paths]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"the arguments must be reports of `polytape conform --json FILE`: {error!r}")


if __name__ == "__main__":
    main(sys.argv[1:])

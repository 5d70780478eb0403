"""Prints the support matrix as Markdown: `python -m polytape_conformance.matrix REPORT.json...`."""

from __future__ import annotations

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from polytape_conformance._cases.samples import DTYPES

__all__: list[str] = []

Report = dict[str, Any]
# The statuses of one op's cases on one device, by dtype.
Statuses = dict[str, set[str]]

_FAMILIES = {"f": "floats", "i": "signed", "u": "unsigned", "c": "complex", "b": "bool"}
_PASSED = "passes"
_INTRODUCTION = """# Support matrix

These are the results of [the conformance suite](conformance.md). This page is generated from its
reports by `python -m polytape_conformance.matrix REPORT.json...`; `--all-ops` also lists every op
with its tested dtypes.
"""
_EXCEPTIONS = """## Exceptions

Every op passes in every tested dtype, except as listed here. An op that a device lacks for a dtype
runs on the host, or raises `UnsupportedError` on a strict engine. Functions such as `einsum` are
composed of ops, and inherit their limits.
"""


def _table(rows: Sequence[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]]) + "\n"


def _dtype_list(dtypes: Iterable[str]) -> str:
    """List dtypes, naming a family instead of its members if all of them are present."""
    present, words = set(dtypes), list[str]()
    for kind, names in DTYPES.items():
        words += [_FAMILIES[kind]] if present >= {*names} else [n for n in names if n in present]
    return "all" if len(present) == sum(map(len, DTYPES.values())) else ", ".join(words)


def _verdict(statuses: Statuses) -> str:
    for status, verb in (("failed", "**fails**"), ("skipped", "lacks")):
        dtypes = [dtype for dtype in statuses if status in statuses[dtype]]
        if dtypes:
            return f"{verb} {_dtype_list(dtypes)}"
    return _PASSED if statuses else "not run"


def _statuses_by_op(reports: Sequence[Report]) -> dict[str, list[Statuses]]:
    """Return each op's statuses in each report, sorted by the op's name."""
    found: dict[str, list[Statuses]] = defaultdict(lambda: [defaultdict(set) for _ in reports])
    for column, report in enumerate(reports):
        for case in report["cases"]:
            match case["id"].split("/"):
                case ["op", name, dtype, _]:
                    found[name][column][dtype].add(case["status"])
    return dict(sorted(found.items()))


def _exceptions(ops: dict[str, list[Statuses]], titles: Sequence[str]) -> str:
    groups = defaultdict(list)
    for name, columns in ops.items():
        devices = defaultdict(list)
        for title, statuses in zip(titles, columns, strict=True):
            devices[_verdict(statuses)].append(title)
        devices.pop(_PASSED, None)
        for verdict, where in devices.items():
            groups["; ".join(where), verdict].append(f"`{name}`")
    rows = [(*key, ", ".join(names)) for key, names in groups.items()]
    return _table([("Devices", "Result", "Ops"), *rows]) if rows else "There are none.\n"


def _tested_dtypes(ops: dict[str, list[Statuses]]) -> str:
    groups = defaultdict(list)
    for name, columns in ops.items():
        groups[_dtype_list(dtype for column in columns for dtype in column)].append(f"`{name}`")
    rows = [(dtypes, ", ".join(names)) for dtypes, names in groups.items()]
    return _table([("Tested dtypes", "Ops"), *rows])


def render(reports: Sequence[Report], *, all_ops: bool = False) -> str:
    """Return the page for the JSON reports of `polytape conform`."""
    titles = [f"{report['device'].partition(':')[0]} on {report['name']}" for report in reports]
    counts = [
        (title, *(report[key] for key in ("driver", "passed", "failed", "skipped")))
        for title, report in zip(titles, reports, strict=True)
    ]
    ops = _statuses_by_op(reports)
    sections = [
        _INTRODUCTION,
        _table([("Device", "Driver", "Passed", "Failed", "Skipped"), *counts]),
        _EXCEPTIONS,
        _exceptions(ops, titles),
    ]
    if all_ops:
        sections += ["## All ops\n", _tested_dtypes(ops)]
    return "\n".join(sections)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m polytape_conformance.matrix", description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path, metavar="REPORT.json")
    parser.add_argument("--all-ops", action="store_true", help="list every op's tested dtypes too")
    options = parser.parse_args(arguments)
    try:
        reports = [json.loads(path.read_bytes()) for path in options.reports]
        sys.stdout.write(render(reports, all_ops=options.all_ops))
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"the arguments must be reports of `polytape conform --json FILE`: {error!r}")


if __name__ == "__main__":
    main()

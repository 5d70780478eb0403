"""Writes the tables and the chart of the manual from runs: `python -m benchmarks.report FILE...`.

It replaces the text between `<!-- benchmarks:NAME -->` and `<!-- /benchmarks -->`. The first file
supplies the main tables and the chart. Later files, such as a run on a CPU, add rows to the other
tables. If several files have the same probe, the last one counts.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.results import Run
from benchmarks.tables import BLOCKS

_PAGE = "docs/performance.md"
_CHART = "docs/speed.svg"
_MARKED = re.compile(r"(<!-- benchmarks:(\S+) -->)(?:(?!<!--).)*(<!-- /benchmarks -->)", re.DOTALL)


def fill_tables(page: str, runs: Sequence[Run]) -> str:
    def block(match: re.Match[str]) -> str:
        if match[2] not in BLOCKS:
            raise ValueError(f"no table is called {match[2]!r}; there are {', '.join(BLOCKS)}")
        return f"{match[1]}\n\n{BLOCKS[match[2]](runs) or 'Not measured.'}\n\n{match[3]}"

    text, count = _MARKED.subn(block, page)
    if count != page.count("<!-- benchmarks:"):
        raise ValueError("a table's marker lacks its <!-- /benchmarks -->")
    return text


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument(
        "--root", type=Path, default=Path(__file__).parents[1], help="the repository"
    )
    options = parser.parse_args(arguments)
    try:
        runs = [Run.read(path) for path in options.files]
        if any(run.shrink > 1 for run in runs):
            raise ValueError("a run with --shrink is a trial, and its figures are not for the docs")
        path = options.root / _PAGE
        text = fill_tables(path.read_text(encoding="utf-8"), runs)
    except TypeError as error:
        parser.error(f"a file is not from this version of `python -m benchmarks`: {error}")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    path.write_text(text, encoding="utf-8")
    print(f"{path}: {text.count('<!-- benchmarks:')} tables")
    if runs[0].compared():
        draw(runs[0], options.root / _CHART)
        print(options.root / _CHART)


if __name__ == "__main__":
    main()

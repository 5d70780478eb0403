"""Draws the chart of speedups. Bars start at 1, so that slowdowns show as clearly as speedups."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, NullLocator

from benchmarks.results import Run, label, with_headings
from benchmarks.workloads import GROUPS

_AHEAD, _BEHIND, _INK = "#2a78b5", "#e08a2e", "#222222"
# Keep text as text, and make the SVG deterministic.
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "polytape", "font.size": 9}


def draw(run: Run, path: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        _figure(run).savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _figure(run: Run) -> Figure:
    names = with_headings(run.compared())
    speeds = list(filter(None, (run.speed(x, d) for x in run.compared() for d in run.devices)))
    low, high = min([0.25, *speeds]) / 1.25, max([2, *speeds]) * 1.25
    figure = Figure((1.6 + 2.3 * len(run.devices), 1.1 + 0.25 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(run.devices), sharey=True, squeeze=False)[0]
    for axes, device in zip(panels, run.devices, strict=True):
        for row, name in enumerate(names):
            if name in GROUPS:
                continue
            speed = run.speed(name, device)
            caption = "failed" if "error" in run.ours(name, device) else ""
            if speed:
                axes.barh(row, speed - 1, 0.6, 1, color=_AHEAD if speed >= 1 else _BEHIND)
                caption = f"{speed:.2f}"
            transform = axes.get_yaxis_transform()
            axes.text(1.02, row, caption, transform=transform, va="center", color=_INK)
        axes.set(xscale="log", xlim=(low, high), title=label(run, device))
        stride = 1 + int(high / low).bit_length() // 7
        powers = [2.0 ** (n * stride) for n in range(-12, 12)]
        axes.set_xticks([x for x in powers if low <= x <= high])
        axes.xaxis.set_major_formatter(FuncFormatter(_tick))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.axvline(1, color="#777777", linewidth=0.8)
        axes.grid(axis="y", color="#eeeeee")
        axes.set_axisbelow(True)
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), names)
    for text in panels[0].get_yticklabels():
        if text.get_text() in GROUPS:
            text.set_fontweight("bold")
    panels[0].set_ylim(len(names) - 0.4, -0.6)
    handles = [
        Patch(color=_AHEAD, label="faster than the best peer"),
        Patch(color=_BEHIND, label="slower"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _tick(value: float, position: int) -> str:
    return f"{value:g}" if value >= 1 else f"1/{1 / value:g}"

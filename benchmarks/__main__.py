"""`python -m benchmarks --device D [NAME...] --json FILE`: Polytape and its peers in one run."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.contender import Results, run
from benchmarks.workloads import WORKLOADS

PEERS = ("torch:eager", "torch:compiled", "jax", "tinygrad")
WAYS = ("together", "apart")  # Three command buffers in one call, or in a call each.


def _run_alone(contender: str, names: list[str], shrink: int) -> Results:
    """In a process of its own, so that none inherits another's memory or threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(run, contender, names, shrink).result()
        except Exception as error:
            return {name: {"error": f"{type(error).__name__}: {error}"} for name in names}


def _report(name: str, results: Results) -> None:
    times = {who: found["microseconds"] for who, found in results.items() if "error" not in found}
    best = min((time for who, time in times.items() if who in PEERS), default=None)
    print(f"\n{name:<28}{'µs a step':>12}{'x best peer':>13}{'first call, s':>15}")
    for who, found in results.items():
        if who not in times:
            print(f"  {who:<26}{found['error']}")
            continue
        found["speed_over_best_peer"] = best and best / times[who]
        ratio = f"{best / times[who]:.2f}" if best else "-"
        print(f"  {who:<26}{times[who]:>12.1f}{ratio:>13}{found['first_call_seconds']:>15.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--device", action="append", help="for Polytape; can be repeated")
    parser.add_argument("--peers", default=",".join(PEERS), help="a comma-separated list, or ''")
    parser.add_argument("--commands", action="store_true", help="mlp-train as command buffers too")
    parser.add_argument("--shrink", type=int, default=1, help="divide sizes, to try it on a CPU")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_intermixed_args()
    names, peers = options.names or list(WORKLOADS), [p for p in options.peers.split(",") if p]
    if unknown := {*names} - WORKLOADS.keys() | {*peers} - {*PEERS}:
        parser.error(f"unknown: {', '.join(unknown)}; there are {', '.join((*WORKLOADS, *PEERS))}")
    if not 1 <= options.shrink <= 128:
        parser.error("--shrink is from 1 to 128")
    ours = [f"polytape:{device}" for device in options.device or [""]]
    found = {who: _run_alone(who, names, options.shrink) for who in (*ours, *peers)}
    if options.commands and "mlp-train" in names:
        ways = [f"commands:{way}:{device}" for device in options.device or [""] for way in WAYS]
        found |= {who: _run_alone(who, ["mlp-train"], options.shrink) for who in ways}
    results = {name: {who: x[name] for who, x in found.items() if name in x} for name in names}
    for name in names:
        _report(name, results[name])
    if options.json:
        options.json.write_text(json.dumps({"shrink": options.shrink, **results}, indent=2) + "\n")
    sys.exit(any("error" in x for who in found.keys() - PEERS for x in found[who].values()))


if __name__ == "__main__":
    main()

"""Runs the regions of `scan`, `cond` and `while_loop` on the device.

A loop's carries alternate between two sets of buffers, so no step copies them. A scan repeats the
launches of its step without waiting for the device. The other two read their predicate on the host.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from polytape._base.dtypes import Spec
from polytape._base.symbolic.sizes import evaluate, substitute
from polytape._compiler.graph.loop_steps import COUNTER, UNROLLED_STEPS, region_graphs
from polytape._compiler.launch.plan import HostStep
from polytape._compiler.loader import Address
from polytape._compiler.memory.arenas import padded
from polytape._compiler.target import Options
from polytape._device import Replay, Window
from polytape._device_spec import DeviceSpec
from polytape._runtime.runner import Part, Runner, prepare_parts
from polytape._runtime.storage import Storage
from polytape._tape.graph import Graph

_LAUNCHES_PER_REPLAY = 512  # A longer scan repeats one replay of about so many.


class RegionPlans(Protocol):
    def runner(self, sizes: Mapping[str, int]) -> Runner: ...


class ControlFlowRunner:
    """Prepares the replays of one command."""

    def __init__(
        self,
        step: HostStep,
        spec: DeviceSpec,
        options: Options,
        plans_of: Callable[[Graph, Options], RegionPlans],
    ) -> None:
        self._step, (command,) = step, step.body.commands
        self._command = command
        self._regions = [plans_of(*x) for x in region_graphs(step.body, command, spec, options)]

    def compile(self, sizes: Mapping[str, int]) -> list[Runner]:
        """Return the runner of each region. A scan of no steps has none for its body."""
        is_empty = evaluate(self._command.attrs.get("length"), sizes, {}) == 0
        return [plans.runner(sizes) for plans in self._regions[: 1 if is_empty else None]]

    def prepare(self, outer: Runner, address: Callable[[int], Address]) -> Replay:
        """Return the replay for the buffers of the plan around it."""
        step, command, sizes = self._step, self._command, outer.plan.sizes
        ports = (*step.body.inputs, *step.body.outputs), (*step.inputs, *step.outputs)
        buffers = dict(zip(*ports, strict=True))
        runners = self.compile(sizes)
        values = step.body.values
        carries = command.results[: command.attrs.get("carries", 0)]
        unbound = [
            v for v in dict.fromkeys((*command.operands, *command.results)) if v not in buffers
        ]
        specs = [COUNTER, COUNTER, *(values[v] for v in (*carries, *unbound))]
        storages, scratch = _scratch(outer, self, substitute(specs, sizes))
        counters, spare = scratch[:2], scratch[2 : 2 + len(carries)]
        located = dict(zip(unbound, scratch[2 + len(carries) :], strict=True))
        located |= {value: address(buffer) for value, buffer in buffers.items()}
        operands, results = ([located[v] for v in x] for x in (command.operands, command.results))
        if command.op.name == "cond":
            replay = _cond(runners, operands, results)
        elif command.op.name == "while_loop":
            replay = _while_loop(runners, operands, results, spare)
        else:
            length = evaluate(command.attrs["length"], sizes, {})
            replay = _scan(runners, operands, results, spare, counters, length)
        return functools.partial(lambda _: replay(), (runners, storages))  # These own the memory.


def _scratch(
    outer: Runner, key: object, specs: Sequence[Spec]
) -> tuple[list[Storage], list[Address]]:
    """Return room for these tensors. Some drivers take longer for each buffer of a launch."""
    limits, storages, addresses = outer.context.limits, [], []
    sizes = [padded(max(spec.nbytes, 1), max(limits.alignment, 32)) for spec in specs]
    for number, group in enumerate(
        [sizes] if sum(sizes) <= limits.buffer_bytes else [[n] for n in sizes]
    ):
        storages.append(outer.workspace.block((key, number), sum(group)))
        block = storages[-1].block
        starts = itertools.accumulate(group[:-1], initial=block.offset)
        addresses += [Address(block.buffer, start, block.end) for start in starts]
    return storages, addresses


def _replay(runner: Runner, parts: Sequence[Part]) -> Replay:
    replays = prepare_parts(runner.context, parts)

    def replay_all() -> None:
        for replay in replays:
            replay()

    return replays[0] if len(replays) == 1 else replay_all


def _read_predicate(runner: Runner, address: Address) -> bool:
    return bool(runner.context.memory.read(Window(address.buffer, address.offset, 16), 1)[0])


def _cond(runners: list[Runner], operands: list[Address], results: list[Address]) -> Replay:
    replays = [_replay(x, x.parts_at([*operands[1:], *results])) for x in runners]
    return lambda: replays[_read_predicate(runners[0], operands[0])]()


def _while_loop(
    runners: list[Runner], operands: list[Address], results: list[Address], spare: list[Address]
) -> Replay:
    (copy, body), sides = runners, (results, spare)
    first, invariant = operands[: len(results)], operands[len(results) :]
    enter, leave = (_replay(copy, copy.parts_at([*x, *results])) for x in (first, spare))
    steps = [_replay(body, body.parts_at([*sides[i], *invariant, *sides[1 - i]])) for i in (0, 1)]

    def replay() -> None:
        enter()
        side = 0
        while _read_predicate(body, sides[side][0]):
            steps[side]()
            side = 1 - side
        if side:
            leave()

    return replay


def _scan(
    runners: list[Runner],
    operands: list[Address],
    results: list[Address],
    spare: list[Address],
    counters: list[Address],
    length: int,
) -> Replay:
    count, entry = len(spare), runners[0]
    sides = [counters[0], *results[:count]], [counters[1], *spare]
    singles, runs = (
        (length % UNROLLED_STEPS, length // UNROLLED_STEPS) if runners[2:] else (0, length)
    )
    first = (singles + runs) % 2  # The last run then leaves the carries in the results.
    start = entry.parts_at([*operands[:count], *sides[first]])
    if not length:
        return _replay(entry, start)
    body, fixed = runners[-1], [*results[count:], *operands[count:]]

    def parts(runner: Runner, side: int) -> list[Part]:
        return runner.parts_at([*sides[side], *fixed, *sides[1 - side]])

    start += (x for i in range(singles) for x in parts(runners[1], (first + i) % 2))
    steps = parts(body, 0), parts(body, 1)
    pairs = max(_LAUNCHES_PER_REPLAY // (2 * len(body.plan.dispatches) or 1), 1)
    repeats, rest = divmod(runs, 2 * pairs)
    head = _replay(body, [*start, *(x for i in range(rest) for x in steps[(runs + i) % 2])])
    chunk = _replay(body, [*steps[0], *steps[1]] * pairs if repeats else [])

    def replay() -> None:
        head()
        for _ in range(repeats):
            chunk()

    return replay

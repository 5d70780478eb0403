"""Runs the regions of `scan`, `cond` and `while_loop` on the device.

A loop's carries alternate between two sets of buffers, so no step copies them. A scan repeats the
launches of its step without waiting for the device. The other two read their predicate on the host.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from polytape._base.dtypes import Spec
from polytape._base.symbolic.sizes import evaluate, substitute
from polytape._compiler.graph.loop_steps import COUNTER, region_graphs
from polytape._compiler.launch.plan import HostStep
from polytape._compiler.loader import Address
from polytape._device import Replay, Window
from polytape._runtime.runner import Part, Runner, prepare_parts
from polytape._tape.graph import Graph

_LAUNCHES_PER_REPLAY = 512  # A longer scan repeats one replay of about so many.


class RegionPlans(Protocol):
    def runner(self, sizes: Mapping[str, int]) -> Runner: ...


class ControlFlowRunner:
    """Prepares the replays of one command. `plans_of` also takes `Options.invariant`."""

    def __init__(
        self, step: HostStep, plans_of: Callable[[Graph, int | None], RegionPlans]
    ) -> None:
        self._step, (command,) = step, step.body.commands
        self._command = command
        self._regions = [plans_of(*region) for region in region_graphs(step.body, command)]

    def compile(self, sizes: Mapping[str, int]) -> list[Runner]:
        """Return the runner of each region. A scan of no steps has none for its body."""
        is_empty = evaluate(self._command.attrs.get("length"), sizes, {}) == 0
        return [plans.runner(sizes) for plans in self._regions[: 1 if is_empty else 2]]

    def prepare(self, outer: Runner, address: Callable[[int], Address]) -> Replay:
        """Return the replay for the buffers of the plan around it."""
        step, command, sizes = self._step, self._command, outer.plan.sizes
        ports = (*step.body.inputs, *step.body.outputs), (*step.inputs, *step.outputs)
        buffers = dict(zip(*ports, strict=True))
        runners = self.compile(sizes)
        alive: list[object] = [runners]  # The launches hold only addresses.

        def scratch(key: object, spec: Spec) -> Address:
            storage = outer.workspace.block((self, key), substitute(spec, sizes).nbytes)
            alive.append(storage)
            return Address(storage.block.buffer, storage.block.offset, storage.block.end)

        def located(value: int) -> Address:
            if value in buffers:
                return address(buffers[value])
            return scratch(value, step.body.values[value])

        operands, results = (list(map(located, x)) for x in (command.operands, command.results))
        if command.op.name == "cond":
            replay = _cond(runners, operands, results)
        else:
            specs = [step.body.values[v] for v in command.results[: command.attrs["carries"]]]
            spare = [scratch(("spare", i), spec) for i, spec in enumerate(specs)]
            if command.op.name == "while_loop":
                replay = _while_loop(runners, operands, results, spare)
            else:
                counters = [scratch(("counter", i), COUNTER) for i in (0, 1)]
                length = evaluate(command.attrs["length"], sizes, {})
                replay = _scan(runners, operands, results, spare, counters, length)
        return functools.partial(lambda _: replay(), alive)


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
    first = length % 2  # The last step then leaves the carries in the results.
    start = entry.parts_at([*operands[:count], *sides[first]])
    if not length:
        return _replay(entry, start)
    body, fixed = runners[1], [*results[count:], *operands[count:]]
    steps = [body.parts_at([*sides[i], *fixed, *sides[1 - i]]) for i in (0, 1)]
    pairs = max(_LAUNCHES_PER_REPLAY // (2 * len(body.plan.dispatches) or 1), 1)
    repeats, rest = divmod(length, 2 * pairs)
    head = _replay(body, [*start, *(x for i in range(rest) for x in steps[(first + i) % 2])])
    chunk = _replay(body, [*steps[0], *steps[1]] * pairs if repeats else [])

    def replay() -> None:
        head()
        for _ in range(repeats):
            chunk()

    return replay

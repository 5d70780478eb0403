"""Narrow host fallback: partitions a fusion group that the device cannot run, to fuse it again.

    before:  host [%1 = astype(%doubles); %2 = matmul(%1, %w); %3 = relu(%2)]
    after:   host [%1 = astype(%doubles)]   device [%2 = matmul(%1, %w); %3 = relu(%2)]

Fusion joins only commands of one partition. The commands that have no kernel even when they are
alone share a partition, so that a run of them is one host step. A group without such a command is
bisected, since only the driver can tell what it objects to. All failed groups are cut at once, so
the number of rounds grows with the logarithm of a group's length, and not with the tape.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from polytape._base.errors import CompileError
from polytape._compiler.fusion.fusion_graph import FusionGraph
from polytape._compiler.fusion.order import Task
from polytape._compiler.launch.batching import Batch
from polytape._compiler.launch.bind import bind
from polytape._compiler.launch.lower import LoweredCandidate
from polytape._compiler.memory.slabs import Slabs
from polytape._compiler.target import Target
from polytape._compiler.tuning.select import Selection
from polytape._tape.graph import Command, Graph

_HOST = -1


class Partitioner:
    """Decides which commands may no longer be fused.

    Attributes:
        partitions: The partition of each command that has left the common one.
        warnings: Which groups were bisected, and why.
    """

    def __init__(self, target: Target, selection_of: Callable[[Graph], Selection]) -> None:
        self.partitions: dict[Command, int] = {}
        self.warnings: list[str] = []
        self._target, self._selection_of = target, selection_of
        self._numbers = itertools.count()
        self._printable: set[LoweredCandidate] = set()

    def split(self, fusion: FusionGraph, failures: dict[Task, CompileError]) -> bool:
        """Cut the tasks that no candidate can run. Return whether any of them could be cut."""
        moved: dict[Command, int] = {}
        for task, error in failures.items():
            commands = task.commands
            if len(commands) == 1 or self.partitions.get(commands[0]) == _HOST:
                continue
            faulty = [command for command in commands if not self._has_kernel(fusion, command)]
            if faulty:
                moved.update(dict.fromkeys(faulty, _HOST))
                continue
            if commands[0] not in self.partitions:
                self.warnings.append(f"{task.name} is split, since it failed when fused: {error}")
            middle = len(commands) // 2
            for half in (commands[:middle], commands[middle:]):
                moved.update(dict.fromkeys(half, next(self._numbers)))
        self.partitions = self.partitions | moved
        return bool(moved)

    def _has_kernel(self, fusion: FusionGraph, command: Command) -> bool:
        """Return whether the command alone has a candidate that fits the device and prints."""
        selection = self._selection_of(fusion.extract([command], list(command.results))[0])
        while isinstance(best := selection.best(), LoweredCandidate):
            if best in self._printable:
                return True
            try:
                self._print(selection.body, best)
            except CompileError as error:
                selection.refuse(best, error)
            else:
                self._printable.add(best)
        return False

    def _print(self, body: Graph, candidate: LoweredCandidate) -> None:
        buffers = list(body.values)
        slabs = Slabs(buffers, lambda buffer: None, self._target.spec)
        for step in candidate.steps(Task(body, body.inputs, body.outputs, ()), buffers):
            bind(Batch([step]), slabs, self._target, step.writes)

"""Runs one workgroup. Each subgroup is a generator, which runs until it has to wait."""

import numpy as np

from polytape._kernel import ir
from polytape._kernel.builder import THREAD, WORKGROUP
from tests.stand_ins.simulator.instructions import LANES, POISON, Instructions
from tests.stand_ins.simulator.ops import OPS
from tests.stand_ins.simulator.races import Races


class Workgroup:
    def __init__(self, kernel, section, slots, scalars, number):
        self.section, self.slots, self.scalars, self.number = section, slots, scalars, number
        self.locals = {
            x: np.full(n * x.width * x.dtype.itemsize, POISON, np.uint8).view(x.dtype)
            for x, n in kernel.locals.items()
        }
        self.races = Races(self.locals.values())
        self.barriers, self.arrivals, self.progress = {}, 0, 0
        self.subgroups = [Subgroup(self, first) for first in range(0, kernel.threads, len(LANES))]

    def array(self, memory):
        """Return an array, and the offset that the launch adds to its indices."""
        if isinstance(memory, ir.Local):
            return self.locals[memory], 0
        binding = self.section.bindings[memory]
        return self.slots[binding.slot], 0 if binding.offset is None else self.scalars[
            binding.offset
        ]

    def run(self):
        running = [x.run(self.section.body.statements, x.present) for x in self.subgroups]
        if self.number % 2:  # A missing barrier may show in only one of the two orders.
            running.reverse()
        while running:
            before, count = self.progress, len(running)
            running = [x for x in running if next(x, "done") != "done"]
            assert self.progress > before or len(running) < count, "the kernel has deadlocked"


class Subgroup(Instructions):
    def __init__(self, workgroup, first):
        super().__init__()
        self.workgroup, self.first, self.has_exited = workgroup, first, False
        self.present = first + LANES < workgroup.section.body.threads
        self.values = {THREAD: first + LANES, WORKGROUP: np.full_like(LANES, workgroup.number)}

    def get(self, term):
        if term not in self.values:
            if isinstance(term, ir.Literal):
                number = np.frombuffer(term.bits, term.dtype)[0]
            else:
                number = self.workgroup.scalars[self.workgroup.section.first_scalar + term.position]
            self.values[term] = np.full(len(LANES), number, term.dtype)
        return self.values[term]

    def run(self, statements, active):
        values, get = self.values, self.get
        for x in statements:
            if type(x) is ir.Let:
                result = OPS[x.op](*map(get, x.arguments))
                is_view = x.op == "bitcast"
                dtype = x.target.dtype
                values[x.target] = (
                    result.view(dtype) if is_view else result.astype(dtype, copy=False)
                )
            elif type(x) is ir.Assign:
                new = get(x.value)
                values[x.target] = new if x.declare else np.where(active, new, values[x.target])
            elif type(x) is ir.Load:
                array, indices = self.address(x.memory, get(x.index), len(x.targets), active)
                self.access(array, indices[active] * array.itemsize, write=False)
                for target, column in zip(x.targets, array[indices].T, strict=True):
                    values[target] = column.astype(target.dtype)
            elif type(x) is ir.Store:
                array, indices = self.address(x.memory, get(x.index), len(x.values), active)
                self.access(array, indices[active] * array.itemsize, write=True)
                array[indices[active]] = np.stack(list(map(get, x.values)), 1)[active]
            elif isinstance(x, ir.Loop):
                for i in range(get(x.count)[active].max()):
                    values[x.counter] = np.full_like(LANES, i)
                    yield from self.run(x.body, active & (i < get(x.count)))
            elif type(x) is ir.Branch:
                taken = active & get(x.condition)
                if taken.any():
                    yield from self.run(x.body, taken)
                if self.has_exited:
                    return
            elif type(x) is ir.Barrier:
                yield from self._barrier()
            elif type(x) is ir.Instruction:
                yield from self.execute(x, active)

    def address(self, memory, index, width, active):
        array, offset = self.workgroup.array(memory)
        first = np.where(active, index.astype(np.int64) * width + offset, 0)
        assert first.min() >= 0, "an index is negative"
        return array, first[:, None] + np.arange(width)

    def access(self, array, offsets, *, write):
        self.workgroup.races.access(self.first // len(LANES), array, offsets, write=write)

    def _barrier(self):
        workgroup, count = self.workgroup, len(self.workgroup.subgroups)
        end = (workgroup.arrivals // count + 1) * count
        workgroup.arrivals += 1
        workgroup.progress += 1
        if workgroup.arrivals == end:
            workgroup.races.clear()
        while workgroup.arrivals < end:
            yield
        workgroup.progress += 1

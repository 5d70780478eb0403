"""The instructions of the tile operations, by the PTX manual.

Asynchronous ones take effect as late as they may, and a copy poisons its target until then. A
missing wait thus gives a wrong result.
"""

import inspect
import math
from dataclasses import dataclass

import numpy as np

from polytape._base.dtypes import named
from polytape._kernel import ir

LANES = np.arange(32, dtype=np.int32)
POISON = 0x7F  # Two of these bytes are NaN in fp16, and huge in bf16.
_G, _T = np.divmod(LANES, 4)
_IGNORED = {"publish_tiles", "subgroup_barrier", "prefetch_tensor_map", "force_evaluation"}
_IGNORED |= {"release_registers", "claim_registers", "begin_mma"}


@dataclass
class _Barrier:
    count: int
    arrived: int = 0
    phase: int = 0
    bytes: int = 0

    def update(self, arrivals=0, nbytes=0):
        self.arrived, self.bytes = self.arrived + arrivals, self.bytes + nbytes
        assert self.arrived <= self.count
        if self.arrived == self.count and not self.bytes:
            self.arrived, self.phase = 0, self.phase + 1


def _block(word, dtype):
    """Return the 8 by 8 matrix of which each lane holds a word."""
    return np.ascontiguousarray(word).view(dtype).reshape(8, 8).astype(np.float32)


def _left(words, dtype):
    a, b, c, d = (_block(word, dtype) for word in words)
    return np.block([[a, c], [b, d]])


def _shares(product):
    """Return each lane's elements of a product of 16 rows, in the accumulator's order."""
    columns = range(0, product.shape[1], 8)
    return [product[_G + h, i + 2 * _T + j] for i in columns for h in (0, 8) for j in (0, 1)]


def _swizzled(addresses, row_bytes):
    return addresses ^ (addresses >> 7 & row_bytes // 16 - 1) << 4


class Instructions:
    """The part of a subgroup that executes `ir.Instruction`s. A pointer is an array and indices."""

    def __init__(self):
        self._copies, self._products = [[]], [[]]

    def execute(self, instruction, active):
        if instruction.op in _IGNORED:
            return
        arguments = list(map(self.get, instruction.arguments))
        for i, memory in enumerate(instruction.memory):
            if isinstance(memory, ir.TensorMap):
                arguments[i] = memory
            else:
                array, offset = self.workgroup.array(memory)
                arguments[i] = array, np.where(active, arguments[i] + offset, 0)
        name, _, dtype = instruction.op.rpartition("_")
        self.active, self.targets = active, instruction.targets
        if dtype in ("float16", "bfloat16"):
            results = getattr(self, f"_{name}")(named(dtype), *arguments)
        else:
            results = getattr(self, f"_{instruction.op}")(*arguments)
        if inspect.isgenerator(results):
            yield from results
        elif results is not None:
            for target, result in zip(instruction.targets, results, strict=True):
                self.values[target] = result.astype(target.dtype)

    def _words(self, pointer, write=True):
        array, index = pointer
        assert not (index * array.itemsize % 16).any(), "a chunk is misaligned"
        indices = (index * array.itemsize // 4)[:, None] + np.arange(4)
        self.access(array, 4 * indices[self.active], write=write)
        return array.view(np.uint32), indices

    def _load_words(self, pointer):
        array, indices = self._words(pointer, write=False)
        return array[indices].T

    def _store_words(self, pointer, *words):
        array, indices = self._words(pointer)
        array[indices[self.active]] = np.stack(words, 1)[self.active]

    _load_local_words, _store_local_words = _load_words, _store_words
    _stream_words = _load_words

    def _copy_async(self, target, source, size):
        array, indices = self._words(target)
        data = np.where(size[:, None] == 16, self._load_words(source).T, 0)
        array[indices[self.active]] = POISON * 0x01010101
        self._copies[-1].append((target[0], indices[self.active], data[self.active]))

    def _commit_copies(self):
        self._copies.append([])

    def _wait_copies(self, pending):
        while len(self._copies) - 1 > pending[0]:
            for array, indices, data in self._copies.pop(0):
                self.access(array, 4 * indices, write=True)
                array.view(np.uint32)[indices] = data

    def _load_fragments(self, pointer):
        assert self.active.all()
        return self._load_words(pointer).T.reshape(4, 32)

    def _load_transposed_fragments(self, pointer):
        halves = np.ascontiguousarray(self._load_fragments(pointer)).view(np.uint16)
        return np.ascontiguousarray(halves.reshape(4, 8, 8).mT).view(np.uint32).reshape(4, 32)

    def _pack(self, dtype, low, high):
        return [np.stack([low, high], 1).astype(dtype).view(np.uint32)[:, 0]]

    def _fma(self, dtype, *words):
        a, b, c = (np.ascontiguousarray(x).view(dtype).astype(np.float64) for x in words)
        return [(a * b + c).astype(dtype).view(np.uint32)]

    def _max_number(self, a, b):
        return [np.fmax(a, b)]

    def _subgroup_uniform(self, x):
        assert (x == x[0]).all()
        return [x]

    def _mma(self, dtype, *registers):
        assert self.active.all()
        right = np.concatenate([_block(word, dtype).T for word in registers[4:6]])
        return np.add(_shares(_left(registers[:4], dtype) @ right), registers[6:])

    def _from_tile(self, dtype, outer, pointer, *layout):
        """Read rows along M or N, of 16 elements along K, as a matrix descriptor says."""
        (array, index), (offset, panel_bytes, row_bytes, transposed) = (
            pointer,
            (x[0] for x in layout),
        )
        assert (index == index[0]).all() and index[0] * 4 % (8 * row_bytes) == 0
        outer, inner, width = outer[:, None], np.arange(16), row_bytes // 2
        if transposed:
            own = outer // width * panel_bytes + outer % width * 2 + inner * row_bytes
        else:
            own = outer * row_bytes + inner * 2
        addresses = _swizzled(index[0] * 4 + offset + own, row_bytes)
        self.access(array, addresses, write=False)
        return array.view(dtype)[addresses // 2].astype(np.float32)

    def _wgmma(self, dtype, b, *arguments):
        assert self.active.all()
        targets, a, b_layout = self.targets, arguments[:-4], arguments[-4:]
        rows = self.first % 128 // 2 + np.arange(16)

        def multiply():
            left = _left(a, dtype) if len(a) == 4 else self._from_tile(dtype, rows, *a)
            right = self._from_tile(dtype, np.arange(2 * len(targets)), b, *b_layout)
            for target, share in zip(targets, _shares(left @ right.T), strict=True):
                self.values[target] = self.values[target] + share

        self._products[-1].append(multiply)

    def _commit_mma(self):
        self._products.append([])

    def _wait_mma(self, pending, *words):
        while len(self._products) - 1 > pending[0]:
            for multiply in self._products.pop(0):
                multiply()

    def _barrier_at(self, pointer):
        self.workgroup.progress += 1
        (index,) = set(pointer[1][self.active])
        return self.workgroup.barriers[index]

    def _init_barrier(self, pointer, count):
        self.workgroup.races.stop()
        self.workgroup.barriers |= {i: _Barrier(count[0]) for i in pointer[1][self.active]}

    def _arrive(self, pointer):
        self._barrier_at(pointer).update(self.active.sum())

    def _arrive_after_copies(self, pointer):
        self._commit_copies()
        self._wait_copies([0])
        self._arrive(pointer)

    def _arrive_and_expect(self, pointer, nbytes):
        self._barrier_at(pointer).update(self.active.sum(), nbytes[0])

    def _wait_barrier(self, pointer, parity):
        barrier, parity = self._barrier_at(pointer), parity[self.active][0]
        while barrier.phase % 2 == parity:
            yield

    def _copy_bulk(self, target, barrier, view, *coordinates):
        (lane,) = np.flatnonzero(self.active)
        assert max(view.box) <= 256 and all(stride % 8 == 0 for stride in view.strides[1:])
        axes = np.indices(view.box[::-1])[::-1].reshape(len(view.box), -1)
        axes = axes + np.array(coordinates)[:, [lane]]
        inside = (axes < np.array(view.shape)[:, None]).all(0)
        positions = np.where(inside, view.offset + np.array(view.strides) @ axes, 0)
        data = np.where(inside, self.workgroup.array(view.memory)[0][positions], 0)
        addresses = target[1][lane] * 4 + 2 * np.arange(data.size)
        target[0].view(np.uint16)[_swizzled(addresses, 2 * view.box[0]) // 2] = data
        self._barrier_at(barrier).update(nbytes=-2 * math.prod(view.box))

    def _exit(self):
        assert self.active.all()
        self.has_exited = True

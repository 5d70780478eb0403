import asyncio

import numpy as np
import pytest

import polytape as pt
from polytape import op
from tests.support import open_engine

DTYPES = [*pt.__array_namespace_info__().dtypes(), "float16", "bfloat16"]


@pytest.mark.parametrize("name", sorted(set(DTYPES)))
def test_every_dtype_is_written_and_read_at_any_offset(engine, name):
    dtype, rng = getattr(pt, name), np.random.default_rng(0)
    buffer, expected = pt.Buffer(301, dtype), np.zeros(301, dtype)
    assert buffer.read().tobytes() == expected.tobytes()
    for offset, count in ((0, 301), (1, 1), (3, 6), (127, 131), (299, 2), (301, 0), (64, 3)):
        expected[offset : offset + count] = data = op.random_array(rng, (count,), dtype)
        buffer.write(data, offset)
        assert buffer.read(count, offset).tobytes() == data.tobytes()
        assert buffer.read().tobytes() == expected.tobytes()


@pytest.mark.parametrize("limits", [{}, {"transfer_alignment": 0}], ids=["fine", "coarse"])
def test_copies_may_overlap_and_start_anywhere(engine, limits):
    with open_engine(engine.device.id, limits=limits):
        arrays = [np.arange(999).astype(np.uint8), np.arange(999)[::-1].astype(np.uint8)]
        buffers = [pt.Buffer.from_array(x) for x in arrays]
        cases = (0, 0, 999), (256, 512, 256), (4, 8, 600), (1, 2, 5), (996, 0, 3), (8, 0, 7)
        for source in (1, 0):
            for start, first, count in cases[::-1]:
                buffers[0].copy_from(buffers[source], start, source_offset=first, count=count)
                arrays[0][start : start + count] = arrays[source][first : first + count].copy()
                assert buffers[0].read().tolist() == arrays[0].tolist()
                buffers[0].write([9, 8, 7], start)
                arrays[0][start : start + 3] = 9, 8, 7


def test_a_read_can_fill_the_callers_array(engine):
    buffer, out = pt.Buffer.from_array(pt.arange(12.0)), np.full((3, 3), -1, np.float32)
    assert buffer.read(offset=3, out=out[1:]).base is out
    assert out.ravel().tolist() == [-1] * 3 + list(range(3, 9))


def test_tensors_copied_to_and_from_a_buffer_keep_their_values(engine):
    source = pt.arange(4.0)
    buffer = pt.Buffer.from_array(source)
    taken = buffer.tensor((2, 2))
    buffer.write([7], 1)
    buffer.write(np.float32(8).tobytes(), 3)
    assert source.tolist() == [0, 1, 2, 3] and taken.tolist() == [[0, 1], [2, 3]]
    assert not buffer.tensor().assign(0).any()
    assert buffer.read().tolist() == [0, 7, 2, 8]


def test_awaited_reads_see_the_contents_at_their_call(engine):
    async def main():
        buffer, out, reads = pt.Buffer(4, pt.int32), np.zeros(2, np.int32), []
        for i in range(5):
            buffer.write([i] * 4)
            reads.append(buffer.read_async(1, 2))
        reads.append(buffer.read_async(out=out))
        buffer.free()
        return [x.tolist() for x in await asyncio.gather(*reads)], out.tolist()

    assert asyncio.run(main()) == ([[0], [1], [2], [3], [4], [4, 4]], [4, 4])


def test_freeing_gives_the_memory_back(engine):
    before = engine.memory().live_buffers
    with pt.Buffer(100) as buffer:
        assert engine.memory().live_buffers == before + 1
    assert engine.memory().live_buffers == before
    buffer.free()
    for use in (buffer.read, buffer.tensor, lambda: buffer.write([1])):
        with pytest.raises(pt.ArgumentError, match="buffer has been freed"):
            use()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.write([1, 2], 3), "2 elements from 3 on do not lie within 4"),
        (lambda b: b.read(offset=5), "within 4"),
        (lambda b: b.read(-1), "negative"),
        (lambda b: b.read(offset=1.0), "integer"),
        (lambda b: b.write(np.zeros(2)), "holds int32, not float64"),
        (lambda b: b.write([0.5]), "holds int32"),
        (lambda b: b.write(b"abc"), "not a whole number"),
        (lambda b: b.read(out=np.zeros(8, np.int32)[::2]), "contiguous"),
        (lambda b: b.read(3, out=np.zeros(2, np.int32)), "count is 3"),
        (lambda b: b.copy_from(pt.Buffer(5, pt.int32)), "5 elements from 0"),
        (lambda b: b.copy_from(pt.Buffer(1, pt.int32, device=pt.Engine("cpu"))), "another engine"),
        (lambda b: pt.jit(b.read)(), "recorded"),
        (lambda b: pt.Buffer(2**58), "do not fit|no room"),
    ],
)
def test_invalid_calls_raise_clear_errors_and_change_nothing(reference, call, message):
    buffer = pt.Buffer.from_array([1, 2, 3, 4])
    with pytest.raises(pt.PolytapeError, match=message):
        call(buffer)
    assert buffer.read().tolist() == [1, 2, 3, 4]

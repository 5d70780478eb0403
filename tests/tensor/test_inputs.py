"""Arrays of any layout keep their values on every path into an engine."""

import array

import numpy as np
import pytest

import polytape as pt

PLAIN = np.arange(12, dtype=np.float32).reshape(3, 4)


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def field(x):
    records = np.zeros(x.shape, [("flag", np.uint8), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


FORMS = {
    "Fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "big-endian Fortran": lambda x: np.asfortranarray(x, x.dtype.newbyteorder(">")),
    "read-only": read_only,
    "unaligned": unaligned,
    "field": field,
    "subclass": lambda x: x.view(np.memmap),
}


def named(x):
    engine = pt.current_engine()
    engine.load("x", x)
    try:
        return engine.load("x", x).numpy()
    finally:
        engine.free("x")


def item_assigned(x):
    target = pt.zeros((2, *np.shape(x)))
    target[1] = x
    return target[1]


def buffered(x):
    buffer = pt.Buffer(np.size(x))
    buffer.write(x)
    return buffer.tensor(np.shape(x))


def through_a_tape(x):
    tape = pt.jit(lambda zero: zero + x).tape(np.float32(0))
    return pt.current_engine().run(tape.to_bytes(), 0)


def as_gradient(x):
    leaf = pt.asarray(np.zeros(np.shape(x), np.float32), requires_grad=True)
    (leaf + 0).backward(x)
    return leaf.grad


def program(x):
    return pt.jit(pt.abs).program(np.zeros(np.shape(x), np.float32))(x)


PATHS = [
    pt.asarray,
    lambda x: pt.zeros(()) + x,
    lambda x: pt.zeros(np.shape(x)).assign(x),
    lambda x: pt.Buffer.from_array(x).tensor(np.shape(x)),
    named,
    item_assigned,
    buffered,
    through_a_tape,
    as_gradient,
    program,
]
ARRAY_PATHS = [*PATHS, pt.jit(pt.abs), pt.from_dlpack]


def check(ways, given, expected):
    for number, way in enumerate(ways):
        found = np.asarray(way(given))
        np.testing.assert_array_equal(found, expected, f"path {number}", strict=True)


def test_arrays_of_each_layout(engine):
    for name, form in FORMS.items():
        given = form(PLAIN)
        check(ARRAY_PATHS, given, PLAIN)
        assert np.array_equal(given, PLAIN), name


def test_arrays_that_are_too_large_to_be_queued_at_once(engine):
    large = np.arange(40_000, dtype=np.float32).reshape(200, 200)
    for form in FORMS.values():
        check([pt.asarray, ARRAY_PATHS[-2]], form(large), large)


def test_arrays_with_no_axes_and_broadcast_ones(engine):
    for given in (np.array(3, np.float32), np.array(3, ">f4"), read_only(np.float32(3))):
        check(ARRAY_PATHS, given, np.float32(3))
    check(PATHS, np.float32(3), np.float32(3))
    check(ARRAY_PATHS, np.broadcast_to(np.float32(3), (3, 4)), np.full((3, 4), 3, np.float32))


def test_lists_tuples_and_buffers(engine):
    for given in (PLAIN.tolist(), tuple(map(tuple, PLAIN.tolist())), list(PLAIN)):
        check(PATHS, given, PLAIN)
    for given in (array.array("f", [1, 2]), memoryview(np.array([1, 2], np.float32))):
        check([pt.asarray], given, np.array([1, 2], np.float32))


def test_a_python_buffer_keeps_its_precision(reference):
    assert pt.asarray(array.array("d", [0.1])).item() == 0.1
    assert pt.asarray(array.array("q", [2**40])).item() == 2**40


@pytest.mark.parametrize("dtype", ["i2", "u4", "i8", "f2", "f8", "c8"])
def test_each_dtype_in_the_other_byte_order(reference, tmp_path, dtype):
    given = FORMS["big-endian Fortran"](PLAIN.astype(dtype))
    check([pt.asarray, pt.from_dlpack, pt.jit(pt.positive)], given, PLAIN.astype(dtype))
    pt.save_checkpoint(tmp_path / "a", x=given)
    check([lambda path: pt.load_checkpoint(path)["x"]], tmp_path / "a", PLAIN.astype(dtype))


@pytest.mark.parametrize(
    "given",
    [[[1], [2, 3]], ["a"], [None], np.array(["2026"], "M8[Y]"), np.ma.masked_less([1, 2], 2)],
    ids=["ragged", "text", "None", "dates", "masked"],
)
def test_non_numeric_input_raises(reference, given):
    with pytest.raises(pt.DTypeError):
        pt.asarray(given)

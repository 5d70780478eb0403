import random

import numpy as np
import pytest

import polytape as pt
from tests.support import close, normal

SHAPE = (3, 4, 2, 5)


def random_key(rng):
    """Return a random subscript. It may be invalid, and must then be rejected as NumPy does."""
    key, axis, count = [], 0, rng.choice([(2,), (2,), (1, 2), (0,), ()])
    for _ in range(rng.randint(0, 4)):
        size, data = SHAPE[min(axis, 3)], np.random.default_rng(rng.randrange(1000))
        ends = [None, *range(-6, 7)]
        item = rng.choice(
            [
                rng.randint(-size, size),
                slice(rng.choice(ends), rng.choice(ends), rng.choice([None, 2, -1, -3])),
                slice(None),
                data.integers(-size, size, count),
                data.integers(-size, size, count),
                data.random(SHAPE[axis : axis + rng.randint(1, 2)]) < 0.5,
                rng.choice([None, ..., True, False]),
            ]
        )
        key.append(item)
        axis += item.ndim if getattr(item, "dtype", None) == np.bool_ else item is not None
    return tuple(key)


def on_device(key):
    return tuple(pt.asarray(item) if isinstance(item, np.ndarray) else item for item in key)


def test_random_keys_read_and_write_as_in_numpy(reference):
    checked = 0
    for seed in range(1500):
        key, x = random_key(random.Random(seed)), normal(*SHAPE)
        try:
            expected = x[key]
        except IndexError:
            with pytest.raises(pt.IndexingError):
                pt.asarray(x)[key]
            continue
        checked += 1
        for given in (key, on_device(key)):
            assert pt.asarray(x)[given].shape == expected.shape, key
            close(pt.asarray(x)[given], expected)
            for value in (7, normal(*expected.shape), normal(*expected.shape[-1:])):
                written, tensor = x.copy(), pt.asarray(x)
                written[key] = tensor[given] = value
                close(tensor, written)
    assert checked > 900


def test_assignment_is_recorded_as_an_update_of_state(engine):
    cache = pt.zeros((2, 4, 3))

    @pt.jit
    def write(position, row):
        cache[:, position] = row
        cache[cache > 1] = 1
        cache[0, -1, ::2] += 0.25

    expected = np.zeros((2, 4, 3))
    for position in (1, 2):
        write(np.int32(position), normal(2, 3, seed=position))
        expected[:, position] = normal(2, 3, seed=position)
        expected[expected > 1] = 1
        expected[0, -1, ::2] += 0.25
    close(cache, expected)


@pytest.mark.parametrize("value", [3.0, np.ones(1), np.ones((2, 1)), [[[4, 5]]]])
def test_assignment_by_a_mask_is_recorded_with_any_value(reference, value):
    x, mask, expected = pt.zeros((3, 2)), np.array([True, False, True]), np.zeros((3, 2))
    pt.jit(lambda mask, value: x.__setitem__(mask, value))(mask, np.asarray(value, np.float32))
    expected[mask] = value[0] if isinstance(value, list) else value
    close(x, expected)


def test_assignment_changes_no_other_tensor_and_passes_gradients(reference):
    x, value = (pt.asarray(v, requires_grad=True) for v in ([1.0, 2, 3], [5.0, 6]))
    y = x * 2
    before = y[:]
    y[[2, 2]] = value
    (y * y).sum().backward()
    assert (before.tolist(), y.tolist()) == ([2, 4, 6], [2, 4, 6])
    assert (x.grad.tolist(), value.grad.tolist()) == ([8, 16, 0], [0, 12])


@pytest.mark.parametrize(
    ("key", "value", "error", "message"),
    [
        ([0, 3], 1, pt.IndexingError, "3 is out of range for an axis of 3"),
        (0.5, 1, pt.IndexingError, "float"),
        ([0.5], 1, pt.IndexingError, "integers, not float32"),
        ("a", 1, pt.IndexingError, "str"),
        (slice(0, 2, 0), 1, pt.IndexingError, "step"),
        (np.ones(2, bool), 1, pt.IndexingError, "does not fit"),
        (slice(2), [1, 2, 3], pt.ShapeError, "cannot assign"),
        (0, 0.5, pt.DTypeError, "astype"),
    ],
)
def test_a_bad_assignment_raises_and_changes_nothing(reference, key, value, error, message):
    x = pt.arange(3)
    with pytest.raises(error, match=message):
        x[key] = value
    assert x.tolist() == [0, 1, 2]


def test_a_mask_in_a_tensor_is_counted_eagerly_and_in_each_replay(reference):
    x = pt.arange(3)
    with pytest.raises(pt.ShapeError, match="3 values by a mask that selects 2"):
        x[x > 0] = [4, 5, 6]
    positive = pt.jit(lambda x: x[x > 0])
    assert [positive(x - n).tolist() for n in range(3)] == [[1, 2], [1], []]
    assert pt.jit(lambda x: x[np.array([True, False, True])])(x).tolist() == [0, 2]

import math
from statistics import NormalDist

import numpy as np
import pytest

import polytape as pt
from polytape._ops.random import _bounded_integer, _normal_from_bits, threefry
from polytape.nn import functional as F
from tests.support import close, normal

pytestmark = pytest.mark.usefixtures("reference")


def words(*values):
    return [np.array([value], np.uint32) for value in values]


def test_threefry_gives_the_published_answers():
    assert np.ravel(threefry(*words(0, 0, 0, 0))).tolist() == [0x6B200159, 0x99BA4EFE]
    found = threefry(*words(0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3))
    assert np.ravel(found).tolist() == [0xC4923A9C, 0x483DF7A0]


def test_uniform_numbers_fill_their_range_evenly():
    pt.manual_seed(1)
    counts, _ = np.histogram(pt.random.uniform(20000, -2, 3).numpy(), 10, (-2, 3))
    assert counts.sum() == 20000 and abs(counts - 2000).max() < 200


def test_normal_numbers_follow_their_distribution():
    pt.manual_seed(1)
    found = np.sort(pt.random.normal(100_000, 3, 2).numpy())
    cdf = (1 + pt.erf((found - 3) / (2 * math.sqrt(2))).numpy()) / 2
    assert abs(cdf - np.linspace(0, 1, len(found))).max() < 1.63 / math.sqrt(len(found))  # 1%


def test_a_normal_number_is_the_quantile_of_its_bits():
    odd = np.unique(np.geomspace(1, 2**24 - 1, 5000).astype(int) | 1)
    expected = [NormalDist().inv_cdf(n / 2**25) for n in odd]
    found = _normal_from_bits((-odd).astype(np.float32).view(np.uint32), np.take)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(-3, 5, "int32"), (-128, 128, "int8"), (0, 2**32, "uint32"), (-(2**61), 2**62, "int64")],
)
def test_integers_fill_their_range_evenly(low, high, dtype):
    pt.manual_seed(1)
    found = pt.random.integers(16000, low, high, dtype=dtype).numpy()
    counts, _ = np.histogram(found.astype(float), 8, (low, high))
    assert found.dtype == dtype and low <= found.min() and found.max() < high
    assert abs(counts - 2000).max() < 200


def test_a_bounded_integer_is_the_high_word_of_bits_times_span():
    key, span = words(1, 2, 3), 3_000_000_019
    positions = np.arange(500, dtype=np.uint32)
    high, low = (w.tolist() for w in threefry(*key[:2], positions, key[2]))
    expected = [(a << 32 | b) * span >> 64 for a, b in zip(high, low, strict=True)]
    assert _bounded_integer(*key, positions, span=span).tolist() == expected


def test_dropout_keeps_the_mean_and_its_gradient_has_the_same_mask():
    pt.manual_seed(0)
    x = pt.asarray(np.ones(20000, np.float32), requires_grad=True)
    y = F.dropout(x, 0.25)
    y.sum().backward()
    assert abs((y == 0).mean().item() - 0.25) < 0.01 and abs(y.mean().item() - 1) < 0.015
    assert x.grad.tolist() == y.tolist() and F.dropout(x, training=False).tolist() == x.tolist()


def test_attention_drops_its_weights_as_dropout_does():
    q, k, v = normal(3, 2, 6, 4)
    pt.manual_seed(0)
    found = F.scaled_dot_product_attention(q, k, v, dropout_p=0.4)
    pt.manual_seed(0)
    close(found, F.dropout(F.softmax(q @ k.mT / 2), 0.4) @ v)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_rotates_pairs_by_their_position(interleaved):
    x = normal(2, 3, 4)
    angles = np.arange(7, 10)[:, None] * np.array([1, 100**-0.5])
    pairs = [[0, 2], [1, 3]] if interleaved else [[0, 1], [2, 3]]
    a, b = (x[..., columns] for columns in pairs)
    found = F.rope(x, 7, base=100, interleaved=interleaved).numpy()
    close(found[..., pairs[0]], a * np.cos(angles) - b * np.sin(angles))
    close(found[..., pairs[1]], b * np.cos(angles) + a * np.sin(angles))


@pytest.mark.parametrize("seed", [np.int8(-3), np.int32(-3), np.uint32(2**31), np.int64(2**40 + 1)])
def test_an_explicit_seed_determines_the_result_and_leaves_the_state_alone(seed):
    pt.manual_seed(seed)
    state = pt.random.get_rng_state()
    draws = [pt.random.normal(5, seed=given).tolist() for given in (int(seed), pt.asarray(seed))]
    assert draws[0] == draws[1] == pt.random.normal(5).tolist() != pt.random.normal(5).tolist()
    pt.random.set_rng_state(state)
    assert pt.random.normal(5).tolist() == draws[0]


def test_each_stream_has_numbers_of_its_own_under_jit_too(engine):
    def draw():
        return pt.concat([pt.random.uniform(40), F.dropout(pt.ones(40))])

    def in_stream(number, function, seed=0):
        pt.manual_seed(seed)
        with pt.random.stream(number):
            return function().numpy().tobytes()

    jitted, numbers = pt.jit(draw), (0, 1, 2, 2**32 - 1)
    found = [in_stream(number, draw) for number in numbers]
    assert found == [in_stream(number, jitted) for number in numbers]
    assert len({*found, in_stream(0, draw, seed=1), in_stream(0, draw, seed=2**32)}) == 6
    pt.manual_seed(0)
    assert draw().numpy().tobytes() == found[0]
    with pytest.raises(pt.ArgumentError, match="is -1"):
        pt.random.stream(-1)

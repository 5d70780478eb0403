"""Out-of-range indices and labels in tensors, which only the device can detect."""

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from polytape.nn import functional as F
from tests.support import close


def written(x, i):
    y = x.detach()
    y[i] = 1.0
    return y


# Each case has the name in the error message, the lowest valid index, and a function of a (2, 3)
# matrix and two indices.
USES = {
    "rows": ("indexing", -3, lambda x, i: x.T[i]),
    "pairs": ("indexing", -3, lambda x, i: x[[0, 1], i]),
    "assignment": ("indexing", -3, lambda x, i: written(x.T, i)),
    "take": ("take", -3, lambda x, i: pt.take(x, i, axis=1)),
    "along": ("take_along_axis", -3, lambda x, i: pt.take_along_axis(x, i[:, None])),
    "scatter_add": ("scatter_add", -3, lambda x, i: pt.scatter_add(x, i, 1, axis=1)),
    "embedding": ("embedding", 0, lambda x, i: F.embedding(i, x.T)),
    "cross_entropy": ("cross_entropy", 0, F.cross_entropy),
    "nll_loss": ("nll_loss", 0, F.nll_loss),
}


@pytest.mark.parametrize("wrap", [lambda f: f, pt.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("name", "lowest", "function"), USES.values(), ids=USES)
def test_the_ends_of_the_range_are_accepted_and_their_neighbours_raise(
    engine, wrap, name, lowest, function
):
    x, call = pt.asarray(np.arange(6, dtype=np.float32).reshape(2, 3)), wrap(function)
    close(call(x, pt.asarray([lowest, 2])), function(x, np.int32([lowest, 2])))
    for wrong in (lowest - 1, 3):
        result = call(x, pt.asarray([0, wrong]))
        with pytest.raises(pt.IndexingError, match=f"^{name}: "):
            result.numpy()


@pytest.mark.parametrize(
    "index",
    [np.int64(2**32), np.uint64(2**64 - 100), np.uint32(2**32 - 1), np.uint8(255), np.int8(-128)],
    ids=repr,
)
@pytest.mark.parametrize("use", ["rows", "embedding", "cross_entropy"])
def test_an_index_that_would_wrap_into_range_raises(engine, use, index):
    with pytest.raises(pt.IndexingError):
        pt.jit(USES[use][2])(pt.zeros((2, 3)), np.array([0, index], index.dtype)).numpy()


def test_an_ignored_label_passes_and_a_wrong_one_shows_in_the_gradient(engine):
    w = nn.Parameter(pt.zeros((2, 3)))
    close(F.cross_entropy(w, pt.asarray([7, 1]), ignore_index=7), np.log(3))
    F.cross_entropy(w, pt.asarray([-100, 1]), ignore_index=7).backward()
    with pytest.raises(pt.IndexingError, match="label"):
        w.grad.numpy()


def test_a_write_past_the_end_of_a_cache_raises_and_changes_no_row(engine):
    cache, position = pt.zeros((2, 3)), pt.asarray(0)

    @pt.jit
    def append(row):
        cache[position] = row
        position.assign(position + 1)

    for value in (1.0, 2.0, 3.0):
        append(pt.full(3, value))
    with pytest.raises(pt.IndexingError):
        cache.numpy()
    assert cache.tolist() == [[1] * 3, [2] * 3]


@pytest.mark.parametrize("place", [np.asarray, pt.asarray])
def test_the_mode_fills_or_drops_instead_of_raising(engine, place):
    x, i = pt.asarray([1.0, 2.0, 3.0]), place(np.int32([-1, 3, -4]))
    close(pt.take(x, i, mode="fill"), [3, np.nan, np.nan])
    assert pt.take_along_axis(x.astype(pt.int32), i, mode="fill").tolist() == [3, 0, 0]
    assert pt.scatter_add(x, i, 10, mode="drop").tolist() == [1, 2, 13]
    assert pt.scatter(x, i, 10, mode="drop").tolist() == [1, 2, 10]
    with pytest.raises(pt.ArgumentError, match="'raise', 'fill'"):
        pt.take(x, i, mode="drop")


def test_a_recorded_assignment_by_a_mask_checks_the_number_of_values(engine):
    x = pt.zeros(3)
    assign = pt.jit(lambda mask: x.__setitem__(mask, [4.0, 5.0]))
    assign(np.array([True, False, True]))
    assert x.tolist() == [4, 0, 5]
    assign(np.array([True, False, False]))
    with pytest.raises(pt.ShapeError, match="2 values by a mask"):
        x.numpy()


@pytest.mark.parametrize("wrap", [lambda f: f, pt.jit], ids=["eager", "jit"])
def test_a_probability_out_of_range_raises(engine, wrap):
    loss, target = wrap(F.binary_cross_entropy), pt.asarray([0.0, 1.0])
    assert loss(target, target).item() == 0
    for wrong in (-0.1, 1.5):
        with pytest.raises(pt.ArgumentError, match="with_logits"):
            loss(pt.asarray([0.5, wrong]), target).item()

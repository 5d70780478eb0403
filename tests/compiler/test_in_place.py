"""A scatter into state writes only the rows that change, in the ways that KV caches are written."""

import numpy as np
import pytest

import polytape as pt
from polytape._compiler.graph import in_place
from polytape.nn import functional as F
from tests.compiler.support import groups, planned
from tests.support import close, normal, slow_if


def tokens(cache, positions, new):
    cache[:, :, positions] = new
    return cache * 2


def each_sequence(cache, positions, new):
    cache[pt.arange(3), :, positions[:3]] = new[:, :, 0]
    return cache * 2


def stacked_layers(cache, positions, new):
    for layer in range(3):
        cache[layer, :, positions] = pt.moveaxis(new[layer], 0, 1)
        new = new + cache[layer].sum()
    return new


def last_axis(cache, positions, new):
    cache[..., positions % 8] = pt.broadcast_to(new[:, :, None, :, 0], (3, 2, 20, 12))
    return cache * 2


def old_value_too(cache, positions, new):
    old = cache.detach()
    cache[:, :, positions] = new
    cache[:, :, positions[::-1] // 2] = new
    return cache.mT @ old


FORMS = [tokens, each_sequence, stacked_layers, last_axis, old_value_too]
POSITIONS = np.array([3, 9, 3, -1, 19, 0, 5, 6, 7, 9, -20, 11], np.int32)


def compare(form):
    cache, new = pt.asarray(normal(3, 2, 20, 8)), normal(3, 2, 12, 8)
    step = pt.jit(lambda *inputs: form(cache, *inputs))
    found = [step(positions, new).numpy() for positions in (POSITIONS, POSITIONS // 3)]
    with pt.Engine("reference"):
        expected = pt.asarray(normal(3, 2, 20, 8))
        for positions, result in zip((POSITIONS, POSITIONS // 3), found, strict=True):
            close(result, form(expected, pt.asarray(positions), pt.asarray(new)), 1e-4)
        close(cache, expected, 1e-4)


@pytest.mark.parametrize("form", [slow_if(form in FORMS[2:], form) for form in FORMS])
def test_the_last_of_repeated_indices_wins(gpu, form):
    compare(form)


@pytest.mark.slow
def test_many_indices_are_sorted_to_find_the_repeats(gpu, monkeypatch):
    monkeypatch.setattr(in_place, "_MAX_PAIRWISE", 4)
    compare(tokens)


def test_an_index_out_of_range_is_dropped(gpu):
    x, rows = pt.zeros((4, 4)), np.array([4, 1, -5, 2**31 - 1, -1], np.int32)
    pt.jit(lambda rows: x.assign(pt.scatter(x, rows, 1.0, mode="drop")))(rows)
    assert x[:, 0].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("form", FORMS[:4])
def test_the_state_is_not_copied(reference, form):
    cache = pt.zeros((3, 2, 20, 8))
    found = groups(planned(lambda *inputs: form(cache, *inputs), POSITIONS, normal(3, 2, 12, 8)))
    assert "write_rows" in found and "copy" not in found


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 3), (8, 1), (16, 1), (1, 4), (2, 100)])
def test_only_the_update_of_a_kv_cache_writes_a_tensor_of_its_size(reference, batch, length):
    keys, values = (pt.zeros((batch, 2, 4096, 64), dtype=pt.bfloat16) for _ in range(2))

    def step(q, start):
        positions = pt.arange(length) + start
        keys[:, :, positions], values[:, :, positions] = F.rope(q[:, :2], positions), q[:, 2:4]
        mask = positions[:, None] >= pt.arange(4096)
        return F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)

    plan = planned(step, np.zeros((batch, 32, length, 64), pt.bfloat16), np.int32(0))
    stores = [store.spec for launch in plan.dispatches for store in launch.summary.stores]
    assert stores.count(keys.spec) == 2
    assert all(spec.size < 4096 for spec in stores if spec.dtype == pt.bool)

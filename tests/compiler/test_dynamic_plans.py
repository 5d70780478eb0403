"""What a dynamic plan keeps of a static one's choices."""

import operator

import numpy as np
import pytest

import polytape as pt
from polytape._compiler.launch.serialize import decode_plan, encode_plan
from polytape._compiler.launch.specialize import Specializer
from polytape.nn import functional as F
from polytape.plugin import plan
from tests.compiler.support import groups, planned
from tests.support import saved_spec


def taken(dynamic, spec, **sizes):
    static, _ = Specializer(dynamic, saved_spec(spec), grow=False).specialize(sizes)
    return [part.partition(": ")[2] for d in static.dispatches for part in d.summary.parts]


def gemm_plan(spec):
    x, weight = np.empty((9, 768), np.float16), np.empty((768, 768), np.float16)
    tape = pt.jit(lambda x, weight: F.linear(x, weight), dynamic={"x": ["rows"]}).tape(x, weight)
    return tape, plan(tape, saved_spec(spec))


def test_a_gemm_changes_its_tile_where_the_grid_needs_another_wave(reference):
    tape, dynamic = gemm_plan("h100-cuda")
    stored = decode_plan(encode_plan(dynamic, tape.graph), tape.graph)
    for found in (dynamic, stored):
        # 22 by 6 tiles of 128 by 128 fill the 132 cores.
        assert taken(found, "h100-cuda", rows=22 * 128)[0].endswith("-128x128")
        assert taken(found, "h100-cuda", rows=22 * 128 + 1)[0].endswith("-128x192")


@pytest.mark.parametrize("spec", ["h100-cuda", "h100-opencl", "h100-webgpu"])
def test_a_gemm_with_any_dynamic_axes_has_one_plan_for_all_sizes(reference, spec):
    dynamic = {"a": ["batch", "m", "k"], "b": ["batch", "k", "n"]}
    a, b = np.empty((3, 50, 70), np.float16), np.empty((3, 70, 90), np.float16)
    found = plan(pt.jit(lambda a, b: a @ b, dynamic=dynamic).tape(a, b), saved_spec(spec))
    for size in (2, 100, 1000):
        assert taken(found, spec, batch=2, m=size, k=size + 1, n=size + 2)


@pytest.mark.parametrize("spec", ["h100-cuda", "h100-webgpu"])
@pytest.mark.parametrize(("batch", "length"), [(3, 170), (1, 400), (32, 6), (5, 287), (32, 512)])
def test_attention_takes_the_kind_of_kernel_that_a_static_plan_does(reference, spec, batch, length):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    def kind(names):
        return names[0].rstrip("0123456789x-")

    x = np.empty((batch, 12, length, 64), np.float16)
    tape = pt.jit(attend, dynamic={"x": ["batch", None, "length"]}).tape(x[:2, :, :5])
    found = taken(plan(tape, saved_spec(spec)), spec, batch=batch, length=length)
    static = planned(attend, x, spec=spec).dispatches[0].summary.parts[0].partition(": ")[2]
    assert kind(found) == kind([static])


COMPARISONS = operator.lt, operator.le, operator.gt, operator.ge


def test_comparisons_of_positions_are_right_at_the_ends_of_their_ranges(gpu):
    def compared(x):
        i, n = pt.arange(x.shape[0]), x.shape[0]
        others = (-1, 0, 1, 3, n - 2, n - 1, n, i, i + n, i + n - 1)
        return pt.stack([compare(i, y) for compare in COMPARISONS for y in others])

    function = pt.jit(compared, dynamic={"x": ["n"]})
    for n in (9, 1, 2, 4):
        x = np.zeros(n, np.float32)
        with pt.Engine("reference"):
            expected = compared(x).numpy()
        np.testing.assert_array_equal(function(x).numpy(), expected)


def test_a_comparison_that_always_holds_leaves_no_work(reference):
    def function(x):
        return pt.where(pt.arange(x.shape[0]) >= 0, x, 0)

    tape = pt.jit(function, dynamic={"x": ["n"]}).tape(np.ones(9, np.float32))
    ops = {op for d in plan(tape, saved_spec("h100-cuda")).dispatches for op in d.summary.ops}
    assert ops == {"where"}


@pytest.mark.parametrize(
    ("rows", "is_safe"),
    [
        (np.s_[:1], True),
        (np.s_[2:], True),
        (np.s_[1:2], False),
        (np.s_[2:0:-1], False),
        (np.s_[:2], False),
    ],
)
def test_indices_from_a_slice_of_a_concatenation_are_checked_unless_all_are_safe(
    gpu, rows, is_safe
):
    def function(x, given):
        i = pt.arange(x.shape[0])
        return x[pt.stack([i, given, i[::-1]])[rows]]

    x, given = np.arange(5, dtype=np.float32), np.full(5, 5)
    jitted = pt.jit(function, dynamic={"x": ["n"], "given": ["n"]})
    if is_safe:
        np.testing.assert_array_equal(jitted(x, given).numpy(), np.stack([x, x, x[::-1]])[rows])
        assert "set_error_word" not in groups(plan(jitted.tape(x, given), gpu.limits))
    else:
        with pytest.raises(pt.IndexingError):
            jitted(x, given).numpy()

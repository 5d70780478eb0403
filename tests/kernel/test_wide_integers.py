"""On a device without 64-bit integers, pairs of words give exactly the same results."""

import re
from dataclasses import replace

import numpy as np
import pytest

import polytape as pt
from polytape import kernel as k
from polytape import optim
from polytape.plugin import DeviceSpec, plan
from polytape_conformance import _suite
from polytape_conformance._harness import DeviceUnderTest
from tests.stand_ins import fast_math
from tests.support import LARGE_GPU, batch, close, open_engine, saved_spec, trainer

NARROW = DeviceSpec.dtypes - {"int64", "uint64"}
BROWSER = NARROW - {"float64", "complex128"}
WIDE = [np.int64, np.uint64]


@pytest.fixture
def narrow(backend, engines):
    dtypes = engines(backend).limits.dtypes & NARROW
    with open_engine(backend, limits={**LARGE_GPU, "dtypes": dtypes}) as engine:
        yield engine


def floats_of(engine):
    return sorted({"float32", "float64"} & engine.limits.dtypes)


def edge_values(dtype):
    """Return the numbers around each boundary of a word or a digit, and some of every length."""
    powers = [2**bits for bits in (0, 15, 16, 24, 31, 32, 33, 47, 48, 53, 62, 63)]
    edges = [sign * x + step for x in powers for sign in (1, -1) for step in (-1, 0, 1)]
    bits = np.random.default_rng(0).integers(2**64, size=128, dtype=np.uint64)
    lengths = bits >> np.arange(128, dtype=np.uint64) // 2
    return np.concat([np.uint64([x % 2**64 for x in edges]), lengths]).astype(dtype)


def agrees_exactly(function, *inputs):
    found = pt.jit(function)(*inputs)
    with pt.Engine("reference"):
        expected = [x.numpy() for x in function(*map(pt.asarray, inputs))]
    for i, (x, right) in enumerate(zip(found, expected, strict=True)):
        np.testing.assert_array_equal(x.numpy(), right, f"result {i}", strict=True)


def binary_ops(a, b):
    bits = (a & b) ^ (~a | b), a << (b & 127), a >> (b & 127)
    order = a < b, a <= b, a == b, pt.minimum(a, b), pt.maximum(a, b)
    return a + b, a - b, a * b, a // b, a % b, *bits, *order


def constant_operands(a):
    divisors = (1, 2**31, 2**32, 2**62, 10, 3 * 2**32, 2**40 + 1)
    quotients = [a // x ^ a % x for x in divisors]
    shifts = [a << x ^ a >> x for x in (0, 1, 31, 32, 33, 63, 64)]
    return *quotients, *shifts, a // 0, a * 0, a * 2**32, 7 // a, (a >> 32).astype(pt.int32)


@pytest.mark.parametrize("dtype", WIDE)
def test_every_pair_of_edge_values(narrow, dtype):
    x = edge_values(dtype)
    agrees_exactly(binary_ops, np.repeat(x, x.size), np.tile(x, x.size))


@pytest.mark.parametrize("dtype", WIDE)
def test_constant_operands_are_folded_exactly(narrow, dtype):
    agrees_exactly(constant_operands, edge_values(dtype)[1:])


@pytest.mark.parametrize("dtype", WIDE)
def test_casts_to_floats_round_once_to_the_nearest(narrow, dtype):
    # Ties of float32 and of float64, and their neighbours, which rounding twice gets wrong.
    ties = [(2**p + odd) << s for p in (24, 53) for odd in (1, 3) for s in range(64 - p)]
    near = np.uint64([x + step for x in ties for step in (-1, 0, 1)]).astype(dtype)
    x = np.concat([edge_values(dtype), near, -near])
    agrees_exactly(lambda x: [x.astype(to) for to in (*floats_of(narrow), "i4", "u1", "bool")], x)


@pytest.mark.parametrize("dtype", WIDE)
def test_casts_from_other_dtypes_truncate_and_extend(narrow, dtype):
    integers = edge_values(np.int64)
    floats = np.concat([integers, integers / 7, [2.0**63, 1.5e19, 1e30, np.inf, np.nan, -0.0]])
    inputs = [floats.astype(x) for x in floats_of(narrow)]
    inputs += [integers.astype(x) for x in ("i4", "u4", "i1", "bool")]
    agrees_exactly(lambda *inputs: [x.astype(dtype) for x in inputs], *inputs)


def test_fast_math_does_not_undo_the_rounding_of_a_cast():
    def function(x):
        rounded = x.astype(pt.float32)
        return rounded - 2.0**62, (rounded * 0.25).astype(pt.int64), x // pt.flip(x)

    limits = {"dtypes": BROWSER, "fast_math": True}
    with open_engine("opencl", limits=limits, wrap=fast_math.Device):
        agrees_exactly(function, edge_values(np.uint64))


def test_the_bits_of_a_float64_are_still_within_reach(narrow):
    if "float64" not in narrow.limits.dtypes:
        pytest.skip("the device has no float64")
    x = np.array([1.5, -0.0, np.inf, -(2.0**-1000), 3e300])
    agrees_exactly(lambda a, b: (pt.copysign(a, b), pt.signbit(a), pt.isinf(a)), x, x[::-1])


def test_reductions_carry_pairs_through_shuffles_and_workgroup_memory(narrow):
    x = np.tile(edge_values(np.int64), (3, 4))
    agrees_exactly(lambda x: (x.sum(1, dtype=pt.int64), x.max(1), x[:, 9:].argmin(1)), x)


def test_a_users_kernel_keeps_its_arrays_of_words_and_of_pairs_apart(narrow):
    @pt.op.template(rule=lambda x: x, reference=lambda x: x.reshape(8, 4)[::-1].ravel() + 7)
    def reverse(body, limits):
        def emit(memory, workgroup):
            pairs, words = k.local(pt.int64, 32, width=4), k.local(pt.uint32, 32, width=4)
            pairs.store4(k.thread(), memory[body.inputs[0]].load4(k.thread()))
            words.store4(k.thread(), [k.constant(7, pt.uint32)] * 4)
            k.barrier()
            lanes = zip(pairs.load4(7 - k.thread()), words.load4(k.thread()), strict=True)
            memory[body.outputs[0]].store4(k.thread(), [a + b.astype(a.dtype) for a, b in lanes])

        return [k.Candidate("one-workgroup", (k.Part(8, 1, emit),))]

    agrees_exactly(lambda x: [reverse(x)], edge_values(np.int64)[40:72])


def test_tensors_in_slabs_and_across_bindings(backend):
    limits = {**LARGE_GPU, "dtypes": BROWSER, "bindings": 8, "binding_bytes": 1 << 14}
    with open_engine(backend, limits=limits):
        values = [edge_values(np.int64)[i : 2 * i + 7] for i in range(12)]
        state = [pt.asarray(x) for x in values]

        @pt.jit
        def step():
            for x in state:
                x.assign(x * 3)

        step(), step()
        assert len(step.program().kernels) == 1
        assert [x.tolist() for x in state] == [(x * 9).tolist() for x in values]
        agrees_exactly(lambda x: [x * 3], np.tile(edge_values(np.int64), 41))


def test_pairs_inside_a_simd_loop():
    @pt.op.elementwise(reference=lambda x: (x.astype("i8") ** 2 >> 29).astype("i4"), kinds="i")
    def fixed_point_square(x):
        return (x.astype(pt.int64) ** 2 >> 29).astype(pt.int32)

    x = np.tile(edge_values(np.int32), 100)
    with open_engine("opencl", limits={"cpu": True, "dtypes": BROWSER}) as engine:
        agrees_exactly(lambda x: [fixed_point_square(x)], x)
        tape = pt.jit(fixed_point_square).tape(x)
        assert "vload16" in plan(tape, engine.limits).dispatches[0].code.text


def source(function, *inputs, **changes):
    spec = replace(saved_spec("webgpu-default"), **{"dtypes": BROWSER, **changes})
    dispatches = plan(pt.jit(function).tape(*inputs), spec, strict=True).dispatches
    return "".join(dispatch.code.text for dispatch in dispatches)


@pytest.mark.parametrize("guarded", [False, True])
def test_the_dialect_sees_no_64_bit_integer(guarded):
    def function(x):
        floats = (x.astype(pt.float32) / 3).astype(pt.uint64)
        return *binary_ops(x, pt.flip(x)), floats, pt.sort(x), pt.cumulative_sum(x), x @ x, x**x

    assert not re.search(r"[iu]64|\dl[iu]", source(function, np.arange(9), fast_math=guarded))


def test_the_sum_that_makes_a_float64_is_guarded_against_reassociation():
    text = source(lambda x: x.astype(pt.float64) - 1, np.arange(9), dtypes=NARROW, fast_math=True)
    assert "= keep64(" in text


def test_the_common_cases_are_cheap():
    x = np.arange(9)
    assert source(lambda x: (x + 1).astype(pt.int32), x).count("= slot0[") == 1
    assert not re.search(r"\bwv\d+ / ", source(lambda x: (x // 8, x % 2**40), x))
    assert re.search(r"\bwv\d+ / ", source(lambda x: x // 10, x))


def test_the_array_api_lists_the_emulated_dtypes():
    with open_engine("webgpu", limits={"dtypes": BROWSER}):
        listed = pt.__array_namespace_info__().dtypes()
    assert {"int64", "uint64"} <= listed.keys() and "float64" not in listed


def test_a_training_step_with_numpys_labels_stays_on_the_device():
    x, labels = batch(16, 8, 4)
    assert labels.dtype == np.int64

    def train():
        model, _, step = trainer(8, 16, 4, optimizer=optim.SGD, lr=0.1)
        step = pt.jit(step)
        return [step(x, labels).item() for _ in range(3)], [p.numpy() for p in model.parameters()]

    with open_engine("reference"):
        expected_losses, expected_weights = train()
    with open_engine("webgpu", limits={"dtypes": BROWSER}):
        losses, weights = train()
        # The low word alone would be a valid label.
        with pytest.raises(IndexError):
            pt.nn.functional.cross_entropy(x, labels + 2**32).item()
    close(losses, expected_losses)
    for found, expected in zip(weights, expected_weights, strict=True):
        close(found, expected)


class _WithoutInt64(DeviceUnderTest):
    def engine(self, device=None, **options):
        return super().engine(device, **options, **({} if device else {"dtypes": BROWSER}))


def test_conformance_skips_no_case_for_want_of_int64():
    open_engine("webgpu").close()
    ids = "op/remainder/int64/fused or op/max/uint64/replayed or op/astype/int64/replayed"
    dut = _WithoutInt64("webgpu")
    outcomes = [_suite.run_case(case, dut) for case in _suite.cases(f"{ids} or widening-keeps")]
    dut.close()
    assert [(x.status, x.message) for x in outcomes] == [("passed", "")] * 4

"""An assignment or a load keeps its value, apart from a float's rounding, or raises."""

import numpy as np
import pytest

import polytape as pt
from polytape import nn

# A source dtype, a target dtype, a value that fits and one that does not.
ASSIGNED = [
    ("int64", "int32", -(2**31), 2**32 + 5),
    ("int32", "uint32", 2**31 - 1, -1),
    ("uint32", "int32", 2**31 - 1, 2**31),
    ("int32", "int8", -128, 128),
    ("int32", "float16", 65504, 70000),
    ("float32", "float16", np.inf, 65520),
    ("float32", "bfloat16", 2.0**127, 3.4e38),
    ("float64", "float32", -np.inf, 1e39),
]
LOADED = [
    *ASSIGNED,
    ("float32", "int32", -(2**31), 2**31),
    ("float32", "int32", 3, 2.5),
    ("float16", "uint8", 255, np.nan),
    ("complex64", "float32", 2, 2 + 1j),
    ("int32", "bool", 1, 2),
]


def by_index(x, value):
    x[pt.asarray([0])] = value


def in_place(x, value):
    x += value


class Holder(nn.Module):
    def __init__(self, dtype):
        self.register_buffer("first", pt.zeros(1))
        self.register_buffer("second", pt.zeros(1, dtype=dtype))


@pytest.mark.parametrize("write", [pt.Tensor.assign, by_index])
@pytest.mark.parametrize(("source", "target", "good", "bad"), ASSIGNED)
def test_host_data_that_does_not_fit_raises_at_once_and_changes_nothing(
    reference, write, source, target, good, bad
):
    x = pt.zeros(1, dtype=target)
    write(x, np.array([good], source))
    with pytest.raises(pt.DTypeError, match=f"does not fit in {target}"):
        write(x, np.array([bad], source))
    assert x.tolist() == [good]


@pytest.mark.parametrize("wrap", [lambda f: f, pt.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("source", "target", "good", "bad"), ASSIGNED)
def test_a_tensor_that_does_not_fit_raises_at_the_next_read(
    engine, wrap, source, target, good, bad
):
    x = pt.zeros(1, dtype=target)
    assign = wrap(lambda value: x.assign(value))
    assert assign(pt.asarray([good], dtype=source)).tolist() == [good]
    assign(pt.asarray([bad], dtype=source))
    with pytest.raises(pt.DTypeError, match=rf"{source} does not fit in {target}.*test_narrowing"):
        x.numpy()


@pytest.mark.parametrize("write", [by_index, in_place])
def test_indexed_and_in_place_writes_of_tensors_are_checked(engine, write):
    x = pt.zeros(1, dtype=pt.int8)
    write(x, pt.asarray([200]))
    with pytest.raises(pt.DTypeError, match="int32 does not fit in int8"):
        x.numpy()


@pytest.mark.parametrize("place", [np.asarray, pt.asarray])
@pytest.mark.parametrize(("source", "target", "good", "bad"), LOADED)
def test_loading_a_state_dict_is_atomic(engine, place, source, target, good, bad):
    module = Holder(target)
    module.load_state_dict({"first": [1.0], "second": place(np.array([good], source))})
    with pytest.raises(pt.DTypeError, match=f"'second': .* does not fit in {target}"):
        module.load_state_dict({"first": [2.0], "second": place(np.array([bad], source))})
    assert (module.first.tolist(), module.second.tolist()) == ([1], [good])


def test_a_checkpoint_that_would_be_narrowed_is_refused(reference, tmp_path):
    pt.save_checkpoint(tmp_path / "a", steps=pt.asarray(np.int64([2**40])))
    steps = pt.asarray([3])
    with pytest.raises(pt.CheckpointError, match="1099511627776 does not fit in int32"):
        pt.load_checkpoint(tmp_path / "a", steps=steps)
    assert steps.tolist() == [3]


def test_python_numbers_are_loaded_at_full_precision(reference):
    module = Holder(pt.int64)
    module.load_state_dict({"first": [0.1], "second": [2**40 + 1]})
    assert module.second.item() == 2**40 + 1
    for state in ({"first": [1e39], "second": [0]}, {"first": [0], "second": [0.5]}):
        with pytest.raises(pt.DTypeError, match="does not fit"):
            module.load_state_dict(state)


def test_a_programs_argument_does_not_become_infinite(reference):
    program = pt.jit(pt.abs).program(np.zeros(2, np.float16))
    assert program([-np.inf, 0.1]).tolist() == [np.inf, float(np.float16(0.1))]
    with pytest.raises(pt.DTypeError, match=r"100000\.0 does not fit in float16"):
        program([0.0, 1e5])


def test_rounding_astype_and_gradients_are_not_checked(engine):
    half, large = pt.zeros(2, dtype=pt.float16), pt.asarray([1e5, 0.1])
    assert half.assign(large.astype(pt.float16)).tolist()[0] == np.inf
    assert half.assign(large / 1e9).tolist() == [float(np.float16(1e-4)), 0]
    w = nn.Parameter(half)
    (w * large).sum().backward()
    assert w.grad.tolist()[0] == np.inf


def test_a_fill_value_must_fit_the_tensor_that_gives_the_dtype(reference):
    assert pt.full_like(pt.arange(2), 2.0)[0].item() == 2
    for x, value in ((pt.arange(2), 0.5), (pt.zeros(2, dtype=pt.float16), 1e5)):
        with pytest.raises(pt.DTypeError, match="does not fit"):
            pt.full_like(x, value)


@pytest.mark.parametrize("write", [pt.Tensor.assign, by_index])
def test_a_python_float_does_not_become_infinite(reference, write):
    x = pt.zeros(1, dtype=pt.float16)
    write(x, -np.inf)
    write(x, 3.0)
    with pytest.raises(pt.DTypeError, match="does not fit in float16"):
        write(x, -1e9)
    assert x.tolist() == [3]


def test_python_floats_beyond_float32_need_a_dtype(reference):
    with pytest.raises(pt.DTypeError, match="do not fit in float32"):
        pt.asarray([1.0, 1e300])
    assert pt.asarray(1e300, dtype=pt.float64).item() == 1e300 and pt.asarray(np.inf) == np.inf


def test_a_load_takes_a_tensor_that_needs_a_gradient(reference):
    with pt.Engine("reference"):
        other = pt.nn.Linear(1, 1)
        reference.load("weight", other.weight)
        with reference.activate():
            model = pt.nn.Linear(1, 1)
        model.load_state_dict(dict(other.named_parameters()))
        assert model.weight.item() == reference.tensor("weight").item() == other.weight.item()


def test_casting_a_module_raises_if_a_parameter_overflows(engine):
    model = pt.nn.Linear(1, 1)
    model.bias.assign(1e6)
    with pytest.raises(pt.DTypeError, match=r"'bias' .* does not fit in float16"):
        model.to(pt.float16)
    assert model.weight.dtype == pt.float32 and model.to(pt.bfloat16).bias.dtype == pt.bfloat16

"""The namespace is compared with array-api-strict, a minimal implementation of the standard."""

import inspect
import itertools

import array_api_strict as strict
import pytest

import polytape as pt

pytestmark = pytest.mark.usefixtures("reference")

NOT_STANDARD = ("strict", "Strict", "Device", "linalg", "__version__")
NAMES = [name for name in strict.__all__ if not any(word in name for word in NOT_STANDARD)]
DTYPES = list(strict.__array_namespace_info__().dtypes())


@pytest.mark.parametrize("name", [*NAMES, *(f"fft.{name}" for name in strict.fft.__all__)])
def test_each_standard_name_exists_and_accepts_the_standard_arguments(name):
    module, _, name = name.rpartition(".")
    ours, theirs = (getattr(getattr(xp, module) if module else xp, name) for xp in (pt, strict))
    if inspect.isfunction(theirs):
        parameters = inspect.signature(theirs).parameters.values()
        positional = [p for p in parameters if p.kind == p.POSITIONAL_ONLY]
        keywords = {
            p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }
        bound = inspect.signature(ours).bind(*positional, **keywords)
        for key, given in keywords.items():
            if given.default is not given.empty and "Undef" not in repr(given.default):
                assert bound.signature.parameters[key].default == given.default


def test_tensors_have_the_standards_attributes():
    names = [n for n in dir(strict.asarray(1)) if n.startswith("__") or not n.startswith("_")]
    assert {n for n in names if not hasattr(pt.Tensor, n)} <= {"__buffer__", "__annotations__"}
    assert pt.ones(1).__array_namespace__(api_version="2023.12") is pt
    with pytest.raises(ValueError, match="2019"):
        pt.ones(1).__array_namespace__(api_version="2019.12")
    assert [10, 20][pt.asarray(1)] == 20 and complex(pt.asarray(2j)) == 2j


def test_promotion_follows_the_standard_wherever_it_is_defined():
    for a, b in itertools.product(DTYPES, DTYPES):
        pair = getattr(strict, a), getattr(strict, b)
        assert pt.can_cast(a, b) == strict.can_cast(*pair), (a, b)
        try:
            expected = strict.result_type(*pair)
        except TypeError:
            continue
        assert getattr(strict, pt.result_type(a, b).name) == expected
        assert pt.where(True, pt.ones(1, dtype=a), pt.ones(1, dtype=b)).dtype == pt.result_type(
            a, b
        )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("float16", "bfloat16"), "float32"),
        (("bfloat16", "int64"), "bfloat16"),
        (("float16", 1j), "complex64"),
        (("bfloat16", "complex128"), "complex128"),
        (("float64", 1j), "complex128"),
        (("uint8", 1), "uint8"),
        (("uint8", 1.0), "float32"),
        (("bool", "int8"), "int8"),
    ],
)
def test_promotion_beyond_the_standard(given, expected):
    assert pt.result_type(*given).name == expected


def test_dtype_and_device_inspection(reference):
    assert pt.finfo(pt.bfloat16).eps == 2**-7 and pt.finfo(pt.complex128).dtype == pt.float64
    assert pt.iinfo(pt.ones(1, dtype=pt.int8)).min == -128
    assert pt.isdtype(pt.bfloat16, ("integral", "real floating")) and not pt.isdtype(
        pt.bool, "numeric"
    )
    info = pt.__array_namespace_info__()
    assert info.default_device() is reference and sorted(info.dtypes()) == sorted(DTYPES)
    assert info.default_dtypes()["indexing"] == pt.argmax(pt.ones(2)).dtype


def test_device_and_copy_arguments(reference):
    with pt.Engine("reference") as other, reference.activate():
        x = pt.ones(2)
        made = [pt.arange(3, device=other), pt.eye(2, device=other), pt.zeros_like(x, device=other)]
        made += [
            pt.astype(x, pt.int8, device=other),
            x.to_device(other),
            pt.asarray(x, device=other),
        ]
        assert all(y.device is other for y in made)
    assert pt.asarray(x, copy=False) is x and pt.astype(x, x.dtype, copy=False) is x
    with pytest.raises(ValueError, match="copy"):
        pt.asarray([1], copy=False)

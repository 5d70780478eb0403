import pytest
from hypothesis import given

import polytape as pt
from polytape.raw import Code
from polytape_webgpu import _interface
from tests.fuzz import wgsl
from tests.fuzz.strategies import damaged, seeded

MAIN = "@compute @workgroup_size({}) fn main() {{ _ = &x; }}"


def read(source, size="1"):
    source += MAIN.format(size)
    return _interface.read(source, Code.checked(source, None, None, None), wgsl.LIMITS)


def test_the_seeds_are_read():
    for seed in map(bytes.decode, wgsl.seeds()):
        assert _interface.read(seed, Code.checked(seed, None, None, None), wgsl.LIMITS).variables


@seeded(300)
@given(damaged(wgsl))
def test_a_damaged_source_gives_only_our_errors(data):
    wgsl.check(data)


def doubling(form, count):
    return "".join(form.format(i, i + 1) for i in range(count))


@pytest.mark.parametrize("space", ["var<workgroup>", "@group(0) @binding(0) var<storage>"])
@pytest.mark.parametrize(
    ("types", "message"),
    [
        ("alias T40 = T40;", "more than 100 deep"),
        ("struct T40 { a: array<T40, 2> }", "more than 100 deep"),
        ("alias T0 = f32;" + doubling("struct T{1} {{ a: T{0}, b: T{0} }}", 40), "16384 parts"),
    ],
    ids=["alias", "struct", "doubling"],
)
def test_recursive_and_exponential_types_are_rejected(space, types, message):
    with pytest.raises(pt.CompileError, match=message):
        read(f"{types} {space} x: T40;")


@pytest.mark.parametrize(
    ("constants", "size", "threads"),
    [
        ("const c0 = 1;" + doubling("const c{1} = (c{0} + c{0}) / 2;", 30), "c30", (1, 1, 1)),
        ("const c0 = 1;" + doubling("const c{1} = c{0};", 2000), "c2000", None),
        ("const c = c;", "c", None),
        ("", "1 << 99999999999", None),
        ("", "1 / 0", None),
        ("", "-" * 5000 + "1", None),
    ],
    ids=["doubling", "chain", "circle", "shift", "zero", "signs"],
)
def test_constant_evaluation_terminates(constants, size, threads):
    assert read(constants, size).threads == threads

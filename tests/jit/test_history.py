"""Work that is compiled repeatedly causes one warning, which gives the reason."""

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from polytape._runtime import executor

X = np.ones(3, np.float32)


def only_warning(caplog):
    (message,) = caplog.messages
    return message


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (lambda i: (np.ones(i, np.float32), 0), "'x' was float32[8], and is now float32[9]"),
        (lambda i: (X, i), "'n' was 8, and is now 9"),
        (lambda i: (X, [0, {"a": str(i)}]), "'n' was 0, '8', and is now 0, '9'"),
        (lambda i: (X, lambda: i), "'n' was the function at"),
    ],
)
def test_an_argument_that_keeps_changing_is_named(reference, caplog, arguments, reason):
    @pt.jit(dynamic=False)
    def step(x, n):
        return x + 1

    for i in range(30):
        step(*arguments(i))
    assert "step has been recorded 10 times" in only_warning(caplog)
    assert reason in only_warning(caplog)


def test_an_option_that_keeps_changing_is_named(reference, caplog):
    layer = nn.Dropout()
    step = pt.jit(lambda x: layer(x))
    for i in range(30):
        layer.p = i / 100
        step(X)
    assert "an option of a Dropout" in only_warning(caplog)


def test_a_name_that_keeps_being_rebound_is_named(reference, caplog):
    weight = pt.zeros(3)
    step = pt.jit(lambda: weight + 1)
    for _ in range(30):
        weight = step()
    assert "weight.assign" in only_warning(caplog) and weight.tolist() == [30] * 3


def test_jit_inside_the_loop_is_named(reference, caplog):
    for i in range(30):
        pt.jit(lambda x, i=i: x + i)(X)
    assert "passed to jit again" in only_warning(caplog)


def test_live_copies_of_a_function_cause_no_warning(reference, caplog):
    for step in [pt.jit(pt.negative) for _ in range(30)]:
        step(X)
    assert not caplog.messages


def test_run_in_a_loop_is_named(reference, caplog):
    tape = pt.jit(lambda x: x + 1).tape(X)
    for _ in range(30):
        reference.run(tape, X)
    assert "`compile`" in only_warning(caplog)


def test_an_eager_op_whose_kernels_keep_changing_is_named(gpu, caplog, monkeypatch):
    monkeypatch.setattr(executor, "_MANY_COMPILATIONS", 5)
    for slope in range(2, 12):
        pt.nn.functional.leaky_relu(pt.ones(3), slope + 0.5)
    assert "the op leaky_relu has been compiled 5 times" in only_warning(caplog)


def test_a_few_shapes_and_the_instances_of_a_method_cause_no_warning(reference, caplog):
    class Block:
        @pt.jit
        def forward(self, x):
            return x + 1

    blocks, step = [Block() for _ in range(24)], pt.jit(pt.negative)
    for _ in range(20):
        for size, block in enumerate(blocks):
            block.forward(X), step(np.ones(size % 5))
    assert not caplog.messages


def test_instances_that_evict_each_other_are_named(reference, caplog):
    class Block:
        @pt.jit(cache_size=4)
        def forward(self, x):
            return x + 1

    for block in [Block() for _ in range(6)] * 5:
        block.forward(X)
    assert "'self' was the Block" in only_warning(caplog) and "cache_size" in only_warning(caplog)

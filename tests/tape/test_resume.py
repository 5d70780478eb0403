import json

import numpy as np
import pytest

import polytape as pt
from tests.support import BACKENDS, batch, close, python, trainer

RESUME = """
import json, sys
import numpy as np
import polytape as pt
data = np.load(sys.argv[2])
with pt.Engine(sys.argv[1], strict=True) as engine:
    steps = [engine.compile(pt.load(path)) for path in sys.argv[3:]]
    print(json.dumps([[step(x, y).item() for x, y in zip(data["x"], data["y"])] for step in steps]))
"""


def test_a_tape_from_mid_training_resumes_in_a_new_process_on_each_backend(
    engine, engines, tmp_path
):
    batches = [batch(32, 20, 4, seed) for seed in range(20)]
    present = {info.backend for info in pt.devices()}
    paths, expected = [], []
    for source in (backend for backend in BACKENDS if backend in present):
        with engines(source).activate():
            step = pt.jit(trainer(20, 24, 4, lr=0.01)[2])
            for x, y in batches[:10]:
                step(x, y)
            paths.append(tmp_path / f"{source}.tape")
            step.tape(x, y).save(paths[-1])
            expected.append([step(x, y).item() for x, y in batches[10:]])
    xs, ys = zip(*batches[10:], strict=True)
    np.savez(tmp_path / "data.npz", x=xs, y=ys)
    done = python("-c", RESUME, engine.device.id, tmp_path / "data.npz", *paths)
    assert done.returncode == 0, done.stderr
    close(json.loads(done.stdout), expected, 2e-6)


def test_a_program_saves_its_current_state(reference):
    x, y = batch(8, 4, 3)
    first = reference.compile(pt.jit(trainer(4, 3)[2]).tape(x, y))
    first(x, y)
    second = reference.compile(first.tape().to_bytes())
    assert [first(x, y).item() for _ in range(3)] == [second(x, y).item() for _ in range(3)]


def test_a_program_is_inlined_by_jit_and_still_writes_its_state(engine):
    total = pt.ones(3)
    total.name = "total"
    tape = pt.jit(lambda x: {"old": total + 0, "new": total.assign(total + x * 2)}).tape(pt.ones(3))
    program = engine.compile(tape)
    step = pt.jit(lambda x: {name: y * 10 for name, y in program(x + 1).items()})
    for old in (1, 5):
        found = step(pt.ones(3))
        assert (found["old"].tolist(), found["new"].tolist()) == (
            [10 * old] * 3,
            [10 * old + 40] * 3,
        )
    assert program.state["total"].tolist() == [9] * 3 and total.tolist() == [1] * 3


@pytest.mark.parametrize("wrap", [lambda f: f, pt.jit], ids=["eager", "jit"])
def test_a_gradient_does_not_vanish_in_a_program(reference, wrap):
    program, w = pt.jit(pt.square).program(pt.ones(1)), pt.asarray([3.0], requires_grad=True)
    loss = wrap(lambda w: (w + program(w)).sum())(w)
    assert loss.item() == 12
    with pytest.raises(pt.GradientError, match="through a Program"):
        loss.backward()
    wrap(lambda w: (w + program(w.detach())).sum())(w).backward()
    assert w.grad.tolist() == [1]

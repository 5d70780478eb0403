import os
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import polytape as pt
from polytape import nn, optim
from tests.support import close, normal

VERSION_1 = Path(__file__).parent / "data" / "version1.safetensors"


def run(seed, width=4):
    """Return parts of every kind, and a step that uses all of them and the random state."""
    pt.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.BatchNorm1d(width), nn.Dropout(0.3))
    optimizer, rng = optim.Adam(model.parameters(), 0.1), np.random.default_rng(seed)
    schedule, total = optim.lr_scheduler.CosineAnnealingLR(optimizer, 9), pt.zeros(())

    @pt.jit
    def learn(x):
        optimizer.zero_grad()
        (loss := (model(x) ** 2).mean()).backward()
        optimizer.step()
        schedule.step()
        return total.assign(total + loss.detach())

    def losses(steps):
        return [learn(rng.random((6, 3), np.float32) * 4).item() for _ in range(steps)]

    return {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "rng": rng,
        "total": total,
    }, losses


def test_a_resumed_run_matches_an_uninterrupted_one_on_any_engine(engine, engines, tmp_path):
    path, (parts, losses) = tmp_path / "é a.safetensors", run(0)
    losses(3)
    pt.save_checkpoint(path, **parts, epoch=3)
    expected = losses(4)
    assert pt.load_checkpoint(path, **parts) == {"epoch": 3} and losses(4) == expected
    with engines("reference").activate():
        parts, losses = run(1)
    pt.load_checkpoint(path, **parts)
    close(losses(4), expected, 1e-3)


def test_loading_does_not_invalidate_recordings(reference, monkeypatch):
    parts, losses = run(1)
    losses(1)
    pt.load_checkpoint(VERSION_1, **parts)
    monkeypatch.setattr("polytape._jit.function.capture", None)
    assert np.isfinite(losses(1))


def test_a_version_1_checkpoint_reproduces_its_losses(reference):
    parts, losses = run(1)
    rest = pt.load_checkpoint(VERSION_1, **parts)
    assert rest["notes"] == {"pair": (1, None), 2: ["é", 1.5, True]}
    close(losses(4), rest["expected"], 1e-4)


def test_omitted_parts_are_returned_and_the_random_state_is_optional(reference):
    state = pt.random.get_rng_state()
    rest = pt.load_checkpoint(VERSION_1, random=False)
    assert rest["model"]["0.weight"].shape == (4, 3) and "random" not in rest
    assert (pt.random.get_rng_state() == state).all()
    assert "model.0.weight" in safetensors.numpy.load_file(VERSION_1)


def rewritten(change):
    def damage(path):
        with safetensors.safe_open(path, "np") as file:
            arrays, metadata = (
                {name: file.get_tensor(name) for name in file.offset_keys()},
                file.metadata(),
            )
        change(arrays, metadata)
        safetensors.numpy.save_file(arrays, path, metadata)

    return damage


def replaced(**changes):
    return lambda path: pt.save_checkpoint(path, **{**run(0)[0], **changes})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: pt.save_checkpoint(path, **run(0, 5)[0]), r"'0.weight'.*\(4, 3\).*\(5, 3\)"),
        (lambda path: replaced(model=nn.Linear(3, 4))(path), r"model: .*lacks \['0.weight'"),
        (lambda path: replaced(total=pt.zeros(2))(path), r"'total' must have the shape \(\)"),
        (replaced(rng={"seed": 1}), "does not fit rng"),
        (replaced(schedule={}), r"schedule: .*lacks .*'T_max'"),
        (lambda path: pt.save_checkpoint(path, model=run(0)[0]["model"]), r"lacks \['optimizer'"),
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "damaged"),
        (lambda path: path.write_bytes(b""), "not a safetensors file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x55"), "has changed"),
        (rewritten(lambda a, m: a.pop("model.0.bias")), "'model.0.bias' is missing"),
        (rewritten(lambda a, m: a.update(total=np.zeros(2))), r"saved as \(\), but is \(2,\)"),
        (rewritten(lambda a, m: m.update(parts=m["parts"].replace("0.999", "0.998"))), "changed"),
        (rewritten(lambda a, m: m.update({"polytape.checkpoint": "2"})), "version 2"),
        (rewritten(lambda a, m: m.clear()), "use load_safetensors"),
    ],
)
def test_a_bad_file_raises_and_changes_nothing(reference, tmp_path, damage, message):
    (path := tmp_path / "run.safetensors").write_bytes(VERSION_1.read_bytes())
    damage(path)
    expected = run(1)[1](4)
    parts, losses = run(1)
    first = losses(2)
    with pytest.raises(pt.CheckpointError, match=rf"run\.safetensors.*{message}"):
        pt.load_checkpoint(path, **parts)
    assert first + losses(2) == expected


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_leaves_the_old_file(reference, tmp_path, monkeypatch, fault):
    pt.save_checkpoint(path := tmp_path / "run.safetensors", epoch=1)

    def fail(descriptor):
        raise fault

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(fault)):
        pt.save_checkpoint(path, epoch=2)
    assert pt.load_checkpoint(path) == {"epoch": 1} and list(tmp_path.iterdir()) == [path]


def test_unsupported_parts_raise_a_clear_error(reference, tmp_path):
    path = tmp_path / "run.safetensors"
    for make, message in [
        (lambda: pt.save_checkpoint(path, notes={"f": abs}), "notes.f is a builtin"),
        (lambda: pt.save_checkpoint(path, v={(1, 2): 0}), r"key \(1, 2\)"),
        (
            lambda: pt.save_checkpoint(path, random=np.random.default_rng()),
            "give that part another name",
        ),
        (lambda: pt.save_checkpoint(path, x=np.array(["a"])), "'x'"),
        (lambda: pt.save_safetensors(path, {"z": np.array(1j)}), "no complex128"),
        (lambda: pt.save_safetensors(path, nn.Linear(1, 1)), "must be a dict"),
        (lambda: pt.load_checkpoint(VERSION_1, epoch=0), "dict that is returned"),
        (pt.jit(lambda: pt.save_checkpoint(path)), "outside a jit function"),
    ]:
        with pytest.raises(pt.PolytapeError, match=message):
            make()
    with pytest.raises(FileNotFoundError, match=r"run\.safetensors"):
        pt.load_checkpoint(path)


def test_plain_files_keep_every_dtype_and_layout(reference, tmp_path):
    dtypes = (pt.bool, pt.uint8, pt.int64, pt.float16, pt.bfloat16, pt.float64, pt.complex64)
    arrays = {dtype.name: abs(normal(2, 3) * 9).astype(dtype) for dtype in dtypes}
    arrays |= {"turned": normal(2, 3).T, "none": normal(0, 2), "one": np.array(2.5, ">f4")}
    pt.save_safetensors(tmp_path / "w", arrays, {"format": "pt"})
    found = pt.load_safetensors(tmp_path / "w")
    assert {n: (x.dtype.name, x.shape, x.tolist()) for n, x in found.items()} == {
        n: (x.dtype.name, x.shape, x.tolist()) for n, x in arrays.items()
    }

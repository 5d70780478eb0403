"""A save that fails or is interrupted leaves the existing file intact."""

import os
import stat
import threading

import numpy as np
import pytest

import polytape as pt
from tests.support import python, slow_if

posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX's signals, limits or modes")

START = """
import os, resource, signal, sys
import numpy as np
import polytape as pt
from polytape._cli import main

weights = pt.ones(100_000)
tape = pt.jit(lambda: weights + 1).tape()
tape.save("model.tape")
path = sys.argv[1]
"""
SAVES = {
    "a.tape": "tape.save(path)",
    "checkpoint.safetensors": "pt.save_checkpoint(path, weights=weights)",
    "plain.safetensors": "pt.save_safetensors(path, {'weights': weights})",
    "a.npz": "sys.argv[1:] = ['run', 'model.tape', '--output', path]; main()",
}
FAULTS = {
    "Ctrl-C": "os.fsync = lambda file: signal.raise_signal(signal.SIGINT)",
    "kill": "os.fsync = lambda file: signal.raise_signal(signal.SIGKILL)",
    "full disk": "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))",
}


@posix
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", [slow_if(name != "a.tape", name) for name in SAVES])
def test_an_interrupted_save_leaves_the_old_file_intact(name, fault, tmp_path):
    (folder := tmp_path / "mes modèles").mkdir()
    (folder / name).write_bytes(b"old")
    done = python("-c", f"{START}{FAULTS[fault]}\n{SAVES[name]}", folder / name, cwd=tmp_path)
    assert done.returncode and (folder / name).read_bytes() == b"old"
    if fault == "full disk":
        assert f"File too large: '{folder / name}'" in done.stderr
    assert len(list(folder.iterdir())) == 1 + (fault == "kill")


@pytest.fixture
def tape(reference):
    return pt.jit(pt.negative).tape(np.float32(1))


@pytest.mark.parametrize("kind", [str, lambda path: path])
def test_paths_may_have_spaces_and_accents(tape, tmp_path, kind):
    (folder := tmp_path / "Über mich" / "模型 é").mkdir(parents=True)
    tape.save(path := kind(folder / "un pas à pas.tape"))
    assert pt.load(path).to_bytes() == tape.to_bytes()
    pt.save_checkpoint(path := kind(folder / "époque 1.safetensors"), année=[pt.ones(1), "été"])
    assert pt.load_checkpoint(path) == {"année": [np.ones(1), "été"]}
    pt.save_safetensors(path, {"poids é": np.ones(1)})
    assert pt.load_safetensors(path) == {"poids é": np.ones(1)}


@posix
def test_a_link_is_followed_and_permissions_are_kept(tape, tmp_path):
    (target := tmp_path / "private.tape").touch(0o600)
    (link := tmp_path / "latest.tape").symlink_to(target)
    tape.save(link)
    assert link.is_symlink() and target.read_bytes() == tape.to_bytes()
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


@posix
def test_a_pipe_is_written_and_not_replaced(tape, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (writer := threading.Thread(target=tape.save, args=[pipe])).start()
    assert pt.load(pipe).to_bytes() == tape.to_bytes()
    writer.join()
    assert pipe.is_fifo()


def test_a_bad_path_appears_in_the_error(tape, tmp_path):
    for path in (tmp_path / "missing" / "a.tape", tmp_path):
        with pytest.raises(OSError) as caught:
            tape.save(path)
        assert caught.value.filename == str(path)
    assert not list(tmp_path.iterdir())

"""A disk cache that is read-only, damaged or shared costs time, and nothing else."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import polytape as pt
from polytape._compiler.tuning import disk_cache as cache_module
from polytape._compiler.tuning.disk_cache import DiskCache
from tests.support import close, normal, open_engine, python

DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "changed": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\xff"),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYTAPE_CACHE_DIR", str(tmp_path / "le cache é"))
    return tmp_path / "le cache é"


def compute(backend):
    with open_engine(backend, tune="full"):
        close(pt.jit(pt.sum)(normal(8)), normal(8).sum())


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss(folder, damage):
    DiskCache().put("key", b"data")
    DAMAGE[damage](*folder.iterdir())
    assert DiskCache().get("key") is None
    DiskCache().put("key", b"data")
    assert DiskCache().get("key") == (None if damage == "a folder" else b"data")


def test_an_entry_under_another_key_is_a_miss(folder):
    (cache := DiskCache()).put("key", b"data")
    cache._path("key").rename(cache._path("other"))
    assert cache.get("other") is None


@pytest.mark.slow
def test_an_engine_computes_over_a_damaged_cache(backend, folder, caplog):
    compute(backend)
    entries = list(folder.iterdir())
    assert entries
    for entry in entries:
        DAMAGE["changed"](entry)
    compute(backend)
    assert not caplog.messages


@pytest.mark.slow
def test_an_engine_computes_over_a_read_only_cache(backend, folder, caplog, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    DiskCache().put("key", b"data")
    # Permissions would not stop the superuser.
    monkeypatch.setattr(cache_module, "write_atomically", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    compute(backend)
    assert DiskCache().get("key") == b"data" and not caplog.messages


def test_what_a_killed_writer_left_is_cleared_and_other_files_are_not(folder):
    folder.mkdir()
    (folder / f".{'0' * 32}.partial").write_bytes(b"half")
    (folder / "notes.txt").write_bytes(b"mine")
    DiskCache().clear()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


SHARER = """
import random
from polytape._compiler.tuning.disk_cache import DiskCache

cache, hits = DiskCache(max_bytes=20_000), 0
for _ in range(2000):
    key = str(random.randrange(10))
    if (found := cache.get(key)) is None or random.random() < 0.3:
        cache.put(key, key.encode() * 4000)
    else:
        assert found == key.encode() * 4000
        hits += 1
print(hits)
"""


@pytest.mark.slow
def test_processes_that_write_and_trim_one_cache_read_only_whole_entries(folder):
    with ThreadPoolExecutor(3) as pool:
        for done in pool.map(lambda _: python("-c", SHARER), range(3)):
            assert not done.stderr and int(done.stdout) > 0

import os
import shutil
import signal
import tempfile
import threading

import pytest

import polytape as pt
from polytape_webgpu._dialect import WgslDialect
from tests.stand_ins import tint
from tests.support import (
    BACKENDS,
    KERNEL_BACKENDS,
    LARGE_GPU,
    ROOT,
    UNCHAINED,
    open_engine,
    python,
    require,
)


def pytest_configure(config):
    """Isolate the tests from the user's cache and default device."""
    directory = tempfile.TemporaryDirectory()
    config.add_cleanup(directory.cleanup)
    os.environ.update(POLYTAPE_CACHE_DIR=directory.name, POLYTAPE_DEVICE="reference")
    # There is a worker for each core, and BLAS's idle threads would spin on the others' cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A script's background jobs inherit an ignored SIGINT, and some tests press Ctrl-C.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def tint_accepts_every_generated_kernel(tmp_path_factory):
    """Keep the WGSL that the tests print, and validate it after the last one."""
    folder, print_kernel = tmp_path_factory.mktemp("wgsl"), WgslDialect.source

    def print_and_keep(dialect):
        source = print_kernel(dialect)
        is_ours = type(dialect).__module__ == WgslDialect.__module__  # Some tests inject faults.
        if is_ours and (text := tint.standard(source.text)):
            (folder / f"{source.name}.wgsl").write_text(text)
        return source

    with pytest.MonkeyPatch.context() as patch:
        if tint.is_installed():
            patch.setattr(WgslDialect, "source", print_and_keep)
        yield
    if any(folder.iterdir()):
        assert tint.refused(folder, default_limits=False) == {}


@pytest.fixture(scope="session")
def engines():
    """Return engines that the whole run shares, so that their kernels are compiled only once."""
    opened = {}

    def get(backend):
        if backend not in opened:
            opened[backend] = open_engine(backend)
        return opened[backend]

    yield get
    for engine in opened.values():
        engine.close()


@pytest.fixture(params=BACKENDS)
def engine(request, engines):
    with engines(request.param).activate() as engine:
        yield engine


@pytest.fixture(params=KERNEL_BACKENDS)
def backend(request):
    """The name of each backend that runs kernels."""
    return request.param


@pytest.fixture
def gpu(backend):
    """A fresh engine that compiles as for a large GPU, whatever the device."""
    with open_engine(backend, limits=LARGE_GPU) as engine:
        yield engine


@pytest.fixture
def unchained(backend):
    """Like `gpu`, but without persistent kernels, so that tests can count launches."""
    with open_engine(backend, limits=UNCHAINED) as engine:
        yield engine


@pytest.fixture
def reference():
    with pt.Engine("reference") as engine:
        yield engine


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    """A folder into which pip has installed the example plugins."""
    if shutil.which(os.environ.get("CC", "cc")) is None:
        require("cc", "there is no C compiler")
    target = tmp_path_factory.mktemp("examples")
    options = ("--no-index", "--no-build-isolation", "--no-deps", "--target", target)
    folders = (path.parent for path in ROOT.glob("plugins/examples/*/pyproject.toml"))
    done = python("-m", "pip", "install", *options, *folders)
    assert done.returncode == 0, done.stderr
    return target

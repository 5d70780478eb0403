import pytest

from tests.stand_ins import simulator
from tests.support import open_engine, slow_if


def _open(name):
    backend, _, variant = name.partition("-")
    if backend == "simulated":
        return simulator.open_engine(variant)
    engine = open_engine(backend, limits={"cores": 4, "libraries": ()})
    if variant != "synchronous":
        return engine
    units = [unit for unit in engine.limits.matrix_units if not unit.asynchronous]
    engine.close()
    return open_engine(backend, limits={"cores": 4, "libraries": (), "matrix_units": units})


@pytest.fixture(
    scope="session",
    params=[
        slow_if(name == "simulated-Ampere", name)
        for name in ("simulated-Hopper", "simulated-Ampere", "cuda", "cuda-synchronous", "opencl")
    ],
)
def _tensor_cores(request):
    engine = _open(request.param)
    if not engine.limits.async_copies:
        pytest.skip(f"{engine.device} has no tensor cores")
    yield engine
    engine.close()


@pytest.fixture
def tensor_cores(_tensor_cores):
    """An engine with matrix units. It has four cores, so that small shapes take several waves."""
    with _tensor_cores.activate():
        yield _tensor_cores

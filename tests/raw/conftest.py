import pytest


@pytest.fixture
def device(backend, engines):
    """The session's engine for each backend that runs kernels."""
    with engines(backend).activate() as engine:
        yield engine


@pytest.fixture
def webgpu(engines):
    with engines("webgpu").activate() as engine:
        yield engine

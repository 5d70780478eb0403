import pytest

from tests.models.folders import write


@pytest.fixture
def folder(tmp_path):
    """A function that writes one of the small models, optionally with other weights or settings."""
    return lambda name, *weights, **changes: write(tmp_path / name, name, *weights, **changes)

import pytest

from tests.models.folders import write


@pytest.fixture
def folder(tmp_path):
    """Writes one of the small models, with other weights or settings if they are given."""
    return lambda name, *weights, **changes: write(tmp_path / name, name, *weights, **changes)

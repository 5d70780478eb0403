import pytest


@pytest.mark.conformance("op/squash/ or op/blur/", devices=["reference", "webgpu"])
def test_the_ops_conform(conformance):
    conformance()

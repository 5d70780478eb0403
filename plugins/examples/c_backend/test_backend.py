import pytest


@pytest.mark.conformance("engine/ or op/sum/float32 or op/astype/ and replayed", devices=["c"])
def test_the_backend_conforms(conformance):
    conformance()

from hypothesis import given
from hypothesis import strategies as st

from polytape_pipeline import apply_patch, load_network
from tests.fuzz import network
from tests.fuzz.strategies import damaged, seeded

EDITS = st.lists(st.binary(min_size=network.EDIT, max_size=network.EDIT), min_size=1, max_size=3)


def test_the_seeds_are_valid_and_run(reference):
    for document in network.NETWORKS:
        for patch in network.PATCHES:
            load_network(apply_patch(document, patch)).close()
        with load_network(document) as loaded:
            assert loaded.pipelines["front"].run_once(network.INPUTS)


@seeded(150)
@given(damaged(network))
def test_damaged_files(data):
    network.check(data)


@seeded(150)
@given(st.integers(0, 5), EDITS)
def test_edited_networks_and_patches(start, edits):
    network.check(bytes([0, start]) + b"".join(edits))

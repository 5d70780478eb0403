import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import polytape as pt
from polytape.plugin import take_apart
from tests.fuzz import tape
from tests.fuzz.strategies import damaged, seeded

ITEMS = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text(max_size=3)
RESULTS = st.recursive(
    st.just(...) | ITEMS,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(ITEMS, inner),
    max_leaves=12,
)


@seeded(600)
@given(damaged(tape))
def test_damaged_bytes_give_a_tape_that_runs_or_a_tape_error(data):
    tape.check(data)


@seeded(100)
@given(RESULTS)
def test_any_structure_of_results_survives_serialization(form):
    marks, rebuild = take_apart(form, lambda x: x is ...)
    with pt.Engine("reference") as engine:
        recorded = pt.jit(lambda x: rebuild(x + i for i in range(len(marks)))).tape(np.int32(0))
        tensors, rebuild_found = take_apart(engine.run(recorded.to_bytes(), 0))
        assert repr(rebuild_found(x.item() for x in tensors)) == repr(rebuild(range(len(marks))))

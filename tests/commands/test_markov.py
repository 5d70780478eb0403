import numpy as np
import pytest

import polytape as pt
from polytape_commands import markov_count, markov_normalize, markov_predict


def test_a_chain_is_counted_and_looked_up_on_a_saved_tape(engine):
    @pt.jit
    def chain(sequence, histories):
        counts = markov_count(sequence, 2, 3, mode="drop")
        return counts, markov_predict(histories, markov_normalize(counts), mode="fill")

    inputs = np.int32([0, 2, 1, 0, 2, 2, 7, 0, 2, 1, 0, 2, 1]), np.int32([[0, 2], [1, 1], [0, -1]])
    counts, chances = engine.run(chain.tape(*inputs).to_bytes(), *inputs)
    assert counts.shape == (9, 3) and counts[2].tolist() == [0, 3, 1] and counts.sum() == 8
    np.testing.assert_allclose(chances, [[0, 0.75, 0.25], [1 / 3] * 3, [np.nan] * 3], 1e-6)


def test_invalid_input_raises_a_clear_error(reference):
    for make, message in [
        (lambda: markov_count([0, 3], 1, 3), "3 is not one of 3 states"),
        (lambda: markov_count(pt.asarray([0, 3]), 1, 3).numpy(), "out of range for an axis of 3"),
        (lambda: markov_predict(pt.asarray([[-1.0]]), np.eye(3)).numpy(), "out of range"),
        (lambda: markov_count([[0, 1]], 1, 3), "vector"),
        (lambda: markov_count([0, 1], 40, 3), "does not give a table"),
        (lambda: markov_predict([[0, 1]], np.eye(3)), r"needs a table of \(9, 3\)"),
        (lambda: markov_predict([[-1]], np.eye(3)), "-1 is not one of 3 states"),
        (lambda: markov_normalize([1, 2]), "histories, states"),
    ]:
        with pytest.raises(pt.PolytapeError, match=message):
            make()

"""Hypothesis settings and strategies that the fuzz tests share."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

EXTREMES = [b"\0", b"\xff", b"\xff\xff\xff\x7f", b"\xff" * 4, b"\0\0\0\x80", b"\xff" * 8]


def seeded(examples):
    """Return settings that generate the same examples on every run, without a deadline."""
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def damaged(draw, target):
    """Draw one of a target's seeds with a few byte ranges overwritten, inserted or deleted."""
    data = bytearray(draw(st.sampled_from(target.seeds())))
    pieces = st.sampled_from([*EXTREMES, *getattr(target, "WORDS", ())]) | st.binary(max_size=4)
    for _ in range(draw(st.integers(1, 4))):
        start, piece = draw(st.integers(0, len(data))), draw(pieces)
        data[start : start + draw(st.sampled_from([len(piece), len(piece), 0, 16]))] = piece
    return bytes(data)

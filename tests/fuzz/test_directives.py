from hypothesis import given
from hypothesis import strategies as st

from polytape_pipeline._steps.preprocessor import Template
from tests.fuzz import directives
from tests.fuzz.strategies import damaged, seeded

CONDITIONS = {"ON": True, "OFF": False, "ABSENT": False, "N > 2": True, "MODE == slow": False}
# A block is a pair of source lines and the words that they expand to. `@` stands for the counter
# of the enclosing loop.
LEAVES = [(["a"], ["a"]), (["${N} W${OFF}"], ["3", "W0"]), (["i ${i}"], ["@", "@"]), ([], [])]


def joined(blocks):
    return [x for block in blocks for x in block[0]], [x for block in blocks for x in block[1]]


def branched(branches, otherwise):
    lines = []
    for k, (condition, block) in enumerate(branches):
        lines += [f"#{'elif' if k else 'if'} {condition}", *block[0]]
    kept = next((block for condition, block in branches if CONDITIONS[condition]), otherwise)
    return [*lines, " # else // last", *otherwise[0], "#endif"], kept[1]


def looped(iterations, block):
    words = [str(k) if word == "@" else word for k in range(iterations) for word in block[1]]
    return [
        f"#for i in range({'N' if iterations == 3 else iterations})",
        *block[0],
        "#endfor",
    ], words


def larger(blocks):
    branches = st.lists(
        st.tuples(st.sampled_from(list(CONDITIONS)), blocks), min_size=1, max_size=3
    )
    return st.one_of(
        st.lists(blocks, max_size=3).map(joined),
        st.builds(branched, branches, blocks),
        st.builds(looped, st.integers(-1, 3), blocks),
    )


@seeded(200)
@given(damaged(directives))
def test_damaged_sources(data):
    directives.check(data)


@seeded(150)
@given(st.recursive(st.sampled_from(LEAVES), larger, max_leaves=8), st.sampled_from(["\n", "\r\n"]))
def test_nested_directives_expand_to_the_expected_lines(block, newline):
    lines, words = looped(2, block)
    assert Template(newline.join(lines)).expanded(directives.VALUES).split() == words

import pytest

import polytape as pt
from polytape_commands import CommandBuffer, CommandError, decode, lower, run
from polytape_commands._listing import inspect_file
from polytape_commands._parse import MOST_BYTES, MOST_COMMANDS, MOST_NAMES
from polytape_commands._structure import Structure
from tests.pipeline.support import calls_of, little_memory

ONE = bytes(CommandBuffer().fill("a", 2))


def test_too_many_bytes_are_refused_unread(reference, tmp_path):
    with (file := tmp_path / "large.bin").open("wb") as opened:
        opened.write(ONE), opened.truncate(MOST_BYTES + 1)
    data = bytes(MOST_BYTES + 1)
    for attempt in (
        lambda: decode(data),
        lambda: run(reference, data),
        lambda: lower(reference, ONE, data),
        lambda: inspect_file(file),
    ):
        with little_memory(), pytest.raises(CommandError, match="at most 67,108,864 bytes"):
            attempt()


def test_too_many_commands_are_refused_before_any_is_kept(reference, monkeypatch):
    monkeypatch.setattr("polytape_commands._parse.MOST_COMMANDS", 4000)
    assert len(decode(ONE * 4000).splitlines()) == 4000
    with little_memory(500_000), pytest.raises(CommandError, match=r"^buffer 1, byte 11: .*4,000"):
        run(reference, ONE * 3999, ONE * 2)


@pytest.mark.slow
def test_the_most_commands_are_read_and_no_more():
    assert len(Structure([ONE * MOST_COMMANDS]).commands) == 250_000
    with pytest.raises(CommandError, match="at most 250,000 commands"):
        decode(ONE * (MOST_COMMANDS + 1))


def test_the_longest_list_is_written_and_read():
    assert decode(CommandBuffer().stack_rows(["a"] * MOST_NAMES, "b", 0)).count("'a'") == 65_536
    with pytest.raises(pt.ArgumentError, match="at most 65,536 names"):
        CommandBuffer().stack_rows(["a"] * (MOST_NAMES + 1), "b", 0)


def test_work_grows_in_step_with_the_commands(reference):
    reference.load("a", [0.0])
    step = bytes(CommandBuffer().add_scalar("a", "a", 1))
    few, many = (calls_of(lambda n=n: run(reference, step * n)) for n in (300, 1200))
    assert many < 4.2 * few and reference.retrieve("a").item() == 1500

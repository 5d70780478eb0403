import pytest

import polytape as pt
from polytape_commands import CommandBuffer, CommandError, decode, lower, run
from polytape_commands._listing import inspect_file
from polytape_commands._parse import MAX_BYTES, MAX_COMMANDS, MAX_NAMES
from polytape_commands._structure import Structure
from tests.pipeline.support import count_calls, memory_limit

ONE = bytes(CommandBuffer().fill("a", 2))


def test_an_oversized_buffer_is_rejected_without_being_parsed(reference, tmp_path):
    with (file := tmp_path / "large.bin").open("wb") as opened:
        opened.write(ONE), opened.truncate(MAX_BYTES + 1)
    data = bytes(MAX_BYTES + 1)
    for attempt in (
        lambda: decode(data),
        lambda: run(reference, data),
        lambda: lower(reference, ONE, data),
        lambda: inspect_file(file),
    ):
        with memory_limit(), pytest.raises(CommandError, match="at most 67,108,864 bytes"):
            attempt()


def test_too_many_commands_are_rejected_before_any_is_stored(reference, monkeypatch):
    monkeypatch.setattr("polytape_commands._parse.MAX_COMMANDS", 4000)
    assert len(decode(ONE * 4000).splitlines()) == 4000
    with memory_limit(500_000), pytest.raises(CommandError, match=r"^buffer 1, byte 11: .*4,000"):
        run(reference, ONE * 3999, ONE * 2)


@pytest.mark.slow
def test_the_command_limit_is_exact():
    assert len(Structure([ONE * MAX_COMMANDS]).commands) == 250_000
    with pytest.raises(CommandError, match="at most 250,000 commands"):
        decode(ONE * (MAX_COMMANDS + 1))


def test_the_longest_list_is_written_and_read():
    assert decode(CommandBuffer().stack_rows(["a"] * MAX_NAMES, "b", 0)).count("'a'") == 65_536
    with pytest.raises(pt.ArgumentError, match="at most 65,536 names"):
        CommandBuffer().stack_rows(["a"] * (MAX_NAMES + 1), "b", 0)


def test_work_is_linear_in_the_number_of_commands(reference):
    reference.load("a", [0.0])
    step = bytes(CommandBuffer().add_scalar("a", "a", 1))
    few, many = (count_calls(lambda n=n: run(reference, step * n)) for n in (300, 1200))
    assert many < 4.2 * few and reference.retrieve("a").item() == 1500

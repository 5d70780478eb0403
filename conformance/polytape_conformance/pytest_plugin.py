"""Runs conformance cases as tests, in the repository of a backend or an op.

    @pytest.mark.conformance("op/snake/", devices=["reference", "opencl"])
    def test_it_conforms(conformance):
        conformance()

The mark also takes `programs`, the number of random programs. Ops must be registered before tests
are collected, either by installing their plugin or by calling `op.register` in `conftest.py`.

pytest loads this module at every start, so the suite is imported only when a test asks for it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import pytest

__all__: list[str] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("polytape")
    group.addoption("--conform-device", action="append", help="Override the marks' devices.")
    group.addoption("--conform-cases", help="Override the marks' cases, as in `conform -k`.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "conformance(cases='', devices=None, programs=100): choose Polytape's cases"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "conformance_case" not in metafunc.fixturenames:
        return
    from polytape_conformance import _suite

    def parametrize(cases: str = "", devices: Any = None, programs: int = _suite.PROGRAMS) -> None:
        given = metafunc.config.getoption("conform_cases")
        found = _suite.cases(cases if given is None else given, programs)
        if not found:
            pytest.fail(f"no conformance case matches {given or cases!r}: is the plugin installed?")
        devices = metafunc.config.getoption("conform_device") or devices or [None]
        devices = [devices] if isinstance(devices, str) else devices
        names = [device or "default" for device in devices]
        metafunc.parametrize(
            "conformance_subject", devices, indirect=True, ids=names, scope="session"
        )
        metafunc.parametrize("conformance_case", found, ids=[case.id for case in found])

    mark = metafunc.definition.get_closest_marker("conformance")
    if mark:
        parametrize(*mark.args, **mark.kwargs)
    else:
        parametrize()


@pytest.fixture(scope="session")
def conformance_subject(request: pytest.FixtureRequest) -> Iterator[Any]:
    """The device under test. A missing device is an error, not a skip."""
    import polytape as pt
    from polytape_conformance._harness import DeviceUnderTest

    with pt.Engine(request.param) as engine:
        dut = DeviceUnderTest(engine.device.id)
    yield dut
    dut.close()


@pytest.fixture
def conformance(conformance_subject: Any, conformance_case: Any) -> Callable[[], None]:
    """A function that runs one case on one device. The test is repeated for each pair."""
    from polytape_conformance import _suite

    def run() -> None:
        outcome = _suite.run_case(conformance_case, conformance_subject)
        if outcome.status == "skipped":
            pytest.skip(outcome.message)
        if outcome.status == "failed":
            command = _suite.repeat_command(outcome.id, conformance_subject.device)
            pytest.fail(f"{outcome.id}: {outcome.message}\nrepeat it with: {command}", False)

    return run

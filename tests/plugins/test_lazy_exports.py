import importlib
import sys

import pytest

_INIT = """
from polytape.plugin import lazy_exports

checked = []
__getattr__, __dir__ = lazy_exports(
    __name__,
    "_api",
    names={"_slow": ["slow"]},
    submodules=["tools"],
    requires={"_slow": lambda: checked.append("_slow")},
)
"""
_FILES = {
    "__init__": _INIT,
    "_api": "__all__ = ['fast']\nfast = 1\nhidden = 2",
    "_slow": "slow = 3",
    "tools": "",
}


def imported():
    return {name.partition(".")[2] for name in sys.modules if name.startswith("lazy_package.")}


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "lazy_package").mkdir()
    for name, code in _FILES.items():
        (tmp_path / "lazy_package" / f"{name}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("lazy_package")
    for name in [name for name in sys.modules if name.startswith("lazy_package")]:
        del sys.modules[name]


def test_a_module_is_imported_when_one_of_its_names_is_first_used(package):
    assert not imported()
    assert package.fast == 1
    assert imported() == {"_api"} and not package.checked
    assert package.slow == 3 and package.slow == 3
    assert imported() == {"_api", "_slow"} and package.checked == ["_slow"]
    assert package.tools.__name__ == "lazy_package.tools"


def test_listing_the_names_imports_only_the_default_module(package):
    assert package.__all__ == ["fast", "slow", "tools"]
    assert {*package.__all__} <= {*dir(package)}
    assert imported() == {"_api"}


def test_other_names_raise_attribute_error(package):
    assert not hasattr(package, "_private") and not imported()
    with pytest.raises(AttributeError, match="'lazy_package' has no attribute 'hidden'"):
        _ = package.hidden

"""The tracer classifies the core by module name, so those names must match the source tree."""

import importlib
import importlib.util

import pytest

from polytape._jit import code_kinds
from polytape._jit.code_kinds import Kind, kind_of

NAMES = (
    *code_kinds.LAYER_PREFIXES,
    *code_kinds.SELF_REPORTING_MODULES,
    *code_kinds.DEVICE_PREFIXES,
)


@pytest.mark.parametrize("name", NAMES)
def test_each_listed_module_exists(name):
    assert importlib.util.find_spec(name.rstrip(".")) is not None


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        ("polytape._engine.engine", Kind.OPAQUE),
        ("polytape._runtime.runner", Kind.OPAQUE),
        ("polytape._plugins.loader", Kind.OPAQUE),
        ("polytape._profiling.profile", Kind.OPAQUE),
        ("polytape._tensor.tensor", Kind.CORE),
        ("polytape.nn._module", Kind.CORE),
        ("polytape.nn._basic", Kind.LAYERS),
    ],
)
def test_code_that_drives_a_device_is_opaque_and_layers_are_traced(module, kind):
    assert kind_of(vars(importlib.import_module(module))) is kind

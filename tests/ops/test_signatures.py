"""Public functions show their real parameters and a docstring, at run time and in the source."""

import ast
import inspect
import textwrap

import pytest

import polytape as pt
from polytape import op
from polytape.nn import functional

FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (pt, pt.fft, pt.random, functional, op)
    for name in module.__all__
    if callable(getattr(module, name))
    and not inspect.isclass(getattr(module, name))
    and name != "Samples"  # A type alias.
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_shows_its_parameters_and_a_docstring(name):
    kinds = [p.kind for p in inspect.signature(FUNCTIONS[name]).parameters.values()]
    assert kinds != [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]
    assert inspect.getdoc(FUNCTIONS[name])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_is_a_plain_def_that_static_tools_can_read(name):
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(FUNCTIONS[name]))).body
    assert definition.name == name.rpartition(".")[2]
    assert ast.get_docstring(definition) and definition.returns

import json
import textwrap

import pytest

from tests.support import install, python

GOOD = """
import dataclasses
import numpy as np
import polytape as pt
from polytape import kernel as k
from polytape.plugin import hookimpl

POLYTAPE_API = 1

@pt.op.elementwise(reference=lambda x: np.logaddexp(0, x))
def softplus(x):
    return k.maximum(x, 0) + k.log1p(k.exp(-abs(x)))

@softplus.gradient
def _(grad, x):
    return grad / (1 + 1 / pt.exp(x))

def negate_is_abs(graph):
    ops = {op.name: op for op in pt.op.registered()}
    swap = {ops["negative"]: ops["abs"]}
    commands = (dataclasses.replace(c, op=swap.get(c.op, c.op)) for c in graph.commands)
    return dataclasses.replace(graph, commands=tuple(commands))

def hello():
    print("hello from a plugin")

@hookimpl
def polytape_ops():
    return [softplus]

@hookimpl
def polytape_passes():
    return [negate_is_abs]

@hookimpl
def polytape_importers():
    return [(".scale", lambda path: pt.jit(lambda x: x * float(open(path).read())).tape(1.0))]

@hookimpl
def polytape_commands():
    return [hello]
"""
PLUGINS = {
    "good": GOOD,
    "raises": "raise RuntimeError('no luck')",
    "old": "POLYTAPE_API = 0",
    "hookless": "POLYTAPE_API = 1",
    "misspelt": """
        from polytape.plugin import hookimpl
        POLYTAPE_API = 1
        @hookimpl
        def polytape_opps(): ...
    """,
    "twin": """
        import polytape as pt
        from polytape.plugin import hookimpl
        POLYTAPE_API = 1
        @pt.op.elementwise(reference=abs)
        def softplus(x):
            return abs(x)
        @hookimpl
        def polytape_ops():
            return [softplus]
    """,
    "thief": """
        import numpy as np, polytape as pt
        from polytape.plugin import hookimpl
        POLYTAPE_API = 1
        @pt.op.elementwise(reference=np.subtract)
        def add(a, b):
            return a - b
        @hookimpl
        def polytape_ops():
            return [add]
    """,
}


@pytest.fixture
def installed(tmp_path):
    for name, code in PLUGINS.items():
        install(tmp_path, name, code)
    return lambda *arguments: python(*arguments, cwd=tmp_path)


def test_each_broken_plugin_warns_once_and_is_listed_in_the_report(installed):
    done = installed("-m", "polytape", "plugins", "--json")
    errors = {
        p["name"]: " ".join(p["errors"]) for p in json.loads(done.stdout)["plugins"] if p["errors"]
    }
    assert errors.keys() == {"raises", "old", "misspelt", "thief", "twin", "hookless"}
    assert "no luck" in errors["raises"] and "POLYTAPE_API = 0" in errors["old"]
    assert "polytape_opps" in errors["misspelt"] and "both 'ops' and 'thief'" in errors["thief"]
    assert "both 'good' and 'twin'" in errors["twin"]
    assert len(done.stderr.splitlines()) == 6
    assert "plugin_raises.py, line 1" in errors["raises"] and "hookimpl" in errors["hookless"]


def test_a_plugins_op_conforms_and_its_command_runs(installed, engine):
    done = installed(
        "-m", "polytape", "conform", "--device", engine.device.id, "-k", "softplus/float32"
    )
    assert "7 passed, 0 failed" in done.stdout, done.stdout
    assert installed("-m", "polytape", "hello").stdout == "hello from a plugin\n"


def test_a_plugins_pass_and_importer_are_used(installed, tmp_path, gpu):
    (tmp_path / "a.scale").write_text("3")
    code = f"""
        import polytape as pt
        engine = pt.use("{gpu.device.id}")
        x = pt.asarray(2.0)
        print(pt.jit(lambda x: -x + x)(x).item(), engine.run(pt.load("a.scale"), 2.0).item())
    """
    assert installed("-c", textwrap.dedent(code)).stdout == "4.0 6.0\n"


def test_a_tape_names_the_plugin_that_it_needs(installed, tmp_path):
    installed(
        "-c",
        "import polytape as pt, plugin_good; pt.jit(plugin_good.softplus).tape(1.0).save('a.tape')",
    )
    done = python("-m", "polytape", "inspect", tmp_path / "a.tape")
    assert done.returncode == 1 and "'softplus'" in done.stderr and "plugin 'good'" in done.stderr

"""The manual: its examples run, its links and API names resolve, and its reference is complete."""

import html
import json
import re

import pytest

from tests.support import ROOT, code_of, python
from tools.reference import MODULES

GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = [*GUIDES, *sorted(ROOT.glob("plugins/examples/*/README.md"))]
# tests/distributed runs these two, on MPI ranks and on a Ray cluster.
RUNNABLE = [page for page in GUIDES if code_of(page) and page.name not in ("mpi.md", "ray.md")]

_LIST_EXPORTS = """
import importlib, inspect, json, sys
found = {}
for module in map(importlib.import_module, sys.argv[1:]):
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.ismodule(value):
            is_code = callable(value) and value.__module__.startswith("polytape")
            found[f"{module.__name__}.{name}"] = is_code
print(json.dumps(found))
"""


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
@pytest.mark.parametrize("device", ["reference", pytest.param("webgpu", marks=pytest.mark.slow)])
def test_the_examples_run(page, device, engines, tmp_path):
    engines("webgpu" if page.name in ("shaders.md", "stages.md") else device)
    done = python("-c", code_of(page), cwd=tmp_path, env={"POLYTAPE_DEVICE": device})
    assert done.returncode == 0 and not done.stderr, done.stderr


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors_of(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_their_anchors_resolve():
    broken = []
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            # The strict build checks the anchors of the generated pages.
            has_anchor = anchor and target.stem not in MODULES
            if not target.exists() or (has_anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_each_dotted_api_name_in_the_guides_exists(tmp_path):
    control = tmp_path / "control.md"
    control.write_text("`pt.exp(x)`, `Engine.device`, `nn.Linear.nothing`, `pt.nothing.at_all`")
    done = python("-m", "tests.api.mentions", control, *PAGES, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    expected = ["control.md: nn.Linear.nothing", "control.md: pt.nothing.at_all"]
    assert done.stdout.splitlines() == expected


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    """Build the manual, and return the HTML of each entry of the reference by its dotted name."""
    site = tmp_path_factory.mktemp("site")
    done = python("-m", "mkdocs", "build", "--site-dir", site, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    found = {}
    for module in MODULES:
        page = (site / "reference" / f"{module}.html").read_text("utf-8").split("</article>")[0]
        for entry in page.split('<div class="doc doc-object')[2:]:
            found[re.search(r'<h\d id="([^"]+)"', entry)[1]] = entry
    return found


def has_docstring(entry):
    return bool(re.search(r"<p>(?!\s*Bases:)", entry))


def test_each_public_name_is_in_the_reference_with_a_docstring_of_its_own(entries):
    done = python("-c", _LIST_EXPORTS, *MODULES)
    assert done.returncode == 0, done.stderr
    exports = json.loads(done.stdout)
    assert not exports.keys() - entries.keys()
    code = [name for name, is_code in exports.items() if is_code]
    assert not [name for name in code if not has_docstring(entries[name])]


def test_each_public_method_and_property_has_a_docstring(entries):
    def needs_docstring(name, entry):
        is_code = entry.startswith(" doc-function") or "doc-label-property" in entry
        return is_code and not name.endswith("__") and "doc-label-override" not in entry

    required = [name for name, entry in entries.items() if needs_docstring(name, entry)]
    assert "polytape.Engine.close" in required and "polytape.Tensor.shape" in required
    assert not [name for name in required if not has_docstring(entries[name])]


def test_functions_show_their_real_signatures(entries):
    def is_opaque(entry):
        signature = re.search(r'<div class="doc-signature.*?</div>', entry, re.DOTALL)
        text = html.unescape(re.sub(r"<[^>]+>", "", signature[0])) if signature else ""
        return re.match(r"\w+\(\s*\*\w+[^,]*,\s*\*\*\w+", text)

    functions = {
        name: entry
        for name, entry in entries.items()
        if entry.startswith(" doc-function")
        and name.rpartition(".")[0] in (*MODULES, "polytape.Tensor")
    }
    assert "polytape.exp" in functions and "polytape.Tensor.sum" in functions
    assert not [name for name, entry in functions.items() if is_opaque(entry)]


def test_the_reference_names_no_private_module(entries):
    assert not [name for name, entry in entries.items() if re.search(r"polytape\w*\._[a-z]", entry)]


def test_examples_in_docstrings_are_rendered_as_code(entries):
    # Outside an `Example:` section, Markdown reads `>>>` as nested quotations.
    assert not [name for name, entry in entries.items() if "<blockquote>" in entry]


def test_the_architecture_page_quotes_what_its_program_prints(tmp_path):
    page = ROOT / "docs" / "architecture.md"
    printed = python("-c", code_of(page), cwd=tmp_path).stdout
    quoted = "".join(re.findall(r"```(?:text|cuda)\n(.*?)```", page.read_text(), re.DOTALL))
    lines = [line for line in quoted.splitlines() if line.strip() != "..."]
    assert lines and not [line for line in lines if line not in printed]

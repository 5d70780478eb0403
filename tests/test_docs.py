import re

import pytest

import polytape as pt
import polytape_commands
import polytape_distributed
import polytape_media
import polytape_models
import polytape_onnx
import polytape_pipeline
import polytape_webgpu
from polytape import nn, optim
from tests.support import ROOT, code_of, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [pt, pt.fft, pt.random, nn, nn.functional, nn.init, nn.utils, optim, optim.lr_scheduler]
MODULES += [polytape_commands, polytape_models, polytape_onnx, polytape_onnx.backend]
MODULES += [polytape_distributed, polytape_media, polytape_pipeline, polytape_webgpu]
# The other two are run by tests/distributed, on ranks and on a cluster.
RUN = [page for page in PAGES if code_of(page) and page.name not in ("mpi.md", "ray.md")]


@pytest.mark.parametrize("page", RUN, ids=lambda page: page.name)
@pytest.mark.parametrize("device", ["reference", pytest.param("webgpu", marks=pytest.mark.slow)])
def test_the_examples_run(page, device, engines, tmp_path):
    engines("webgpu" if page.name in ("shaders.md", "stages.md") else device)
    done = python("-c", code_of(page), cwd=tmp_path, env={"POLYTAPE_DEVICE": device})
    assert done.returncode == 0 and not done.stderr, done.stderr


def test_links_lead_somewhere():
    for page in (*PAGES, *ROOT.glob("plugins/examples/*/README.md")):
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_each_public_function_and_class_is_in_the_docs():
    text = " ".join(page.read_text() for page in PAGES)
    for module in MODULES:
        names = [name for name in module.__all__ if callable(getattr(module, name))]
        assert not [name for name in names if not re.search(rf"\b{name}\b", text)]

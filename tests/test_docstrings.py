import pytest

from tests.support import ROOT, python
from tools.reference import MODULES


@pytest.mark.parametrize("module", MODULES)
def test_the_examples_print_what_they_show(module):
    # In another process, because examples register ops and importing `mpi` joins a job.
    done = python("-m", "tests.api.doctests", module, cwd=ROOT)
    if done.returncode:
        pytest.fail(done.stdout + done.stderr, pytrace=False)

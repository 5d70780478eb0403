"""Stands in for a browser: kernels are planned for its limits, printed in its WGSL, and kept.

They run through wgpu. `tint.validate` checks the kept ones as Chromium would.
"""

import dataclasses
import os
from pathlib import Path

from polytape_webgpu._dialect import BrowserDialect
from tests.support import saved_spec

FOLDER = "POLYTAPE_TEST_KERNELS"  # The variable that names the folder for the kernels.


class Device:
    """A WebGPU device with the limits that every browser has, and subgroups of the least size."""

    dialect = BrowserDialect

    def __init__(self, device):
        self._device, real, browser = device, device.spec, saved_spec("webgpu-default")
        self.spec = dataclasses.replace(
            browser, subgroup=min(real.subgroup, 4), iterations=real.iterations, cores=4
        )

    def __getattr__(self, name):
        return getattr(self._device, name)

    def compile(self, sources, cache):
        if FOLDER in os.environ:
            for source in sources:
                Path(os.environ[FOLDER], f"{source.name}.wgsl").write_text(source.text)
        plain = [
            dataclasses.replace(x, text=x.text.removeprefix(BrowserDialect.SUBGROUP_DIRECTIVES))
            for x in sources
        ]
        return self._device.compile(plain, cache)

"""Validates WGSL by Tint, Chromium's compiler. `npm install` in this folder provides it."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from polytape_webgpu._dialect import BrowserDialect

HERE = Path(__file__).parent
MISSING = "Tint is not installed: run `npm install` in tests/stand_ins/tint"
_WGPU_ONLY = re.compile(r"\b[iuf]64\b|@coherent")


def is_installed():
    return bool(shutil.which("node")) and (HERE / "node_modules/webgpu").is_dir()


def refused(folder, *, default_limits=True):
    """Return the message for each kernel in the folder that a browser would refuse."""
    command = ["node", HERE / "validate.js", folder, *([] if default_limits else ["--any-limits"])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def standard(wgsl):
    """Return a kernel in standard WGSL, or None if it needs one of wgpu's own extensions."""
    if _WGPU_ONLY.search(wgsl):
        return None
    if "subgroupShuffleXor(" in wgsl and not wgsl.startswith(BrowserDialect.SUBGROUP_DIRECTIVES):
        return BrowserDialect.SUBGROUP_DIRECTIVES + wgsl
    return wgsl

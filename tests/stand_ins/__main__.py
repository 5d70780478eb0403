"""Runs the `polytape` command with the stand-ins installed."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import ROOT, install_stand_ins

with tempfile.TemporaryDirectory() as folder:
    install_stand_ins(Path(folder))
    path = os.pathsep.join(filter(None, [folder, str(ROOT), os.getenv("PYTHONPATH")]))
    command = [sys.executable, "-m", "polytape", *sys.argv[1:]]
    sys.exit(subprocess.call(command, env={**os.environ, "PYTHONPATH": path}))

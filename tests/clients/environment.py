"""The environment that `make test-clients` builds: numtorch and its clients, with no PyTorch."""

import os
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2] / "build" / "clients"
PYTHON = ROOT / "bin" / "python"
PACKAGES = sysconfig.get_path("purelib", vars={"base": str(ROOT)})

# How to start a script on each library. PyTorch comes from this interpreter, and the very same clients from there.
COMMANDS = {
    "numtorch": ([PYTHON, "-m", "numtorch", "run"], dict(os.environ)),
    "torch": ([sys.executable], os.environ | {"PYTHONPATH": PACKAGES}),
}

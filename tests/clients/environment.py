"""The environment that `make test-clients` builds: numtorch and its clients, with no PyTorch."""

import os
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2] / "build" / "clients"
PYTHON = ROOT / "bin" / "python"
PACKAGES = sysconfig.get_path("purelib", vars={"base": str(ROOT)})

REFERENCE = ROOT.parent / "reference"
os.environ["MPI4PY_LIBMPI"] = str(ROOT / "lib" / "libmpi.so.12")  # Lightning imports mpi4py, on PyTorch too
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", YOLO_OFFLINE="true")

# How to start a script on each library. PyTorch and its torchvision come from the reference, and all else from here.
COMMANDS = {
    "numtorch": ([PYTHON, "-m", "numtorch", "run"], dict(os.environ)),
    "torch": ([REFERENCE / "bin" / "python"], os.environ | {"PYTHONPATH": f"{REFERENCE / 'vision'}:{PACKAGES}"}),
}

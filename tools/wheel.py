"""Build a wheel that holds the common kernels. The default processors need an x86-64 machine, with any features."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from wheel_programs import PROGRAMS

from numtorch import get_num_threads
from numtorch.kernels.jit import shipped, target

ROOT = Path(__file__).parents[1]
# The last is x86-64-v4 with the dot product of bfloat16s, for which kernels are planned differently.
PROCESSORS = ["x86-64-v3", "x86-64-v4", "cooperlake"]


def warm(folder: Path, cpu: str, program: str) -> None:
    script = Path(__file__).with_name("wheel_programs.py")
    command = [sys.executable, "-m", "numtorch", "warmup", "--cpu", cpu, "--script", str(script), program]
    subprocess.run(command, env=os.environ | {"NUMTORCH_CACHE_DIR": str(folder), "OMP_NUM_THREADS": "1"}, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processors", nargs="+", default=PROCESSORS, help="LLVM's names")
    parser.add_argument("--programs", nargs="+", default=list(PROGRAMS), choices=PROGRAMS)
    parser.add_argument("--into", type=Path, default=ROOT / "dist")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as workspace, ThreadPoolExecutor(get_num_threads()) as workers:
        source, kernels = Path(workspace, "source"), Path(workspace, "kernels")
        shutil.copytree(ROOT / "numtorch", source / "numtorch", ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, source)
        jobs = [workers.submit(warm, kernels, cpu, name) for name in options.programs for cpu in options.processors]
        for job in jobs:
            job.result()
        for cpu in options.processors:
            count = shipped.pack(kernels, target.named(cpu), source / shipped.FOLDER.relative_to(ROOT))
            print(f"{count} kernels for {cpu}")
        subprocess.run(
            [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", options.into, source], check=True
        )


if __name__ == "__main__":
    main()

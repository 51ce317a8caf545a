"""numtorch installs outside the checkout, and trains the GPT example there with no compiler in reach."""

import itertools
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MOST_MEGABYTES = 500  # of which SciPy, for LAPACK, is 145
# These Pythons are conda's, which lack the functions of `os` that need a recent libc.
PROCESSES = """
import torch
import torch.multiprocessing as mp
from torch.utils.data import DataLoader

def fill(rank, shared):
    shared[rank] = rank + 1

if __name__ == "__main__":
    shared = torch.zeros(2).share_memory_()
    mp.spawn(fill, (shared,), nprocs=2)
    print(shared.tolist())
    for method in ("fork", "spawn"):
        print([batch.tolist() for batch in DataLoader(range(4), 2, num_workers=2, multiprocessing_context=method)])
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def from_wheel(pip, folder):
    run("git", "clone", ROOT, folder / "source")
    # Of what `make wheel` holds, the kernels of one short program for one kind of processor.
    cpu = "generic" if platform.machine() == "aarch64" else "x86-64-v3"
    options = "--processors", cpu, "--programs", "loops", "--into", folder
    run(
        sys.executable,
        folder / "source" / "tools" / "wheel.py",
        *options,
        env=os.environ | {"PYTHONPATH": str(folder / "source")},
    )
    shutil.rmtree(folder / "source")
    (wheel,) = folder.glob("numtorch-*-py3-none-any.whl")
    return wheel


def from_git(pip, folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize(("version", "source"), list(itertools.product(["3.11", "3.13"], [from_wheel, from_git])))
def test_installs_and_trains(version, source, tmp_path):
    programs = tmp_path / "environment" / "bin"
    run(ROOT / "build" / f"python{version}" / "bin" / "python", "-m", "venv", programs.parent)
    run(programs / "pip", "install", source(programs / "pip", tmp_path), cwd=tmp_path)

    # Only the environment's own programs are on the path, and its kernel cache is empty.
    bare = {"env": {"PATH": os.fspath(programs), "HOME": os.fspath(tmp_path)}, "cwd": tmp_path}
    assert not any(shutil.which(name, path=programs) for name in ("cc", "gcc", "clang", "ld", "as"))
    probe = (
        "import importlib.util, numtorch, sys; print(numtorch.__file__, importlib.util.find_spec('torch'), sys.version)"
    )
    location, pytorch, python = run("python", "-c", probe, **bare).split()[:3]
    assert Path(location).is_relative_to(programs.parent) and pytorch == "None" and python.startswith(f"{version}.")
    assert Path(location).with_name("py.typed").exists() and Path(location).with_suffix(".pyi").exists()

    if source is from_wheel and platform.machine() == "x86_64":
        first = "import numtorch, sys; print((numtorch.ones(3) * 2).tolist(), 'numba' in sys.modules)"
        named = bare["env"] | {"NUMTORCH_CPU": "x86-64-v3"}
        assert run("python", "-c", first, env=named, cwd=tmp_path) == "[2.0, 2.0, 2.0] False\n"

    script = shutil.copy(ROOT / "examples" / "train_gpt.py", tmp_path)
    output = run("numtorch", "run", script, "--steps", "40", "--log-every", "10", **bare)
    losses = [float(loss) for loss in re.findall(r" loss +([\d.]+)", output)]
    assert losses[-1] < losses[0] - 1

    (tmp_path / "processes.py").write_text(PROCESSES)
    assert run("numtorch", "run", "processes.py", **bare).splitlines() == ["[1.0, 2.0]", *["[[0, 1], [2, 3]]"] * 2]

    megabytes = int(run("du", "-s", "--block-size=1MB", programs.parent).split()[0])
    print(f"Python {version}, {source.__name__}: {megabytes} MB")
    assert megabytes < MOST_MEGABYTES

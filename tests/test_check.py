"""`numtorch check` reads code, and says which names of PyTorch in it numtorch lacks."""

import json
import subprocess
import sys
import textwrap

import pytest

SOURCE = """
import contextlib, sys
import torch
import torch.nn as nn
import torch.nothing.below  # stops
from torch.nn import Linear, NoLayer as Layer  # stops
from typing import TYPE_CHECKING
aten = torch.ops.aten
Layer.anything, aten.add.Tensor, torch.ops.mine.op, torch.float32.itemsize
aten.no_op  # stops
raise SystemExit("it must not run")

@torch.no_decorator  # stops
def run(x: nn.NoType, nn=None):  # stops
    nn.shadowed
    return torch.Tensor.no_method(x)  # fails

class Model(nn.NoBase):  # stops
    torch = None
    def forward(self):
        return torch.no_function(late.relu)  # fails

def later():
    return late.no_loss, torch.jit.script  # fails

import torch.nn.functional as late

try:
    from torch.nothing import newer  # is guarded
except ImportError:
    from torch.nothing import older  # stops
try:
    from torch import tanh
except ImportError:
    from torch.nothing import tanh
try:
    torch.wrong_class  # stops
except ImportError:
    pass
try:
    import torch.required  # stops
except ImportError:
    raise RuntimeError
with contextlib.suppress(AttributeError):
    torch.suppressed  # is guarded
if TYPE_CHECKING:
    from torch import NoAlias
HAS_IT = hasattr(torch, "optional")
HAS_IT and torch.optional
if torch.__version__ < (2, 1) or sys.version_info < (3, 9):
    torch.ancient
else:
    torch.modern  # stops
if len(sys.argv) > 1:
    torch.sometimes  # stops the import if
torch.own = 1
torch.own

def register():
    torch.registry  # stops

register()

def build():
    torch.utils.cpp_extension.load("x")  # imports, but

if __name__ == "__main__":
    torch.in_main  # fails
if "__main__" == __name__:
    torch.in_main  # fails

try:
    import numpy, torch as optional
except ImportError:
    optional = None
optional.after_fallback  # stops
try:
    import torch.needed  # stops
except ImportError:
    sys.exit("upgrade")
from torch import *
optim.NoOptimizer  # stops
import numtorch as direct
direct.alias_torch, direct.absent  # stops
typed: object = torch.nn
typed.Absent  # stops
first, second = torch.nn, torch.fft
second.absent  # stops
[nn.own for nn in sys.argv]
nn.AfterComprehension  # stops
for epoch in range(10):
    torch.in_loop  # stops
match sys.platform:
    case "win32":
        torch.in_case  # stops the import if
if torch.version.cuda >= "11.0":
    torch.on_a_gpu  # stops the import if
if getattr(torch, "optional", None):
    torch.optional
setattr(torch, "patched", 1)
torch.patched
importlib.import_module("torch.by_name")  # stops

def batches():
    yield torch.in_generator  # fails

batches()
"""


def check(target, folder):
    command = [sys.executable, "-m", "numtorch", "check", str(target)]
    return subprocess.run(command, capture_output=True, text=True, cwd=folder)


def test_each_line_gets_its_effect(tmp_path):
    (tmp_path / "script.py").write_text(SOURCE)
    done = check("script.py", tmp_path)
    found = {int(line.split(":")[1]): line.split(" ", 2)[2] for line in done.stdout.splitlines()[:-1]}
    wanted = {number: line.partition("# ")[2] for number, line in enumerate(SOURCE.split("\n"), 1) if "# " in line}
    assert found.keys() == wanted.keys() and done.returncode == 1
    for number, effect in wanted.items():
        assert found[number] == "stops the import" if effect == "stops" else found[number].startswith(effect), number
    assert "script.py:6: torch.nn.NoLayer stops the import" in done.stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
def test_names_that_fail_later_do_not_fail_the_check(encoding, tmp_path):
    source = f"""\
    # coding: {encoding.removesuffix("-sig")}
    from __future__ import annotations
    import torch
    def café(x: torch.NoType):
        return torch.later(x)
    """
    (tmp_path / "my script").write_text(textwrap.dedent(source), encoding, newline="\r\n")
    done = check("my script", tmp_path)
    assert (done.returncode, done.stdout.splitlines()[:-1]) == (
        0,
        ["my script:5: torch.later fails when this line runs"],
    )


def test_notebooks_and_their_exported_scripts(tmp_path):
    cells = [
        ("markdown", ["torch.prose"]),
        ("code", ["!pip install torch\n", "files = !ls\n", "import torch\n", "torch.add?"]),
        ("code", ["%%bash\n", "echo $HOME torch.shell"]),
        ("code", "%%time\nif files:\n    %cd ..\nx = (5\n  % torch.absent)"),
    ]
    notebook = {"cells": [{"cell_type": kind, "source": source} for kind, source in cells]}
    (tmp_path / "a.ipynb").write_text(json.dumps(notebook))
    (tmp_path / "b.py").write_text("%matplotlib inline\nimport torch.absent")
    (tmp_path / "c.ipynb").write_text('["torch"]')
    done = check(".", tmp_path)
    assert done.stdout.splitlines() == [
        "a.ipynb:cell 4:5: torch.absent stops the import",
        "b.py:2: torch.absent stops the import",
        "Files read: 2. Not read: 1. Uses of missing names: 2. Fatal on import: 2.",
    ]
    assert "c.ipynb: cannot be read" in done.stderr


@pytest.mark.parametrize(("start", "verdict"), [("from .inner import deep", "fails"), ("", "itself is not stopped")])
def test_a_package_is_found_and_not_imported(start, verdict, tmp_path, monkeypatch):
    files = {
        "site/pack/__init__.py": f"{start}\nraise SystemExit(7)",
        "site/pack/inner/__init__.py": "",
        "site/pack/inner/deep.py": "from torch import absent",
        "site/pack/old.py": "print 'torch'",
        "site/pack/env/pyvenv.cfg": "",
        "site/pack/env/other.py": "import torch.not_mine",
        "site/my_pack-1.dist-info/METADATA": "Name: My-Pack\nVersion: 1",
        "site/my_pack-1.dist-info/top_level.txt": "pack",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    for target in "pack", "my_pack", "site/pack":
        done = check(target, tmp_path)
        assert done.returncode == 1 and "deep.py:1: torch.absent stops" in done.stdout, done.stderr
        assert f"`import pack` {verdict}" in done.stdout and "not_mine" not in done.stdout
        assert "old.py: cannot be read" in done.stderr
    assert check("pack.inner.deep", tmp_path).returncode == 1


@pytest.mark.parametrize(
    ("target", "message"),
    [("nowhere", "no installed package"), (".", "no Python source"), ("data.bin", "cannot be read")],
)
def test_bad_targets(target, message, tmp_path):
    (tmp_path / "data.bin").write_bytes(bytes(range(256)))
    done = check(target, tmp_path)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr

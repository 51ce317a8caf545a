"""What editors, type checkers and `help()` see."""

import inspect
import os
import pickle
import pydoc
import re
import subprocess
import sys
from pathlib import Path
from types import FunctionType

import pytest

import numtorch
import numtorch.nn.functional as F
from numtorch import Tensor

ROOT = Path(__file__).parents[1]
INTERNAL = re.compile(r"\b(Scalar|Coefficient|Mask|Spec|Sizes|Dims|Shape|Number|DType|Device\w*|Layout|MemoryFormat)\b")
# Errors count in the program and in the stubs. What is skipped is slow to read, and shapes no public type.
MYPY_INI = """
[mypy]
cache_dir = /dev/null
no_silence_site_packages = true
implicit_reexport = false
ignore_errors = true
[mypy-program,{stubs}]
ignore_errors = false
[mypy-numpy.*,mpi4py.*,numtorch.kernels.*,numtorch.aten.*,numtorch.compiler.*]
follow_imports = skip
follow_imports_for_stubs = true
"""
PROGRAM = """
from typing import assert_type

import numtorch as torch
import numtorch.nn.functional as F
from numtorch import Tensor, nn

x = torch.randn(2, 3, dtype=torch.float32, device="cpu", requires_grad=True)
assert_type(torch.zeros((2, 3)) + torch.ones(size=[3]), Tensor)
assert_type(1 - x.sum(0) * 2.5 @ x.T, Tensor)
assert_type((x == 1) & ~(x > 0), Tensor)
assert_type(x.view(2, 3).view((2, 3)).view(*x.shape[:1], -1).view(torch.int32), Tensor)
assert_type(x.to("cpu", torch.half).to(torch.float).to(x).float()[0, ..., None], Tensor)
assert_type(torch.add(x, 1, alpha=2, out=x), Tensor)
assert_type(torch.cat([x, x], axis=0).softmax(axis=1), Tensor)
assert_type(x.max(), Tensor)
assert_type(x.max(1).indices, Tensor)
assert_type(torch.linalg.svd(x).Vh, Tensor)
assert_type(torch.fft.rfft(torch.special.expit(x)), Tensor)
assert_type(F.max_pool2d(F.gelu(x), 2), Tensor)
assert_type(F.max_pool2d(x, (2, 2), return_indices=True), tuple[Tensor, Tensor])
assert_type(x.size(), torch.Size)
assert_type(x.size(0) + x.shape[1], int)
assert_type(x.grad, Tensor | None)
assert_type(x.device, torch.device)
assert_type(x.dtype, torch.dtype)
assert_type(torch.no_grad()(torch.tanh)(x), Tensor)
assert_type(torch.no_grad(torch.tanh)(x), Tensor)
torch.backends.cudnn.benchmark = False
assert_type(nn.Linear(2, 3).weight.mul_(2), nn.Parameter)
assert_type(torch.nn.Parameter(x), nn.Parameter)
x.requires_grad = False
torch.save(x, "x.pt")

torch.addd(x, x)  # attr-defined
x.summ()  # attr-defined
F.gelux(x)  # attr-defined
torch.nn.Linaer  # attr-defined
x.sum("rows")  # arg-type
torch.tanh(x, dim=0)  # call-arg
torch.zeros(2, dtype="float32")  # call-overload
x + "1"  # operator
x.shape = x.shape  # misc
"""


def public_functions():
    for owner in (numtorch, Tensor, F, numtorch.linalg, numtorch.fft, numtorch.special):
        for name, member in vars(owner).items():
            if type(member) is FunctionType and not name.startswith("_"):
                yield name, member


def test_the_stubs_are_current():
    subprocess.run([sys.executable, ROOT / "tools" / "stubs.py", "--check"], check=True)


def test_mypy_knows_a_users_program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    stubs = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in ROOT.glob("numtorch/**/*.pyi")]
    (tmp_path / "mypy.ini").write_text(MYPY_INI.format(stubs=",".join(stubs).replace(".__init__", "")))
    command = [sys.executable, "-m", "mypy", "program.py"]
    report = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    errors = re.findall(r"^(\S+):(\d+): error: .*\[(.+)\]$", report.stdout.decode(), re.M)
    lines = enumerate(PROGRAM.split("\n"), 1)
    assert errors == [("program.py", str(number), line.split("# ")[1]) for number, line in lines if "#" in line]


def test_no_stub_has_internal_names():
    declarations = [line for path in ROOT.glob("numtorch/**/*.pyi") for line in path.read_text().splitlines()]
    assert [line for line in declarations if line.lstrip().startswith("def ") and INTERNAL.search(line)] == []


def test_ops_show_what_their_entry_points_take():
    for name, op in public_functions():
        if not hasattr(op, "_op"):
            continue
        shown = inspect.signature(op).parameters
        op.__globals__["_become"]()  # as its first call does
        real = inspect.getfullargspec(FunctionType(op.__code__, {}))
        by_kind = {kind: [n for n in shown if shown[n].kind is kind] for kind in type(inspect.Parameter.KEYWORD_ONLY)}
        assert by_kind[inspect.Parameter.POSITIONAL_OR_KEYWORD] == real.args, name
        assert bool(by_kind[inspect.Parameter.VAR_POSITIONAL]) == (real.varargs == "spread"), name
        with pytest.raises(TypeError, match="unexpected keyword argument 'unknown'"):  # so it knows those before
            op(**dict.fromkeys(shown), unknown=None)
        assert inspect.signature(op).parameters == shown, name


def test_ops_and_methods_have_docstrings_and_public_types():
    for name, function in public_functions():
        assert function.__doc__ or not function.__module__.startswith(("numtorch.aten", "numtorch.nn")), name
        assert not INTERNAL.search(str(inspect.signature(function))), name


@pytest.mark.parametrize(
    ("function", "line"),
    [
        (numtorch.tanh, "tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor"),
        (Tensor.tanh_, "tanh_(input: Tensor) -> Tensor"),
        (Tensor.expand, "expand(input: Tensor, *size: int | Sequence[int], implicit: bool = False) -> Tensor"),
        (Tensor.view, "view(self: Tensor, *shape: int | Sequence[int] | dtype, "),
        (Tensor.__rsub__, "__rsub__(self: Tensor, other: Tensor | float | complex, /) -> Tensor"),
        (numtorch.empty(0, device="meta").permute, "permute(*dims: int | Sequence[int]) -> Tensor"),
    ],
)
def test_help(function, line):
    page = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert "".join(line.split()) in "".join(page.split())  # newer Pythons break long signatures
    assert function.__doc__ in page


def test_a_signature_binds_and_pickles():
    signature = inspect.signature(numtorch.zeros)
    assert signature.bind(2, 3, out=None).arguments == {"size": (2, 3), "out": None}
    assert pickle.loads(pickle.dumps(signature)) == signature


def test_dir_lists_lazy_names_without_importing_them():
    code = "import sys, numtorch; print({'nn', 'save', 'add'} <= {*dir(numtorch)}, 'numtorch.nn' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "False"]

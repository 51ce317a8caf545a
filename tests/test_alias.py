"""Under `numtorch run`, `torch` is numtorch, even where PyTorch is installed."""

import operator
import pickle
import pkgutil
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from processes import run_python

import numtorch
from numtorch.aten.tensor.missing import MISSING
from numtorch.compat import placeholders

ENTRIES = [entry for modules in placeholders.PLACEHOLDERS.values() for entry in modules.items()]


@pytest.fixture
def run(tmp_path):
    def run(source):
        (tmp_path / "script.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "-W", "error", "-m", "numtorch", "run", "script.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


def test_every_way_to_import_gives_the_same_modules(run):
    assert run("""
        import importlib, pkgutil, sys
        import torch.nn.functional as F
        import torch.optim.lr_scheduler
        from torch.nn.modules.linear import Linear
        from torch.nn import init
        import numtorch
        print(torch is numtorch, torch.nn is numtorch.nn, F is numtorch.nn.functional, Linear is numtorch.nn.Linear)
        for found in pkgutil.walk_packages(torch.nn.__path__, "torch.nn."):
            module = importlib.import_module(found.name)
            assert module is sys.modules["num" + found.name] and module.__spec__.name == "num" + found.name
        print(init.__name__, torch.float32, callable(torch.manual_seed), torch.autograd is numtorch.autograd)
    """) == ["True True True True", "numtorch.nn.init torch.float32 True True"]


def test_packages_that_probe_find_pytorchs_version(run):
    assert run("""
        import importlib.metadata, importlib.util, os, sys
        print(importlib.util.find_spec("torch") is not None, importlib.metadata.version("torch"))
        print("torch" in sys.modules)
        import torch
        print(torch.__version__, torch.__version__ >= "2.8", importlib.util.find_spec("torch") is not None)
        print(importlib.util.find_spec("torch.optim").name, importlib.util.find_spec("torch.absent"))
        print(os.environ["USE_HUB_KERNELS"])
    """) == ["True 2.13.0", "False", "2.13.0 True True", "torch.optim None", "0"]


def test_missing_names_raise(run):
    statements = [
        "import torch.absent",
        "import torch._absent",
        "import torch.nn.absent.x",
        "from torch.nn import Absent",
        "from torch import lobpcg",
        "from torch.linalg import absent",
    ]
    statements += ["torch.absent", "torch.nn.functional.absent", "torch.optim.Absent", "torch._C.Node"]
    statements += ["torch._utils.absent", "torch.fx._symbolic_trace.absent", "torch._dynamo.utils.absent"]
    lines = run(f"""
        import torch
        for statement in {statements}:
            try:
                exec(statement)
            except Exception as error:
                print(type(error).__name__, error)
    """)
    kinds = [line.split()[0] for line in lines]
    assert kinds == ["ModuleNotFoundError"] * 3 + ["ImportError"] * 3 + ["AttributeError"] * 7
    assert "No module named 'torch.absent': numtorch lacks this part of PyTorch" in lines[0]
    assert all("numtorch lacks" in line and "docs/compatibility.md" in line for line in lines)


@pytest.mark.parametrize(
    "name",
    [
        "lobpcg",
        "optim.Absent",
        "func.absent",
        "jit.enable_onednn_fusion",
        "autograd.profiler.load_nvprof",
        "distributed.distributed_c10d._coalescing_manager",
    ],
)
def test_missing_names_say_so_without_the_alias_too(name):
    with pytest.raises(AttributeError, match=r"numtorch lacks it.*docs/compatibility\.md"):
        operator.attrgetter(name)(numtorch)


def test_placeholders_import_and_raise_when_used(run):
    marked = [f"torch.{module}".rstrip(".") + f" {name}" for module, names in ENTRIES for name in names.split()]
    lines = run(f"""
        import importlib, torch
        for module, name in map(str.split, {marked}):
            value = getattr(importlib.import_module(module), name.rstrip({placeholders.MARKS!r}))
            try:
                if name[-1] == "@":
                    print(value("v")(len) is len)
                elif name[-1] in "$%":
                    print(torch.ones(1, **{{"dtype" if name[-1] == "$" else "layout": value}}))
                else:
                    print(not (value.member if name[-1] == "*" else value)())
            except NotImplementedError as error:
                print(error)
    """)
    for entry, line in zip(marked, lines, strict=True):
        name = entry.replace(" ", ".")
        assert line == "True" if name[-1] in "!?@" else name.rstrip(placeholders.MARKS) in line, name
        assert name[-1] in "!?@" or re.search("numtorch lacks .*docs/compat", line), name


def test_placeholders_are_pytorchs_names_and_are_documented():
    page = (Path(__file__).parents[1] / "docs" / "ecosystem.md").read_text()
    assert [feature for feature in placeholders.PLACEHOLDERS if feature not in page] == []
    for module, names in ENTRIES:
        real = pkgutil.resolve_name(f"torch.{module}".rstrip("."))
        for name in re.findall(r"\w+", names):
            assert hasattr(real, name), name


def test_each_op_of_pytorch_can_be_a_key(run):
    assert run("""
        import torch
        aten = torch.ops.aten
        table = {aten._sparse_addmm.default: 1, aten.coalesce: 2, aten.add.Scalar_out: 3, torch.ops.prim.layout: 4}
        print(table[aten._sparse_addmm.default], table[aten.coalesce], table[aten.add.Scalar_out])
        print(hasattr(aten, "absent"), hasattr(aten.add, "absent"), hasattr(aten.coalesce, "absent"))
        try:
            aten._sparse_addmm.default(torch.ones(1))
        except NotImplementedError as error:
            print(str(error).partition(". ")[0])
    """) == ["1 2 3", "False False False", "numtorch lacks the op aten::_sparse_addmm.default"]


def test_code_on_the_command_line(tmp_path):
    (tmp_path / "here.py").write_text("value = 3")
    code = "import sys, here, torch; print(torch.ones(here.value).sum().item(), sys.argv); 1 / 0"
    command = [sys.executable, "-m", "numtorch", "run", "-c", code, "-m", "word"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "3.0 ['-c', '-m', 'word']\n")
    assert done.stderr.count("File ") == 1 and '"<string>", line 1' in done.stderr


def test_each_missing_member_of_tensor_says_so():
    tensor = numtorch.ones(1)
    missing = {name for name in dir(torch.Tensor) if name[0] != "_" and not hasattr(numtorch.Tensor, name)}
    assert missing == {name for names in MISSING.values() for name in names.split() if name[0] != "_"}
    for name in missing:
        with pytest.raises(AttributeError, match=f"{name}.*numtorch lacks.*docs/compatibility.md"):
            getattr(tensor, name)
    tensor.name = "own"
    probe = numtorch.compile(lambda x: (hasattr(x, "qscheme"), x.name), fullgraph=True)
    assert probe(tensor) == (False, "own")


def test_an_extension_that_links_pytorch_is_refused(run, tmp_path):
    shutil.copy(torch._C.__file__, tmp_path)
    refusal, library, other = run("""
        import torch
        for attempt in (lambda: __import__("_C"), lambda: torch.ops.load_library("ops.so")):
            try:
                attempt()
            except (ImportError, OSError) as error:
                print(type(error).__name__, error)
        torch.library.register_fake("refused::op")(lambda x: x)
        import _decimal
        print(_decimal.Decimal("1.5"))
    """)
    assert refusal.startswith("ImportError _C is an extension built against PyTorch's C++ library (libtorch")
    assert library.startswith("OSError numtorch cannot load ops.so") and other == "1.5"


@pytest.mark.parametrize(("failure", "is_noted"), [("package.use()", True), ("raise RuntimeError('own')", False)])
def test_a_refusal_that_a_package_swallows_is_named_with_its_later_error(tmp_path, failure, is_noted):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text(
        textwrap.dedent("""
            import contextlib, pathlib, torch
            with contextlib.suppress(OSError):
                torch.ops.load_library(pathlib.Path(__file__).with_name("ops.so"))
            def use():
                raise RuntimeError("reinstall me")
        """)
    )
    (tmp_path / "script.py").write_text(f"import package\n{failure}")
    command = [sys.executable, "-m", "numtorch", "run", tmp_path / "script.py"]
    errors = subprocess.run(command, capture_output=True, text=True, timeout=300).stderr
    assert "RuntimeError" in errors and ("numtorch did not load this package's ops.so" in errors) == is_noted


def test_one_call_gives_the_alias_in_a_notebook():
    source = """
        import importlib.metadata, subprocess, sys
        import numtorch.nn
        numtorch.alias_torch()
        numtorch.alias_torch()
        import torch.nn.functional
        print(torch is numtorch, torch.nn is numtorch.nn, importlib.metadata.version("torch"), flush=True)
        subprocess.run([sys.executable, "-c", "import torch; print(torch.__spec__.name)"], check=True)
    """
    assert run_python(source).split() == ["True", "True", "2.13.0", "numtorch"]
    with pytest.raises(RuntimeError, match="PyTorch is already imported"):
        numtorch.alias_torch()


def test_torchscripts_decorators_leave_code_as_python():
    layer = numtorch.nn.ReLU()
    assert numtorch.jit.script(abs) is abs and numtorch.jit.trace(abs, numtorch.ones(1)) is abs
    assert numtorch.jit.ignore(len) is len and numtorch.jit.ignore(drop=True)(len) is len
    with pytest.raises(NotImplementedError, match="numtorch lacks TorchScript"):
        numtorch.jit.save(layer, "layer.pt")


@pytest.mark.parametrize("name", ["save", "graph", "code"])
def test_a_scripted_module_says_that_torchscript_is_missing(name):
    layer = numtorch.jit.script(numtorch.nn.ReLU())
    with pytest.raises(AttributeError, match=rf"{name}.*numtorch lacks TorchScript.*docs/compatibility\.md"):
        getattr(layer, name)
    with pytest.raises(AttributeError, match=r"^'ReLU' object has no attribute 'other'$"):
        _ = layer.other
    assert numtorch.compile(lambda x: hasattr(layer, name), fullgraph=True)(numtorch.ones(1)) is False


def test_child_processes_have_the_alias(run):
    assert run("""
        import multiprocessing, subprocess, sys
        import torch

        class Model(torch.nn.Module):
            pass

        def describe(model):
            return torch.__spec__.name, isinstance(model, torch.nn.Module), model

        if __name__ == "__main__":
            for method in ("spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(*pool.apply(describe, [Model()]), flush=True)
            subprocess.run([sys.executable, "-c", "import torch.nn; print(torch.nn.__name__)"], cwd="/", check=True)
    """) == ["numtorch True Model()"] * 2 + ["numtorch.nn"]


def test_importing_numtorch_leaves_pytorch_alone():
    source = "import importlib.util, numtorch.nn; print(importlib.util.find_spec('torch').origin)"
    assert run_python(source) == torch.__file__


@pytest.mark.parametrize(
    "other",
    ["2.8", "2.13", "2.13.0", "2.13.1", "10.0", "v2.9", "2.13.0rc1", "2.13.0.dev20260101", "2.13.0+cpu", "2.13.0.post1",
     "2.14.0a0+git12", (2, 8), (2, 13), (2, 13, 1), (3,), "parrots"],
)  # fmt: skip
def test_the_version_compares_as_pytorchs_does(other):
    reference = type(torch.__version__)("2.13.0")
    for compare in (operator.lt, operator.le, operator.eq, operator.ge, operator.gt):
        assert compare(numtorch.__version__, other) == compare(reference, other), compare
        assert compare(other, numtorch.__version__) == compare(other, reference), compare
    assert (numtorch.__version__ != other) != (numtorch.__version__ == other)


def test_the_version_is_a_string():
    assert numtorch.__version__.split(".") == ["2", "13", "0"]
    assert numtorch.__version__ in {"2.13.0"}
    assert pickle.loads(pickle.dumps(numtorch.__version__)) > "2.8"


def test_importing_a_submodule_keeps_the_function_of_its_name(run):
    assert run("""
        import torch
        torch.nn
        from torch.nn.utils.weight_norm import WeightNorm
        import torch.nn.utils.spectral_norm
        print(callable(torch.nn.utils.weight_norm), callable(torch.nn.utils.spectral_norm))
    """) == ["True True"]

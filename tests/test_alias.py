"""Under `numtorch run`, `torch` is numtorch, even where PyTorch is installed."""

import operator
import pickle
import subprocess
import sys
import textwrap

import pytest
import torch
from processes import run_python

import numtorch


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
    ]
    lines = run(f"""
        import torch
        for statement in {[*statements, "torch.absent", "torch.nn.functional.absent"]}:
            try:
                exec(statement)
            except Exception as error:
                print(type(error).__name__, error)
    """)
    assert [line.split()[0] for line in lines] == ["ModuleNotFoundError"] * 3 + ["ImportError"] + ["AttributeError"] * 2
    assert lines[0].endswith("No module named 'torch.absent': numtorch lacks this part of PyTorch")


def test_child_processes_have_the_alias(run):
    assert run("""
        import multiprocessing, subprocess, sys
        import torch

        class Model(torch.nn.Module):
            pass

        def describe(model):
            return torch.__name__, isinstance(model, torch.nn.Module), model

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

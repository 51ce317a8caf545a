"""Tests that use the `device` fixture run twice: on the CPU, and on a GPU or else on the stand-in for one."""

import gc
import os
import re

import pytest
import standin
from processes import has_gpu

# Workers share the cores, so PyTorch's threads must not spin. And with both libraries and Numba loaded, the
# collector's usual pace would take a tenth of the time.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
gc.set_threshold(20_000, 20, 50)

if not has_gpu():
    standin.install()

# `make gpu-check` takes the PyTorch that it finds. In these cases 2.11 differs from 2.13, or crashes.
NEED_THE_SPECIFIED_PYTORCH = r"test_layer.*LayerNorm|special\.clamp\((max=)?nan|arange\(0, 2, 0\.5, dtype=torch\.int64"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run all of PyTorch's op database, and more random shapes")
    parser.addoption("--samples", type=int, help="with --all, at most so many samples of each entry")


def pytest_collection_finish():
    """PyTorch's op database is millions of objects, which the collector would walk again and again."""
    gc.freeze()


def pytest_report_header():
    return f"CUDA tests run on {'a GPU' if has_gpu() else 'the stand-in'}"


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        cpu = [] if metafunc.definition.get_closest_marker("cuda") else ["cpu"]
        metafunc.parametrize("device", [*cpu, pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not (item.get_closest_marker("cuda") and item.get_closest_marker("cpu_only"))]


@pytest.fixture
def device(request, monkeypatch):
    """Where `oracle.carry` and numtorch's factories put tensors. PyTorch's stay on the CPU."""
    import oracle
    import torch

    import numtorch

    if torch.__version__ < "2.13" and re.search(NEED_THE_SPECIFIED_PYTORCH, request.node.name):
        pytest.skip("needs PyTorch 2.13")
    monkeypatch.setattr(oracle, "device", request.param)
    with numtorch.device(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def no_tf32(request, monkeypatch):
    """A GPU's convolutions are compared with the CPU's, and cuDNN would by default round their operands."""
    if request.node.get_closest_marker("cuda"):
        import numtorch

        monkeypatch.setattr(numtorch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def finish_gpu_work(request):
    """A kernel's fault or report then fails the test that launched it."""
    yield
    if request.node.get_closest_marker("cuda"):
        import numtorch

        for index in range(numtorch.cuda.device_count() if numtorch.cuda.is_initialized() else 0):
            numtorch.cuda.synchronize(index)


@pytest.fixture
def use_tuned_kernels():
    """A function that turns them on or off. Choices are cached with the plans, so it drops those."""
    from numtorch.core import plan_cache
    from numtorch.kernels import switches

    def switch(is_on):
        if switches.tuned != is_on:
            switches.tuned = is_on
            plan_cache.clear_all()

    yield switch
    switch(True)

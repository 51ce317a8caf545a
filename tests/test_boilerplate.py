"""The lines with which scripts choose a device and set switches."""

import runpy
import sys

import pytest
import torch
from oracle import compare, compare_errors, sample
from processes import run_python

import numtorch

PROBES = """
accelerator.is_available()  accelerator.current_accelerator()  accelerator.device_count()  cuda.default_generators[:]
backends.mps.is_available()  backends.mps.is_built()  mps.is_available()  mps.device_count()  xpu.is_available()
xpu.device_count()  xpu.manual_seed_all(1)  cpu.is_available()  cpu.device_count()  cpu.current_device()
cpu.synchronize()  cpu.Event().query()  version.hip  version.debug  onnx.is_in_onnx_export()  ones(1).is_xpu
ones(1).is_mps  backends.cudnn.enabled  backends.cudnn.benchmark  backends.cudnn.deterministic
backends.cudnn.allow_tf32  get_deterministic_debug_mode()  nn.DataParallel(lib.nn.Identity()).device_ids
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch has a GPU")
def test_with_no_gpu_the_answers_are_pytorchs():
    answers = "lib." + ", lib.".join(PROBES.split())
    got = run_python(f"import numtorch as lib; print([{answers}])", CUDA_VISIBLE_DEVICES="")
    assert got == str(list(eval(answers, {"lib": torch})))


def test_the_build_is_told_by_the_extra(monkeypatch):
    assert (numtorch.version.cuda, numtorch.backends.cuda.is_built()) == ("13.0", True)
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    assert (runpy.run_path(numtorch.version.__file__)["cuda"], numtorch.backends.cuda.is_built()) == (None, False)


@pytest.mark.cuda
def test_the_accelerator_is_cuda():
    accelerator, last = numtorch.accelerator, numtorch.cuda.device_count() - 1
    with accelerator.device_index(last):
        assert numtorch.ones(1, device=accelerator.current_accelerator()).device.index == last
    numtorch.cuda.default_generators[-1].manual_seed(7)
    first = numtorch.rand(3, device=last)
    numtorch.cuda.manual_seed_all(7)
    assert numtorch.equal(first, numtorch.rand(3, device=last))


def test_cudnn_flags_are_put_back():
    def run(lib):
        cudnn, seen = lib.backends.cudnn, []
        with pytest.raises(KeyError), cudnn.flags(benchmark=True, deterministic=True, allow_tf32=False):
            seen += cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32
            raise KeyError
        return *seen, cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32

    compare(run)


def test_cudnn_flags_can_be_assigned():
    """Not against PyTorch, whose op database forbids that once it is imported."""
    cudnn = numtorch.backends.cudnn
    with cudnn.flags():
        cudnn.benchmark, cudnn.fp32_precision = True, "ieee"
        assert (cudnn.benchmark, cudnn.allow_tf32) == (True, False)
        with pytest.raises(RuntimeError, match="must be a bool"):
            cudnn.benchmark = "False"
    assert (cudnn.benchmark, cudnn.fp32_precision) == (False, "none")


def test_the_deterministic_switches():
    def run(lib):
        seen = []
        for mode in ("warn", 2, "default"):
            lib.set_deterministic_debug_mode(mode)
            seen += lib.are_deterministic_algorithms_enabled(), lib.is_deterministic_algorithms_warn_only_enabled()
            seen += [lib.get_deterministic_debug_mode()]
        return seen

    compare(run)
    compare_errors(lambda lib: lib.set_deterministic_debug_mode(3))
    compare_errors(lambda lib: lib.set_num_interop_threads(0))
    with pytest.raises(TypeError, match="expected bools"):
        numtorch.use_deterministic_algorithms("no")
    numtorch.set_num_interop_threads(3)
    assert numtorch.get_num_interop_threads() == 3


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_older_spelling_of_autocast_on_the_cpu():
    compare(lambda lib, x: lib.cpu.amp.autocast()(lambda: x @ x)(), sample(2, 2))
    compare(lambda lib: lib.cpu.amp.GradScaler(4.0).scale(lib.ones(1)))


def test_stubs_raise():
    with pytest.raises(NotImplementedError, match=r"use export\.save"):
        numtorch.jit.save(numtorch.nn.Identity(), "model.pt")

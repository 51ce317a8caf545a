"""Under autocast, every entry of the op database must give PyTorch's dtypes.

PyTorch's CPU build shows its policies for CUDA on tensors that have a device and no memory.
"""

import contextlib
import re
import warnings

import pytest
import torch
from opinfo import ENTRIES, KNOWN, Side, number_of, samples, tensors_in
from oracle import dtype_name
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

import numtorch

# PyTorch's results take the dtypes of steps inside it. Ours are those that it gives outside autocast.
DIFFERENT = {"cpu": "linalg.pinv|lu_unpack|linear_cross_entropy.chunked"}
DIFFERENT["cuda"] = "sum_to_size|native_batch_norm|multilabel_soft|__rdiv__|trap|_lowrank|masked.(sum|norm)"
NO_HALVES = r"^(cholesky|complex|stft|lu$|triangular|polar|linalg.(det|chol|cond|eig|house|ldl|lu|solve|tensorsolve))"


def pytest_generate_tests(metafunc):
    one_in = 1 if metafunc.config.getoption("--all") else 40
    cases = [
        pytest.param(info, dtype, id=f"{name}-{dtype}")
        for name, info in ENTRIES.items()
        for dtype in ("float32", "bfloat16")
        if torch.float32 in info.supported_dtypes("cpu") and number_of(name, dtype) % one_in == 0
    ]
    metafunc.parametrize(("info", "dtype"), cases)


@contextlib.contextmanager
def region(lib, device):
    """`autocast` itself would notice that PyTorch has no GPU."""
    before = lib.get_autocast_dtype(device)
    lib.set_autocast_dtype(device, lib.bfloat16), lib.set_autocast_enabled(device, True)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        lib.set_autocast_dtype(device, before), lib.set_autocast_enabled(device, False)


def dtypes_given(side, info, arguments, device):
    with region(side.lib, device):
        return [dtype_name(each) for each in tensors_in(side.function(info)(*arguments[0], **arguments[1]))]


def narrowed(sample, dtype):
    return sample.transform(lambda x: x.to(getattr(torch, dtype)) if getattr(x, "dtype", 0) is torch.float32 else x)


def test_result_dtypes(info, dtype, device, monkeypatch):
    if re.search(DIFFERENT[device], info.full_name):
        pytest.skip("a known difference")
    if device == "cuda" and re.search(NO_HALVES, info.name) and dtype != "float32":
        pytest.skip("these take no halves, which tensors with no memory do not show")
    if "single precision" in KNOWN.get(info.full_name, ()):
        monkeypatch.setattr("standin.kernels.stray_float64", lambda *_: ())
    for sample in (
        narrowed(each, dtype) for each in samples(info, "float32", 3) if all(x.numel() for x in tensors_in(each.input))
    ):
        try:
            with torch.device("cpu"):
                arguments = Side(torch).arguments(sample)
            with FakeTensorMode() if device == "cuda" else contextlib.nullcontext():
                if device == "cuda":
                    arguments = tree_map_only(
                        torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="cuda"), arguments
                    )
                want = dtypes_given(Side(torch), info, arguments, device)
        except Exception:
            continue
        side = Side(numtorch, device)
        with contextlib.suppress(NotImplementedError):  # the other checks of the database list these
            assert dtypes_given(side, info, side.arguments(sample), device) == want, sample.summary()

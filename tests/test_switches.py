"""What scripts set and ask before they know their device. Each line runs on both libraries."""

import contextlib
import warnings

import pytest
import torch

import numtorch
from numtorch.backends import _precision
from numtorch.kernels import switches

LEVELS = [
    f"lib.backends{path}.fp32_precision"
    for path in ("", ".cudnn", ".cuda.matmul", ".cudnn.conv", ".cudnn.rnn", ".mkldnn", ".mkldnn.matmul")
]


def outcome(line, lib):
    with warnings.catch_warnings(action="ignore"):
        try:
            return repr(eval(line, {"lib": lib}))
        except Exception as error:
            return type(error)


@pytest.mark.parametrize(
    "line",
    """
    Stream("cpu"); Stream("cpu").query(); Stream("cpu") == lib.Stream("cpu"); Stream("cpu").record_event()
    Event("cpu"); Event("cpu").query(); Event("cpu").record(); Event("cpu").device
    sym_max(3, 2.0); sym_min(1, 2); sym_int(-2.5); sym_float(2); sym_not(0); sym_ite(True, 1, 2); sym_ite(True, 1, 2.0)
    sym_sum([1, 2]); sym_sqrt(4); sym_constrain_range(3, min=4); _shape_as_tensor(lib.ones(2, 3)); has_lapack
    serialization.DEFAULT_PROTOCOL; set_default_tensor_type(lib.LongTensor); set_warn_always(1); set_flush_denormal(1)
    xpu.device_count(); xpu.memory_allocated(); xpu.get_arch_list(); xpu.synchronize(); xpu.Event(); xpu.manual_seed(0)
    xpu.is_bf16_supported(); mps.synchronize(); mps.get_rng_state(); backends.mps.is_macos_or_newer(13, 0)
    backends.opt_einsum.enabled; backends.opt_einsum.strategy; backends.opt_einsum.set_flags(None, "best")
    backends.cuda.preferred_blas_library(); backends.cuda.preferred_linalg_library("default")
    backends.cuda.preferred_linalg_library("other"); backends.cuda.matmul.allow_bf16_reduced_precision_reduction
    backends.cuda.matmul.allow_fp16_accumulation; backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    cuda.memory_cached() == lib.cuda.memory_reserved(); amp.grad_scaler.OptState.UNSCALED
    ones(1).new(size=(2, 3)).shape
    """.replace(";", "\n").strip().split("\n"),
)  # fmt: skip
def test_answers(line):
    assert outcome(f"lib.{line.strip()}", numtorch) == outcome(f"lib.{line.strip()}", torch)


@pytest.fixture
def fresh_levels():
    levels = {each: each.saved() for each in vars(_precision).values() if isinstance(each, _precision.Level)}
    yield
    for level, saved in levels.items():
        level.restore(saved)


@pytest.mark.parametrize(
    "step",
    [f"{LEVELS[0]} = 'ieee'", f"{LEVELS[0]} = 'bf16'", f"{LEVELS[1]} = 'tf32'", f"{LEVELS[2]} = 'tf32'"],
)
def test_precision_is_inherited(step, fresh_levels):
    def levels(lib):
        for leaf in LEVELS[2:5] + LEVELS[6:]:
            exec(f"{leaf} = 'none'")
        exec(step)
        found = [outcome(line, lib) for line in LEVELS]
        exec(step.partition("=")[0] + "= 'none'")
        lib.backends.cudnn.allow_tf32 = True
        return found

    with getattr(torch.backends, "__allow_nonbracketed_mutation")():  # importing its op database forbids that
        assert levels(numtorch) == levels(torch)


def test_precision_reaches_the_kernels(fresh_levels):
    backends = numtorch.backends
    backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision = "tf32", "ieee"
    assert (numtorch.get_float32_matmul_precision(), switches.cudnn.allow_tf32) == ("high", False)
    with backends.cudnn.flags(allow_tf32=True):
        assert (backends.cudnn.conv.fp32_precision, switches.cudnn.allow_tf32) == ("tf32", True)
    numtorch.set_float32_matmul_precision("highest")
    assert (backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision) == ("ieee", "ieee")
    with pytest.raises(RuntimeError, match="bf16"):
        backends.cuda.matmul.fp32_precision = "bf16"


def on_both(function):
    with warnings.catch_warnings(action="ignore"):
        assert repr(function(numtorch)) == repr(function(torch))


def test_sdp_kernel():
    def enabled(lib):
        with lib.backends.cuda.sdp_kernel(enable_flash=False), getattr(lib.backends, "__allow_nonbracketed_mutation")():
            inside = lib.backends.cuda.flash_sdp_enabled(), lib.backends.cuda.math_sdp_enabled()
        return inside, lib.backends.cuda.flash_sdp_enabled()

    on_both(enabled)


def test_default_tensor_type():
    def made(lib):
        with contextlib.ExitStack() as stack:
            stack.callback(lib.set_default_tensor_type, lib.FloatTensor)
            lib.set_default_tensor_type("torch.DoubleTensor")
            return lib.ones(1).dtype, lib.Tensor(1).dtype

    on_both(made)


def test_older_autocast_setters():
    def product(lib):
        with lib.autocast("cpu", enabled=False):  # which puts all back
            (
                lib.set_autocast_cpu_enabled(True),
                lib.set_autocast_cpu_dtype(lib.half),
                lib.set_autocast_cache_enabled(False),
            )
            depths = lib.autocast_increment_nesting(), lib.autocast_decrement_nesting()
            return (lib.ones(1, 1) @ lib.ones(1, 1)).dtype, lib.is_autocast_cache_enabled(), depths

    on_both(product)


def test_flushing_subnormals():
    def scaled(lib):
        tiny = lib.tensor([1e-42])
        try:
            flushed = lib.set_flush_denormal(True), (tiny * 2).view(lib.int32).item()
        finally:
            lib.set_flush_denormal(False)
        return flushed, (tiny * 2).view(lib.int32).item()

    on_both(scaled)


def test_nvtx_ranges_nest_on_any_machine():
    nvtx = numtorch.cuda.nvtx
    with nvtx.range("step {}", 1):
        assert (nvtx.range_push("inner"), nvtx.range_pop()) == (1, 1)
    assert nvtx.range_pop() < 0


def test_the_scaler_records_each_optimizers_stage():
    def stages(lib):
        weight = lib.ones(1, requires_grad=True)
        scaler, optimizer, found = lib.amp.GradScaler("cpu"), lib.optim.SGD([weight], 0.1), []
        scaler.scale(weight.sum() * float("inf")).backward()
        for step in (scaler.unscale_, scaler.step):
            step(optimizer)
            state = scaler._per_optimizer_states[id(optimizer)]
            found.append((state["stage"], [each.item() for each in state["found_inf_per_device"].values()]))
        return found, weight

    on_both(stages)

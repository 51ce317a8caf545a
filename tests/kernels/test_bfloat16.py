"""The kernels that multiply pairs of bfloat16s or widen them in registers: beside guard pages, and against float64.

Where the processor has no such product, the pairs are multiplied by a slower stand-in, so the same code is tested.
"""

import random
import re

import pytest
import torch
from guard_pages import check, functional
from oracle import sample

import numtorch
from numtorch import dtypes
from numtorch.core import plan_cache
from numtorch.kernels.cpu import half_gemm, matmul
from numtorch.kernels.jit import compiler, target
from numtorch.kernels.jit.arguments import flatten
from numtorch.kernels.space import Product

ROUNDING = 2**-7  # of the largest result


def pytest_generate_tests(metafunc):
    if "chance" in metafunc.fixturenames:
        seeds = range(60 if metafunc.config.getoption("--all") else 5)
        metafunc.parametrize("chance", seeds, indirect=True)


@pytest.fixture
def chance(request):
    return random.Random(request.param)


@pytest.fixture
def pairs(monkeypatch):
    monkeypatch.setattr(target, "plans_pairs", lambda: True)
    plan_cache.clear_all()
    yield
    plan_cache.clear_all()


def halves(*shape, seed=0):
    return sample(*shape, seed=seed).bfloat16()


def images(chance, *shape):
    return halves(*shape).contiguous(memory_format=chance.choice([torch.contiguous_format, torch.channels_last]))


def test_convolution(chance, pairs):
    taken, made, taps, stride = (chance.choice(each) for each in ([2, 7, 64], [5, 64, 70], [1, 3], [1, 2]))
    x = images(chance, chance.choice([1, 2, 5]), taken, chance.choice([3, 14]), chance.choice([5, 33]))
    operands = x, halves(made, taken, taps, taps, seed=1), halves(made)
    check(functional("conv2d", stride, taps // 2), *operands, tolerance=ROUNDING)
    check(functional("conv_transpose2d", None, stride), x, halves(taken, made, taps, taps), tolerance=ROUNDING)


def test_attention(chance, pairs):
    queries, keys, features = (chance.choice(each) for each in ([2, 33, 130], [3, 64, 77], [8, 17, 64]))
    operands = (halves(2, 3, length, features, seed=n) for n, length in enumerate((queries, keys, keys)))
    attend = functional("scaled_dot_product_attention", is_causal=chance.random() < 0.5)
    check(attend, *operands, tolerance=2 * ROUNDING)


def test_products(chance, pairs):
    rows, depth, columns = (chance.choice([2, 7, 65, 300]) for _ in "mkn")
    check(functional("linear"), halves(rows, depth), halves(columns, depth, seed=1), tolerance=ROUNDING)


def test_norms_and_pooling(chance):
    channels = chance.choice([3, 6, 48])
    x = images(chance, 3, channels, chance.choice([2, 30]), 19)
    affine, gains = (halves(channels), halves(channels, seed=1)), halves(19)
    check(
        lambda lib, x, *affine: lib.nn.functional.batch_norm(x, None, None, *affine, True),
        x,
        *affine,
        tolerance=ROUNDING,
    )
    check(lambda lib, x, *affine: lib.nn.functional.group_norm(x, 3, *affine), x, *affine, tolerance=ROUNDING)
    for name in ("layer_norm", "rms_norm"):
        check(
            lambda lib, x, gains, name=name: getattr(lib.nn.functional, name)(x, [19], gains, eps=1e-5),
            x,
            gains,
            tolerance=ROUNDING,
        )
    check(functional("softmax", chance.choice([1, 3])), x, tolerance=2 * ROUNDING)
    check(functional("max_pool2d", 2, 1, 1), x, tolerance=ROUNDING)
    check(functional("conv2d", None, 1, 1, 1, channels), x, halves(channels, 1, 3, 3), tolerance=ROUNDING)


def test_medium_precision_rounds_only_when_asked(pairs):
    a, b = numtorch.randn(64, 64), numtorch.randn(64, 64)
    exact = a @ b
    numtorch.set_float32_matmul_precision("medium")
    try:
        rounded = a @ b
    finally:
        numtorch.set_float32_matmul_precision("highest")
    numtorch.testing.assert_close(rounded, a.bfloat16().float() @ b.bfloat16().float(), rtol=0, atol=1e-4)
    assert not rounded.allclose(exact, atol=1e-3) and numtorch.equal(a @ b, exact)


@pytest.mark.parametrize(
    ("triple", "cpu", "feature", "simd", "instruction"),
    [
        ("x86_64-unknown-linux-gnu", "sapphirerapids", "+avx512bf16", "avx512", r"vdpbf16ps.*zmm"),
        ("x86_64-unknown-linux-gnu", "znver4", "+avx512bf16", "avx512", r"vdpbf16ps.*zmm"),
        ("aarch64-unknown-linux-gnu", "neoverse-v1", "+bf16", "neon", r"bfdot\s+v\d+\.4s"),
    ],
)
def test_each_maker_gets_its_instruction(monkeypatch, triple, cpu, feature, simd, instruction):
    chosen, found = target.Target(triple, cpu, feature, target.SIMD[simd]), []

    def assemble(kernel, *tree, **_):
        found.append(compiler.compile_assembly(kernel, flatten(tree).signature, chosen))

    monkeypatch.setattr(target, "host", lambda: chosen)
    monkeypatch.setattr(half_gemm, "prepare", assemble)
    matmul.plan_matmul(dtypes.bfloat16, Product(256, 256, 256, 256, 1, 256, 1, 0, 0), (), (), ())
    assert len(re.findall(instruction, found[0])) >= 16

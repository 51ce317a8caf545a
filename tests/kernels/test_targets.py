"""One source serves AVX-512, AVX2 and NEON."""

import os
import re
import types

import pytest
from processes import run_python

from numtorch import dtypes
from numtorch.kernels import scalar
from numtorch.kernels.cpu import gemm, launch, matmul, pool
from numtorch.kernels.cpu import map as map_loop
from numtorch.kernels.cpu import reduce as reduce_loop
from numtorch.kernels.jit import compiler, target
from numtorch.kernels.jit.arguments import flatten
from numtorch.kernels.space import Fold, Operand, Product, Space

TARGETS = {
    "avx512": target.Target("x86_64-unknown-linux-gnu", "x86-64-v4", "", target.SIMD["avx512"]),
    "avx2": target.Target("x86_64-unknown-linux-gnu", "x86-64-v3", "", target.SIMD["avx2"]),
    "neon": target.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", target.SIMD["neon"]),
}
FLOAT_FMA = {"avx512": r"vfmadd\d+ps.*zmm", "avx2": r"vfmadd\d+ps.*ymm", "neon": r"fmla\s+v\d+\.4s"}
DOUBLE_ADD = {"avx512": r"vaddpd.*zmm", "avx2": r"vaddpd.*ymm", "neon": r"fadd\s+v\d+\.2d"}


@pytest.mark.parametrize("simd", [name for name in TARGETS if name != target.host().simd.name])
def test_each_build_gives_pytorchs_answers(simd):
    """Kernels in the shape of each other vector unit, run on this one. On an AVX-512 machine, "avx2" uses none."""
    program = f"""
        import sys
        sys.path.insert(0, {os.path.dirname(os.path.dirname(__file__))!r})
        import oracle, workload
        from numtorch.kernels.jit import target

        oracle.compare(workload.block, *workload.inputs(), slack=10)
        oracle.compare(workload.image_block, *workload.image_inputs(), slack=20)
        halves = oracle.sample(50, 33, dtype="bfloat16"), oracle.sample(33, 70, dtype="bfloat16")
        oracle.compare(lambda lib, a, b: (a @ b, a[0] @ b), *halves)
        print(target.host().simd.name, "+avx512f" in target.host().features)
    """
    name, has_avx512 = run_python(program, NUMTORCH_SIMD=simd).split()
    assert name == simd
    assert simd == "avx512" or has_avx512 == "False"


def test_an_unknown_vector_unit_is_refused(monkeypatch):
    monkeypatch.setenv("NUMTORCH_SIMD", "mmx")
    with pytest.raises(ValueError, match="avx512, avx2, neon, sse; got 'mmx'"):
        target.host.__wrapped__()


@pytest.fixture(params=TARGETS)
def simd(request, monkeypatch):
    """Makes the planners return assembly for a target, in the place of a launch."""
    chosen = TARGETS[request.param]
    monkeypatch.setattr(target, "host", lambda: chosen)

    class Assembly(str):
        __self__ = types.SimpleNamespace()  # where a planner notes what its launch does

    for module in (gemm, map_loop, reduce_loop):
        monkeypatch.setattr(
            module,
            "prepare",
            lambda kernel, *tree, **_: Assembly(compiler.compile_assembly(kernel, flatten(tree).signature, chosen)),
        )
    return request.param


def loops(assembly):
    """The loops that are a single block."""
    return [
        match[2] for match in re.finditer(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\t[jbc][\w.]+\t.*\1$", assembly, re.MULTILINE)
    ]


def test_the_gemm_tile_stays_in_registers(simd):
    assembly = matmul.plan_matmul(dtypes.float32, Product(256, 256, 256, 256, 1, 256, 1, 0, 0), (), (), ())
    tile = max(loops(assembly), key=lambda loop: len(re.findall(FLOAT_FMA[simd], loop)))
    assert len(re.findall(FLOAT_FMA[simd], tile)) >= 6 * TARGETS[simd].simd.registers // 8
    assert not re.search(r"%rsp|\[sp", tile)


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf", "sigmoid"])
def test_maths_is_vectorised_and_calls_nothing(simd, name):
    row = Operand(dtypes.float32, (4,))
    assembly = map_loop.plan_map(scalar.trace(getattr(scalar, name), [dtypes.float32]), Space((1000,), (row, row), 1))
    assert any(re.search(FLOAT_FMA[simd], loop) for loop in loops(assembly))
    assert not re.search(r"\t(callq?|bl)\t", assembly)


def test_a_sum_accumulates_in_vector_registers(simd):
    wide, narrow = dtypes.float64, dtypes.float32
    fold = Fold(
        scalar.trace(lambda: scalar.constant(0, wide), []),
        scalar.trace(lambda total, x: total + x.to(wide), [wide, narrow]),
        scalar.trace(lambda a, b: a + b, [wide, wide]),
        scalar.trace(lambda total: total.to(narrow), [wide]),
    )
    space = Space((1000,), (Operand(narrow, (0,)), Operand(narrow, (4,))), 1)
    found = loops(reduce_loop.plan_reduce(fold, space, frozenset([0])))
    body = max(found, key=lambda loop: len(re.findall(DOUBLE_ADD[simd], loop)))
    assert len(re.findall(DOUBLE_ADD[simd], body)) >= reduce_loop.ACCUMULATOR_REGISTERS
    assert not re.search(r"%rsp|%rbp|\[sp", body)


def test_the_runtime_compiles_for_arm():
    assert "isb" in compiler.compile_assembly(pool._worker, None, TARGETS["neon"])
    assert "PyEval_SaveThread" in compiler.compile_assembly(launch._launch, None, TARGETS["neon"])

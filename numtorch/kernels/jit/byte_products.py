"""Sums of four products of bytes in each 32-bit lane, by the best instructions that a target has. All are exact."""

from __future__ import annotations

from llvmlite import ir

from numtorch.kernels.jit.llvm_printer import I8, call
from numtorch.kernels.jit.target import Target

_I16 = ir.IntType(16)
# By a vector's bits: the feature that it needs, and the names for pairs of int16s and for pairs of bytes.
_X86 = {
    512: ("+avx512bw", "avx512.pmaddw.d.512", "avx512.pmaddubs.w.512"),
    256: ("+avx2", "avx2.pmadd.wd", "avx2.pmadd.ub.sw"),
    128: ("+ssse3", "sse2.pmadd.wd", "ssse3.pmadd.ub.sw.128"),
}


def _every(kind: ir.VectorType, value: int) -> ir.Value:
    return kind([kind.element(value)] * kind.count)


def _field(builder: ir.IRBuilder, words: ir.Value, byte: int, is_signed: bool) -> ir.Value:
    spare = words.type.element.width - 8
    highest = builder.shl(words, _every(words.type, spare - 8 * byte))
    return (builder.ashr if is_signed else builder.lshr)(highest, _every(words.type, spare))


def add(
    builder: ir.IRBuilder, target: Target, unsigned: ir.Value, signed: ir.Value, sums: ir.Value, are_nibbles: bool
) -> ir.Value:
    features, bits = target.features.split(","), 32 * sums.type.count
    as_bytes, as_pairs = ir.VectorType(I8, bits // 8), ir.VectorType(_I16, bits // 16)
    left, right = builder.bitcast(unsigned, as_bytes), builder.bitcast(signed, as_bytes)
    if target.byte_bias:
        left = left if are_nibbles else builder.xor(left, _every(as_bytes, -128))
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, [sums, left, right])
    if ("+avx512vnni" if bits == 512 else "+avxvnni") in features:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{bits}", sums.type, [sums, left, right])
    feature, by_pairs, by_bytes = _X86[bits]
    if feature not in features:
        terms = [builder.mul(_field(builder, unsigned, n, False), _field(builder, signed, n, True)) for n in range(4)]
    elif are_nibbles:  # greater bytes could saturate this instruction
        pairs = call(builder, f"llvm.x86.{by_bytes}", as_pairs, [left, right])
        terms = [call(builder, f"llvm.x86.{by_pairs}", sums.type, [pairs, _every(as_pairs, 1)])]
    else:
        left, right = builder.bitcast(left, as_pairs), builder.bitcast(right, as_pairs)
        halves = [[_field(builder, left, n, False), _field(builder, right, n, True)] for n in range(2)]
        terms = [call(builder, f"llvm.x86.{by_pairs}", sums.type, each) for each in halves]
    for term in terms:
        sums = builder.add(sums, term)
    return sums

"""Print the body of a generated loop as an LLVM function: its loads, its programs and its stores."""

from __future__ import annotations

from llvmlite import ir

from numtorch import dtypes
from numtorch.kernels.jit.body import Body, Stream
from numtorch.kernels.jit.llvm_printer import (
    I8,
    I32,
    I64,
    Parts,
    Printer,
    element_type,
    gather,
    lanes_before,
    masked_load,
    masked_store,
    repeat,
    shuffle,
)


def define_body(module: ir.Module, name: str, body: Body) -> None:
    """Define `int64 name(addresses, steps, index, stop)`, which returns its status, and `int64 name.lanes()`."""
    row = ir.ArrayType(I64, body.operand_count)
    builder = _define(module, name, [row, row, I64, I64])
    status = I64(0)
    for outputs, program, inputs, lanes, is_masked in body.statements:
        streams, printer = _Streams(builder, lanes, is_masked), Printer(builder, lanes)
        results = printer.print(program, [streams.read(stream) for stream in inputs])
        for stream, value in zip(outputs, results, strict=True):
            streams.write(stream, value)
        status = builder.or_(status, builder.zext(printer.failed, I64))
    builder.ret(status)
    _define(module, name + ".lanes", []).ret(I64(body.statements[0].lanes))


def _define(module: ir.Module, name: str, parameters: list[ir.Type]) -> ir.IRBuilder:
    function = ir.Function(module, ir.FunctionType(I64, parameters), name)
    function.attributes.add("alwaysinline")
    return ir.IRBuilder(function.append_basic_block())


def _moves_together(stream: Stream, *patterns: str) -> bool:
    """Whether the stream has one of these patterns, and any displacement is the same for all lanes."""
    return stream.pattern in patterns and (stream.displaced_by is None or stream.displaced_by.pattern == "broadcast")


class _Streams:
    def __init__(self, builder: ir.IRBuilder, lanes: int, is_masked: bool) -> None:
        self.builder, self.lanes = builder, lanes
        self.addresses, self.steps, self.index, stop = builder.function.args
        self.left = builder.sub(stop, self.index) if is_masked else None

    def _mask(self, parts: int) -> ir.Value:
        return lanes_before(self.builder, self.builder.mul(self.left, I64(parts)), self.lanes * parts)

    def read(self, stream: Stream) -> Parts:
        builder, lanes, parts = self.builder, self.lanes, 1 + stream.dtype.is_complex
        if stream.is_position:
            start = self._position(stream, self.index)
            numbers = ir.VectorType(I64, lanes)([I64(lane) for lane in range(lanes)])
            return (
                builder.add(
                    repeat(builder, start, lanes), builder.mul(repeat(builder, self._step(stream), lanes), numbers)
                ),
            )
        if _moves_together(stream, "contiguous", "fixed"):
            pointer = self._pointer(stream, self.index, lanes * parts)
            if self.left is None or stream.pattern == "fixed":
                whole = builder.load(pointer, align=1)
            else:
                whole = masked_load(builder, pointer, self._mask(parts), pointer.type.pointee(None))
            values = [shuffle(builder, whole, whole, range(part, lanes * parts, parts)) for part in range(parts)]
        elif _moves_together(stream, "broadcast"):
            one = self._load(stream, self.index, parts)
            values = [shuffle(builder, one, one, [part] * lanes) for part in range(parts)]
        else:
            each = [self._load(stream, index, parts) for index in self._lane_indices()]
            values = [
                gather(builder, [builder.extract_element(one, I32(part)) for one in each]) for part in range(parts)
            ]
        if stream.dtype is dtypes.bool:
            return (builder.icmp_unsigned("!=", values[0], values[0].type(None)),)
        return tuple(values)

    def write(self, stream: Stream, value: Parts) -> None:
        builder, lanes, parts = self.builder, self.lanes, len(value)
        if stream.dtype is dtypes.bool:
            value = (builder.zext(value[0], ir.VectorType(I8, lanes)),)
        picks = [[lane + part * lanes for part in range(parts)] for lane in range(lanes)]
        if _moves_together(stream, "contiguous", "fixed"):
            whole = shuffle(builder, value[0], value[-1], [pick for element in picks for pick in element])
            pointer = self._pointer(stream, self.index, lanes * parts)
            if self.left is None:
                builder.store(whole, pointer, align=1)
            elif stream.pattern == "fixed":  # a masked store would keep it out of the registers
                builder.store(
                    builder.select(self._mask(parts), whole, builder.load(pointer, align=1)), pointer, align=1
                )
            else:
                masked_store(builder, pointer, self._mask(parts), whole)
        else:
            for index, element in zip(self._lane_indices(), picks, strict=True):
                builder.store(
                    shuffle(builder, value[0], value[-1], element), self._pointer(stream, index, parts), align=1
                )

    def _lane_indices(self) -> list[ir.Value]:
        return [self.builder.add(self.index, I64(lane)) for lane in range(self.lanes)]

    def _step(self, stream: Stream) -> ir.Value:
        if stream.pattern == "strided":
            return self.builder.extract_value(self.steps, stream.operand)
        return I64(0 if stream.pattern != "contiguous" else 1 if stream.is_position else stream.dtype.itemsize)

    def _position(self, stream: Stream, index: ir.Value) -> ir.Value:
        first = self.builder.extract_value(self.addresses, stream.operand)
        return self.builder.add(first, self.builder.mul(index, self._step(stream)))

    def _displacement(self, by: Stream, index: ir.Value) -> ir.Value:
        if by.is_position:
            return self._position(by, index)
        return self.builder.extract_element(self._load(by, index, 1), I32(0))

    def _load(self, stream: Stream, index: ir.Value, count: int) -> ir.Value:
        value = self.builder.load(self._pointer(stream, index, count), align=1)
        if stream.pattern == "broadcast" and stream.displaced_by is None:
            # The iterator lets no output overlap a broadcast input, so LLVM may load it once, ahead of the loop.
            value.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return value

    def _pointer(self, stream: Stream, index: ir.Value, count: int) -> ir.Value:
        builder = self.builder
        offset = builder.add(builder.mul(index, self._step(stream)), I64(stream.offset * stream.dtype.itemsize))
        if stream.displaced_by is not None:
            offset = builder.add(offset, self._displacement(stream.displaced_by, index))
        start = builder.inttoptr(builder.extract_value(self.addresses, stream.operand), I8.as_pointer())
        element = I8 if stream.dtype is dtypes.bool else element_type(stream.dtype)
        return builder.bitcast(builder.gep(start, [offset]), ir.VectorType(element, count).as_pointer())

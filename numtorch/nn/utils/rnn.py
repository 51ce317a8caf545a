"""Batches of sequences of unequal lengths: padded, packed, and as lists."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Iterable, Sequence
from typing import Any, Self

from numtorch import dtypes
from numtorch.aten.factories.ranges import arange
from numtorch.aten.shape.cat import cat
from numtorch.aten.tensor.construction import as_tensor
from numtorch.core import Tensor


def invert_permutation(permutation: Tensor | None) -> Tensor | None:
    """The permutation that undoes this one."""
    return None if permutation is None else permutation.argsort()


class PackedSequence(namedtuple("PackedSequence", "data batch_sizes sorted_indices unsorted_indices")):
    """The first elements of all sequences, longest first; then the second of all that have one; and so on.

    `batch_sizes` counts them for each step, and stays on the CPU.
    """

    def __new__(
        cls, data: Any, batch_sizes: Any = None, sorted_indices: Any = None, unsorted_indices: Any = None
    ) -> Self:
        if batch_sizes is None:
            data, batch_sizes = data[:2]
        if not batch_sizes.is_cpu:
            raise ValueError(f"PackedSequence(): batch_sizes must be on the CPU, got {batch_sizes.device}")
        inverse = invert_permutation(sorted_indices) if unsorted_indices is None else unsorted_indices
        return super().__new__(cls, data, batch_sizes, sorted_indices, inverse)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """With the data converted as by `Tensor.to`, and the indices on its device."""
        data = self.data.to(*args, **kwargs)
        indices = (None if each is None else each.to(data.device) for each in self[2:])
        return self if data is self.data else type(self)(data, self.batch_sizes, *indices)

    def cuda(self, device: Any = None, non_blocking: bool = False) -> Self:
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def cpu(self) -> Self:
        return self.to("cpu")

    def pin_memory(self) -> Self:
        data, order, inverse = (None if x is None else x.pin_memory() for x in (self.data, *self[2:]))
        return type(self)(data, self.batch_sizes, order, inverse)

    def is_pinned(self) -> bool:
        return self.data.is_pinned()

    @property
    def is_cuda(self) -> bool:
        return self.data.is_cuda


for _name, _dtype in {
    "double": dtypes.float64, "float": dtypes.float32, "half": dtypes.float16, "long": dtypes.int64,
    "int": dtypes.int32, "short": dtypes.int16, "char": dtypes.int8, "byte": dtypes.uint8,
}.items():  # fmt: skip
    setattr(PackedSequence, _name, lambda self, dtype=_dtype: self.to(dtype))


def _below(limits: Tensor, count: int) -> Tensor:
    """For each limit, a row that says which of 0 to count - 1 are below it."""
    return arange(count, device="cpu") < limits[:, None]


def _places(batch_sizes: Tensor, order: Tensor | None, device: Any) -> tuple[Tensor, Tensor]:
    """The step and the sequence of each packed element."""
    steps, ranks = _below(batch_sizes, int(batch_sizes[0])).nonzero().to(device).unbind(1)
    return steps, ranks if order is None else order[ranks]


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """From [time, batch, ...]. With `enforce_sorted`, the lengths must not rise."""
    op, input = "pack_padded_sequence", input.transpose(0, 1) if batch_first else input
    if isinstance(lengths, Tensor) and not lengths.is_cpu:
        raise RuntimeError(f"{op}(): lengths must be on the CPU, got {lengths.device}")
    counts = as_tensor(lengths, dtype=dtypes.int64, device="cpu")
    if not input.numel() or counts.shape != input.shape[1:2] or not 0 < counts.min() <= counts.max() <= len(input):
        raise RuntimeError(f"{op}(): expected {input.size(1)} lengths from 1 to {len(input)}, got {counts.tolist()}")
    if enforce_sorted and (counts[1:] > counts[:-1]).any():
        raise RuntimeError(f"{op}(): the lengths are not sorted, longest first. Pass enforce_sorted=False.")
    order = None if enforce_sorted else counts.argsort(descending=True).to(input.device)
    batch_sizes = _below(counts, int(counts.max())).sum(0)
    return PackedSequence(input[_places(batch_sizes, order, input.device)], batch_sizes, order)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The inverse of `pack_padded_sequence`: the padded batch, and the lengths."""
    data, batch_sizes, order, inverse = sequence
    if total_length is not None and total_length < len(batch_sizes):
        raise ValueError(f"pad_packed_sequence(): total_length={total_length} is below the longest, {len(batch_sizes)}")
    padded = data.new_full((total_length or len(batch_sizes), int(batch_sizes[0]), *data.shape[1:]), padding_value)
    padded[_places(batch_sizes, order, data.device)] = data
    lengths = _below(batch_sizes, int(batch_sizes[0])).sum(0)
    padded = padded.transpose(0, 1) if batch_first else padded
    return (padded, lengths) if inverse is None else (padded.contiguous(), lengths[inverse.cpu()])


_FEW, _LONG = 8, 2048  # so many sequences, or those of so many elements, are padded faster one by one


def pad_sequence(
    sequences: Iterable[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Tensors of shape [length, ...] as one of [longest, batch, ...]."""
    if not isinstance(sequences, Iterable) or not (listed := list(sequences)) or padding_side not in ("left", "right"):
        raise RuntimeError("pad_sequence(): expected at least one sequence, and a padding_side of 'left' or 'right'")
    first, lengths = listed[0], [len(each) for each in listed]
    longest = max(lengths)
    sizes = (len(listed), longest) if batch_first else (longest, len(listed))
    padded = first.new_full((*sizes, *first.shape[1:]), padding_value)
    is_long = padded.numel() > _LONG * len(listed) and not any(each.requires_grad for each in listed)
    if len(listed) <= _FEW or is_long:
        for number, (each, length) in enumerate(zip(listed, lengths, strict=True)):
            start = 0 if padding_side == "right" else longest - length
            padded.select(int(not batch_first), number).narrow(0, start, length).copy_(each)
        return padded
    is_filled = _below(as_tensor(lengths, device="cpu"), longest)
    rows, steps = (is_filled if padding_side == "right" else is_filled.flip(1)).nonzero().to(first.device).unbind(1)
    padded[(rows, steps) if batch_first else (steps, rows)] = cat(listed).to(first.dtype)
    return padded


def unpad_sequence(padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False) -> list[Tensor]:
    """The inverse of `pad_sequence`."""
    rows = padded_sequences.unbind(int(not batch_first))
    return [row[: int(length)].clone() for row, length in zip(rows, lengths, strict=True)]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """`pad_sequence`, then `pack_padded_sequence`."""
    return pack_padded_sequence(pad_sequence(sequences), [len(each) for each in sequences], False, enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The inverse of `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))

"""Which blocks of a matrix of scores are hidden, partly hidden, and wholly seen."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

from numtorch import dtypes
from numtorch.aten.factories.ranges import arange
from numtorch.aten.shape.cat import cat
from numtorch.aten.shape.padding import constant_pad_nd
from numtorch.core import Device, Tensor, as_device
from numtorch.core.device import gpu_count
from numtorch.kernels.space import ceil_div
from numtorch.nn.attention._fusion import Grid

_DEFAULT_SPARSE_BLOCK_SIZE = 128
SKIPPED, PARTIAL, FULL = range(3)  # as the kernel numbers them
Mod = Callable[..., Tensor]
_AT_A_TIME = 1 << 24  # elements of a mask


def noop_mask(batch: Tensor, head: Tensor, token_q: Tensor, token_kv: Tensor) -> Tensor:
    """The `mask_mod` that hides nothing."""
    return batch.new_ones((), dtype=dtypes.bool)


def _combined(combine: Any, mask_mods: Sequence[Mod], unit: bool) -> Mod:
    if not all(map(callable, mask_mods)):
        raise RuntimeError(f"expected functions as masks, got {mask_mods}")

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        parts = [each(b, h, q_idx, kv_idx) for each in mask_mods]
        return functools.reduce(combine, parts) if parts else b.new_full((), unit, dtype=dtypes.bool)

    return mask_mod


def and_masks(*mask_mods: Mod) -> Mod:
    """The `mask_mod` that shows what all of these do."""
    return _combined(operator.and_, mask_mods, True)


def or_masks(*mask_mods: Mod) -> Mod:
    """The `mask_mod` that shows what any of these does."""
    return _combined(operator.or_, mask_mods, False)


def _sliced_mask(*_: Any) -> Tensor:
    raise RuntimeError("a slice of a BlockMask has no mask_mod, as its indices have moved. Set its mask_mod.")


def _listed(flags: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many flags are set, and the columns with those first."""
    return flags.sum(-1, dtype=dtypes.int32), flags.int().argsort(dim=-1, descending=True, stable=True).int()


def _flags(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    used = indices.long().masked_fill(arange(indices.shape[-1], device=indices.device) >= counts.unsqueeze(-1), columns)
    return used.new_zeros((*used.shape[:-1], columns + 1), dtype=dtypes.bool).scatter_(-1, used, True)[..., :columns]


class BlockMask:
    """Each row of blocks lists `kv_num_blocks` of `kv_indices` that `mask_mod` decides on, and others that are `full_`.

    The `q_` members are the same lists by columns. Make one with `create_block_mask` or `from_kv_blocks`.
    """

    def __init__(
        self, seq_lengths: tuple[int, int], kv_num_blocks: Tensor, kv_indices: Tensor, full_kv_num_blocks: Any,
        full_kv_indices: Any, q_num_blocks: Any, q_indices: Any, full_q_num_blocks: Any, full_q_indices: Any,
        BLOCK_SIZE: tuple[int, int], mask_mod: Mod,
    ) -> None:  # fmt: skip
        if kv_indices.ndim < 2 or (full_kv_num_blocks is None) != (full_kv_indices is None):
            raise RuntimeError("BlockMask(): kv_indices needs two dimensions, and full blocks both counts and indices")
        self.seq_lengths, self.BLOCK_SIZE, self.mask_mod = seq_lengths, BLOCK_SIZE, mask_mod
        self.kv_num_blocks, self.kv_indices = kv_num_blocks, kv_indices
        self.full_kv_num_blocks, self.full_kv_indices = full_kv_num_blocks, full_kv_indices
        self.q_num_blocks, self.q_indices = q_num_blocks, q_indices
        self.full_q_num_blocks, self.full_q_indices = full_q_num_blocks, full_q_indices

    @classmethod
    def from_kv_blocks(
        cls, kv_num_blocks: Tensor, kv_indices: Tensor, full_kv_num_blocks: Any = None, full_kv_indices: Any = None,
        BLOCK_SIZE: Any = _DEFAULT_SPARSE_BLOCK_SIZE, mask_mod: Mod | None = None, seq_lengths: Any = None,
        compute_q_blocks: bool = True,
    ) -> BlockMask:  # fmt: skip
        """From the lists by rows."""
        size = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else tuple(BLOCK_SIZE)
        lengths = seq_lengths or (kv_indices.shape[-2] * size[0], kv_indices.shape[-1] * size[1])
        by_columns: list[Any] = []
        for counts, indices in (kv_num_blocks, kv_indices), (full_kv_num_blocks, full_kv_indices):
            is_wanted, columns = compute_q_blocks and indices is not None, ceil_div(lengths[1], size[1])
            by_columns += (
                _listed(_flags(counts, indices, max(columns, indices.shape[-1])).mT) if is_wanted else (None, None)
            )
        lists = kv_num_blocks, kv_indices, full_kv_num_blocks, full_kv_indices, *by_columns
        return cls(lengths, *lists, size, mask_mod or noop_mask)  # type: ignore[call-arg,arg-type]

    def _lists(self) -> list[Any]:
        names = "kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"
        return [getattr(self, name.replace("kv", side)) for side in ("kv", "q") for name in names]

    def as_tuple(self, flatten: bool = True) -> tuple[Any, ...]:
        """The constructor's arguments."""
        if flatten:
            return *self.seq_lengths, *self._lists(), *self.BLOCK_SIZE, self.mask_mod
        return self.seq_lengths, *self._lists(), self.BLOCK_SIZE, self.mask_mod

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.kv_indices.shape[:-2], *self.seq_lengths

    def numel(self) -> int:
        return functools.reduce(operator.mul, self.shape)

    def _kinds(self) -> Tensor:
        columns = max(self.kv_indices.shape[-1], ceil_div(self.seq_lengths[1], self.BLOCK_SIZE[1]))
        kinds = _flags(self.kv_num_blocks, self.kv_indices, columns).to(dtypes.int8)
        if self.full_kv_indices is None:
            return kinds
        return kinds.masked_fill_(_flags(self.full_kv_num_blocks, self.full_kv_indices, columns), FULL)

    def to_dense(self) -> Tensor:
        """1 for each block that is computed."""
        return (self._kinds() != SKIPPED).int()

    def sparsity(self) -> float:
        """The percentage of the scores that is skipped."""
        return 100 * (1 - self.to_dense().sum().item() * self.BLOCK_SIZE[0] * self.BLOCK_SIZE[1] / self.numel())

    def to(self, device: Any) -> BlockMask:
        """A copy whose lists are on that device."""
        lists = (each if each is None else each.to(device) for each in self._lists())
        return BlockMask(self.seq_lengths, *lists, self.BLOCK_SIZE, self.mask_mod)  # type: ignore[call-arg,arg-type]

    def __getitem__(self, index: Any) -> BlockMask:
        """Some samples, heads and rows of blocks. Each keeps its dimension."""
        items = index if isinstance(index, tuple) else (index,)
        chosen = tuple(slice(each, each + 1 or None) if isinstance(each, int) else each for each in items)
        lists = (each if each is None else each[chosen] for each in self._lists()[:4])
        return BlockMask.from_kv_blocks(*lists, self.BLOCK_SIZE, _sliced_mask)  # type: ignore[call-arg,arg-type]

    def to_string(self, grid_size: Any = (20, 20), limit: int = 4) -> str:
        """A picture of the first few heads' blocks."""
        rows, columns = (grid_size, grid_size) if isinstance(grid_size, int) else grid_size
        pictures = self.to_dense().reshape(-1, *self.to_dense().shape[-2:])[:limit, :rows, :columns].tolist()
        return "\n\n".join("\n".join("".join("██" if x else "  " for x in row) for row in each) for each in pictures)

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape}, sparsity={self.sparsity():.2f}%, BLOCK_SIZE={self.BLOCK_SIZE})"


def _home(device: Any) -> Device:
    return as_device(("cuda" if gpu_count() else "cpu") if device is None else device)


def mask_of(mask_mod: Mod, ranges: Sequence[range], device: Device) -> Tensor:
    grid = Grid(ranges, device)
    with grid.entered():
        element = mask_mod(*grid.indices)
    if element.dtype is not dtypes.bool:
        raise ValueError(f"a mask_mod must give a bool, got {element.dtype}")
    return grid.whole(element)


def modified(score_mod: Mod, scores: Tensor, ranges: Sequence[range]) -> Tensor:
    grid = Grid(ranges, scores.device)
    with grid.entered():
        element = score_mod(grid.elements(scores), *grid.indices)
    return grid.whole(element)


def _takes_score(mod_fn: Mod) -> bool:
    return sum(each.default is each.empty for each in inspect.signature(mod_fn).parameters.values()) == 5


def create_mask(mod_fn: Mod, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, device: Any = None) -> Tensor:
    """A bool for each score: what a `mask_mod` gives, or whether a `score_mod` gives more than -inf."""
    ranges, home = [range(each) for each in (B or 1, H or 1, Q_LEN, KV_LEN)], _home(device)
    if not _takes_score(mod_fn):
        return mask_of(mod_fn, ranges, home)
    return ~modified(mod_fn, arange(1.0, device=home).expand(*map(len, ranges)), ranges).isneginf()


def create_block_mask(
    mask_mod: Mod, B: int | None, H: int | None, Q_LEN: int, KV_LEN: int, device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = _DEFAULT_SPARSE_BLOCK_SIZE, _compile: bool = False,
) -> BlockMask:  # fmt: skip
    """The blocks of `mask_mod(sample, head, query, key)`. A `B` or `H` of None means that all are alike."""
    if _takes_score(mask_mod):
        raise AssertionError("create_block_mask() needs a mask_mod, and got a score_mod")
    rows, columns = size = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    leading, counts = (range(B or 1), range(H or 1)), []
    step = rows * max(_AT_A_TIME // ((B or 1) * (H or 1) * rows * KV_LEN), 1)
    for top in range(0, Q_LEN, step):
        mask = mask_of(mask_mod, (*leading, range(top, min(top + step, Q_LEN)), range(KV_LEN)), _home(device))
        mask = constant_pad_nd(mask, (0, -KV_LEN % columns, 0, -mask.shape[2] % rows))
        counts.append(mask.unflatten(3, (-1, columns)).unflatten(2, (-1, rows)).sum((3, 5)))
    seen = cat(counts, 2)
    lists = *_listed((seen > 0) & (seen < rows * columns)), *_listed(seen == rows * columns)
    return BlockMask.from_kv_blocks(*lists, size, mask_mod, (Q_LEN, KV_LEN))

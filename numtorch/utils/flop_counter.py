"""Counting the floating-point operations of matrix products, convolutions and attention."""

from __future__ import annotations

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Self

from numtorch.core.overloads import OpOverloadPacket
from numtorch.core.pytree import map_tensors
from numtorch.ops import aten
from numtorch.utils._python_dispatch import TorchDispatchMode
from numtorch.utils.module_tracker import ModuleTracker

__all__ = ["FlopCounterMode", "register_flop_formula"]

Formula = Callable[..., int]
Shape = Sequence[int]
flop_registry: dict[Any, Formula] = {}
suffixes = ["", "K", "M", "B", "T"]


def shape_wrapper(f: Formula) -> Formula:
    """The formula, given shapes in the place of tensors, and that of the result as `out_shape`."""

    @functools.wraps(f)
    def on_shapes(*args: Any, out_val: Any = None, **kwargs: Any) -> int:
        args, kwargs, out_shape = map_tensors(lambda each: each.shape, (args, kwargs, out_val))
        return f(*args, out_shape=out_shape, **kwargs)

    return on_shapes


def register_flop_formula(targets: Any, get_raw: bool = False) -> Callable[[Formula], Formula]:
    """A decorator for the count of one op or several. With `get_raw` it takes tensors, and the result as `out_val`."""

    def register(formula: Formula) -> Formula:
        formula = formula if get_raw else shape_wrapper(formula)
        for target in targets if isinstance(targets, list | tuple) else [targets]:
            if not isinstance(target, OpOverloadPacket):
                raise ValueError(f"register_flop_formula(): expected an op such as ops.mylib.foo, got {target!r}")
            if target in flop_registry:
                raise RuntimeError(f"duplicate registrations for {target}")
            flop_registry[target] = formula
        return formula

    return register


@register_flop_formula([aten.mm, aten.bmm])
def mm_flop(a_shape: Shape, b_shape: Shape, *args: Any, **kwargs: Any) -> int:
    return 2 * math.prod(a_shape) * b_shape[-1]


@register_flop_formula([aten.addmm, aten.baddbmm])
def addmm_flop(self_shape: Shape, a_shape: Shape, b_shape: Shape, *args: Any, **kwargs: Any) -> int:
    return mm_flop(a_shape, b_shape)


bmm_flop, baddbmm_flop = mm_flop, addmm_flop


def conv_flop_count(x_shape: Shape, w_shape: Shape, out_shape: Shape, transposed: bool = False) -> int:
    return 2 * x_shape[0] * math.prod((x_shape if transposed else out_shape)[2:]) * math.prod(w_shape)


@register_flop_formula(aten.convolution)
def conv_flop(x_shape: Shape, w_shape: Shape, *options: Any, out_shape: Shape) -> int:
    return conv_flop_count(x_shape, w_shape, out_shape, transposed=options[4])


@register_flop_formula(aten.convolution_backward)
def conv_backward_flop(grad_out_shape: Shape, x_shape: Shape, w_shape: Shape, *options: Any, out_shape: Any) -> int:
    """PyTorch counts the weight's gradient as if there were no groups, and so does this."""
    *_, transposed, _, groups, wanted = options
    return conv_flop_count(x_shape, w_shape, grad_out_shape, transposed) * (wanted[0] + wanted[1] * groups)


def _scores(query_shape: Shape, key_shape: Shape) -> int:
    return math.prod(query_shape[:-1]) * key_shape[-2]


def sdpa_flop_count(query_shape: Shape, key_shape: Shape, value_shape: Shape) -> int:
    return 2 * _scores(query_shape, key_shape) * (query_shape[-1] + value_shape[-1])


def sdpa_backward_flop_count(grad_out_shape: Shape, query_shape: Shape, key_shape: Shape, value_shape: Shape) -> int:
    """It includes making the scores again."""
    return 2 * _scores(query_shape, key_shape) * (3 * query_shape[-1] + 2 * value_shape[-1])


def _fused_count(op: Any, args: Sequence[Any]) -> tuple[Any, int] | None:
    """For the fused ops that run where PyTorch runs others: the op to count them under, and how much."""
    if op is aten._rnn_layer:
        return aten.addmm, 2 * args[0].shape[0] * args[1].numel()
    if op is aten._rnn_layer_backward:  # PyTorch does not go back to a first state that needs no gradient
        weight, _, sizes, reverse = args[2:6]
        return aten.mm, 2 * (sum(sizes) - sizes[-1 if reverse else 0]) * weight.numel()
    is_backward = op is aten._scaled_dot_product_flash_attention_for_cpu_backward
    if not (is_backward or op is aten._scaled_dot_product_flash_attention_for_cpu) or args[0].device.type == "cpu":
        return None  # PyTorch has no formula for its CPU kernel
    shapes = [each.shape for each in args[: 3 + is_backward]]
    if args[0].is_meta:
        return aten.bmm, sdpa_flop_count(*shapes[-3:]) * (1 + is_backward)
    return op, sdpa_backward_flop_count(*shapes) if is_backward else sdpa_flop_count(*shapes)


def get_suffix_str(number: int) -> str:
    """The largest that leaves two digits before the point."""
    return suffixes[max(0, min(len(suffixes) - 1, (len(str(number)) - 2) // 3))]


def convert_num_with_suffix(number: int, suffix: str) -> str:
    return f"{number / 1000 ** suffixes.index(suffix):.3f}{suffix}"


def convert_to_percent_str(num: int, denom: int) -> str:
    return f"{num / denom:.2%}" if denom else "0%"


class FlopCounterMode:
    """Counts the FLOPs in its `with` block, for each module and op, and with `display` prints a table at the end.

    `depth` is how many levels of modules the table has. `custom_mapping` has further formulas, for ops.
    """

    def __init__(
        self, mods: Any = None, depth: int | None = 2, display: bool = True, custom_mapping: Any = None
    ) -> None:
        if mods is not None:
            warnings.warn("FlopCounterMode finds the modules itself, so mods is not needed", stacklevel=2)
        self.flop_counts: dict[str, dict[Any, int]] = defaultdict(lambda: defaultdict(int))
        self.depth, self.display, self.mod_tracker = depth, display, ModuleTracker()
        self.mode: _FlopCounterMode | None = None
        self.flop_registry = flop_registry | {
            op: formula if getattr(formula, "_get_raw", False) else shape_wrapper(formula)
            for op, formula in (custom_mapping or {}).items()
        }

    def get_total_flops(self) -> int:
        return sum(self.flop_counts["Global"].values())

    def get_flop_counts(self) -> dict[str, dict[Any, int]]:
        return {name: dict(counts) for name, counts in self.flop_counts.items()}

    def get_table(self, depth: int | None = None) -> str:
        depth = self.depth if depth is None else depth
        total = self.get_total_flops()
        names = [name for name in sorted(self.flop_counts) if name != "Global"]
        levels = {name: name.count(".") for name in names if depth is None or name.count(".") < depth}
        if not any(sum(self.flop_counts[name].values()) >= total for name in levels):
            levels = {"Global": 0} | {name: level + 1 for name, level in levels.items()}
        rows, suffix = [("Module", "FLOP", "% Total")], get_suffix_str(total)
        for name, level in levels.items():
            counts = self.flop_counts[name]
            for label, count in [(name, sum(counts.values())), *((f" - {op}", n) for op, n in counts.items())]:
                amount = convert_num_with_suffix(count, suffix) if suffix else str(count)
                rows.append((" " * level + label, amount, convert_to_percent_str(count, total)))
        a, b, c = (max(len(column[0]) + 2, *map(len, column)) for column in zip(*rows, strict=True))
        rows.insert(1, ("-" * a, "-" * b, "-" * c))
        return "\n".join(f"{label:<{a}}  {amount:>{b}}  {share:>{c}}" for label, amount, share in rows)

    def __enter__(self) -> Self:
        self.flop_counts.clear()
        self.mod_tracker.__enter__()
        self.mode = _FlopCounterMode(self).__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        assert self.mode is not None
        self.mode.__exit__(*exception)
        self.mode = None
        self.mod_tracker.__exit__()
        if self.display:
            print(self.get_table())

    def _count_flops(self, func_packet: Any, out: Any, args: Any, kwargs: Any) -> Any:
        if func_packet in self.flop_registry:
            counted = func_packet, self.flop_registry[func_packet](*args, **kwargs, out_val=out)
        elif (fused := _fused_count(func_packet, args)) is not None:
            counted = fused
        else:
            return out
        for name in self.mod_tracker.parents:
            self.flop_counts[name][counted[0]] += counted[1]
        return out


class _FlopCounterMode(TorchDispatchMode):
    def __init__(self, counter: FlopCounterMode) -> None:
        self.counter = counter

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.counter._count_flops(func.overloadpacket, func(*args, **kwargs), args, kwargs)

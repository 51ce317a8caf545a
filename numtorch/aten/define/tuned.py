"""`@tuned`: a faster kernel for one op on some devices, beside the op's default kernel. See Note [The op contract].

The decorated function is a *chooser*. It names those of the op's parameters that it needs, and gets specs for tensors.
It returns a *runner*, which takes all of the op's arguments, or None to decline. The choice is cached as plans are, so
it cannot depend on elements. A runner that may give up calls `fallback`, a parameter that runs what comes next.
Choosers are asked in the order of their registration, unless one names another that it goes `before`.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from numtorch.aten.define.decorators import Op, generated_kernel
from numtorch.core import DispatchKey, Spec, Tensor, allocate, codegen, planned
from numtorch.core.dispatcher import OperatorEntry
from numtorch.core.schema import Kind, Schema
from numtorch.kernels import switches
from numtorch.kernels.space import Launch

CPU_AND_CUDA = DispatchKey.CPU, DispatchKey.CUDA
Runner = Callable[..., Any]
Chooser = Callable[..., Runner | None]


@functools.cache
def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _serving(choosers: list[tuple[int, Chooser]], spec: Spec) -> list[Chooser]:
    return [chooser for devices, chooser in choosers if switches.tuned and devices & spec.keys]


class _Choices:
    def __init__(self, op: OperatorEntry) -> None:
        self._op, self._default = op, op.default_kernel
        self.check: Callable[..., Any] | None = None
        self.choosers: list[tuple[int, Chooser]] = []
        op.default_kernel = generated_kernel(op.name, self._source, choose=planned(self._choose))

    def _source(self, signature: Schema) -> list[str]:
        functions = filter(None, [self.check, *(chooser for _, chooser in self.choosers)])
        wanted = {signature.arguments[0].name, *(name for each in functions for name in _parameters(each))}
        self._names = [each.name for each in signature.arguments if each.name in wanted]
        keys = [
            f"None if {each.name} is None else {each.name}._spec" if each.kind is Kind.TENSOR else each.name
            for each in signature.arguments
            if each.name in wanted
        ]
        return [f"return choose({', '.join(keys)})({signature.names})"]

    def _choose(self, *keys: Any) -> Any:
        known = dict(zip(self._names, keys, strict=True))
        known["checked"] = self.check and self.check(*map(known.get, _parameters(self.check)))
        # A chooser may lay its operands out by any of the specs. The CPU's scalars go with every device.
        placed = (key for key in keys if isinstance(key, Spec) and (key.ndim or key.device.type != "cpu"))
        is_mixed = any(spec.device != keys[0].device for spec in placed)
        return self._first([] if is_mixed else _serving(self.choosers, keys[0]), known)

    def _first(self, choosers: list[Chooser], known: dict[str, Any]) -> Any:
        if not choosers:
            return self._default
        chosen: list[Runner] = []

        def fallback(*arguments: Any) -> Any:
            if not chosen:  # no sooner, as it may have kernels to compile
                chosen.append(self._first(choosers[1:], known))
            return chosen[0](*arguments)

        given = known | {"fallback": fallback}
        return choosers[0](*map(given.get, _parameters(choosers[0]))) or self._first(choosers[1:], known)


_choices = functools.cache(_Choices)


def tunable(plan: Callable[..., Any], cache: Callable[[Any], Any] = planned) -> Any:
    """A cached plan for a step that several ops share. Its choosers take all its arguments, a spec first."""
    choosers: list[tuple[int, Chooser]] = []

    @cache
    def choose(spec: Spec, *rest: Any) -> Any:
        chosen = filter(None, (chooser(spec, *rest) for chooser in _serving(choosers, spec)))
        return next(chosen, None) or plan(spec, *rest)

    vars(choose)["choosers"] = choosers
    return choose


def tuned(op: Any, *devices: DispatchKey, before: Chooser | None = None) -> Callable[[Chooser], Chooser]:
    """`op` may also be a `tunable` plan."""

    def register(chooser: Chooser) -> Chooser:
        known = (_choices(op._op) if hasattr(op, "_op") else op).choosers
        known.insert([each for _, each in known].index(before) if before else len(known), (sum(devices), chooser))
        return chooser

    return register


def checked(check: Callable[..., Any]) -> Callable[[Op], Op]:
    """Above a primitive's decorator. `check` is given what a chooser is, and raises for what no kernel may take.

    Choosers get what it returns as their parameter `checked`.
    """

    def register(op: Any) -> Op:
        _choices(op._op).check = check
        return op

    return register


def can_fuse(spec: Spec) -> bool:
    """Whether the device's tuned kernels take this dtype, and there is something to compute."""
    return spec.numel > 0 and spec.dtype in spec.templates.FUSED_DTYPES


def laid_out(tensor: Tensor, spec: Spec) -> Tensor:
    """The tensor with the spec's strides and dtype: itself, or a copy."""
    if tensor._spec is spec:
        return tensor
    return tensor.new_empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device).copy_(tensor)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor._ptr


@planned
def lie_alike(a: Spec, b: Spec) -> bool:
    """Whether a kernel for one can read the other."""
    is_same_kind = (a.shape, a.dtype, a.device, a.math_bits) == (b.shape, b.dtype, b.device, b.math_bits)
    return is_same_kind and all(size == 1 or x == y for size, x, y in zip(a.shape, a.strides, b.strides, strict=True))


@functools.cache
def _launcher_maker(results: tuple[bool, ...], operands: tuple[bool, ...]) -> Callable[..., Runner]:
    outputs, inputs = [f"r{n}" for n in range(len(results))], [f"x{n}" for n in range(len(operands))]
    lines = [
        f"if {x}._spec is not {x}_spec and not lie_alike({x}._spec, {x}_spec): {x} = laid_out({x}, {x}_spec)"
        for x in itertools.compress(inputs, operands)
    ]
    lines += [
        f"{r} = allocate({r}_spec)" if is_made else f"{r} = None" for r, is_made in zip(outputs, results, strict=True)
    ]
    addresses = (f"{x}._ptr" if has else "0" for x, has in zip(outputs + inputs, results + operands, strict=True))
    lines += [f"launch({', '.join(addresses)}, *numbers)", f"return {', '.join(outputs)}"]
    inner = [f"def run({', '.join(inputs)}, *numbers):", *codegen.indent(lines), "return run"]
    header = f"def make(launch, {', '.join(f'{x}_spec' for x in outputs + inputs)}):"
    names = {"allocate": allocate, "laid_out": laid_out, "lie_alike": lie_alike}
    return codegen.generate(f"launcher {results} {operands}", [header, *codegen.indent(inner)], names)


def launcher(launch: Launch, results: Sequence[Spec | None], operands: Sequence[Spec | None]) -> Runner:
    """`run(*operands, *numbers)` lays the operands out as these specs say, and launches them with new results.

    The launch takes the results' addresses, the operands', and the numbers. For a spec of None, the address is 0.
    """
    make = _launcher_maker(*(tuple(each is not None for each in specs) for specs in (results, operands)))
    return make(launch, *results, *operands)


def contiguous_like(spec: Spec | None) -> Any:
    return spec and spec.reshaped(spec.shape)

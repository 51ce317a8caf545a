"""One node for a composite of many steps, where its tensors are so small that the nodes would cost more than the work.

The node saves the arguments. Its formula runs the op again and differentiates that, which has a replay as any other.
"""

from __future__ import annotations

from typing import Any

from numtorch.autograd import engine, grad_mode, saved_hooks
from numtorch.autograd.recording import AutogradKernel
from numtorch.autograd.saving_rules import AutogradWrapper
from numtorch.core import DispatchKey, Tensor, codegen
from numtorch.core.dispatch_keys import AUTOCAST, AUTOGRAD, local, local_keys
from numtorch.core.dispatcher import Kernel, OperatorEntry
from numtorch.core.schema import Kind
from numtorch.kernels import recording

MOST_ELEMENTS = 1 << 13  # of all the arguments
_PLAIN = int(DispatchKey.CPU) | AUTOGRAD


def _gradients(op: OperatorEntry, places: list[int], grad: Tensor, needs: tuple[bool, ...], *given: Any) -> Any:
    arguments, create_graph = list(given), grad_mode.is_grad_enabled()
    wanted = [place for place, is_needed in zip(places, needs, strict=True) if is_needed]
    with grad_mode.enable_grad(), local_keys(exclude=AUTOCAST), saved_hooks.suspended():
        for place in wanted:  # each gets an edge of its own, as one tensor may have been passed twice
            each = arguments[place]
            arguments[place] = each.view_as(each) if create_graph else each.detach().requires_grad_()
        root, targets = op.default_kernel(*arguments)._edge, [arguments[place]._edge for place in wanted]  # type: ignore[misc]
        found = iter(engine.execute([root], [grad], create_graph, create_graph, targets) if root else ())
    results = tuple(next(found, None) if is_needed else None for is_needed in needs)
    return results if len(results) > 1 else results[0]


def _is_small_and_plain(arguments: tuple[Any, ...]) -> bool:
    keys, count = local.keys.included, 0
    for each in arguments:
        if isinstance(each, Tensor):
            keys, count = keys | each._keys, count + each._spec.numel
    return keys == _PLAIN and recording.local.recorder is None and 0 < count <= MOST_ELEMENTS


def recompute_when_small(op: OperatorEntry, node_name: str) -> None:
    """For a composite that gives one new tensor, draws nothing, and whose arguments PyTorch saves too."""

    def wrapper(below: Kernel) -> Kernel:
        arguments, names = op.schema.arguments, op.schema.names
        places = [place for place, each in enumerate(arguments) if each.kind is Kind.TENSOR]
        lines = [f"def formula(grad, needs, {names}): return gradients(op, places, grad, needs, {names})"]
        known = {"gradients": _gradients, "op": op, "places": places}
        formula = codegen.generate(f"recomputing {op.name}", lines, known)
        whole = AutogradKernel(op, {tuple(arguments[place].name for place in places): formula}, node_name, False)(below)
        return lambda *given: (whole if _is_small_and_plain(given) else below)(*given)

    AutogradWrapper(op, wrapper)

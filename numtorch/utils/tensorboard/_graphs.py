"""A model's ops on one example, as TensorBoard's `GraphDef`. Each module is a scope, which the viewer can open."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.core.pytree import tensors_in
from numtorch.nn import Module
from numtorch.utils._python_dispatch import TorchDispatchMode
from numtorch.utils.tensorboard._summaries import shape
from numtorch.utils.tensorboard._wire import field

_VERSION = field(4, field(1, 22))


class _Recorder(TorchDispatchMode):
    def __init__(self, model: Module) -> None:
        super().__init__()
        self.nodes: list[bytes] = []
        self.scopes: list[str] = []
        self._state = {id(each): name.rpartition(".")[2] for name, each in model.state_dict(keep_vars=True).items()}
        self._makers: dict[int, tuple[str, Tensor]] = {}  # it holds the tensor, so that no other gets its id
        self._uses: Counter[str] = Counter()

    def add(self, name: str, op: str, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        for each in inputs:
            if id(each) not in self._makers:
                own = self._state.get(id(each))
                self.add(own or "constant", "Parameter" if own else "Const", [], [each])
        name = "/".join([*self.scopes, name])
        self._uses[name] += 1
        name += f"_{self._uses[name]}" * (self._uses[name] > 1)
        shapes = field(1, "_output_shapes") + field(2, field(1, field(7, [shape(each.shape) for each in results])))
        sources = [self._makers[id(each)][0] for each in inputs]
        self.nodes.append(field(1, name) + field(2, op) + field(3, sources) + field(5, shapes))
        self._makers |= {id(each): (name + f":{place}" * (place > 0), each) for place, each in enumerate(results)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        op = func.__name__.partition(".")[0]
        self.add(op, op, tensors_in([args, kwargs]), tensors_in(result))
        return result

    def enter(self, scope: str, *_: Any) -> None:
        self.scopes.append(scope)

    def leave(self, *_: Any) -> None:
        self.scopes.pop()


def traced(model: Module, inputs: Sequence[Any]) -> list[bytes]:
    """The nodes of a call in eval mode."""
    recorder = _Recorder(model)
    for each in tensors_in(inputs):
        recorder.add("input", "Input", [], [each])
    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            scope = type(module).__name__ + f"[{path.rpartition('.')[2]}]" * bool(path)
            stack.enter_context(module.register_forward_pre_hook(functools.partial(recorder.enter, scope)))
            stack.enter_context(module.register_forward_hook(recorder.leave, always_call=True))
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        with no_grad(), recorder:
            result = model(*inputs)
    for each in tensors_in(result):
        recorder.add("output", "Output", [each], [])
    return recorder.nodes


def event(nodes: list[bytes]) -> bytes:
    return field(4, field(1, nodes) + _VERSION)

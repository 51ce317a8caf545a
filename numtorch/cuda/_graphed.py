"""`make_graphed_callables`: a function's forward and backward passes as two CUDA graphs behind one autograd node."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numtorch import autograd
from numtorch.amp.autocast_mode import is_autocast_cache_enabled, is_autocast_enabled
from numtorch.core import Tensor, pytree
from numtorch.cuda import _devices, graphs, streams


class _Capture:
    """The graphs of one callable, and the tensors that they read and write."""

    def __init__(self, function: Any, sample: tuple[Any, ...], allow_unused: bool) -> None:
        self.function, self.sample, self.allow_unused = function, sample, allow_unused
        self.arguments = pytree.leaves(sample)
        if not all(isinstance(each, Tensor) for each in self.arguments):
            raise AssertionError("make_graphed_callables(): the sample arguments must all be tensors")
        self.is_module = hasattr(function, "_forward_hooks")
        if self.is_module and (function._forward_hooks or function._forward_pre_hooks or function._backward_hooks):
            raise AssertionError("make_graphed_callables(): register a module's hooks after this call, not before")
        self.parameters = list(function.parameters()) if self.is_module else []
        self.inputs = [*self.arguments, *self.parameters]
        self.forward, self.backward = graphs.CUDAGraph(), graphs.CUDAGraph()

    def run_forward(self) -> None:
        self.result = self.function(*self.sample)
        self.outputs = pytree.tensors_in(self.result)

    def run_backward(self) -> None:
        pairs = [pair for pair in zip(self.outputs, self.output_grads, strict=True) if pair[1] is not None]
        wanted = [each for each in self.inputs if each.requires_grad]
        outputs, given = zip(*pairs, strict=True) if pairs else ((), ())
        found = iter(autograd.grad(outputs, wanted, given, allow_unused=self.allow_unused) if pairs else ())
        self.input_grads = [next(found, None) if each.requires_grad else None for each in self.inputs]

    def make_output_grads(self) -> None:
        self.output_grads = [each.new_zeros(each.shape) if each.requires_grad else None for each in self.outputs]

    def graphed(self) -> Any:
        replay = _replaying(self)

        def call(*arguments: Any) -> Any:
            outputs = iter(replay(*pytree.leaves(arguments), *self.parameters))
            return pytree.map_tensors(lambda _: next(outputs), self.result)

        if not self.is_module:
            return call
        module, eager, mode = self.function, self.function.forward, self.function.training
        module.forward = lambda *args, **kwargs: (call if module.training == mode else eager)(*args, **kwargs)
        return module


def _refill(static: Sequence[Tensor | None], given: Sequence[Tensor]) -> None:
    for target, source in zip(static, given, strict=True):
        if target is not None and target.data_ptr() != source.data_ptr():
            target.copy_(source)


def _replaying(capture: _Capture) -> Callable[..., Any]:
    class Graphed(autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
            _refill(capture.inputs, inputs)
            capture.forward.replay()
            return tuple(each.detach() for each in capture.outputs)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            _refill(capture.output_grads, grads)
            capture.backward.replay()
            return tuple(None if each is None else each.detach() for each in capture.input_grads)

    return Graphed.apply


@contextlib.contextmanager
def _on_side_stream() -> Iterator[None]:
    _devices.synchronize()
    with streams.stream(streams.Stream()):
        yield
    _devices.synchronize()


def make_graphed_callables(
    callables: Any, sample_args: Any, num_warmup_iters: int = 3, allow_unused_input: bool = False, pool: Any = None
) -> Any:
    """A function or module, or a tuple of them in the order in which they run, whose calls replay CUDA graphs.

    Later arguments must have the shapes and `requires_grad` of the samples. A call overwrites the last results.
    """
    if is_autocast_enabled() and is_autocast_cache_enabled():
        raise RuntimeError("make_graphed_callables(): under autocast, pass cache_enabled=False to it")
    is_one = not isinstance(callables, tuple)
    pairs = [(callables, sample_args)] if is_one else zip(callables, sample_args, strict=True)
    captures = [_Capture(function, sample, allow_unused_input) for function, sample in pairs]
    with _on_side_stream():
        for capture in (each for each in captures for _ in range(num_warmup_iters)):
            capture.run_forward()
            capture.make_output_grads()
            capture.run_backward()
    pool = pool or graphs.graph_pool_handle()
    for capture in captures:
        with graphs.graph(capture.forward, pool):
            capture.run_forward()
    for capture in reversed(captures):  # graphs that share a pool are captured in the order in which they will run
        capture.make_output_grads()
        with graphs.graph(capture.backward, pool):
            capture.run_backward()
    results = tuple(capture.graphed() for capture in captures)
    return results[0] if is_one else results

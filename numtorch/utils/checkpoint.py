"""Trading time for memory: run part of a model again in the backward pass, instead of keeping its activations."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numtorch import cuda
from numtorch.amp.autocast_mode import _as_now as autocast_as_now
from numtorch.autograd import Function, backward, enable_grad, engine, is_grad_enabled
from numtorch.autograd.graph import saved_tensors_hooks
from numtorch.core import Tensor
from numtorch.core.generator import default_generator, gpu_generators
from numtorch.core.pytree import tensors_in
from numtorch.utils._python_dispatch import TorchDispatchMode
from numtorch.utils._selective_checkpoint import (
    SAC_IGNORED_OPS,
    CheckpointPolicy,
    SelectiveCheckpointContext,
    create_selective_checkpoint_contexts,
)

__all__ = [
    "SAC_IGNORED_OPS", "CheckpointError", "CheckpointFunction", "CheckpointPolicy", "DefaultDeviceType",
    "GraphExecGroup", "SelectiveCheckpointContext", "check_backward_validity", "checkpoint", "checkpoint_sequential",
    "create_selective_checkpoint_contexts", "detach_variable", "get_device_states", "noop_context_fn",
    "set_checkpoint_debug_enabled", "set_checkpoint_early_stop", "set_device_states",
]  # fmt: skip
_DEFAULT_DETERMINISM_MODE = "default"
_settings = threading.local()


class CheckpointError(RuntimeError):
    """A function did something else when it was run again."""


class DefaultDeviceType:
    """The kind of device that is assumed where all arguments are on the CPU."""

    _default_device_type: str | None = None

    @staticmethod
    def set_device_type(device: str = "cuda") -> None:
        DefaultDeviceType._default_device_type = device

    @staticmethod
    def get_device_type() -> str:
        return DefaultDeviceType._default_device_type or ("cuda" if cuda.is_available() else "cpu")


def _infer_device_type(*args: Any) -> str:
    kinds = sorted({each.device.type for each in tensors_in(args)} - {"cpu"})
    return kinds[0] if kinds else DefaultDeviceType.get_device_type()


def get_device_states(*args: Any) -> tuple[list[int], list[Tensor]]:
    """The GPUs that these tensors are on, and the state of each one's random generator."""
    devices = [each.get_device() for each in tensors_in(args) if each.is_cuda]
    return devices, [cuda.get_rng_state(device) for device in devices]


def set_device_states(devices: Sequence[int], states: Sequence[Tensor], *, device_type: str | None = None) -> None:
    """Put back what `get_device_states` gave."""
    if device_type != "meta":
        for device, state in zip(devices, states, strict=True):
            cuda.set_rng_state(state, device)


def detach_variable(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The same values, with new leaves for the tensors."""
    if not isinstance(inputs, tuple):
        raise RuntimeError(f"detach_variable(): expected a tuple, got {type(inputs).__name__}")
    return tuple(x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x for x in inputs)


def check_backward_validity(inputs: Sequence[Any]) -> None:
    if not any(each.requires_grad for each in inputs if isinstance(each, Tensor)):
        warnings.warn("checkpoint(): no input requires grad, so with use_reentrant=True nothing will", stacklevel=5)


class _Circumstances:
    """The autocast settings, and the random states of the CPU and of the GPUs that the arguments are on."""

    def __init__(self, arguments: Sequence[Any], is_wanted: bool) -> None:
        gpus = {each.device for each in tensors_in(arguments) if each.is_cuda}
        generators = [default_generator, *(gpu_generators[device] for device in gpus)] * is_wanted
        self._states = {generator: generator.__getstate__() for generator in generators}
        self._autocast = autocast_as_now()

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        later = {generator: generator.__getstate__() for generator in self._states}
        try:
            for generator, state in self._states.items():
                generator.__setstate__(state)
            with self._autocast():
                yield
        finally:
            for generator, state in later.items():
                generator.__setstate__(state)


class _Inputs(Function):
    """Saves the arguments as any node does, so that outer hooks and checkpoints apply to them."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *arguments: Any) -> Tensor:
        _keep(ctx, arguments)
        return anchor.clone()


def _keep(ctx: Any, arguments: Sequence[Any]) -> None:
    ctx.others = {place: x for place, x in enumerate(arguments) if not isinstance(x, Tensor)}
    ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in arguments])


def _kept(ctx: Any) -> list[Any]:
    return [ctx.others.get(place, x) for place, x in enumerate(ctx.saved_tensors)]


class CheckpointFunction(Function):
    """The re-entrant way: run with no graph, and in the backward pass run again and call `backward` on that."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], preserve_rng_state: bool, *arguments: Any) -> Any:
        check_backward_validity(arguments)
        ctx.function, ctx.circumstances = function, _Circumstances(arguments, preserve_rng_state)
        _keep(ctx, arguments)
        return function(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if engine.current_task().has_targets:
            raise RuntimeError("checkpoint(): grad(), and backward() with inputs=, need use_reentrant=False")
        arguments = detach_variable(tuple(_kept(ctx)))
        with ctx.circumstances.replayed(), enable_grad():
            result = ctx.function(*arguments)
        pairs = zip(result if isinstance(result, tuple) else (result,), gradients, strict=True)
        live = [(y, gradient) for y, gradient in pairs if isinstance(y, Tensor) and y.requires_grad]
        if not live:
            raise RuntimeError("checkpoint(): no result of the function requires grad")
        backward([y for y, _ in live], [gradient for _, gradient in live])
        return None, None, *[x.grad if isinstance(x, Tensor) else None for x in arguments]


class _Slot:
    """What a node holds in the place of a tensor. It is filled when the function is run again."""

    __slots__ = ("form", "tensor", "__weakref__")

    def __init__(self, tensor: Tensor) -> None:
        self.form = _form(tensor)
        self.tensor: Tensor | None = None


def _form(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"


class _OpLog(TorchDispatchMode):
    def __init__(self, run: str) -> None:
        self._lines = [f"The ops of the {run} run:"]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in SAC_IGNORED_OPS:
            self._lines.append(f"  {func}({', '.join(map(_form, tensors_in(args)))})")
        return func(*args, **kwargs)

    def __str__(self) -> str:
        return "\n".join(self._lines)


class GraphExecGroup(contextlib.nullcontext[None]):
    """In its block, backward passes over separate parts of a checkpoint run it again only once. Here they always do."""


class _HasEnough(BaseException):
    """Ends a second run early. No `except Exception` in the function may catch it."""


class _Region:
    """The other way: record the graph as ever, but let each node save an empty slot."""

    def __init__(
        self, run: Callable[..., Any], arguments: Sequence[Any], checks_forms: bool, stops_early: bool
    ) -> None:
        self._run, self._checks_forms, self._stops_early = run, checks_forms, stops_early
        anchor = Tensor(0).requires_grad_()
        self._inputs = _Inputs.apply(anchor, *arguments).grad_fn
        self._slots: list[weakref.ref[_Slot]] = []
        self.logs: tuple[_OpLog, ...] = ()
        self.is_complete = False  # a function that takes a gradient itself is run again before its first run ends

    def pack(self, tensor: Tensor) -> _Slot:
        self._slots.append(weakref.ref(slot := _Slot(tensor)))
        return slot

    def unpack(self, slot: _Slot) -> Any:
        if slot.tensor is None:
            try:
                self._fill()
            except CheckpointError as error:
                raise CheckpointError("\n\n".join(map(str, (error, *self.logs)))) from None
        tensor, slot.tensor = slot.tensor, None
        return tensor

    def _fill(self) -> None:
        waiting = self._slots[::-1]

        def fill_next(tensor: Tensor) -> Tensor:
            if not waiting:
                raise CheckpointError("checkpoint(): the function saved more tensors when it was run again")
            if slot := waiting.pop()():
                if self._checks_forms and slot.form != _form(tensor):
                    raise CheckpointError(f"checkpoint(): a tensor of {slot.form} came back as {_form(tensor)}")
                slot.tensor = tensor.detach()
            if (self._stops_early or not self.is_complete) and not waiting:
                raise _HasEnough
            return tensor.detach()

        arguments = _kept(self._inputs)
        with contextlib.suppress(_HasEnough), saved_tensors_hooks(fill_next, lambda tensor: tensor), enable_grad():
            self._run(*arguments)
        if waiting:
            raise CheckpointError("checkpoint(): the function saved fewer tensors when it was run again")


def noop_context_fn() -> tuple[Any, Any]:
    return contextlib.nullcontext(), contextlib.nullcontext()


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    context_fn: Callable[[], tuple[Any, Any]] = noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, keeping only its arguments. Backward runs it again, on the same random numbers.

    Prefer `use_reentrant=False`, which works with `grad`, higher derivatives, keywords and results in containers.
    `context_fn` gives a context manager for the first run, and one for the later ones. With `debug`, a
    `CheckpointError` lists the ops of both runs.
    """
    if determinism_check not in ("default", "none"):
        raise ValueError(f"checkpoint(): determinism_check must be 'default' or 'none', got {determinism_check!r}")
    if use_reentrant is None:
        warnings.warn(
            "checkpoint(): pass use_reentrant explicitly. False is better, but True is the default.", stacklevel=2
        )
    if use_reentrant or use_reentrant is None:
        if kwargs or debug or context_fn is not noop_context_fn:
            raise ValueError("checkpoint(): keyword arguments, debug and context_fn need use_reentrant=False")
        return CheckpointFunction.apply(function, preserve_rng_state, *args)
    logs: tuple[_OpLog, ...] = ()
    if debug if (forced := getattr(_settings, "debug", None)) is None else forced:
        if context_fn is not noop_context_fn:
            raise ValueError("checkpoint(): debug=True cannot be used with a context_fn")
        logs = _OpLog("first"), _OpLog("second")
    first_context, later_context = logs or context_fn()
    circumstances = _Circumstances((*args, *kwargs.values()), preserve_rng_state and is_grad_enabled())

    def run_again(*arguments: Any) -> None:
        with circumstances.replayed(), later_context:
            function(*arguments, **kwargs)

    if not is_grad_enabled():
        with first_context:
            return function(*args, **kwargs)
    region = _Region(run_again, args, determinism_check == "default", getattr(_settings, "early_stop", early_stop))
    region.logs = logs
    with saved_tensors_hooks(region.pack, region.unpack), first_context:
        result = function(*args, **kwargs)
    region.is_complete = True
    return result


@contextlib.contextmanager
def _setting(**values: Any) -> Iterator[None]:
    outer = dict(vars(_settings))
    vars(_settings).update(values)
    try:
        yield
    finally:
        vars(_settings).clear()
        vars(_settings).update(outer)


def set_checkpoint_early_stop(enable: bool) -> contextlib.AbstractContextManager[None]:
    """Inside the block, whether a second run ends as soon as it has made all that the backward pass needs."""
    return _setting(early_stop=enable)


def set_checkpoint_debug_enabled(enabled: bool | None) -> contextlib.AbstractContextManager[None]:
    """Inside the block, this overrules the `debug` of each checkpoint, unless it is None."""
    return _setting(debug=enabled)


def checkpoint_sequential(
    functions: Any, segments: int, input: Any, use_reentrant: bool | None = None, *, preserve_rng_state: bool = True
) -> Any:
    """Run a `Sequential`, or a list of functions, in so many segments. All but the last are checkpoints."""
    steps = list(functions)
    if not 1 <= segments <= len(steps):
        raise ValueError(f"checkpoint_sequential(): {len(steps)} functions cannot make {segments} segments")

    def run(part: list[Any], value: Any) -> Any:
        return functools.reduce(lambda so_far, step: step(so_far), part, value)

    size = len(steps) // segments
    for start in range(0, size * (segments - 1), size):
        part = functools.partial(run, steps[start : start + size])
        input = checkpoint(part, input, use_reentrant=use_reentrant, preserve_rng_state=preserve_rng_state)
    return run(steps[size * (segments - 1) :], input)

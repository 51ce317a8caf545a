"""The base class of optimizers: parameter groups, per-parameter state, saving both, and hooks."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from numtorch import cuda, dtypes
from numtorch.aten.memory.views import view_as_real
from numtorch.autograd import enable_grad
from numtorch.autograd.grad_mode import call_with
from numtorch.autograd.hooks import RemovableHandle, add_hook
from numtorch.autograd.tensor_methods import clear_gradients
from numtorch.core import Tensor
from numtorch.optim._copies import own_copy

ParamsT = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
Group = dict[str, Any]
StateDict = dict[str, Any]
Hook = Callable[..., Any]

_EVENTS = "step_pre", "step_post", "state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"
_global_optimizer_pre_hooks: dict[int, Hook] = {}
_global_optimizer_post_hooks: dict[int, Hook] = {}


class _Required:
    def __repr__(self) -> str:
        return "<required parameter>"


required = _Required()  # the default of an option that every group must set


def register_optimizer_step_pre_hook(hook: Hook) -> RemovableHandle:
    """`register_step_pre_hook` for all optimizers. These run before an optimizer's own."""
    return add_hook(_global_optimizer_pre_hooks, hook)


def register_optimizer_step_post_hook(hook: Hook) -> RemovableHandle:
    """`register_step_post_hook` for all optimizers. These run after an optimizer's own."""
    return add_hook(_global_optimizer_post_hooks, hook)


def _use_grad_for_differentiable(func: Callable[..., Any]) -> Callable[..., Any]:
    """For a subclass's `step`: it is recorded by autograd only if the optimizer is `differentiable`."""

    @functools.wraps(func)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return call_with(bool(self.defaults["differentiable"]), lambda: func(self, *args, **kwargs))

    return step


def _default_to_fused_or_foreach(
    params: list[Tensor], differentiable: bool, use_fused: bool = False
) -> tuple[bool, bool]:
    """Whether other packages' optimizers should take their fused, or else their `_foreach` form: only on a GPU."""
    suits = not differentiable and all(each is None or each.is_cuda for each in params)
    fused = suits and use_fused and all(each is None or each.is_floating_point() for each in params)
    return fused, suits and not fused


def _get_capturable_supported_devices(supports_xla: bool = True) -> list[str]:
    return ["cuda"]


def _get_scalar_dtype(is_fused: bool | None = None) -> dtypes.DType:
    """The dtype of step counters."""
    return dtypes.float64 if not is_fused and dtypes.get_default_dtype() is dtypes.float64 else dtypes.float32


def _get_value(x: Any) -> Any:
    return x.item() if isinstance(x, Tensor) else x


def _view_as_real(params: list[Tensor], *state_and_grads: list[Tensor]) -> None:
    """In each list, put real views in the places where `params` has a complex tensor."""
    for place in [place for place, parameter in enumerate(params) if parameter.is_complex()]:
        for tensors in (params, *state_and_grads):
            tensors[place] = view_as_real(tensors[place])


def _with_hooks(step: Callable[..., Any]) -> Any:
    @functools.wraps(step)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        self = args[0]
        if getattr(self, "_is_stepping", True):  # through super(), or a wrapper that never called `__init__`
            return step(*args, **kwargs)
        for hook in (*_global_optimizer_pre_hooks.values(), *self._optimizer_step_pre_hooks.values()):
            if (replacement := hook(self, args, kwargs)) is not None:
                if not (isinstance(replacement, tuple) and len(replacement) == 2):
                    raise RuntimeError(f"a hook before step() must return None or (args, kwargs), got {replacement!r}")
                args, kwargs = replacement
        try:
            self._is_stepping = self._opt_called = True
            result = step(*args, **kwargs)
        finally:
            self._is_stepping = False
        for hook in (*self._optimizer_step_post_hooks.values(), *_global_optimizer_post_hooks.values()):
            hook(self, args, kwargs)
        return result

    vars(hooked)["hooked"] = True
    return hooked


class Optimizer:
    """`params` holds tensors, (name, tensor) pairs, or groups: dicts of "params" and options that override `defaults`.

    A subclass defines `step`, and keeps what it must remember about a parameter in `state[parameter]`.
    """

    _COUNTERS: tuple[str, ...] = ("step",)

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError(f"{type(self).__name__}(): params must be an iterable of Tensors or dicts, not a Tensor")
        self._prepare_hooks()
        self.defaults, self._opt_called = defaults, False
        self.state: defaultdict[Any, Any] = defaultdict(dict)
        self.param_groups: list[Group] = []
        given: list[Any] = list(params)
        if not given:
            raise ValueError(f"{type(self).__name__}(): got an empty parameter list")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def _prepare_hooks(self) -> None:
        for event in _EVENTS:
            vars(self).setdefault(f"_optimizer_{event}_hooks", OrderedDict())
        vars(self).setdefault("_is_stepping", False)
        if not getattr(type(self).step, "hooked", False):
            type(self).step = _with_hooks(type(self).step)  # type: ignore[method-assign]

    def _register(self, event: str, hook: Hook, prepend: bool = False) -> RemovableHandle:
        handle = add_hook(hooks := getattr(self, f"_optimizer_{event}_hooks"), hook)
        hooks.move_to_end(handle.id, last=not prepend)
        return handle

    def _hooks_for(self, event: str) -> list[Hook]:
        return list(getattr(self, f"_optimizer_{event}_hooks").values())

    def _filtered(self, event: str, state_dict: StateDict) -> StateDict:
        for hook in self._hooks_for(event):
            if (replacement := hook(self, state_dict)) is not None:
                state_dict = replacement
        return state_dict

    def register_step_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before each step. It may return other `(args, kwargs)`."""
        return self._register("step_pre", hook)

    def register_step_post_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after each step."""
        return self._register("step_post", hook)

    def register_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` before `state_dict`."""
        return self._register("state_dict_pre", hook, prepend)

    def register_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` on what `state_dict` made. It may return a replacement."""
        return self._register("state_dict_post", hook, prepend)

    def register_load_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` on a shallow copy of what is to be loaded. It may return a replacement."""
        return self._register("load_state_dict_pre", hook, prepend)

    def register_load_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Call `hook(optimizer)` after `load_state_dict`."""
        return self._register("load_state_dict_post", hook, prepend)

    def add_param_group(self, param_group: Group) -> None:
        """Start to optimize more parameters, with options of their own."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group must be a dict, not {type(param_group).__name__}")
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("parameters cannot be given as a set, whose order changes between runs. Use a list.")
        given = [given] if isinstance(given, Tensor) else list(given)
        names = [item[0] for item in given if isinstance(item, tuple)]
        parameters = [item[1] if isinstance(item, tuple) else item for item in given]
        self._check_new(parameters)
        are_named = ["param_names" in group for group in self.param_groups if group["params"]]
        if "param_names" not in param_group and len({*are_named, *(isinstance(item, tuple) for item in given)}) > 1:
            raise ValueError("either all of an optimizer's parameters have names, or none has")
        param_group["params"] = parameters
        if names:
            param_group["param_names"] = names
        for name, default in self.defaults.items():
            if param_group.setdefault(name, default) is required:
                raise ValueError(f"a parameter group gives no value for the required option {name!r}")
        self.param_groups.append(param_group)

    def _check_new(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"only Tensors can be optimized, not {type(parameter).__name__}")
            if not (parameter.is_leaf or parameter.retains_grad or self.defaults.get("differentiable")):
                raise ValueError("cannot optimize a non-leaf Tensor")
        distinct = set(map(id, parameters))
        if len(distinct) < len(parameters):
            warnings.warn("a parameter group has duplicate parameters, which each step updates twice", stacklevel=3)
        if not distinct.isdisjoint(map(id, self._all_parameters())):
            raise ValueError("some parameters appear in more than one parameter group")

    def _all_parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    @staticmethod
    def _group_tensors_by_device_and_dtype(
        tensorlistlist: list[list[Any]], with_indices: bool = False
    ) -> dict[tuple[Any, Any], tuple[list[list[Any]], list[int]]]:
        """Lists that go in step, split by the first one's devices and dtypes. An empty list stays empty."""
        places = defaultdict(list)
        for place, tensor in enumerate(tensorlistlist[0]):
            places[tensor.device, tensor.dtype].append(place)
        return {
            key: ([[each[place] for place in found if each] for each in tensorlistlist], found * with_indices)
            for key, found in places.items()
        }

    def _accelerator_graph_capture_health_check(self) -> None:
        """Other packages' steps start with this."""
        is_capturing = cuda.is_available() and cuda.is_current_stream_capturing()
        if is_capturing and not all(group.get("capturable") for group in self.param_groups):
            raise RuntimeError(
                f"{type(self).__name__}.step() is being captured in a CUDA graph without capturable=True"
            )

    _cuda_graph_capture_health_check = _accelerator_graph_capture_health_check

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or fill it with zeros. A step skips parameters that have none."""
        for group in self.param_groups:
            clear_gradients(group["params"], set_to_none)

    @_with_hooks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters once. A `closure` computes the gradients first, and what it returns is returned."""
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        call_with(bool(self.defaults.get("differentiable")), self._update_all)
        return loss

    def _update_all(self) -> None:
        for group in self.param_groups:
            self._update(group)

    def _update(self, group: Group) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define step()")

    def state_dict(self) -> StateDict:
        """The state and the groups, with each parameter replaced by its number. The state is not copied."""
        for hook in self._hooks_for("state_dict_pre"):
            hook(self)
        numbers: dict[int, int] = {}
        for number, parameter in enumerate(self._all_parameters()):
            numbers.setdefault(id(parameter), number)
        state = {numbers[id(key)] if isinstance(key, Tensor) else key: kept for key, kept in self.state.items()}
        groups = [
            {name: value for name, value in group.items() if name != "params"}
            | {"params": [numbers[id(parameter)] for parameter in group["params"]]}
            for group in self.param_groups
        ]
        return self._filtered("state_dict_post", {"state": state, "param_groups": groups})

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Resume from a `state_dict`. Parameters are matched by position, and the state is copied."""
        state_dict = self._filtered("load_state_dict_pre", dict(state_dict))
        groups = copy.deepcopy(state_dict["param_groups"])
        saved_sizes, sizes = ([len(group["params"]) for group in each] for each in (groups, self.param_groups))
        if saved_sizes != sizes:
            raise ValueError(f"load_state_dict(): the saved groups have {saved_sizes} parameters, and these {sizes}")
        parameters: dict[int, Tensor] = {}
        for saved, group in zip(groups, self.param_groups, strict=True):
            parameters.update(zip(saved["params"], group["params"], strict=True))
            saved["params"] = group["params"]
            if "param_names" in group:
                saved.setdefault("param_names", group["param_names"])
        state: defaultdict[Any, Any] = defaultdict(dict)
        copies: dict[int, Tensor] = {}
        for key, kept in state_dict["state"].items():
            if key in parameters:
                state[parameters[key]] = own_copy(kept, copies, parameters[key], self._COUNTERS)
            else:
                state[key] = own_copy(kept, copies)
        self.__setstate__({"state": state, "param_groups": groups})
        for hook in self._hooks_for("load_state_dict_post"):
            hook(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "state": self.state, "param_groups": self.param_groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare_hooks()
        for group in self.param_groups:  # what an earlier release saved lacks the later options
            group.update({name: default for name, default in self.defaults.items() if name not in group})

    def __repr__(self) -> str:
        groups = [
            f"\nParameter Group {number}\n"
            + "".join(f"    {name}: {group[name]}\n" for name in sorted(group) if name != "params")
            for number, group in enumerate(self.param_groups)
        ]
        return f"{type(self).__name__} ({''.join(groups)})"


@contextlib.contextmanager
def swap_in_optimizer_params_and_state(
    optimizer: Optimizer, swapin_parameters: dict[str, Tensor], swapin_optim_state: StateDict
) -> Iterator[None]:
    """Inside the block, the optimizer works on these parameters and this `state_dict`. Only writes to tensors last."""
    parameters, saved = list(swapin_parameters.values()), swapin_optim_state["param_groups"]
    saved_sizes, sizes = ([len(group["params"]) for group in each] for each in (saved, optimizer.param_groups))
    if saved_sizes != sizes or len(parameters) != sum(sizes):
        raise RuntimeError(
            f"swap_in_optimizer_params_and_state(): expected groups of {sizes} parameters, "
            f"got {len(parameters)} parameters and state for groups of {saved_sizes}"
        )
    by_number = dict(zip((number for group in saved for number in group["params"]), parameters, strict=True))
    own = optimizer.state, optimizer.param_groups
    try:
        optimizer.param_groups = [group | {"params": [by_number[n] for n in group["params"]]} for group in saved]
        optimizer.state = defaultdict(
            dict, {by_number[n]: dict(kept) for n, kept in swapin_optim_state["state"].items()}
        )
        yield
    finally:
        optimizer.state, optimizer.param_groups = own

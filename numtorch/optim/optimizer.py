"""The base class of optimizers: parameter groups, per-parameter state, and saving both."""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from numtorch.autograd import enable_grad, no_grad
from numtorch.autograd.tensor_methods import clear_gradients
from numtorch.core.tensor import Tensor

ParamsT = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
Group = dict[str, Any]


class _Required:
    def __repr__(self) -> str:
        return "<required parameter>"


required = _Required()  # the default of an option that every group must set


def _check_not_negative(optimizer: Optimizer, **options: float | Tensor) -> None:
    for name, value in options.items():
        if isinstance(value, str):  # as YAML reads 1e-3
            raise TypeError(f"{type(optimizer).__name__}(): {name} must be a number, got the string {value!r}")
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(f"{type(optimizer).__name__}(): a tensor {name} must have one element")
        if not float(value) >= 0:
            raise ValueError(f"{type(optimizer).__name__}(): {name} must be at least 0, got {value}")


def _adapted(value: Any, parameter: Tensor) -> Any:
    """Loaded state, on the parameter's device and in its dtype."""
    if isinstance(value, Tensor):
        return value.to(parameter.device, parameter.dtype if parameter.is_floating_point() else None)
    if isinstance(value, dict):  # a count of steps would not be exact in half precision
        return {key: item if key == "step" else _adapted(item, parameter) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_adapted(item, parameter) for item in value)
    return value


class Optimizer:
    """`params` holds tensors, (name, tensor) pairs, or groups: dicts of "params" and options that override `defaults`.

    A subclass defines `step`, and keeps what it must remember about a parameter in `state[parameter]`.
    """

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError(f"{type(self).__name__}(): params must be an iterable of Tensors or dicts, not a Tensor")
        self.defaults = defaults
        self.state: defaultdict[Any, Any] = defaultdict(dict)
        self.param_groups: list[Group] = []
        given: list[Any] = list(params)
        if not given:
            raise ValueError(f"{type(self).__name__}(): got an empty parameter list")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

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
            if not parameter.is_leaf:
                raise ValueError("cannot optimize a non-leaf Tensor")
        distinct = set(map(id, parameters))
        if len(distinct) < len(parameters):
            warnings.warn("a parameter group has duplicate parameters, which each step updates twice", stacklevel=3)
        if not distinct.isdisjoint(map(id, self._all_parameters())):
            raise ValueError("some parameters appear in more than one parameter group")

    def _all_parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop every parameter's gradient, or fill it with zeros. A step skips parameters that have none."""
        for group in self.param_groups:
            clear_gradients(group["params"], set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters once. A `closure` computes the gradients first, and what it returns is returned."""
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        with no_grad():
            for group in self.param_groups:
                self._update(group)
        return loss

    def _update(self, group: Group) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define step()")

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, with each parameter replaced by its number. The state is not copied."""
        numbers: dict[int, int] = {}
        for number, parameter in enumerate(self._all_parameters()):
            numbers.setdefault(id(parameter), number)
        return {
            "state": {numbers[id(key)] if isinstance(key, Tensor) else key: kept for key, kept in self.state.items()},
            "param_groups": [
                {**group, "params": [numbers[id(p)] for p in group["params"]]} for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a `state_dict`. Parameters are matched by position."""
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
        for key, kept in state_dict["state"].items():
            state[parameters.get(key, key)] = _adapted(kept, parameters[key]) if key in parameters else kept
        self.__setstate__({"state": state, "param_groups": groups})

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "state": self.state, "param_groups": self.param_groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for group in self.param_groups:  # what an earlier release saved lacks the later options
            group.update({name: default for name, default in self.defaults.items() if name not in group})

    def __repr__(self) -> str:
        groups = [
            f"\nParameter Group {number}\n"
            + "".join(f"    {name}: {group[name]}\n" for name in sorted(group) if name != "params")
            for number, group in enumerate(self.param_groups)
        ]
        return f"{type(self).__name__} ({''.join(groups)})"

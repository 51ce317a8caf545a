"""A module's tensors as one flat dict, and back."""

from __future__ import annotations

import warnings
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

from numtorch import __future__
from numtorch.aten.tensor.swapping import swap_tensors
from numtorch.autograd import no_grad
from numtorch.core import Tensor
from numtorch.nn.modules._handles import Hook, HookHandle, Hooks
from numtorch.nn.modules._members import Members
from numtorch.nn.parameter import Parameter, is_lazy

EXTRA_STATE = "_extra_state"
_HOOK_TABLES = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not self.missing_keys and not self.unexpected_keys:
            return "<All keys matched successfully>"
        return f"_IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


class _WrappedHook:
    """A hook that is given its module first, which it holds weakly so as to make no cycle."""

    def __init__(self, hook: Hook, module: object = None) -> None:
        self.__setstate__({"hook": hook, "with_module": module is not None, "module": module})

    def __call__(self, *args: Any) -> Any:
        return self.hook(self.module(), *args) if self.with_module else self.hook(*args)

    def __getstate__(self) -> dict[str, Any]:
        return {"hook": self.hook, "with_module": self.with_module} | {"module": self.with_module and self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.hook, self.with_module = state["hook"], state["with_module"]
        self.module: Any = weakref.ref(state["module"]) if self.with_module else None


_WrappedHook.__module__ = "numtorch.nn.modules.module"  # where PyTorch's pickles look for it


class Stateful(Members):
    """The part of `Module` that saves and loads. Subclasses override the per-module steps, as they do PyTorch's."""

    _version = 1  # of the class's saved form; `_load_from_state_dict` is told which one it is reading
    _state_dict_hooks: Hooks
    _state_dict_pre_hooks: Hooks
    _load_state_dict_pre_hooks: Hooks
    _load_state_dict_post_hooks: Hooks

    def _init_state_hooks(self) -> None:
        self._with_mirrors.update({name: OrderedDict() for name in _HOOK_TABLES})

    def register_state_dict_pre_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(module, prefix, keep_vars)` before `state_dict` reads this module."""
        return HookHandle(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(module, state_dict, prefix, local_metadata)` afterwards. It may change the dict in place."""
        return HookHandle(self._state_dict_hooks, hook)

    _register_state_dict_hook = register_state_dict_post_hook  # whose hooks may also return another dict

    def _register_load_state_dict_pre_hook(self, hook: Hook, with_module: bool = False) -> HookHandle:
        return HookHandle(self._load_state_dict_pre_hooks, _WrappedHook(hook, self if with_module else None))

    def register_load_state_dict_pre_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(module, *the arguments of _load_from_state_dict)` before this module is loaded."""
        return self._register_load_state_dict_pre_hook(hook, True)

    def register_load_state_dict_post_hook(self, hook: Hook) -> HookHandle:
        """Call `hook(module, incompatible_keys)` after it and its children are. It may change the lists of keys."""
        return HookHandle(self._load_state_dict_post_hooks, hook)

    def get_extra_state(self) -> Any:
        """Override this and `set_extra_state` to keep any picklable object in the state dict."""
        raise RuntimeError(f"{self._get_name()} does not define get_extra_state()")

    def set_extra_state(self, state: Any) -> None:
        """Receives what `get_extra_state` returned."""
        raise RuntimeError(f"{self._get_name()} does not define set_extra_state()")

    def _saved_tensors(self) -> dict[str, Tensor]:
        return {
            name: tensor
            for name, tensor in (*self._parameters.items(), *self._buffers.items())
            if tensor is not None and name not in self._non_persistent_buffers_set
        }

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, tensor in self._saved_tensors().items():
            destination[prefix + name] = tensor if keep_vars or is_lazy(tensor) else tensor.detach()
        if type(self).get_extra_state is not Stateful.get_extra_state:
            destination[prefix + EXTRA_STATE] = self.get_extra_state()

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
        """The parameters and persistent buffers by dotted path. They share memory with the module's own."""
        if destination is None:
            destination = OrderedDict()
            vars(destination)["_metadata"] = OrderedDict()
        local_metadata = {"version": self._version}
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]] = local_metadata
        for hook in self._state_dict_pre_hooks.values():
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in self._state_dict_hooks.values():
            if (replacement := hook(self, destination, prefix, local_metadata)) is not None:
                destination = replacement
        return destination

    def _load_tensor(self, name: str, tensor: Tensor, value: Any, assign: bool) -> None:
        if hasattr(tensor, "_describe") and type(value) is type(tensor) and value.shape == tensor.shape:
            return setattr(self, name, value)  # packed weights are never written, and so can be shared
        if not isinstance(value, Tensor):
            raise TypeError(f"expected a Tensor, got {type(value).__name__}")
        if is_lazy(tensor) and is_lazy(value):
            return
        if not is_lazy(tensor) and tensor.ndim == 0 and value.shape == (1,):
            value = value[0]
        if not is_lazy(tensor) and value.shape != tensor.shape:
            raise ValueError(f"size mismatch: the shape is {list(value.shape)}, and the model's {list(tensor.shape)}")
        if __future__.get_swap_module_params_on_conversion():
            with no_grad():
                loaded = tensor.module_load(value, assign=assign)
            if loaded is tensor or loaded is value:
                raise RuntimeError("module_load() must return a new tensor. Call detach() on its result.")
            swap_tensors(tensor, Parameter(loaded, tensor.requires_grad) if isinstance(tensor, Parameter) else loaded)
        elif not assign:
            if tensor.is_meta and not value.is_meta:
                warnings.warn(
                    f'load_state_dict(): "{name}" is on the meta device, so nothing is loaded into it. '
                    "Pass assign=True, or call to_empty() first.",
                    stacklevel=2,
                )
            with no_grad():
                tensor.copy_(value)
        elif isinstance(tensor, Parameter):
            parameter = value if isinstance(value, Parameter) else Parameter(value, requires_grad=False)
            setattr(self, name, parameter.requires_grad_(tensor.requires_grad))
        else:
            setattr(self, name, value)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module's own entries, not its children's, and append to the lists what does not fit."""
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        tensors, assign = self._saved_tensors(), local_metadata.get("assign_to_params_buffers", False)
        for name, tensor in tensors.items():
            if prefix + name in state_dict:
                try:
                    self._load_tensor(name, tensor, state_dict[prefix + name], assign)
                except (TypeError, ValueError, RuntimeError) as error:
                    error_msgs.append(f'"{prefix}{name}": {error}.')
        expected = list(tensors)
        if type(self).set_extra_state is not Stateful.set_extra_state:
            expected.append(EXTRA_STATE)
            if prefix + EXTRA_STATE in state_dict:
                self.set_extra_state(state_dict[prefix + EXTRA_STATE])
        if strict:
            missing_keys += [prefix + name for name in expected if prefix + name not in state_dict]
            for key in state_dict:
                name, dot, _ = key.removeprefix(prefix).partition(".")
                if key.startswith(prefix) and name not in (self._modules if dot else expected):
                    unexpected_keys.append(key)

    def _load_tree(
        self,
        entries: dict[str, Any],
        prefix: str,
        metadata: Any,
        assign: bool,
        keys: IncompatibleKeys,
        errors: list[str],
    ) -> None:
        local_metadata = metadata.get(prefix[:-1], {}) | ({"assign_to_params_buffers": True} if assign else {})
        self._load_from_state_dict(entries, prefix, local_metadata, True, *keys, errors)
        for name, child in self._modules.items():
            if child is not None:
                path = f"{prefix}{name}."
                own = {key: value for key, value in entries.items() if key.startswith(path)}
                child._load_tree(own, path, metadata, assign, keys, errors)
        for hook in self._load_state_dict_post_hooks.values():
            if hook(self, keys) is not None:
                raise AssertionError(
                    "a hook after load_state_dict() must return None, and may change the keys in place"
                )

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy in the values of a `state_dict`; with `assign`, take its tensors themselves.

        If `strict`, the keys must be exactly this module's. Otherwise those that are not are returned.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"load_state_dict(): expected a mapping, got {type(state_dict).__name__}")
        keys, metadata = IncompatibleKeys([], []), getattr(state_dict, "_metadata", None) or {}
        errors: list[str] = []
        self._load_tree(dict(state_dict), "", metadata, assign, keys, errors)
        for kind, found in (("Unexpected", keys.unexpected_keys), ("Missing", keys.missing_keys)):
            if strict and found:
                errors.insert(0, f"{kind} key(s) in state_dict: " + ", ".join(f'"{key}"' for key in found) + ".")
        if errors:
            raise RuntimeError("\n\t".join([f"load_state_dict(): cannot load into {self._get_name()}:", *errors]))
        return keys

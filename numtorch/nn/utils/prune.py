"""Pruning: a mask sets some of a parameter's elements to zero.

A pruned `weight` is an ordinary attribute. A hook computes it before each call, from the parameter `weight_orig` and
the buffer `weight_mask`. An `amount` is a count if an int and a fraction if a float, of what is not yet pruned.
"""

from __future__ import annotations

import abc
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

from numtorch.aten.factories.constants import ones_like
from numtorch.aten.random.factories import rand
from numtorch.aten.shape.cat import cat
from numtorch.core import Tensor
from numtorch.nn.modules.module import Module

__all__ = [
    "BasePruningMethod", "CustomFromMask", "Identity", "L1Unstructured", "LnStructured", "PruningContainer",
    "RandomStructured", "RandomUnstructured", "custom_from_mask", "global_unstructured", "identity", "is_pruned",
    "l1_unstructured", "ln_structured", "random_structured", "random_unstructured", "remove",
]  # fmt: skip


def _validate_pruning_amount_init(amount: float) -> None:
    if not isinstance(amount, numbers.Real):
        raise TypeError(f"prune: amount must be an int or a float, not {type(amount).__name__}")
    if not (amount >= 0 if isinstance(amount, numbers.Integral) else 0 <= amount <= 1):
        raise ValueError(f"prune: amount must be a count, or a fraction from 0 to 1; got {amount}")


def _validate_pruning_amount(amount: float, tensor_size: int) -> None:
    if isinstance(amount, numbers.Integral) and amount > tensor_size:
        raise ValueError(f"prune: amount={amount} is more than the {tensor_size} that are there to prune")


def _compute_nparams_toprune(amount: float, tensor_size: int) -> int:
    return int(amount) if isinstance(amount, numbers.Integral) else round(amount * tensor_size)


def _count(amount: float, size: int) -> int:
    _validate_pruning_amount(amount, size)
    return _compute_nparams_toprune(amount, size)


def _other_dims(t: Tensor, dim: int) -> list[int]:
    if t.ndim < 2:
        raise ValueError(f"structured pruning needs a tensor of 2 or more dimensions, got shape {list(t.shape)}")
    if not -t.ndim <= dim < t.ndim:
        raise IndexError(f"prune: a tensor of shape {list(t.shape)} has no dimension {dim}")
    return [each for each in range(t.ndim) if each != dim % t.ndim]


def _compute_norm(t: Tensor, n: Any, dim: int) -> Tensor:
    return t.norm(p=n, dim=_other_dims(t, dim))


def _checked_scores(t: Tensor, scores: Tensor | None) -> Tensor:
    if scores is not None and scores.shape != t.shape:
        raise AssertionError(f"prune: importance_scores must have the shape {list(t.shape)}, not {list(scores.shape)}")
    return t if scores is None else scores


def _hook_key(module: Module, name: str) -> int | None:
    hooks = module._forward_pre_hooks.items()
    return next((key for key, hook in hooks if isinstance(hook, BasePruningMethod) and hook._tensor_name == name), None)


class BasePruningMethod(abc.ABC):
    """A subclass defines `compute_mask` and `PRUNING_TYPE`. An instance is a forward pre-hook.

    The type says what `compute_mask` is shown of a tensor that is pruned already: the elements that are left
    ("unstructured"), the channels along `self.dim` that are left ("structured"), or all ("global").
    """

    PRUNING_TYPE: str
    _tensor_name: str

    def __call__(self, module: Module, inputs: Any) -> None:
        setattr(module, self._tensor_name, self.apply_mask(module))

    @abc.abstractmethod
    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """`default_mask` with more zeros, chosen by the scores in `t`."""

    def _parts(self, module: Module) -> tuple[Tensor, Tensor]:
        if getattr(self, "_tensor_name", None) is None:
            raise AssertionError(f"this {type(self).__name__} has not been applied to a module")
        return getattr(module, f"{self._tensor_name}_orig"), getattr(module, f"{self._tensor_name}_mask")

    def apply_mask(self, module: Module) -> Tensor:
        """The module's original tensor times its mask."""
        original, mask = self._parts(module)
        return mask.to(original.dtype) * original

    @classmethod
    def apply(
        cls, module: Module, name: str, *args: Any, importance_scores: Tensor | None = None, **kwargs: Any
    ) -> BasePruningMethod:
        """Prune a parameter with `cls(*args, **kwargs)`, and return its hook. A failure leaves the module as it was."""
        method: BasePruningMethod = cls(*args, **kwargs)
        method._tensor_name = name
        tensor, key = getattr(module, name), _hook_key(module, name)
        scores = _checked_scores(tensor, importance_scores)
        if key is None:
            mask = method.compute_mask(scores, default_mask=ones_like(tensor))
            module.register_parameter(f"{name}_orig", tensor)
            delattr(module, name)
        else:
            earlier: Any = module._forward_pre_hooks[key]
            history = earlier if isinstance(earlier, PruningContainer) else PruningContainer(earlier)
            mask = _combined(method, scores, getattr(module, f"{name}_mask").detach())
            history.add_pruning_method(method)
            method = history
            del module._forward_pre_hooks[key]
        module.register_buffer(f"{name}_mask", mask)
        method(module, ())
        module.register_forward_pre_hook(method)
        return method

    def prune(self, t: Tensor, default_mask: Tensor | None = None, importance_scores: Tensor | None = None) -> Tensor:
        """A pruned copy of a tensor."""
        mask = ones_like(t) if default_mask is None else default_mask
        return t * self.compute_mask(_checked_scores(t, importance_scores), default_mask=mask)

    def remove(self, module: Module) -> None:
        """Write the zeros into the original, and give that its name back."""
        original, _ = self._parts(module)
        original.data = self.apply_mask(module).data
        for suffix in ("_orig", "_mask"):
            delattr(module, self._tensor_name + suffix)
        setattr(module, self._tensor_name, original)


def _combined(method: Any, scores: Tensor, old_mask: Tensor) -> Tensor:
    """The mask after the method has pruned some of what `old_mask` has left."""
    mask = old_mask.to(scores.dtype, copy=True).contiguous()
    left: Any
    if method.PRUNING_TYPE == "unstructured":
        left = mask == 1
    elif method.PRUNING_TYPE == "structured":
        channels = mask.sum(_other_dims(scores, method.dim)) != 0
        left = (*[slice(None)] * (method.dim % scores.ndim), channels)
    elif method.PRUNING_TYPE == "global":
        left = ...
    else:
        raise ValueError(f"PRUNING_TYPE must be 'unstructured', 'structured' or 'global', not {method.PRUNING_TYPE!r}")
    mask[left] = method.compute_mask(scores[left], default_mask=mask[left]).to(mask.dtype)
    return mask


class PruningContainer(BasePruningMethod):
    """The methods with which one tensor has been pruned, in order."""

    def __init__(self, *args: BasePruningMethod) -> None:
        self._pruning_methods: tuple[BasePruningMethod, ...] = ()
        if args:
            self._tensor_name = args[0]._tensor_name
        for method in args:
            self.add_pruning_method(method)

    def add_pruning_method(self, method: BasePruningMethod) -> None:
        """Append a method for the same tensor."""
        if not isinstance(method, BasePruningMethod):
            raise TypeError(f"add_pruning_method(): expected a BasePruningMethod, got {type(method).__name__}")
        if method._tensor_name != self._tensor_name:
            raise ValueError(f"a container for {self._tensor_name!r} cannot take a method for {method._tensor_name!r}")
        self._pruning_methods += (method,)

    def __len__(self) -> int:
        return len(self._pruning_methods)

    def __iter__(self) -> Iterator[BasePruningMethod]:
        return iter(self._pruning_methods)

    def __getitem__(self, idx: int) -> BasePruningMethod:
        return self._pruning_methods[idx]

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        """The last method's mask. `default_mask` stands for the earlier ones."""
        return _combined(self[-1], t, default_mask)


class Identity(BasePruningMethod):
    """Prunes nothing, but gives the parameter a mask."""

    PRUNING_TYPE = "unstructured"

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        return default_mask


class _Unstructured(BasePruningMethod):
    PRUNING_TYPE = "unstructured"

    def __init__(self, amount: float) -> None:
        _validate_pruning_amount_init(amount)
        self.amount = amount

    @abc.abstractmethod
    def _choose(self, t: Tensor, count: int) -> Tensor:
        """The flat indices of the elements to prune."""

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        mask = default_mask.flatten().clone()
        if count := _count(self.amount, t.numel()):
            mask[self._choose(t.detach(), count)] = 0
        return mask.view(default_mask.shape)


class RandomUnstructured(_Unstructured):
    """Prunes elements at random."""

    def _choose(self, t: Tensor, count: int) -> Tensor:
        return t.new_empty(t.shape).uniform_().flatten().topk(count).indices


class L1Unstructured(_Unstructured):
    """Prunes the elements of least magnitude."""

    def _choose(self, t: Tensor, count: int) -> Tensor:
        return t.abs().flatten().topk(count, largest=False).indices


class _Structured(BasePruningMethod):
    PRUNING_TYPE = "structured"

    def __init__(self, amount: float, dim: int = -1) -> None:
        _validate_pruning_amount_init(amount)
        self.amount, self.dim = amount, dim

    @abc.abstractmethod
    def _scores(self, t: Tensor) -> Tensor:
        """One for each channel. The highest stay."""

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        _other_dims(t, self.dim)
        size = t.shape[self.dim]
        if not (count := _count(self.amount, size)):
            return default_mask
        kept = self._scores(t.detach()).topk(size - count).indices.to(t.device)
        return t.new_zeros(t.shape).index_fill_(self.dim, kept, 1) * default_mask.to(t.dtype)


class RandomStructured(_Structured):
    """Prunes whole channels along `dim` at random."""

    def _scores(self, t: Tensor) -> Tensor:
        return rand(t.shape[self.dim])


class LnStructured(_Structured):
    """Prunes the channels along `dim` that have the least `n`-norm."""

    def __init__(self, amount: float, n: Any, dim: int = -1) -> None:
        super().__init__(amount, dim)
        self.n = n

    def _scores(self, t: Tensor) -> Tensor:
        return _compute_norm(t, self.n, self.dim)


class CustomFromMask(BasePruningMethod):
    """Prunes where a given mask is zero."""

    PRUNING_TYPE = "global"

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def compute_mask(self, t: Tensor, default_mask: Tensor) -> Tensor:
        if self.mask.shape != default_mask.shape:
            raise AssertionError(f"prune: expected a mask of shape {list(t.shape)}, got {list(self.mask.shape)}")
        return default_mask * self.mask.to(default_mask.dtype)


def identity(module: Module, name: str) -> Module:
    """Give a parameter a mask of ones."""
    Identity.apply(module, name)
    return module


def random_unstructured(module: Module, name: str, amount: float) -> Module:
    """Prune a parameter's elements at random."""
    RandomUnstructured.apply(module, name, amount)
    return module


def l1_unstructured(module: Module, name: str, amount: float, importance_scores: Tensor | None = None) -> Module:
    """Prune the elements whose values, or scores, have the least magnitude."""
    L1Unstructured.apply(module, name, amount, importance_scores=importance_scores)
    return module


def random_structured(module: Module, name: str, amount: float, dim: int) -> Module:
    """Prune channels along `dim` at random."""
    RandomStructured.apply(module, name, amount, dim)
    return module


def ln_structured(
    module: Module, name: str, amount: float, n: Any, dim: int, importance_scores: Tensor | None = None
) -> Module:
    """Prune the channels along `dim` whose values, or scores, have the least `n`-norm."""
    LnStructured.apply(module, name, amount, n, dim, importance_scores=importance_scores)
    return module


def custom_from_mask(module: Module, name: str, mask: Tensor) -> Module:
    """Prune a parameter where `mask` is zero."""
    CustomFromMask.apply(module, name, mask)
    return module


def global_unstructured(
    parameters: Iterable[tuple[Module, str]],
    pruning_method: type[BasePruningMethod],
    importance_scores: dict[tuple[Module, str], Tensor] | None = None,
    **kwargs: Any,
) -> None:
    """Prune several parameters, given as (module, name), with `pruning_method(**kwargs)` as if they were one."""
    if not isinstance(importance_scores, dict | None):
        raise TypeError("global_unstructured(): importance_scores must be a dict from (module, name) to a tensor")
    method, places = pruning_method(**kwargs), list(parameters)
    if method.PRUNING_TYPE != "unstructured":
        raise TypeError(f"global_unstructured(): {pruning_method.__name__} is {method.PRUNING_TYPE}, not unstructured")
    scores, masks = [], []
    for module, name in places:
        tensor = getattr(module, name)
        scores.append(_checked_scores(tensor, (importance_scores or {}).get((module, name))).detach().flatten())
        masks.append(getattr(module, f"{name}_mask", ones_like(tensor)).flatten())
    parts = _combined(method, cat(scores), cat(masks)).split([len(mask) for mask in masks])
    for (module, name), part in zip(places, parts, strict=True):
        custom_from_mask(module, name, part.view_as(getattr(module, name)))


def remove(module: Module, name: str) -> Module:
    """Make the pruning permanent: the parameter keeps its zeros, and loses its mask and its hook."""
    if (key := _hook_key(module, name)) is None:
        raise ValueError(f"remove(): {name!r} of this {type(module).__name__} is not pruned")
    hook: Any = module._forward_pre_hooks.pop(key)
    hook.remove(module)
    return module


def is_pruned(module: Module) -> bool:
    """Whether this module, or one below it, has a pruned parameter."""
    hooks = (hook for each in module.modules() for hook in each._forward_pre_hooks.values())
    return any(isinstance(hook, BasePruningMethod) for hook in hooks)

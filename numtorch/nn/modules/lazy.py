"""Modules that learn their parameters' shapes from their first input, or from a state dict."""

from __future__ import annotations

from typing import Any

from numtorch.nn.parameter import is_lazy


class LazyModuleMixin:
    """Put this before the module's class, and define `initialize_parameters`, which takes what `forward` does."""

    cls_to_become: Any = None

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._load_hook = self.register_load_state_dict_pre_hook(LazyModuleMixin._lazy_load_hook)
        self._initialize_hook = self.register_forward_pre_hook(LazyModuleMixin._infer_parameters, with_kwargs=True)

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define initialize_parameters()")

    def has_uninitialized_params(self: Any) -> bool:
        """Whether any parameter or buffer still waits for its shape."""
        return any(map(is_lazy, (*self._parameters.values(), *self._buffers.values())))

    def _materialize(self: Any, **shapes: Any) -> None:
        """Tensors that a state dict has already filled keep their values."""
        if self.has_uninitialized_params():
            for name, shape in shapes.items():
                if is_lazy(tensor := getattr(self, name)):
                    tensor.materialize(shape)
            self.reset_parameters()

    def _lazy_load_hook(self: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, tensor in (*self._parameters.items(), *self._buffers.items()):
            if is_lazy(tensor) and (given := state_dict.get(prefix + name)) is not None and not is_lazy(given):
                tensor.materialize(given.shape)

    def _infer_parameters(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.initialize_parameters(*args, **kwargs)
        if self.has_uninitialized_params():
            raise RuntimeError(f"{self._get_name()}.initialize_parameters() left a tensor without a shape")
        for name in ("_load_hook", "_initialize_hook"):
            vars(self).pop(name).remove()
        self.__class__ = self.cls_to_become or type(self)

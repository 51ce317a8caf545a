"""Dynamic quantisation of linear layers. There are no quantised tensors, and so none of the static kind."""

from __future__ import annotations

import copy
from typing import Any, TypeVar

from numtorch import dtypes, nn
from numtorch.autograd.grad_mode import no_grad
from numtorch.core import Tensor
from numtorch.errors import explain_missing_names, not_supported
from numtorch.nn._packed import PackedParameter, can_pack

M = TypeVar("M", bound=nn.Module)

__all__ = ["DynamicQuantizedLinear", "quantize_dynamic"]


class DynamicQuantizedLinear(nn.Linear):
    """What `quantize_dynamic` makes of a Linear. No gradient passes it."""

    def forward(self, input: Tensor) -> Tensor:
        """Each row of the input is quantised as it comes."""
        with no_grad():
            return super().forward(input)


def _is_chosen(name: str, module: nn.Module, chosen: Any) -> bool:
    return type(module) in chosen or any(f"{name}.".startswith(f"{each}.") or each == "" for each in chosen)


def quantize_dynamic(
    model: M, qconfig_spec: Any = None, dtype: Any = dtypes.qint8, mapping: Any = None, inplace: bool = False
) -> M:
    """The model in eval mode, with the weights of its linear layers in `qint8`, or rounded to `float16`.

    `qconfig_spec` is a set of classes, and of submodules' names. Layers of other classes stay as they are.
    """
    if mapping is not None or not isinstance(qconfig_spec, set | None):
        raise not_supported("quantize_dynamic(): a mapping, or a qconfig_spec that is no set,")
    if dtype is not dtypes.qint8 and dtype is not dtypes.float16:
        raise ValueError(f"quantize_dynamic(): dtype must be qint8 or float16, got {dtype}")
    model = (model if inplace else copy.deepcopy(model)).eval()
    for name, module in model.named_modules():
        if type(module) is nn.Linear and _is_chosen(
            name, module, {nn.Linear} if qconfig_spec is None else qconfig_spec
        ):
            if not can_pack(weight := module.weight.detach()):
                raise RuntimeError(f"quantize_dynamic(): {name} has no weight of float32 or halves on the CPU")
            is_rounded = dtype is dtypes.float16
            weight = weight.clamp(-65504, 65504).half().to(weight.dtype) if is_rounded else weight
            module.__class__, module.weight = (
                DynamicQuantizedLinear,
                PackedParameter(weight, "float32" if is_rounded else "int8"),
            )
            module.weight.pack()
    return model


explain_missing_names(__name__)

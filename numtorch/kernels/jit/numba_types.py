"""Numba's view of the values in `lang`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.imputils import lower_constant
from numba.core.typeconv import Conversion
from numba.extending import models, register_model, typeof_impl

from numtorch import dtypes
from numtorch.dtypes import DType
from numtorch.kernels.jit.lang import Static
from numtorch.kernels.jit.llvm_printer import element_type


class HalfType(types.Type):
    """What a pointer to halves points to. It becomes a float32 wherever it is used, and stores any float."""

    def __init__(self, element: DType) -> None:
        self.element = element
        super().__init__(f"stored {element._name}")

    def can_convert_to(self, context: Any, other: Any) -> Conversion | None:
        return {types.float32: Conversion.promote, types.float64: Conversion.safe}.get(other)

    def can_convert_from(self, context: Any, other: Any) -> Conversion | None:
        return Conversion.unsafe if isinstance(other, types.Float | types.Integer) else None

    def unify(self, context: Any, other: Any) -> Any:
        return context.unify_pairs(types.float32, other)


@register_model(HalfType)
class _HalfModel(models.PrimitiveModel):
    def __init__(self, manager: Any, half: HalfType) -> None:
        super().__init__(manager, half, element_type(half.element))


NUMBER_TYPES = {
    dtype: HalfType(dtype)
    if dtype in dtypes.HALVES
    else types.boolean
    if dtype is dtypes.bool
    else getattr(types, dtype._name)
    for dtype in dtypes.ALL
    if not dtype.is_complex
}
DTYPES = {numba_type: dtype for dtype, numba_type in NUMBER_TYPES.items()}


class VectorType(types.Type):
    def __init__(self, element: DType, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"vector({element._name}, {lanes})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(element_type(vector.element), vector.lanes))


class StaticType(types.Dummy):
    def __init__(self, value: Hashable) -> None:
        self.value = value
        super().__init__(f"static({value!r})")


class BodyType(types.Dummy):
    """A loop body, known to Numba only by the name of its function."""

    def __init__(self, symbol: str) -> None:
        self.symbol = symbol
        super().__init__(symbol)


register_model(StaticType)(models.OpaqueModel)
register_model(BodyType)(models.OpaqueModel)
typeof_impl.register(Static)(lambda static, _: StaticType(static.value))
lower_constant(StaticType)(lambda context, *_: context.get_dummy_value())

"""The functions that a checkpoint's pickle calls to make tensors. Their arguments are untrusted."""

from __future__ import annotations

from typing import Any

from numtorch.aten.memory.copying import as_leaf
from numtorch.aten.sparse.construction import _rebuild_sparse_tensor
from numtorch.aten.sparse.tensor import INDEX_NAMES
from numtorch.aten.tensor.storages import TypedStorage
from numtorch.aten.tensor.wrapper_subclasses import _rebuild_wrapper_subclass
from numtorch.core import META, Tensor, allocate, wrap
from numtorch.core.formats import Layout, strided
from numtorch.core.spec import CONJ, NEG, Spec, make_spec
from numtorch.core.wrappers import is_wrapper
from numtorch.dtypes import DType, as_dtype
from numtorch.nn._packed import _rebuild_packed_v1
from numtorch.nn.parameter import Parameter
from numtorch.serialization._errors import CheckpointError


def _spec(size: Any, stride: Any, offset: Any, dtype: Any, device: Any) -> Spec:
    are_lists = all(isinstance(each, tuple | list) for each in (size, stride)) and len(size) == len(stride)
    if not are_lists or not all(type(number) is int and number >= 0 for number in (*size, *stride, offset)):
        raise CheckpointError("a tensor's sizes, strides and offset are not all whole numbers of 0 or more")
    return make_spec(tuple(size), tuple(stride), as_dtype(dtype), device)


def tensor_v3(
    storage: Any, offset: Any, size: Any, stride: Any, requires_grad: Any, hooks: Any, dtype: DType, pending: Any = None
) -> Tensor:
    """`pending` says whether PyTorch still owed the values a conjugation or a negation."""
    if not isinstance(storage, TypedStorage):
        raise CheckpointError(f"a tensor's storage is a {type(storage).__name__}")
    memory = storage.untyped()
    spec = _spec(size, stride, offset, dtype, memory.device)
    if memory.device is META and not memory.nbytes():  # lazy loaders pass an empty one, to learn the tensor's shape
        memory = allocate(spec.reshaped([offset + spec.nbytes // dtype.itemsize])).untyped_storage()
    start = offset * dtype.itemsize if spec.numel else min(offset * dtype.itemsize, memory.nbytes())
    if start + spec.nbytes > memory.nbytes():
        raise CheckpointError(
            f"a tensor of sizes {list(size)}, strides {list(stride)} and offset {offset} reaches outside its storage, "
            f"which has {memory.nbytes() // dtype.itemsize} elements"
        )
    if pending:
        is_conj = bool(pending.get("conj")) and dtype.is_complex
        spec = spec.with_math_bits(CONJ * is_conj | NEG * bool(pending.get("neg")))
    # Its own version, because sharing a storage does not make one loaded tensor a view of another.
    return as_leaf(wrap(spec, memory._with_own_version(), memory._address + start), bool(requires_grad))


def tensor_v2(storage: Any, offset: Any, size: Any, stride: Any, requires_grad: Any, hooks: Any, *rest: Any) -> Tensor:
    return tensor_v3(storage, offset, size, stride, requires_grad, hooks, storage.dtype, *rest)


def tensor_v1(storage: Any, offset: Any, size: Any, stride: Any) -> Tensor:
    return tensor_v2(storage, offset, size, stride, False, None)


def meta_tensor(dtype: Any, size: Any, stride: Any, requires_grad: Any) -> Tensor:
    return as_leaf(allocate(_spec(size, stride, 0, dtype, META)), bool(requires_grad))


def with_state(tensor: Any, state: Any) -> Any:
    """Restore attributes. None may be one of Tensor's own, such as its address."""
    if isinstance(state, tuple) and len(state) == 5:  # a Variable of PyTorch 0.3: data, grad, hooks and two flags
        tensor.data = state[0]
        return tensor.requires_grad_(bool(state[3]))
    if hasattr(type(tensor), "__setstate__"):
        tensor.__setstate__(state)
        return tensor
    return set_attributes(tensor, state)


def set_attributes(tensor: Any, state: Any) -> Any:
    for attributes in state if isinstance(state, tuple) else (state,):
        for name, value in (attributes or {}).items():
            if hasattr(Tensor, name) and (name.startswith("_") or not callable(getattr(Tensor, name))):
                raise CheckpointError(f"a tensor has an attribute named {name!r}, which is one of Tensor's own")
            setattr(tensor, name, value)
    return tensor


def parameter(data: Any, requires_grad: Any, hooks: Any, state: Any = None) -> Tensor:
    return with_state(Parameter(data, bool(requires_grad)), state)


def of_class(rebuild: Any, cls: Any, arguments: Any, state: Any) -> Tensor:
    if rebuild not in (tensor_v2, tensor_v3, meta_tensor, _rebuild_wrapper_subclass, _rebuild_sparse_tensor):
        raise CheckpointError(f"a tensor is to be made by {rebuild!r}")
    return from_type(rebuild, cls, arguments, state)


def from_type(rebuild: Any, cls: Any, arguments: Any, state: Any) -> Tensor:
    """`of_class`, for a caller that trusts `rebuild`."""
    if is_wrapper(plain := rebuild(*arguments)):
        return with_state(plain, state)
    return with_state(Tensor._make_subclass(cls, plain, plain.requires_grad), state)  # type: ignore[attr-defined]


def parameter_with_state(data: Any, requires_grad: Any, hooks: Any, state: Any) -> Tensor:
    return parameter(data, requires_grad, hooks, state)


def layout(name: Any) -> Layout:
    for each in (strided, *INDEX_NAMES):
        if name == repr(each):
            return each
    raise CheckpointError(f"numtorch lacks the layout {name}")


BY_NAME = {
    "torch._utils._rebuild_tensor": tensor_v1,
    "torch._utils._rebuild_tensor_v2": tensor_v2,
    "torch._utils._rebuild_tensor_v3": tensor_v3,
    "torch._utils._rebuild_meta_tensor_no_storage": meta_tensor,
    "torch._utils._rebuild_parameter": parameter,
    "torch._utils._rebuild_parameter_with_state": parameter_with_state,
    "torch._utils._rebuild_sparse_tensor": _rebuild_sparse_tensor,
    "torch._utils._rebuild_wrapper_subclass": _rebuild_wrapper_subclass,
    "torch._tensor._rebuild_from_type_v2": of_class,
    "torch.serialization._get_layout": layout,
    "torch._rebuild_packed_v1": _rebuild_packed_v1,  # numtorch's own
}

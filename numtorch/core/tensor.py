"""The Tensor class: its fields, and what can be read from them without an op.

Its other methods are attached by `autograd` and `ops`, so that this layer need not import them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from numtorch.core.device import CPU, META, Device
from numtorch.core.dispatch_keys import IN_INFERENCE, local
from numtorch.core.shapes import Size
from numtorch.core.spec import Spec
from numtorch.core.storage import Storage
from numtorch.dtypes import DType

F = TypeVar("F", bound=Callable[..., Any])
_new = object.__new__


class Tensor:
    """A strided view of a storage."""

    __slots__ = (
        "_spec",
        "_storage",
        "_offset",
        "_cached_ptr",
        "_keys",
        "_edge",
        "_grad",
        "_base",
        "_base_edge",
        "_accumulator",
        "_detached_at",
        "__dict__",
        "__weakref__",
    )
    _spec: Spec
    _storage: Storage
    _offset: int  # from the start of the storage to the first element, in bytes
    _ptr: int  # the address of the first element; read-only, and as a rule `_cached_ptr`: see `core.relocation`
    _cached_ptr: int
    _keys: int
    _edge: Any  # where its gradient goes: an `autograd.node.Edge`, or None
    _grad: Tensor | None
    _base: Tensor | None  # for a view, the tensor that it is a view of, itself no view
    _base_edge: Any  # for a view, its base's edge when its own was made
    _accumulator: Any  # a leaf's node, which keeps its hooks while it is frozen; unset until it first requires grad
    _detached_at: int  # its version when it last lost its history; unset until then

    __array_priority__ = 1000  # so that `array + tensor` asks the tensor
    __hash__ = object.__hash__

    @property
    def shape(self) -> Size:
        return self._spec.size

    @property
    def ndim(self) -> int:
        return self._spec.ndim

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def device(self) -> Device:
        return self._spec.device

    @property
    def is_cpu(self) -> bool:
        return self._spec.device is CPU

    @property
    def is_meta(self) -> bool:
        return self._spec.device is META

    @property
    def is_cuda(self) -> bool:
        return self._spec.device.type == "cuda"

    @property
    def itemsize(self) -> int:
        return self._spec.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._spec.numel * self._spec.dtype.itemsize

    @property
    def _version(self) -> int:
        return self._storage._version

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the size of one dimension."""
        try:
            return self._spec.size if dim is None else self._spec.shape[dim]
        except IndexError:
            raise IndexError(f"size(): dimension {dim} is out of range for a {self.ndim}-dim tensor") from None

    def stride(self, dim: int | None = None) -> Any:
        """The distance in elements between neighbours along each dimension, or along one."""
        try:
            return self._spec.strides if dim is None else self._spec.strides[dim]
        except IndexError:
            raise IndexError(f"stride(): dimension {dim} is out of range for a {self.ndim}-dim tensor") from None

    def dim(self) -> int:
        """The number of dimensions."""
        return self._spec.ndim

    def numel(self) -> int:
        """The number of elements."""
        return self._spec.numel

    def element_size(self) -> int:
        """The size of one element in bytes."""
        return self._spec.dtype.itemsize

    ndimension, nelement = dim, numel

    def is_floating_point(self) -> bool:
        """Whether the dtype is a real floating-point one."""
        return self._spec.dtype.is_floating_point

    def is_complex(self) -> bool:
        """Whether the dtype is a complex one."""
        return self._spec.dtype.is_complex

    def is_signed(self) -> bool:
        """Whether the dtype has negative values."""
        return self._spec.dtype.is_signed

    def data_ptr(self) -> int:
        """The address of the first element; 0 if there is none."""
        has_memory = self._spec.numel and self._storage._nbytes and self._spec.device is not META
        return self._storage._address + self._offset if has_memory else 0

    def storage_offset(self) -> int:
        """How many elements of the storage come before this tensor's first."""
        return self._offset // self._spec.dtype.itemsize

    def untyped_storage(self) -> Storage:
        """The bytes that this tensor and its views share."""
        return self._storage._root()

    def _shallow_copy(self) -> Tensor:
        """The same elements with no history, by no op. A wrapper's copy is a wrapper too."""
        return wrap_at(self._spec, self._storage, self._offset)

    def __len__(self) -> int:
        if not self._spec.ndim:
            raise TypeError("len() of a 0-d tensor")
        return self._spec.shape[0]

    if TYPE_CHECKING:

        def __init__(self, *args: Any, **kwargs: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...
        def _operator(self, *others: Any) -> Any: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _operator
        __floordiv__ = __mod__ = __pow__ = __rpow__ = __matmul__ = __neg__ = __abs__ = __invert__ = _operator
        __and__ = __or__ = __xor__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _operator
        __getitem__ = __setitem__ = __iter__ = __float__ = __int__ = __index__ = _operator


Tensor._ptr = Tensor._cached_ptr


def allocate(spec: Spec) -> Tensor:
    """An uninitialised tensor."""
    tensor = _new(Tensor)
    tensor._storage = storage = spec.allocator.allocate(spec.nbytes)
    tensor._offset = 0
    tensor._cached_ptr = storage._address
    tensor._spec = spec
    tensor._keys = spec.keys
    tensor._edge = tensor._grad = tensor._base = None
    if IN_INFERENCE and local.keys.is_inference:
        storage._is_inference = True
    return tensor


def wrap(spec: Spec, storage: Storage, ptr: int, cls: type[Tensor] = Tensor) -> Any:
    """A tensor over existing memory, with no history. The caller vouches that it lies inside the storage."""
    tensor = _new(cls)
    tensor._storage = storage
    tensor._offset = ptr - storage._address
    tensor._cached_ptr = ptr
    tensor._spec = spec
    tensor._keys = spec.keys
    tensor._edge = tensor._grad = tensor._base = None
    return tensor


def wrap_at(spec: Spec, storage: Storage, offset: int, cls: type[Tensor] = Tensor) -> Any:
    """`wrap`, so many bytes into the storage. Unlike an address, an offset stays right when the storage moves."""
    tensor = _new(cls)
    tensor._storage = storage
    tensor._offset = offset
    tensor._cached_ptr = storage._address + offset
    tensor._spec = spec
    tensor._keys = spec.keys
    tensor._edge = tensor._grad = tensor._base = None
    return tensor


def view_of(source: Tensor, spec: Spec, offset: int = 0) -> Tensor:
    """A view that starts `offset` bytes after `source` does, and that autograd follows when either is written to."""
    view = _new(Tensor)
    view._storage = source._storage
    if offset:
        view._offset, view._cached_ptr = source._offset + offset, source._cached_ptr + offset
    else:
        view._offset, view._cached_ptr = source._offset, source._cached_ptr
    view._spec = spec
    view._keys = spec.view_keys
    view._edge = view._grad = None
    base = source._base
    view._base = base = source if base is None else base
    view._base_edge = base._edge
    return view


def tensor_method(function: F) -> F:
    """Attach a function to Tensor, under its own name."""
    setattr(Tensor, function.__name__, function)
    return function


def tensor_method_named(name: str) -> Callable[[F], F]:
    """The same under another name, which the function takes, because `__torch_function__` handlers read it."""

    def attach(function: F) -> F:
        function.__name__ = function.__qualname__ = name
        return tensor_method(function)

    return attach

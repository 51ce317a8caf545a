"""Writing into existing tensors: version counts, and outputs that share memory with themselves or an input."""

from __future__ import annotations

from numtorch.core.dispatch_keys import WRAPPERS
from numtorch.core.spec import Spec
from numtorch.core.tensor import Tensor
from numtorch.core.warning import warn


def check_writable(op: str, output: Spec) -> None:
    if output.repeats:
        raise RuntimeError(
            f"{op}(): cannot write to a tensor of shape {list(output.shape)} and strides {output.strides}, in which "
            "several elements share one location. Call clone() on it first."
        )


def warn_of_repeats(op: str) -> None:
    warn(f"{op}(): writing to an expanded tensor changes every repeat. Call clone() first.", stacklevel=4)


def begin_write(op: str, output: Tensor) -> None:
    """Every op that writes into an existing tensor calls this first."""
    storage = output._storage
    if storage._is_read_only:  # such as a file mapped for reading, where a write would end the process
        raise RuntimeError(f"{op}(): the tensor shares memory with a read-only array. Call clone() on it first.")
    storage._version += 1


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Whether the address ranges meet. Interleaved tensors count as sharing, and those with no data do not."""
    if (a._keys | b._keys) & WRAPPERS:
        return a._storage == b._storage
    a_start, b_start = a._ptr, b._ptr
    return a_start < b_start + b._spec.nbytes and b_start < a_start + a._spec.nbytes and a._storage._address != 0


def readable_beside(op: str, output: Tensor, input: Tensor) -> Tensor:
    """`input`, or a copy of it, that an elementwise loop can read while it writes `output`.

    The very same elements are safe. A partial overlap of dense tensors is refused, as in PyTorch. Where gaps make the
    overlap hard to judge, PyTorch goes ahead and its result depends on the loop's order; we read from a copy.
    """
    if not shares_memory(output, input):
        return input
    written, read = output._spec, input._spec
    if output._ptr == input._ptr and written.dtype.itemsize == read.dtype.itemsize and _walk(written) == _walk(read):
        return input
    if written.is_dense and read.is_dense:
        raise RuntimeError(
            f"{op}(): some elements of an input and of the tensor being written share one location. "
            "Call clone() on the input first."
        )
    return input.detach().clone()


def _walk(spec: Spec) -> list[tuple[int, int, int]]:
    dims = zip(range(-spec.ndim, 0), spec.shape, spec.strides, strict=True)
    return [dim for dim in dims if dim[1] != 1]

"""Page-locked memory of the CPU, which a GPU can read and write while Python goes on."""

from __future__ import annotations

from numtorch.kernels.cuda.driver import Status, api
from numtorch.kernels.cuda.gpu import find_gpu, gpus, has_started
from numtorch.kernels.cuda.memory import CachingAllocator

# With unified addressing, every GPU then sees it at the CPU's own address.
_FLAGS = api.CU_MEMHOSTALLOC_PORTABLE | api.CU_MEMHOSTALLOC_DEVICEMAP


class _PinnedMemory:
    def reserve(self, nbytes: int) -> int | None:
        return find_gpu().call("cuMemHostAlloc", nbytes, _FLAGS, unless=Status.CUDA_ERROR_OUT_OF_MEMORY)

    def release(self, addresses: list[int]) -> None:
        for address in addresses:
            find_gpu().call("cuMemFreeHost", address)

    def is_capturing(self) -> bool:
        return has_started() and any(gpu.is_capturing() for gpu in gpus())

    def describe(self) -> str:
        return "It was for pinned memory of the CPU."


# Its blocks belong to no stream, so every copy records its own.
memory = CachingAllocator(_PinnedMemory())

"""Averaging a bucket, as it is or in half precision. The state of each is a process group, or None for the default."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numtorch import dtypes
from numtorch.core import Tensor
from numtorch.distributed import GradBucket, all_reduce, get_world_size
from numtorch.futures import Future

__all__ = [
    "allreduce_hook",
    "bf16_compress_hook",
    "bf16_compress_wrapper",
    "fp16_compress_hook",
    "fp16_compress_wrapper",
]

Hook = Callable[[Any, GradBucket], Future[Tensor]]


def allreduce_hook(process_group: Any, bucket: GradBucket) -> Future[Tensor]:
    """It divides first, so that a sum of halves does not overflow."""
    work: Any = all_reduce(bucket.buffer().div_(get_world_size(process_group)), group=process_group, async_op=True)
    return work.get_future().then(lambda future: future.value()[0])


def _compressing(dtype: dtypes.DType) -> Callable[[Hook], Hook]:
    def wrapper(hook: Hook) -> Hook:
        """The hook, on a bucket in half precision."""

        def compressed(state: Any, bucket: GradBucket) -> Future[Tensor]:
            buffer = bucket.buffer()
            bucket.set_buffer(buffer.to(dtype))
            return hook(state, bucket).then(lambda future: buffer.copy_(future.value()))

        return compressed

    return wrapper


fp16_compress_wrapper, bf16_compress_wrapper = _compressing(dtypes.float16), _compressing(dtypes.bfloat16)
fp16_compress_hook, bf16_compress_hook = fp16_compress_wrapper(allreduce_hook), bf16_compress_wrapper(allreduce_hook)

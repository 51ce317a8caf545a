"""What runs in a loader's worker process."""

from __future__ import annotations

import os
import pickle
import random
import signal
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import connection, parent_process
from typing import Any

import numpy as np
import numpy.random  # before any fork, or each worker would import it anew

from numtorch.kernels.cpu.pool import set_num_threads
from numtorch.random import manual_seed
from numtorch.utils.data._utils.channel import Channel
from numtorch.utils.data._utils.fetch import Recipe

BATCH, ERROR, END = range(3)  # the kinds of answer
# A process's death shows at once on a pipe, unless one of its forks holds the pipe too. So it is also asked after.
CHECK_SECONDS = 1.0


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


_worker_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker: its `id`, `num_workers`, its `seed` and its copy of the `dataset`. Elsewhere None."""
    return _worker_info


def _generate_state(base_seed: int, worker_id: int) -> list[int]:
    """A worker's seed for NumPy, as four words."""
    high, low = divmod(base_seed % (1 << 64), 1 << 32)
    return np.random.SeedSequence([worker_id, low, high, 0]).generate_state(4).tolist()


def _seed(info: WorkerInfo) -> None:
    random.seed(info.seed)
    manual_seed(info.seed)
    np.random.seed(_generate_state(info.seed - info.id, info.id))


def _packed(error: Exception, number: int) -> bytes:
    """The exception itself, with its traceback as a note. If it would not survive pickling, a RuntimeError."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    note = f"{type(error).__name__} was raised in DataLoader worker process {number}:\n{trace}"
    try:
        twin = pickle.loads(pickle.dumps(error))
        twin.add_note(note)
        return pickle.dumps(twin)
    except Exception:
        return pickle.dumps(RuntimeError(note))


def _await_task(channel: Channel, parent_id: int) -> bool:
    """False when it is time to stop, whatever tasks are left."""
    parent: Any = parent_process()
    while True:
        ready = connection.wait([channel, parent.sentinel], 0 if channel.has_message else CHECK_SECONDS)  # type: ignore[list-item]
        if parent.sentinel in ready or os.getppid() != parent_id or (ready and not channel.listen()):
            return False
        if channel.has_message:
            return True


def work(channel: Channel, recipe: Recipe, info: WorkerInfo, init_fn: Callable[[int], None] | None) -> None:
    """Answer each task, an epoch's number and a step, with a kind and a value."""
    global _worker_info
    _worker_info, parent_id = info, os.getppid()
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the main process's to handle
    set_num_threads(1)
    _seed(info)
    failure, current_epoch = None, None
    try:
        if init_fn is not None:
            init_fn(info.id)
    except Exception as error:
        failure = _packed(error, info.id)
    while _await_task(channel, parent_id):
        try:
            epoch, step = channel.receive()
            if failure is None and epoch != current_epoch:
                fetch, current_epoch = recipe.start_epoch(), epoch
            channel.send((BATCH, fetch(step)) if failure is None else (ERROR, failure))
        except Exception as error:
            has_ended = recipe.is_stream and isinstance(error, StopIteration)
            channel.send((END, None) if has_ended else (ERROR, _packed(error, info.id)))

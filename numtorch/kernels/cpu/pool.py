"""The thread pool.

A job is a kernel and a number of blocks. Each thread starts on its own run of blocks, so that successive kernels find
their data in the same core's cache, and then steals from the others. The caller is thread 0, and can finish a job
alone: it never waits for a worker to wake. A second caller that finds the pool busy does just that.

Workers are plain pthreads that never touch Python, so Ctrl-C and interpreter exit do not concern them. They start on
demand, spin briefly between jobs, and then sleep. A forked child starts with an empty pool.
"""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Callable

from numtorch.kernels.cpu import libc, resources
from numtorch.kernels.jit import cpython, loader
from numtorch.kernels.jit.lang import (
    ONE,
    TWO,
    WORDS,
    Pointer,
    address_of,
    as_pointer,
    atomic_add,
    atomic_load,
    atomic_swap,
    call_address,
    pause,
    routine,
    stack_words,
)

MAX_THREADS = 256
SPIN_NANOSECONDS = 1_000_000  # longer than the Python between two kernels, shorter than a scheduler's time slice
SPINS_PER_YIELD = 256
CLOCK = time.CLOCK_MONOTONIC

# The words of the pool's state. Those that different threads write stand on different cache lines.
LINE = 16
THREADS, WORKER_ENTRY, STARTED, BUSY = range(4)
GENERATION, OPEN, KERNEL, SLOTS, ARGUMENTS, BLOCKS, SCRATCH, SCRATCH_BYTES, TEAM = range(LINE, LINE + 9)
INSIDE, STATUS, SLEEPING, NUMBERED = range(2 * LINE, 2 * LINE + 4)
MUTEX, CONDITION, CURSORS = 3 * LINE, 4 * LINE, 5 * LINE


@routine
def _work(pool: Pointer, thread: int) -> None:
    team, blocks = pool[TEAM], pool[BLOCKS]
    scratch = pool[SCRATCH] + thread * pool[SCRATCH_BYTES]
    for turn in range(team):
        owner = (thread + turn) % team
        cursor, end = pool + CURSORS + owner * LINE, blocks * (owner + 1) // team
        while atomic_load(cursor) < end:
            block = atomic_add(cursor, 1)
            if block < end and call_address(pool[KERNEL], pool[SLOTS], pool[ARGUMENTS], block, scratch):
                atomic_swap(pool + STATUS, 1)


@routine
def _now() -> int:
    moment = stack_words(TWO)
    libc.clock_gettime(CLOCK, moment)
    return moment[0] * 1_000_000_000 + moment[1]


@routine
def _await_job(pool: Pointer, seen: int, spin: bool) -> int:
    deadline, spins = _now() + SPIN_NANOSECONDS, 0
    while spin and atomic_load(pool + GENERATION) == seen:
        pause()
        spins += 1
        if spins % SPINS_PER_YIELD == 0:
            libc.sched_yield()
            spin = _now() < deadline
    if not spin:
        libc.pthread_mutex_lock(pool + MUTEX)
        atomic_add(pool + SLEEPING, 1)
        while atomic_load(pool + GENERATION) == seen:
            libc.pthread_cond_wait(pool + CONDITION, pool + MUTEX)
        atomic_add(pool + SLEEPING, -1)
        libc.pthread_mutex_unlock(pool + MUTEX)
    return atomic_load(pool + GENERATION)


def _worker(state: int) -> None:
    pool = as_pointer(state, WORDS)
    thread, seen = atomic_add(pool + NUMBERED, 1) + 1, 0
    while seen >= 0:
        seen = _await_job(pool, seen, thread < pool[THREADS])
        # Announce first, then look: the caller closes first, then looks, so one of the two sees the other.
        atomic_add(pool + INSIDE, 1)
        if atomic_load(pool + OPEN) and thread < pool[TEAM]:
            _work(pool, thread)
        atomic_add(pool + INSIDE, -1)


@routine
def run(
    pool: Pointer, team: int, kernel: int, slots: int, arguments: int, blocks: int, scratch: int, scratch_bytes: int
) -> int:
    """Run every block on up to `team` threads. Returns 1 if any block failed."""
    status = 0
    if team <= 1 or atomic_swap(pool + BUSY, 1):
        for block in range(blocks):
            status |= call_address(kernel, slots, arguments, block, scratch)
        return status
    while (
        pool[STARTED] < team - 1 and libc.pthread_create(stack_words(ONE), 0, pool[WORKER_ENTRY], address_of(pool)) == 0
    ):
        pool[STARTED] += 1
    pool[KERNEL], pool[SLOTS], pool[ARGUMENTS], pool[BLOCKS] = kernel, slots, arguments, blocks
    pool[SCRATCH], pool[SCRATCH_BYTES], pool[TEAM], pool[STATUS] = scratch, scratch_bytes, team, 0
    for thread in range(team):
        pool[CURSORS + thread * LINE] = blocks * thread // team
    atomic_swap(pool + OPEN, 1)
    atomic_add(pool + GENERATION, 1)
    if atomic_load(pool + SLEEPING):
        libc.pthread_mutex_lock(pool + MUTEX)
        libc.pthread_cond_broadcast(pool + CONDITION)
        libc.pthread_mutex_unlock(pool + MUTEX)
    _work(pool, 0)
    atomic_swap(pool + OPEN, 0)
    spins = 0
    while atomic_load(pool + INSIDE):
        pause()
        spins += 1
        if spins % SPINS_PER_YIELD == 0:
            libc.sched_yield()
    status = atomic_load(pool + STATUS)
    atomic_swap(pool + BUSY, 0)
    return status


_state = (ctypes.c_int64 * (CURSORS + MAX_THREADS * LINE))()
STATE = cpython.immortal(_state)
ON_RESIZE: list[Callable[[], None]] = []


def _forget_workers() -> None:
    ctypes.memset(STATE + 8 * STARTED, 0, ctypes.sizeof(_state) - 8 * STARTED)
    system = ctypes.CDLL(None)
    system.pthread_mutex_init(ctypes.c_void_p(STATE + 8 * MUTEX), None)
    system.pthread_cond_init(ctypes.c_void_p(STATE + 8 * CONDITION), None)


def load_worker() -> None:
    _state[WORKER_ENTRY] = loader.address(_worker)


def get_num_threads() -> int:
    """The number of threads that a CPU kernel may use."""
    return _state[THREADS]


def set_num_threads(count: int, /) -> None:
    """Set the number of threads that a CPU kernel may use, up to 256. Results do not depend on it."""
    if not isinstance(count, int) or count < 1:
        raise RuntimeError(f"set_num_threads() expects a positive integer, got {count!r}")
    if _state[THREADS] != min(count, MAX_THREADS):
        _state[THREADS] = min(count, MAX_THREADS)
        for callback in ON_RESIZE:
            callback()


def _default_threads() -> int:
    for variable in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"):  # in PyTorch's order
        outermost = os.environ.get(variable, "").partition(",")[0].strip()
        if outermost.isdecimal() and int(outermost) > 0:
            return int(outermost)
    return resources.core_count()


_forget_workers()
set_num_threads(_default_threads())
os.register_at_fork(after_in_child=_forget_workers)

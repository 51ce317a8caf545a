"""Run a grid. Where a kernel has barriers or shuffles, each thread of a block is a coroutine with its own stack."""

import ctypes

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numtorch.kernels.jit import compiler, loader, target
from standin import memory
from standin.memory import BASE, CAPACITY, GRAIN, PINNED, TAG_SHIFT, Fault

THREADS, WARP = 256, 32
STACK_BYTES, JUMP_BUFFER_BYTES, CONTEXT_BYTES = 1 << 17, 512, 8192
# The words of the state. The last three have one for each thread.
THREAD, BLOCK, GPU, ENTRY, CELLS, FAULT, FAULT_ADDRESS = range(7)
STOPPED_AT, SENT, RECEIVED = THREADS, 2 * THREADS, 3 * THREADS
END, BARRIER, SHUFFLE = range(3)
FAULTS = (None, "an access out of bounds", "a misaligned access", "threads diverged at a barrier or a shuffle")
OUT_OF_BOUNDS, MISALIGNED, DIVERGED = 1, 2, 3

_state = np.zeros(4 * THREADS, np.int64)
_stacks = np.zeros((THREADS, STACK_BYTES), np.uint8)
_jump_buffers = np.zeros((THREADS + 1, JUMP_BUFFER_BYTES), np.uint8)
_context, _nowhere = np.zeros(CONTEXT_BYTES // 8, np.uint64), np.zeros(64, np.uint8)
STATE, VALID, BUFFERS, NOWHERE = (array.ctypes.data for array in (_state, memory.VALID, _jump_buffers, _nowhere))
SCHEDULER = BUFFERS + THREADS * JUMP_BUFFER_BYTES
_libc = ctypes.CDLL(None)

# Keep this place in the first argument, and go to the second. `swapcontext` would make a system call each time.
_SWITCH = """
declare i32 @_setjmp(ptr) returns_twice
declare void @%s(ptr, i32) noreturn
define void @entry(ptr %%from, ptr %%to) {
  %%again = call i32 @_setjmp(ptr %%from)
  %%is_back = icmp ne i32 %%again, 0
  br i1 %%is_back, label %%back, label %%leave
leave:
  call void @%s(ptr %%to, i32 1)
  unreachable
back:
  ret void
}
"""


def object_code(module):
    return compiler._machine(target.host()).emit_object(module)


SWITCH, START = (
    loader._link(object_code(llvm.parse_assembly(_SWITCH % (jump, jump)))) for jump in ("_longjmp", "setcontext")
)


def _pointer_to(element):
    @intrinsic
    def pointer(_, address):
        def emit(context, builder, signature, values):
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return pointer


_words, _shorts = _pointer_to(types.int64), _pointer_to(types.int16)


@intrinsic
def _call(_, function, first, second):
    def emit(context, builder, signature, values):
        kind = ir.FunctionType(ir.VoidType(), [values[0].type] * 2)
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.none(types.int64, types.int64, types.int64), emit


@numba.njit(inline="always")
def _pause(state, reason):
    state[STOPPED_AT + state[THREAD]] = reason
    _call(SWITCH, BUFFERS + state[THREAD] * JUMP_BUFFER_BYTES, SCHEDULER)


@numba.cfunc("void()")
def _coroutine():
    state = _words(STATE)
    while True:
        _pause(state, END)
        _call(state[ENTRY], state[CELLS], 0)


@numba.cfunc("void()")
def _barrier():
    _pause(_words(STATE), BARRIER)


@numba.cfunc("int32(int32, int32)")
def _shuffle(value, lane):
    state = _words(STATE)
    thread = state[THREAD]
    state[SENT + thread] = value
    _pause(state, SHUFFLE)
    return state[RECEIVED + (thread & -WARP) + (lane & (WARP - 1))]


@numba.cfunc("int64(int64, int64)")
def _access(address, size):
    """Where the CPU finds these bytes of device memory."""
    state = _words(STATE)
    tag, plain = address >> TAG_SHIFT, address & ((1 << TAG_SHIFT) - 1)
    region, offset = state[GPU] if tag else PINNED, plain - BASE
    is_there = tag in (0, state[GPU] + 1) and region * CAPACITY <= offset < (region + 1) * CAPACITY
    if address & (size - 1):
        state[FAULT] = MISALIGNED
    elif not is_there or offset % GRAIN + size > _shorts(VALID)[offset // GRAIN]:
        state[FAULT] = OUT_OF_BOUNDS
    else:
        return plain
    state[FAULT_ADDRESS] = address
    return NOWHERE


@numba.njit(inline="always")
def _run_warp(state, first):
    """Up to its next barrier, or its end. Returns which it was."""
    while True:
        for thread in range(first + WARP - 1, first - 1, -1):
            state[THREAD] = thread
            _call(SWITCH, SCHEDULER, BUFFERS + thread * JUMP_BUFFER_BYTES)
        reason = state[STOPPED_AT + first]
        for thread in range(first, first + WARP):
            state[RECEIVED + thread] = state[SENT + thread]
            if state[STOPPED_AT + thread] != reason:
                state[FAULT] = DIVERGED
        if reason != SHUFFLE or state[FAULT] == DIVERGED:
            return reason


@numba.cfunc("void(int64, boolean)")
def _run_grid(blocks, cooperates):
    state = _words(STATE)
    for block in range(blocks - 1, -1, -1):
        state[BLOCK] = block
        reason = BARRIER if cooperates else END
        while reason == BARRIER and not state[FAULT]:
            reason = _run_warp(state, THREADS - WARP)
            for first in range(THREADS - 2 * WARP, -1, -WARP):
                if _run_warp(state, first) != reason:
                    state[FAULT] = DIVERGED
        for thread in range(-1 if cooperates else THREADS - 1, -1, -1):
            state[THREAD] = thread
            _call(state[ENTRY], state[CELLS], 0)


SYMBOLS = {
    "standin.thread": STATE + 8 * THREAD,
    "standin.block": STATE + 8 * BLOCK,
    "standin.access": _access.address,
    "standin.shuffle": _shuffle.address,
    "nvvm.barrier0": _barrier.address,
}


def _start_coroutines():
    context, start = ctypes.c_void_p(_context.ctypes.data), ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2)(START)
    for thread, stack in enumerate(_stacks):
        _libc.getcontext(context)
        _context[2], _context[4] = stack.ctypes.data, STACK_BYTES  # `uc_stack`, on both x86-64 and Arm
        _libc.makecontext(context, ctypes.c_void_p(_coroutine.address), 0)
        _state[THREAD] = thread
        start(SCHEDULER, context)


def run(gpu, entry, cells, blocks, cooperates):
    """Call `entry(cells)` for each thread of the grid."""
    _state[[GPU, ENTRY, CELLS, FAULT]] = gpu, entry, ctypes.addressof(cells), 0
    _run_grid.ctypes(blocks, cooperates)
    if fault := _state[FAULT]:
        _start_coroutines()  # they have been left inside the kernel
        raise Fault(FAULTS[fault] + f" at {_state[FAULT_ADDRESS]:#x}" * int(fault != DIVERGED))


_start_coroutines()

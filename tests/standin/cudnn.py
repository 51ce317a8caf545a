"""cuDNN's back-end interface for one convolution, in NumPy, with the numbers of cudnn_graph.h.

Every case has the same few engines, each with a trait that real ones have.
"""

import ctypes
import functools
import math
from collections import namedtuple
from ctypes import c_double, c_float, c_int, c_int64, c_uint64

import numpy as np

from standin import cublas, driver, memory
from standin.queues import Refusal

BAD_PARAM, NOT_SUPPORTED, INTERNAL_ERROR = 2000, 3000, 4000
CONVOLUTION, ENGINE, CONFIG, HEURISTIC, PLAN, FORWARD, FILTER, DATA, GRAPH, PACK, TENSOR = (
    *range(1, 6),
    10,
    11,
    12,
    15,
    16,
    17,
)
HANDLE, DATA_TYPE, INT64, FLOAT, DOUBLE, POINTER, MODE, HEURISTIC_MODE, NOTE, DESCRIPTOR = 0, 1, *range(3, 9), 11, 15
ELEMENTS = {HANDLE: c_uint64, INT64: c_int64, FLOAT: c_float, DOUBLE: c_double, POINTER: c_uint64, DESCRIPTOR: c_uint64}
OPERATION = dict(enumerate([FLOAT, FLOAT, *[DESCRIPTOR] * 4]))  # alpha, beta, the convolution, w, x, y
# For each kind of descriptor: where its attributes start, and the type of each that must be set.
REQUIRED = {
    TENSOR: (900, {0: INT64, 1: DATA_TYPE, 2: INT64, 3: INT64, 6: INT64}),
    CONVOLUTION: (100, dict(enumerate([DATA_TYPE, MODE, *[INT64] * 5]))),
    FORWARD: (700, OPERATION),
    DATA: (706, OPERATION),
    FILTER: (712, OPERATION),
    GRAPH: (800, {0: HANDLE, 1: DESCRIPTOR}),
    HEURISTIC: (200, {0: HEURISTIC_MODE, 1: DESCRIPTOR}),
    PLAN: (400, {0: HANDLE, 1: DESCRIPTOR}),
    PACK: (1000, {0: INT64, 1: POINTER, 3: POINTER}),
}
CUBLAS_TYPES = {0: 0, 1: 1, 2: 2, 9: cublas.BFLOAT16}
TENSOR_CORE, DOWN_CONVERTS, NONDETERMINISTIC, MODE_A, FALLBACK = 0, 1, 4, 3, 2

Engine = namedtuple("Engine", "name notes workspace alignment", defaults=((), 0, 1))
ENGINES = {
    MODE_A: [
        Engine("down-converting", [DOWN_CONVERTS]),
        Engine("unplannable"),
        Engine("unrunnable"),
        Engine("faulty"),
        Engine("tensor core", [TENSOR_CORE], 4096, 16),
        Engine("atomic", [NONDETERMINISTIC], 4096),
    ],
    FALLBACK: [Engine("plain")],
}
ran = []  # the name of each engine, when it runs
_function, _streams = functools.partial(driver.c_function, failure=INTERNAL_ERROR), {}


class Descriptor(dict):
    def __init__(self, kind):
        self.kind, self.is_final, self.types = kind, False, {}

    def ordered(self):
        return [self[number] for number in sorted(self)]


def _expect(condition, status=BAD_PARAM):
    if not condition:
        raise Refusal(status)


@_function("P")
def cudnnCreate():
    return driver.handle_for(driver.current_gpu())


@_function("pp")
def cudnnSetStream(handle, stream):
    _streams[handle] = stream


@_function("iP")
def cudnnBackendCreateDescriptor(kind):
    return driver.handle_for(Descriptor(kind))


@_function("p")
def cudnnBackendDestroyDescriptor(descriptor):
    del driver._objects[descriptor]


def _elements(type, count, address):
    return (ELEMENTS.get(type, c_int) * count).from_address(address)


@_function("piipp")
def cudnnBackendSetAttribute(descriptor, name, type, count, address):
    descriptor, values = driver._objects[descriptor], _elements(type, count, address)[:]
    first, types = REQUIRED[descriptor.kind]
    _expect(not descriptor.is_final and types.get(name - first) == (FLOAT if type == DOUBLE else type))
    if type == DESCRIPTOR:
        values = [driver._objects[each] for each in values]
        _expect(all(each.is_final for each in values))
    descriptor[name], descriptor.types[name] = values, type


def _check_operation(operation):
    alpha, beta, (convolution,), (w,), (x,), (y,) = operation.ordered()
    (compute,), mode, dilation, stride, after, before, (rank,) = convolution.ordered()
    _expect((alpha, beta, mode, after) == ([1], [0], [1], before) and rank in (2, 3), NOT_SUPPORTED)
    _expect(w[901] == x[901] == y[901] and compute == (x[901] == [1]), NOT_SUPPORTED)
    _expect((DOUBLE if compute else FLOAT) in operation.types.values() and len(set(operation.types.values())) == 2)
    (batch, channels, *sizes), (made, taken, *kernel) = x[902], w[902]
    along = zip(sizes, kernel, stride, before, dilation, strict=True)
    counts = [(size + 2 * margin - (taps - 1) * gap - 1) // step + 1 for size, taps, step, margin, gap in along]
    _expect(y[902] == [batch, made, *counts] and channels % taken == 0 == made % (channels // taken))
    orders = [*range(rank + 2)], [0, *range(2, rank + 2), 1]
    _expect(any(all(_is_packed(each, order) for each in (x, w, y)) for order in orders), NOT_SUPPORTED)


def _is_packed(tensor, order):
    sizes, strides = ([tensor[name][dim] for dim in order] for name in (902, 903))
    return strides == [math.prod(sizes[place + 1 :]) for place in range(len(order))]


@_function("p")
def cudnnBackendFinalize(descriptor):
    descriptor = driver._objects[descriptor]
    _expect(len(descriptor) == len(REQUIRED[descriptor.kind][1]))
    if descriptor.kind == TENSOR:
        _expect(min(descriptor[902]) > 0 and len(descriptor[902]) == len(descriptor[903]))
    elif descriptor.kind in (FORWARD, DATA, FILTER):
        _check_operation(descriptor)
    elif descriptor.kind == PLAN:
        (config,) = descriptor[401]
        alignments = [tensor[900][0] for (tensor,) in config.operation.ordered()[3:]]
        _expect(config.engine.name != "unplannable" and min(alignments) >= config.engine.alignment, NOT_SUPPORTED + 2)
    descriptor.is_final = True


@_function("piipPp")
def cudnnBackendGetAttribute(descriptor, name, type, room, address):
    descriptor, asked = driver._objects[descriptor], (name, type)
    _expect(descriptor.is_final)
    if asked == (202, DESCRIPTOR):
        kind, operation, found = CONFIG, descriptor[201][0][801][0], ENGINES[descriptor[200][0]]
    elif asked == (300, DESCRIPTOR):
        kind, operation, found = ENGINE, descriptor.operation, [descriptor.engine]
    elif asked == (1303, NOTE):
        found = descriptor.engine.notes
    else:
        _expect(asked == (402, INT64))
        found = [descriptor[401][0].engine.workspace]
    for place, value in enumerate(found[:room]):
        if type == DESCRIPTOR:
            blank = driver._objects[_elements(type, room, address)[place]]
            _expect(blank.kind == kind)
            blank.operation, blank.engine, blank.is_final = operation, value, True
        else:
            _elements(type, room, address)[place] = value
    return len(found)


def _array(gpu, tensor, address):
    dtype, sizes = np.dtype(cublas.TYPES[CUBLAS_TYPES[tensor[901][0]]][0]), tensor[902]
    data = memory.view(gpu, address, math.prod(sizes) * dtype.itemsize)
    return np.ndarray(sizes, dtype, data, 0, [step * dtype.itemsize for step in tensor[903]])


def _convolve(kind, w, x, y, dilation, stride, padding):
    groups, canvas = x.shape[1] // w.shape[1], np.pad(x, [(0, 0), (0, 0), *zip(padding, padding, strict=True)])
    filters = w.reshape(groups, -1, *w.shape[1:])
    images, maps = (each.reshape(len(each), groups, -1, *each.shape[2:]) for each in (canvas, y))
    {FORWARD: maps, DATA: images, FILTER: filters}[kind][...] = 0
    rest = "ijk"[: len(stride)]
    for tap in np.ndindex(w.shape[2:]):
        along = zip(tap, dilation, stride, y.shape[2:], strict=True)
        window = images[..., *(slice(at * gap, at * gap + step * count, step) for at, gap, step, count in along)]
        if kind == FORWARD:
            maps += np.einsum(f"goc,ngc{rest}->ngo{rest}", filters[..., *tap], window)
        elif kind == DATA:
            window += np.einsum(f"goc,ngo{rest}->ngc{rest}", filters[..., *tap], maps)
        else:
            filters[..., *tap] = np.einsum(f"ngo{rest},ngc{rest}->goc", maps, window)
    inside = [slice(margin, margin + size) for margin, size in zip(padding, x.shape[2:], strict=True)]
    return {FORWARD: maps, DATA: images[..., *inside], FILTER: filters}[kind]


@_function("ppp")
def cudnnBackendExecute(handle, plan, pack):
    stream, plan, pack = driver.own_stream(_streams.get(handle, 0)), driver._objects[plan], driver._objects[pack]
    _expect(plan.is_final and pack.is_final and plan[400] == [handle] and driver._objects[handle] == stream.gpu)
    engine, operation, (workspace,) = plan[401][0].engine, plan[401][0].operation, pack[1003]
    _expect(engine.name != "unrunnable", NOT_SUPPORTED)
    _expect(engine.name != "faulty", INTERNAL_ERROR)
    convolution, *tensors = (each for (each,) in operation.ordered()[2:])
    addresses = [pack[1001][pack[1000].index(tensor[906][0])] for tensor in tensors]
    _expect(not any(address % tensor[900][0] for address, tensor in zip(addresses, tensors, strict=True)))
    type = CUBLAS_TYPES[tensors[0][901][0]]
    rounding = cublas.COMPUTE_TF32 if TENSOR_CORE in engine.notes and type == 0 else None

    @np.errstate(all="ignore")
    def run():
        ran.append(engine.name)
        if engine.workspace:
            memory.view(stream.gpu, workspace, engine.workspace)[:] = 0xFF
        arrays = [_array(stream.gpu, *each) for each in zip(tensors, addresses, strict=True)]
        wide = (np.ascontiguousarray(cublas._widened(each, type, rounding)) for each in arrays)
        result = _convolve(operation.kind, *wide, *(convolution[name] for name in (102, 103, 105)))
        target = arrays[[FILTER, DATA, FORWARD].index(operation.kind)]
        target[...] = cublas._narrowed(np.ascontiguousarray(result).reshape(target.shape), type)

    stream.add(run)


_NUMBERS = {
    "cudnnGetVersion": ctypes.CFUNCTYPE(ctypes.c_size_t)(lambda: 92000),
    "cudnnGetCudartVersion": ctypes.CFUNCTYPE(ctypes.c_size_t)(lambda: 13000),
    "cudnnGetErrorString": cublas._status_name,
}


def exports():
    addresses = {name: driver.address_of(name) for name in globals() if name.startswith("cudnn")}
    return addresses | {name: ctypes.cast(each, ctypes.c_void_p).value for name, each in _NUMBERS.items()}

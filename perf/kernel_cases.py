"""The kernels that are timed: a table for each family."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from harness import random_array

# Rows and columns of float32: 12 KB, 260 KB and 50 MB, for the first cache, the second, and memory.
SIZES = {"L1": (48, 64), "L2": (255, 257), "memory": (3000, 4100)}


class Data(NamedTuple):
    """Normal numbers; or for an integer dtype or a given `below`, uniform ones from 0."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    below: int = 0
    order: tuple[int, ...] = ()  # of the dimensions in memory, slowest first

    def array(self, seed: int) -> np.ndarray:
        """bfloat16, which NumPy lacks, is left as float32."""
        order, dtype = self.order or range(len(self.shape)), self.dtype.replace("bfloat16", "float32")
        shape = [self.shape[dim] for dim in order]
        if self.below:
            stored = (np.random.default_rng(seed).random(shape) * self.below).astype(dtype)
        else:
            stored = random_array(*shape, dtype=dtype, seed=seed)
        return stored.transpose(np.argsort(order))


class Case(NamedTuple):
    name: str
    function: Callable  # of the library and the inputs
    inputs: tuple[Data, ...]
    numpy: Callable | None = None  # of the inputs
    is_backward: bool = False  # time the gradients of all floating-point inputs, and not the function
    flops: float = 0
    tolerance: float = 1e-3
    is_random: bool = False
    family: str = ""
    is_large_gemm: bool = False


def functional(name: str, *arguments, **options) -> Callable:
    return lambda lib, *inputs: getattr(lib.nn.functional, name)(*inputs, *arguments, **options)


def both_ways(
    name: str, function: Callable, *inputs: Data, numpy: Callable | None = None, flops: float = 0, **options
) -> Iterator[Case]:
    yield Case(name, function, inputs, numpy, flops=flops, **options)
    yield Case(f"{name}, backward", function, inputs, is_backward=True, flops=2 * flops, **options)


def maps(rows: int, columns: int) -> Iterator[Case]:
    x, positive = Data((rows, columns)), Data((rows, columns), below=9)
    yield Case("add", lambda lib, a, b: a + b, (x, x), np.add)
    yield Case("exp", lambda lib, a: a.exp(), (x,), np.exp)
    yield Case("log", lambda lib, a: a.log(), (positive,), np.log)
    yield from both_ways("tanh", lambda lib, a: a.tanh(), x, numpy=np.tanh)
    yield from both_ways("gelu", functional("gelu"), x)
    yield Case("sigmoid", lambda lib, a: a.sigmoid(), (x,))
    yield Case("relu", lambda lib, a: a.relu(), (x,), lambda a: np.maximum(a, 0))
    yield Case("where", lambda lib, a, b: lib.where(a > 0, a, b), (x, x), lambda a, b: np.where(a > 0, a, b))
    yield Case("add a row", lambda lib, a, b: a + b, (x, Data((columns,))), np.add)
    yield from both_ways("multiply by a column", lambda lib, a, b: a * b, x, Data((rows, 1)), numpy=np.multiply)
    yield Case("add a transpose", lambda lib, a, b: a + b, (x, x._replace(order=(1, 0))), np.add)
    yield Case(
        "add alternate columns", lambda lib, a: a[:, :-1:2] + a[:, 1::2], (x,), lambda a: a[:, :-1:2] + a[:, 1::2]
    )
    for dtype in ("float16", "bfloat16"):
        yield Case(f"multiply {dtype}", lambda lib, a, b: a * b, (x._replace(dtype=dtype),) * 2, tolerance=1e-2)
    yield Case("add int64", lambda lib, a, b: a + b, (Data(x.shape, "int64", 1000),) * 2, np.add)
    yield Case("int32 remainder", lambda lib, a: a % 7, (Data(x.shape, "int32", 1000),), lambda a: a % 7)


def copies(rows: int, columns: int) -> Iterator[Case]:
    x = Data((rows, columns))
    yield Case("clone", lambda lib, a: a.clone(), (x,), np.copy)
    yield Case("to bfloat16", lambda lib, a: a.bfloat16(), (x,))
    yield Case("uint8 to float32", lambda lib, a: a.float(), (Data(x.shape, "uint8", 256),), np.float32)
    yield Case("transpose", lambda lib, a: a.t().contiguous(), (x,), lambda a: a.T.copy())
    yield Case("NHWC to NCHW", lambda lib, a: a.contiguous(), (Data((1, 3, rows // 3, columns), order=(0, 2, 3, 1)),))
    for dim, name in enumerate(("rows", "columns")):
        yield Case(f"cat {name}", lambda lib, *a, d=dim: lib.cat(a, d), (x, x), lambda *a, d=dim: np.concatenate(a, d))


def reductions(rows: int, columns: int) -> Iterator[Case]:
    x = Data((rows, columns))
    yield Case("sum", lambda lib, a: a.sum(), (x._replace(below=1),), np.sum)
    yield Case("norm", lambda lib, a: a.norm(), (x,), lambda a: np.sqrt(np.einsum("ij,ij", a, a)), tolerance=1e-2)
    for dim, name in ((1, "rows"), (0, "columns")):
        for op, theirs in (("sum", np.sum), ("amax", np.amax), ("argmax", np.argmax)):
            yield Case(
                f"{op} of {name}",
                lambda lib, a, f=op, d=dim: getattr(a, f)(d),
                (x,),
                lambda a, f=theirs, d=dim: f(a, d),
            )
        yield Case(f"var of {name}", lambda lib, a, d=dim: a.var(d), (x,), lambda a, d=dim: a.var(d, ddof=1))
    for op in ("amax", "var"):
        yield Case(f"{op} of rows, backward", lambda lib, a, f=op: getattr(a, f)(1), (x,), is_backward=True)


def _top_ten(rows: np.ndarray) -> np.ndarray:
    return np.sort(np.take_along_axis(rows, rows.argpartition(-10, 1)[:, -10:], 1))[:, ::-1]


def scans_and_sorts(rows: int, columns: int) -> Iterator[Case]:
    x = Data((rows, columns))
    for dim, name in ((1, "rows"), (0, "columns")):
        yield Case(f"cumsum of {name}", lambda lib, a, d=dim: a.cumsum(d), (x,), lambda a, d=dim: a.cumsum(d))
    yield Case("cumsum of rows, backward", lambda lib, a: a.cumsum(1), (x,), is_backward=True)
    # Like the others, NumPy finds the indices too.
    yield Case("sort rows", lambda lib, a: a.sort(1)[0], (x,), lambda a: np.take_along_axis(a, a.argsort(1), 1))
    yield from both_ways("top 10 of rows", lambda lib, a: a.topk(10, 1)[0], x, numpy=_top_ten)


def indexing(rows: int, columns: int) -> Iterator[Case]:
    x, along, picks = Data((rows, columns)), Data((rows, columns), "int64", columns), Data((rows,), "int64", rows)
    yield from both_ways(
        "gather", lambda lib, a, i: a.gather(1, i), x, along, numpy=lambda a, i: np.take_along_axis(a, i, 1)
    )
    yield Case("scatter_add", lambda lib, a, i, b: a.scatter_add(1, i, b), (x, along, x))
    yield Case("index rows", lambda lib, a, i: a[i], (x, picks), lambda a, i: a[i])
    yield Case("select by a mask", lambda lib, a: a[a > 0], (x,), lambda a: a[a > 0])
    yield from both_ways("embedding", functional("embedding"), picks, x)


def random_numbers(rows: int, columns: int) -> Iterator[Case]:
    shape, theirs = (rows, columns), np.random.default_rng(0)
    yield Case("rand", lambda lib: lib.rand(shape), (), lambda: theirs.random(shape, "float32"), is_random=True)
    yield Case(
        "randn", lambda lib: lib.randn(shape), (), lambda: theirs.standard_normal(shape, "float32"), is_random=True
    )
    yield Case("dropout", functional("dropout", 0.1), (Data((rows, columns)),), is_random=True)


def softmaxes_and_losses(rows: int, columns: int) -> Iterator[Case]:
    x = Data((rows, columns))
    yield from both_ways("softmax", lambda lib, a: a.softmax(1), x)
    yield from both_ways("log_softmax", lambda lib, a: a.log_softmax(1), x)
    yield Case("softmax of columns", lambda lib, a: a.softmax(0), (x,))
    yield from both_ways("cross entropy", functional("cross_entropy"), x, Data((rows,), "int64", columns))
    yield from both_ways("MSE", functional("mse_loss"), x, x)
    yield from both_ways("BCE with logits", functional("binary_cross_entropy_with_logits"), x, x._replace(below=1))


def norms(rows: int, columns: int) -> Iterator[Case]:
    x, row, images, each = Data((rows, columns)), Data((columns,)), Data((rows // 12, 12, columns)), Data((12,))
    F = lambda lib: lib.nn.functional  # noqa: E731
    yield from both_ways("layer norm", lambda lib, a, w, b: F(lib).layer_norm(a, (columns,), w, b), x, row, row)
    yield from both_ways("RMS norm", lambda lib, a, w: F(lib).rms_norm(a, (columns,), w), x, row)
    yield from both_ways(
        "batch norm", lambda lib, a, w, b: F(lib).batch_norm(a, None, None, w, b, True), images, each, each
    )
    yield from both_ways("group norm", lambda lib, a, w, b: F(lib).group_norm(a, 4, w, b), images, each, each)


def _product(name: str, a: Data, b: Data, **options) -> Case:
    name = f"{name} {'x'.join(map(str, a.shape + b.shape[len(a.shape) - 1 :]))}"
    flops = 2 * math.prod(a.shape) * b.shape[-1] if len(b.shape) > 1 and a.shape[-2] > 1 else 0
    numpy = None if "16" in a.dtype else np.matmul
    return Case(name, lambda lib, x, y: x @ y, (a, b), numpy, flops=flops, **options)


def products() -> Iterator[Case]:
    swapped = {"order": (1, 0)}
    for n in (32, 128, 512, 1024, 2048):
        yield _product("square", Data((n, n)), Data((n, n)), is_large_gemm=n >= 1024)
    big = Data((1024, 1024))
    yield _product("ragged", Data((1401, 1003)), Data((1003, 1109)), is_large_gemm=True)
    yield _product("A transposed", big._replace(**swapped), big, is_large_gemm=True)
    yield _product("B transposed", big, big._replace(**swapped), is_large_gemm=True)
    yield _product("float64", *[big._replace(dtype="float64")] * 2, is_large_gemm=True)
    for n in (128, 1024):
        yield _product("bfloat16", *[Data((n, n), "bfloat16")] * 2, tolerance=2e-2)
    for rows in (16, 2048):
        case = _product("linear", Data((rows, 256)), Data((256, 1024), **swapped), is_backward=True)
        yield case._replace(name=f"{case.name}, backward", numpy=None, flops=2 * case.flops)
    yield _product("few rows", Data((8, 768)), Data((768, 3072), **swapped))
    yield _product("few rows, B plain", Data((4, 1024)), big)
    yield _product("few columns", Data((4096, 512)), Data((512, 10), **swapped))
    yield _product("shallow", Data((2048, 16)), Data((16, 2048)))
    yield _product("deep", Data((64, 20000), **swapped), Data((20000, 64)))
    yield _product("batched", Data((64, 128, 32)), Data((64, 32, 128)))
    yield _product("batched", Data((2000, 9, 9)), Data((2000, 9, 9)))
    for n in (256, 2048, 5000):
        yield _product("matrix-vector", Data((n, n)), Data((n,)))
        yield _product("matrix-vector, transposed", Data((n, n), **swapped), Data((n,)))
    yield _product("matrix-vector, bfloat16", Data((4096, 4096), "bfloat16"), Data((4096,), "bfloat16"), tolerance=2e-2)


def _convolution(name, batch, taken, made, side, kernel, stride=1, groups=1, **layout) -> Iterator[Case]:
    images, weight = Data((batch, taken, side, side), **layout), Data((made, taken // groups, kernel, kernel), **layout)
    flops = 2 * batch * math.prod(weight.shape) * ((side - 1) // stride + 1) ** 2
    function = functional("conv2d", None, stride, kernel // 2, 1, groups)
    return both_ways(f"{name} {batch}x{taken}x{side}x{side} to {made}", function, images, weight, flops=flops)


def convolutions() -> Iterator[Case]:
    yield from _convolution("1x1", 8, 64, 256, 56, 1)
    yield from _convolution("1x1", 16, 960, 160, 7, 1)
    yield from _convolution("3x3", 8, 64, 64, 56, 3)
    yield from _convolution("3x3", 16, 256, 256, 14, 3)
    yield from _convolution("3x3", 1, 512, 512, 7, 3)
    yield from _convolution("3x3", 5, 24, 40, 37, 3)
    yield from _convolution("3x3", 64, 1, 32, 28, 3)
    yield from _convolution("3x3, channels last,", 8, 128, 128, 28, 3, order=(0, 2, 3, 1))
    yield from _convolution("3x3, stride 2,", 8, 64, 128, 56, 3, 2)
    yield from _convolution("7x7, stride 2,", 4, 3, 64, 224, 7, 2)
    yield from _convolution("depthwise 3x3", 8, 144, 144, 56, 3, groups=144)
    yield from _convolution("depthwise 3x3", 16, 576, 576, 7, 3, groups=576)
    yield from _convolution("depthwise 3x3, stride 2,", 8, 96, 96, 56, 3, 2, groups=96)
    images, weight = Data((16, 128, 16, 16)), Data((128, 64, 4, 4))
    name, flops = "transposed 4x4, stride 2, 16x128x16x16 to 64", 2 * math.prod(images.shape) * 64 * 16
    yield from both_ways(name, functional("conv_transpose2d", None, 2, 1), images, weight, flops=flops)


def pooling_and_interpolation() -> Iterator[Case]:
    for size, shape in zip(SIZES, ((1, 32, 9, 9), (2, 32, 31, 31), (16, 64, 112, 112)), strict=True):
        images = Data(shape)
        yield from both_ways(f"max pool 3x3, stride 2, {size}", functional("max_pool2d", 3, 2, 1), images)
        yield from both_ways(f"average pool 2x2, {size}", functional("avg_pool2d", 2), images)
        quarter = Data((shape[0], shape[1] // 4, *shape[2:]))
        for mode in ("nearest", "bilinear"):
            yield from both_ways(f"{mode}, twice the size, {size}", functional("interpolate", None, 2.0, mode), quarter)
    yield from both_ways("global average pool 32x512x7x7", functional("adaptive_avg_pool2d", 1), Data((32, 512, 7, 7)))


def attention() -> Iterator[Case]:
    for shape, is_causal in (((16, 4, 128, 32), True), ((1, 8, 1024, 64), True), ((2, 12, 197, 64), False)):
        name, flops = (
            "causal " * is_causal + "x".join(map(str, shape)),
            4 * math.prod(shape) * shape[2] / (1 + is_causal),
        )
        function = functional("scaled_dot_product_attention", is_causal=is_causal)
        yield from both_ways(name, function, *[Data(shape)] * 3, flops=flops)
    cache = Data((1, 12, 500, 64))
    yield Case("one query, 12x500x64", functional("scaled_dot_product_attention"), (Data((1, 12, 1, 64)), cache, cache))


def _at_each_size(family: Callable[[int, int], Iterator[Case]]) -> list[Case]:
    by_size = [[case._replace(name=f"{case.name}, {size}") for case in family(*shape)] for size, shape in SIZES.items()]
    return [case for same in zip(*by_size, strict=True) for case in same]


FAMILIES = {
    "Maps": _at_each_size(maps),
    "Copies": _at_each_size(copies),
    "Reductions": _at_each_size(reductions),
    "Scans and sorts": _at_each_size(scans_and_sorts),
    "Indexing": _at_each_size(indexing),
    "Random numbers": _at_each_size(random_numbers),
    "Softmax and losses": _at_each_size(softmaxes_and_losses),
    "Norms": _at_each_size(norms),
    "Matrix products": products(),
    "Convolution": convolutions(),
    "Pooling and interpolation": pooling_and_interpolation(),
    "Attention": attention(),
}
CASES = [case._replace(family=family) for family, cases in FAMILIES.items() for case in cases]

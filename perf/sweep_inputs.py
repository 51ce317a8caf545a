"""The named inputs of the sweep's calls, at sizes that are drawn afresh for each run."""

import functools
import random
import zlib
from typing import Any

import numpy as np

# r and c are a matrix's rows and columns. Images are [b, ch, h, w], and matrices to factorise [*batch, n, n].
RANGES = {
    "small": {"r": (10, 24), "c": (16, 40), "b": (2, 3), "ch": (4, 8), "h": (8, 12), "w": (8, 12), "n": (5, 12)},
    "large": {
        "r": (600, 900),
        "c": (600, 1000),
        "b": (4, 8),
        "ch": (32, 48),
        "h": (44, 60),
        "w": (44, 60),
        "n": (130, 220),
    },
}
RANGES["batch"] = RANGES["small"] | {"n": (3, 8), "count": (1000, 2000)}
SQUARE = frozenset(
    ["A", "S", "L", "B", "LU", "pivots", "LD", "ld_pivots", "reflectors", "tau"]
)  # calls with these also run on a batch

# `normal`, `unit` and `below` draw arrays. What `data` makes has the case's dtype and layout, and may require grad.
INPUTS = {
    **dict.fromkeys(("x", "y", "z"), "data(normal(r, c))"),
    **dict.fromkeys(("p", "q"), "data(unit(r, c))"),
    **dict.fromkeys(("v", "u"), "data(normal(c))"),
    **dict.fromkeys(("long", "long2"), "data(normal(r * c))"),
    **dict.fromkeys(("points", "points2"), "data(normal(r // 2, 3 + n % 14))"),
    **dict.fromkeys(("triples", "triples2"), "data(normal(r * c // 3, 3))"),
    **dict.fromkeys(("heads", "keys", "values"), "data(normal(b, 4, 4 * h, 32))"),
    **dict.fromkeys(("batched", "batched2", "batched3"), "data(normal(2 * b, 2 * h, 2 * h))"),
    **dict.fromkeys(("gain", "bias"), "data(unit(ch))"),
    **dict.fromkeys(("mean", "var"), "constant(unit(ch))"),
    "column": "data(normal(r))",
    "wide": "data(normal(c, r))",
    "square": "data(normal(r, r))",
    "weight": "data(normal(c // 2, c))",
    "tile": "data(normal(h, w))",
    "pairs": "data(normal(r, c, 2)).contiguous()",
    "waves": "constant(normal(r, c)).to(torch.complex64)",
    "probabilities": "constant(unit(r, c))",
    "signs": "constant(np.sign(normal(r, c)))",
    "ordered": "constant(np.sort(normal(c)))",
    "degrees": "constant(below(6, r, c))",
    "sequence": "data(normal(b, ch, h * w))",
    "image": "data(normal(b, ch, h, w))",
    "volume": "data(normal(b, ch, 4, h // 2, w // 2))",
    "kernel1": "data(normal(ch, ch, 3))",
    "kernel2": "data(normal(ch, ch, 3, 3))",
    "kernel3": "data(normal(ch, ch, 3, 3, 3))",
    "pointwise": "data(normal(2 * ch, ch, 1, 1))",
    "depthwise": "data(normal(ch, 1, 3, 3))",
    "grid": "data(normal(b, h, w, 2) / 2)",
    "grid3": "data(normal(b, 4, h // 2, w // 2, 3) / 2)",
    "theta": "data(normal(b, 2, 3))",
    "patches": "data(normal(b, 4 * ch, (h - 1) * (w - 1)))",
    "emissions": "data(normal(4 * h, 2 * b, ch) - 4)",
    "transcripts": "plain(1 + below(ch - 1, 2 * b, h))",
    "spectrum": "torch.stft(constant(normal(r * c // 4 + 256)), 128, window=window, return_complex=True)",
    "window": "torch.hann_window(128)",
    "mask": "plain(normal(r, c) > 0)",
    "rows": "plain(below(r, r))",
    "order": "plain(generator.permutation(r))",
    "labels": "plain(below(c, r))",
    "pixel_labels": "plain(below(ch, b, h, w))",
    "columns": "plain(below(c, r, c))",
    "places": "plain(below(r * c, r * c // 4))",
    "counts": "plain(below(100, r * c))",
    "tokens": "plain(below(r, 8 * r))",
    "bags": "plain(np.arange(0, 8 * r, 8))",
    "array": "normal(r, c).astype('float32')",
    "A": "data(normal(*batch, n, n) + n**0.5 * 2 * np.eye(n))",
    "B": "data(normal(*batch, n, n // 2))",
    "S": "data(positive_definite())",
    "L": "data(np.linalg.cholesky(positive_definite()))",
    "LU": "torch.linalg.lu_factor(A.detach())[0]",
    "pivots": "torch.linalg.lu_factor(A.detach())[1]",
    "LD": "torch.linalg.ldl_factor(S.detach())[0]",
    "ld_pivots": "torch.linalg.ldl_factor(S.detach())[1]",
    "reflectors": "torch.geqrf(A.detach())[0]",
    "tau": "torch.geqrf(A.detach())[1]",
}


def draw_sizes(seed: int) -> dict[str, dict[str, Any]]:
    choose = random.Random(seed)
    drawn = {size: {name: choose.randint(*limits) for name, limits in each.items()} for size, each in RANGES.items()}
    for sizes in drawn.values():
        sizes |= {name: sizes[name] // 2 * 2 for name in ("c", "h", "w")} | {"ch": sizes["ch"] // 4 * 4}
        sizes["batch"] = [sizes.pop("count")] if "count" in sizes else []
    return drawn


@functools.lru_cache(256)
def _drawn(name: str, kind: str, *shape: int) -> np.ndarray:
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    return generator.standard_normal(shape) if kind == "normal" else generator.uniform(0.05, 0.95, shape)


class Inputs(dict[str, Any]):
    """The names that a call may use. A tensor is made when it is first asked for."""

    def __init__(self, lib: Any, sizes: dict[str, Any], dtype: str, is_strided: bool, requires_grad: bool) -> None:
        super().__init__(sizes, torch=lib, F=lib.nn.functional, nn=lib.nn, np=np, dtype=getattr(lib, dtype))
        self.lib, self.is_strided, self.requires_grad = lib, is_strided, requires_grad

    def __missing__(self, name: str) -> Any:
        source, sizes = INPUTS[name], (*self["batch"], self["n"], self["n"])
        generator = np.random.default_rng(zlib.crc32(name.encode()))

        def positive_definite() -> np.ndarray:
            factor = _drawn(name, "normal", *sizes)
            return factor @ factor.mT / sizes[-1] + np.eye(sizes[-1])

        tools = {kind: functools.partial(_drawn, name, kind) for kind in ("normal", "unit")}
        tools |= {"below": lambda limit, *shape: generator.integers(limit, size=shape), "generator": generator}
        tools |= {"data": self._data, "constant": self._constant, "plain": self.lib.tensor}
        return self.setdefault(name, eval(source, tools | {"positive_definite": positive_definite}, self))

    def _constant(self, array: np.ndarray) -> Any:
        if not (self["dtype"].is_floating_point or self["dtype"].is_complex):
            array = np.sign(array) * np.ceil(np.abs(array) * 8)  # no zeros, so that they can divide
        tensor = self.lib.tensor(array).to(self["dtype"])
        if not self.is_strided:
            return tensor
        if tensor.dim() == 1:
            return self.lib.stack([tensor, tensor], 1)[:, 0]
        last = 1 if tensor.dim() > 3 else -2  # channels last, or transposed
        return tensor.movedim(last, -1).contiguous().movedim(-1, last)

    def _data(self, array: np.ndarray) -> Any:
        return self._constant(array).detach().requires_grad_(self.requires_grad)

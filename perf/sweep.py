"""Time every op and its gradient against PyTorch, at fresh sizes, and print the worst first."""

import argparse
import copy
import functools
import io
import itertools
import math
import operator
import random
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import results
import torch
from harness import SETTLE_SECONDS
from results import Row
from sweep_calls import Call, op_calls, python_calls
from sweep_inputs import INPUTS, SQUARE, Inputs, draw_sizes
from tqdm import tqdm

import numtorch
from numtorch.core.replay import CALLS_BEFORE_A_REPLAY

LIBRARIES = {"numtorch": numtorch, "PyTorch": torch}
OTHER_DTYPES = ["float64", "int64", "complex64"]
TURN_SECONDS = 0.0007
# Random results, and those that are not unique, are compared in shape alone.
UNCHECKED = re.compile(
    r"empty|rand|dropout|normal|rrelu|bernoulli|nomial\(|poisson\(|gumbel|fractional|lowrank|svd\(|eig|uniform|exponential|_gamma|Module|resize|mode\(|as_strided_scatter|polar|^embedding_bag"
)


class Variant(NamedTuple):
    size: str
    dtype: str
    is_strided: bool
    is_gradient: bool

    def __str__(self) -> str:
        return ", ".join([self.size, self.dtype] + ["strided"] * self.is_strided + ["gradient"] * self.is_gradient)


def saved(lib: Any, value: Any) -> bytes:
    lib.save(value, file := io.BytesIO())
    return file.getvalue()


def _tensors(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if hasattr(value, "requires_grad") else []


def prepared(call: Call, inputs: Inputs) -> Callable[[], Any]:
    """The call, or its gradient, with all arguments made."""
    for name in set(re.findall(r"\w+", call.arguments)) & INPUTS.keys():
        inputs[name]  # a comprehension sees only globals
    scope = {**inputs, "partial": functools.partial, "operator": operator, "copy": copy, "io": io, "saved": saved}
    forward = eval(f"partial({call.function}, {call.arguments})", scope)
    if not inputs.requires_grad:
        return forward
    outputs = [each for each in _tensors(forward()) if each.requires_grad]
    sources = [each for each in _tensors(forward.args) if each.requires_grad]
    gradients = [inputs.lib.arange(each.numel()).cos().view(each.shape).to(each.dtype) for each in outputs]
    return functools.partial(inputs.lib.autograd.grad, outputs, sources, gradients, True, allow_unused=True)


def _disagreement(call: Call, variant: Variant, ours: Any, theirs: Any) -> str | None:
    """PyTorch rounds bfloat16 between its steps, and orders ties as it likes, so there only shapes are compared."""
    has_ties = variant.dtype == "int64" and re.search("sort|kth|topk", str(call))
    tolerance, is_checked = 2e-3, not (UNCHECKED.search(str(call)) or has_ties or variant.dtype == "bfloat16")
    for got, want in zip(_tensors(ours)[:4], _tensors(theirs)[:4], strict=True):
        if got.shape != want.shape and not UNCHECKED.search(str(call)):
            return f"shape {list(got.shape)}"
        if is_checked and want.numel():
            wide = torch.complex128 if want.is_complex() else torch.float64
            got, want = torch.from_dlpack(got.detach().resolve_conj().resolve_neg()).to(wide), want.detach().to(wide)
            close = got.isclose(want, tolerance, tolerance * float(want.abs().nan_to_num(0, 0).mean()), True)
            if (share := 1 - close.sum() / close.numel()) > 0.02:
                return f"{share:.0%} of the values"
    return None


def _turn(function: Callable[[], Any]) -> float:
    """Seconds for a call. A slow one is not repeated to warm up, since it gains little by that."""
    calls = 1
    while True:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        seconds = time.perf_counter() - start
        if seconds > TURN_SECONDS * (4 if calls == 1 else 0.7):
            return seconds / calls
        calls = max(2 * calls, math.ceil(calls * TURN_SECONDS / seconds))


def race(contenders: dict[Variant, dict[str, Callable[[], Any]]], rounds: int) -> dict[Variant, dict[str, float]]:
    """The least time of each. A library takes its turn at all variants at once, which saves pauses."""
    best = {variant: dict.fromkeys(LIBRARIES, math.inf) for variant in contenders}
    for _, name in itertools.product(range(rounds if contenders else 0), LIBRARIES):
        time.sleep(SETTLE_SECONDS["PyTorch" if name == "numtorch" else "numtorch"] / 2)
        for variant, functions in contenders.items():
            best[variant][name] = min(best[variant][name], _turn(functions[name]))
    return best


class Sweep:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.sizes, self.faults = options, draw_sizes(options.seed), []
        self.inputs = functools.cache(lambda lib, variant: Inputs(lib, self.sizes[variant.size], *variant[1:]))

    def _accepted(self, call: Call, variant: Variant) -> tuple[Callable[[], Any], Any] | None:
        """PyTorch's function and its result, if it has this variant."""
        try:
            function = prepared(call, self.inputs(torch, variant))
            return None if variant.is_gradient and not function.args[0] else (function, function())
        except (RuntimeError, TypeError, ValueError, IndexError):
            return None

    def variants(self, call: Call) -> Iterator[Variant]:
        words, choose = set(re.findall(r"\w+", call.arguments)), random.Random(f"{self.options.seed} {call}")
        others = (
            each
            for each in choose.sample(OTHER_DTYPES, 3)
            if self._accepted(call, Variant("small", each, False, False))
        )
        is_typed = any(INPUTS.get(word, "").startswith(("data", "constant")) or word in SQUARE for word in words)
        dtypes = ["float32", "bfloat16", *itertools.islice(others, 1)] if is_typed else ["float32"]
        sizes, both = ["small", "large"] + ["batch"] * bool(words & SQUARE), [False, True][: 1 + is_typed]
        for variant in itertools.starmap(Variant, itertools.product(sizes, dtypes, both, both)):
            if re.search(self.options.variants, str(variant)) and choose.random() < self.options.share:
                yield variant

    def rows(self, call: Call) -> Iterator[Row]:
        contenders = {}
        for variant in self.variants(call):
            if accepted := self._accepted(call, variant):
                try:
                    ours = prepared(call, self.inputs(numtorch, variant))
                    fault = _disagreement(call, variant, ours(), accepted[1])
                    for _ in range(CALLS_BEFORE_A_REPLAY * (variant.size == "small")):
                        ours(), accepted[0]()
                    contenders[variant] = {"numtorch": ours, "PyTorch": accepted[0]}
                except Exception as error:
                    fault = f"{type(error).__name__}: {error}"
                self.faults += [f"{call}, {variant}: {fault}"] * bool(fault)
        figures = race(contenders, 2)
        # A turn that the host disturbed must not count for either library, so these are timed again.
        odd = [
            variant
            for variant, each in figures.items()
            if not 0.1 < each["numtorch"] / each["PyTorch"] < 1.3 and min(each.values()) < 0.005
        ]
        for variant, again in race({variant: contenders[variant] for variant in odd}, 3).items():
            figures[variant] = {name: min(seconds, figures[variant][name]) for name, seconds in again.items()}
        return (Row(str(call), str(variant), each, ["The sweep"]) for variant, each in figures.items())


def report(rows: list[Row], most: int) -> str:
    """The calls that are slower than PyTorch's, each with its worst variant, and then the means."""
    by_call: dict[str, list[Row]] = {}
    for row in sorted(rows, key=Row.ratio, reverse=True):
        by_call.setdefault(row.name, []).append(row)
    lines = [
        [
            f"`{name}`",
            worst.family,
            worst.shown("numtorch"),
            f"{worst.ratio():.2f}",
            f"{statistics.geometric_mean(map(Row.ratio, [worst, *rest])):.2f}",
        ]
        for name, (worst, *rest) in by_call.items()
        if worst.ratio() > 1
    ]
    return results.table(["Call", "Its worst variant", "numtorch", "Ratio", "Mean of its variants"], lines[:most])


def summary(rows: list[Row]) -> str:
    parts = ["", "small", "large", "batch", "float32", "bfloat16", *OTHER_DTYPES, "strided", "gradient"]
    found = {part or "all": [row.ratio() for row in rows if part in row.family] for part in parts}
    lines = (
        [
            part,
            str(len(ratios)),
            f"{statistics.geometric_mean(ratios):.2f}",
            *(f"{sum(each > limit for each in ratios) / len(ratios):.1%}" for limit in (1, 1.5)),
            f"{max(ratios):.1f}",
        ]
        for part, ratios in found.items()
        if ratios
    )
    return results.table(["Variants", "Cases", "Geometric mean", "Over 1", "Over 1.5", "Worst"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="?", default="", help="a regular expression that the calls must hold")
    parser.add_argument("--variants", default="", help="one for the variants, such as 'large, float32'")
    parser.add_argument("--share", type=float, default=1, help="of the variants, drawn at random")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the sizes; by default a new one")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--most", type=int, default=100, help="lines to print")
    parser.add_argument("--save", type=Path, help="a JSON file for the rows")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for lib in LIBRARIES.values():
        lib.set_num_threads(options.threads)
    sweep = Sweep(options)
    calls = [call for call in (*op_calls(), *python_calls()) if re.search(options.calls, str(call))]
    rows = [row for call in tqdm(calls, disable=None) for row in sweep.rows(call)]
    if options.save:
        results.save(rows, options.save)
    print(report(rows, options.most), summary(rows), f"Seed {options.seed}: {sweep.sizes}", sep="\n")
    if sweep.faults:
        print("\nThese differ from PyTorch's results:", *sweep.faults, sep="\n")


if __name__ == "__main__":
    main()

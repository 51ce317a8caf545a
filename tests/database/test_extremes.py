"""Ops that accumulate, and their gradients, on long inputs and at the ends of each dtype's range.

By default a fixed few are checked. `--all` takes every entry: those outside `ACCUMULATING` need only be as near to the
float64 result as PyTorch is.
"""

import pytest
import torch
from extremes import SCALES, errors, lengthened, scaled
from opinfo import ENTRIES, KNOWN, samples, some

ULPS = 64  # of the largest element; a sum that stalls or overflows is off by far more
ACCUMULATING = {
    "sum": "bfloat16", "mean": "float16", "nanmean": "float32", "std": "float32", "var": "bfloat16",
    "cumsum": "bfloat16", "masked.mean": "float32", "renorm": "float32", "trapezoid": "float32",
}  # fmt: skip
ONLY_RESULTS = {
    "cov": "where a covariance itself overflows, so may its gradient",
    "nn.functional.cosine_similarity": "a vector broadcast along `dim` has a gradient of zero, so only rounding shows",
}


def pytest_generate_tests(metafunc):
    cases = list(ACCUMULATING.items())
    if metafunc.config.getoption("--all"):
        cases = [
            (name, dtype)
            for name, info in ENTRIES.items()
            for dtype in SCALES
            if {torch.float64, getattr(torch, dtype)} <= set(info.supported_dtypes("cpu"))
            and not {"derivatives", "extremes", f"extremes {dtype}"} & KNOWN.get(name, {}).keys()
        ]
    metafunc.parametrize(("name", "dtype"), cases)


def test_extremes(name, dtype, request):
    info, is_strict = ENTRIES[name], ACCUMULATING.get(name) == dtype
    count = request.config.getoption("--samples") if request.config.getoption("--all") else 1
    found = []
    for sample in some([each for each in samples(info, "float64", None) if is_filled(each.input)], count):
        variants = [*some(lengthened(sample), 1), *(x for factor in SCALES[dtype] for x in scaled(sample, factor))]
        found += [(*row, each.summary()) for each in variants for row in errors(info, each, dtype)]
    found = [row for row in found if name not in ONLY_RESULTS or row[0].startswith("result")]
    if not found and not is_strict:
        pytest.skip("PyTorch refuses the samples, draws random numbers, or gives no floating-point result")
    assert found
    assert not [row for row in found if row[1] > ULPS + (0 if is_strict else 4 * row[2])]


def is_filled(input):
    return not isinstance(input, torch.Tensor) or input.numel() > 1

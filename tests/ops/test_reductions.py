"""Reductions."""

import math

import pytest
from cases import check, check_error, check_outcome, lines
from oracle import sample

import numtorch

pytestmark = pytest.mark.usefixtures("device")

OVER_DIMS = ["sum", "mean", "amax", "amin", "var", "std", "logsumexp", "all", "any"]
OVER_ONE_DIM = ["prod", "max", "min", "argmax", "argmin"]
ALL = [*OVER_DIMS, *OVER_ONE_DIM]


@pytest.mark.parametrize("arguments", ["0", "-1", "dim=1, keepdim=True"])
@pytest.mark.parametrize("op", ALL)
def test_one_dimension(op, arguments):
    check(f"cube.{op}({arguments})", slack=100)


@pytest.mark.parametrize("op", OVER_DIMS)
def test_several_dimensions(op):
    check(f"cube.{op}((0, 2))", slack=100)


@pytest.mark.parametrize("op", [*(op for op in ALL if op != "logsumexp"), "norm", "count_nonzero"])
def test_everything(op):
    check(f"xt.{op}()", slack=100)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize(
    "call", ["hollow.{}(0)", "hollow.{}(1)", "hollow.{}()", "point.{}(0)", "point.{}()", "x.{}(2)"]
)
@pytest.mark.parametrize("op", [op for op in ALL if op != "logsumexp"])
def test_empty_and_zero_dim(op, call):
    check_outcome(call.format(op))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "float32", "complex64"])
@pytest.mark.parametrize("op", ["sum", "mean", "prod", "max", "argmin", "var", "any", "logsumexp"])
def test_dtypes(op, dtype):
    check_outcome(f"p.{op}(1)", p=sample(2, 3 if op == "prod" else 133, dtype=dtype))


@pytest.mark.parametrize("op", [*ALL, "norm"])
def test_nan_and_infinities(op):
    check(f"special[[2, 12, 12, 10, 2, 10, 11, 11, 11, 0, 1, 0, 2, 3, 11]].view(5, 3).{op}(dim=1)", meta=False)


@lines("""
    ties.amax(1)  |  ties.max()  |  ties.min(1)  |  ties.argmax(1)  |  ties.argmin()  |  ties.prod(1)  |  ties.prod(0)
    ties.std(1).detach()  |  x.max(y)  |  torch.min(x, other=row)  |  x.max(1).values  |  x.argmax(keepdim=True)
    x.sum(axis=0, keepdims=True)  |  x.sum(())  |  x.sum(None)  |  mask.all(())  |  ints.sum(dtype=torch.int8)
    a.sum(dtype=torch.int64)  |  ints.mean(dtype=torch.float64)  |  cube.sum_to_size(3, 1)  |  ties.count_nonzero(0)
    x.var(False)  |  x.var(1, False, True)  |  x.var(0, correction=2)  |  x.std(unbiased=False)  |  (x + 1e4).var(1)
    z.sum(0)  |  z.mean()  |  z.prod(1)  |  z.var(1)  |  z.norm()  |  z.norm(3, 1)  |  z.logsumexp(1)  |  image.sum(1)
    x.norm(dim=1)  |  x.norm(1)  |  x.norm(3, 0, True)  |  x.norm(inf, 1)  |  x.norm(-inf)  |  x.norm(-1.5, 1)
    ties.detach().norm(0, 1)  |  x.norm('fro')  |  a.norm(dtype=torch.float64)  |  hollow.logsumexp(0)
    row.expand(3, 4).sum(0)  |  (x + 900).logsumexp(1)  |  hollow.norm(dim=0)  |  point.logsumexp(0)
    (a * 100).half().norm(3)
""")
def test_forms(line):
    check(line, slack=100)


@lines("""
    x.max(1).values.mul_(2)  |  x.sort().values.mul_(2)  |  x.topk(2).values.mul_(2)
    torch.nn.functional.cross_entropy(x, index).div_(2)
""")
def test_results_that_the_gradient_does_not_need_may_be_overwritten(line):
    check(line, meta=False)


@lines("(x * 0).norm()  |  ties.std(1)  |  ties.norm(0.5, 1).detach()  |  ties.norm(3, 1)  |  ties.norm(1)")
def test_gradients_at_zero(line):
    check(line, order=1)


@lines("""
    torch.sum(a, 0, out=b[0])  |  torch.max(a, 1, out=(torch.empty(0), index))  |  torch.mean(a, 1, out=b[:, 0])
    repr(a.max(1)).replace(", device='cuda:0'", '')
""")
def test_out_and_named_results(line):
    check(line, meta=False)


@lines("""
    x.sum((0, 0))  |  x.sum(1.0)  |  x.max(1.0)  |  ints.norm()  |  x.sum_to_size(2)  |  z.amax()  |  x.var((1, -1))
    hollow.norm(inf, 0)  |  x.var(0, True, correction=1)  |  x.norm(dtype=torch.float32)
""")
def test_errors(line):
    check_error(line)


def test_float32_sums_of_100_million_elements_stay_accurate(device):
    error = {"cpu": 1e-7, "cuda": 1e-6}[device]  # a GPU sums in float32
    count = 10**8
    values = numtorch.full((count,), 0.1)
    element = values[0].item()
    assert values.sum().item() == pytest.approx(count * element, rel=error)
    assert values.mean().item() == pytest.approx(element, rel=0 if device == "cpu" else error, abs=0)
    assert values.norm().item() == pytest.approx(math.sqrt(count) * element, rel=error)
    assert values.view(-1, 2).sum(0).tolist() == pytest.approx([count / 2 * element] * 2, rel=error)


@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.cpu_only
def test_sums_have_the_same_bits_on_any_number_of_threads(dim):
    values, before = numtorch.from_numpy(sample(1500, 700, dtype="float64").numpy()), numtorch.get_num_threads()
    totals = []
    try:
        for threads in (1, 2, 3):
            numtorch.set_num_threads(threads)
            totals.append(values.sum(dim).tolist())
    finally:
        numtorch.set_num_threads(before)
    assert totals[0] == totals[1] == totals[2]

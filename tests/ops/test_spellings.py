"""Other ways to call an op: deprecated forms, NumPy's keywords, and ATen's names."""

import pytest
from oracle import compare, compare_errors, sample

import numtorch
from numtorch.core import warning

pytestmark = pytest.mark.filterwarnings("ignore:This overload")
CALLS = """
lib.add(a, 2, b) | a.sub(0.5, b) | a.clone().add_(b[0, 0].detach(), b) | lib.add(a, 1, 2) | a.addcdiv(3, b, a)
lib.addcmul(a, 2, a, b) | lib.addmm(2, a, 3, a, b) | lib.addmm(2, a, a, b) | a.addmm(2, 3, a, b) | a.addmm(2, a, b)
a.clone().addmm_(2, 3, a, b) | lib.addr(2, a, 3, a[0], b[0]) | a[0].addmv(2, 3, a, b[0])
a[None].baddbmm(2, 3, a[None], b[None]) | lib.mul(x1=a, x2=b) | lib.sum(a=a) | lib.swapaxes(a, axis0=0, axis1=1)
a.roll(1, dims=None) | lib._foreach_pow(b[0, 0].detach().abs(), [a]) | lib.normal(a.detach().mean(), 0.0, (3,))
a.max(0).n_fields | lib.conv1d(a[None, :0], b[:, None][:, :0]) | a.T.dim_order(ambiguity_check=True)
a.detach().clone().map2_(a.detach(), b.detach(), max) | lib.ops.aten.to(a, lib.float64) | lib.ops.aten.to(a, b.double())
lib.ops.aten.to.dtype_layout(a, dtype=lib.half) | lib.ops.aten.to(a, lib.device("cpu"), lib.float64)
lib.ops.aten.slice_backward(a, [2, 5], 1, 1, 5, 2) | lib.ops.aten.select_backward(a, [2, 3, 2], 1, -1)
lib.ops.aten.native_dropout_backward(a, b > 0, 2.0) | lib.ops.aten.lift_fresh_copy(a.T)
lib._int_mm((a * 60).char(), (b * 60).char()) | lib._convert_indices_from_coo_to_csr(lib.tensor([0, 0, 2]), 4)
lib._softmax_backward_data(a, b, 1, a.dtype) | lib._assert_async(lib.tensor(1j))
lib.exp(lib.ones(1, 4, 12)[..., ::2].transpose(0, 1), out=lib.empty(0)).stride()
"""


@pytest.mark.parametrize("call", CALLS.strip().replace("\n", " | ").split(" | "))
def test_calls(call):
    compare(lambda lib, a, b: eval(call), sample(2, 2, grad=True), sample(2, 2, seed=1, grad=True))


@pytest.mark.parametrize(
    "call",
    ["lib.add(a, a, 2)", "a.add(2, a, alpha=1)", "lib.addmm(a, a, a, a)", "lib.add(a, x1=a)", "lib.tensor([1, 'a'])",
     "lib.max(a, 0, out=(a[0].double(), a[0].long()))", "a[:1].dim_order(ambiguity_check=True)",
     "a.new(a, device='cpu')", "lib._check_tensor_all(a)", "a.clone().set_(a.clone().untyped_storage(), 9, a.shape)"],
)  # fmt: skip
def test_errors(call):
    compare_errors(lambda lib, a: eval(call), sample(2, 2))


@pytest.mark.parametrize(
    ("call", "words"),
    [("a.add(2, a)", "overload of add is deprecated"), ("a[a.byte()]", "uint8"), ("lib.meshgrid(a)", "indexing"),
     ("float(a.requires_grad_())", "requires_grad"), ("lib.frombuffer(b'a', dtype=lib.uint8)", "not writable")],
)  # fmt: skip
def test_warnings(call, words, monkeypatch):
    monkeypatch.setattr(warning, "_given", set())
    with pytest.warns(UserWarning, match=words):
        eval(call, {"lib": numtorch, "a": numtorch.ones(1)})

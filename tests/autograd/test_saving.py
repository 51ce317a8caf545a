"""What backward reads, and what a program may do to it meanwhile."""

import pytest
from oracle import compare, compare_errors, sample

import numtorch
from numtorch.utils.checkpoint import checkpoint, set_checkpoint_early_stop


@pytest.mark.parametrize("kind", ["leaf", "computed", "constant"])
@pytest.mark.parametrize("line", ["x * w", "x @ w", "lib.nn.functional.linear(x, w)", "x * w[0]", "(x * w.exp())"])
def test_backward_sees_data_that_was_assigned_after_forward(kind, line):
    def run(lib, x, given):
        w = {"leaf": given, "computed": given * 1, "constant": given.detach()}[kind]
        y = eval(line)
        w.data = lib.full((2, 2), 5.0)
        return y, w._version

    compare(run, sample(2, 2, grad=True), sample(2, 2, seed=1, grad=True))


def test_assigning_data_keeps_the_version():
    def run(lib):
        x, other = lib.zeros(2).add_(1).add_(1), lib.ones(2)
        x.data = other
        return x._version, x.mul_(3)._version, other._version, other

    compare(run)

    def write_after_assigning(lib, x):
        y = x * x
        x.data = lib.ones(2)
        x.detach().add_(1)
        y.sum().backward()

    compare_errors(write_after_assigning, sample(2, grad=True), match="modified by an inplace")


@pytest.mark.parametrize(
    "line",
    [
        "1 / z", "lib.polar(z, z)", "lib.special.ndtr(z)",
        "lib.nn.functional.margin_ranking_loss(x, x * 2, z)",
    ],
)  # fmt: skip
def test_inputs_that_pytorch_does_not_save_may_be_written_to(line):
    def run(lib, x):
        z = x * 1
        y = eval(line)
        z.detach().add_(1)
        return y

    compare(run, sample(3, low=0.5, grad=True))


@pytest.mark.parametrize(
    "line",
    [
        "x.lerp(lib.zeros(3), 0.25)", "lib.nn.functional.affine_grid(x, (1, 1, 2, 2), False)", "lib.trapezoid(x)",
        "lib.gradient(x, dim=2)[0]", "x.select_scatter(x[..., 0], 2, 1)", "lib.fft.fftn(x, dim=(1, 2)).real",
    ],
)  # fmt: skip
def test_linear_ops_can_be_crossed_twice(line):
    def run(lib, x):
        y = eval(line)
        return lib.autograd.grad(y.sum(), x), y

    compare(run, sample(1, 2, 3, grad=True), strides=False)


def test_what_a_hook_unpacked_is_what_a_second_derivative_reads():
    def run(lib, x):
        with lib.autograd.graph.saved_tensors_hooks(lambda saved: saved * 2, lambda packed: packed):
            return x**3

    compare(run, sample(2, grad=True), order=2)


def test_a_pack_hook_must_not_write_to_its_tensor():
    def run(lib, x):
        with lib.autograd.graph.saved_tensors_hooks(lambda saved: saved.mul_(2), lambda packed: packed / 2):
            x.exp()

    compare_errors(run, sample(2, grad=True))


@pytest.mark.parametrize("early_stop", [False, True])
def test_a_checkpoint_may_take_a_gradient(early_stop):
    x = numtorch.tensor([2.0], requires_grad=True)
    with set_checkpoint_early_stop(early_stop):
        slope = checkpoint(lambda x: numtorch.autograd.grad(x * x * x, x, create_graph=True)[0], x, use_reentrant=False)
    slope.backward()
    assert (slope.item(), x.grad.item()) == (12, 12)


@pytest.mark.parametrize("then", ["", "base.requires_grad_()", "base.zero_()"])
def test_views_keep_their_history_when_their_base_is_detached(then):
    def run(lib, x):
        base = x * 2
        view = base[1:]
        base.detach_()
        exec(then)
        return view + x[1:]

    compare(run, sample(3, grad=True))


@pytest.mark.parametrize("cut", ["unsafe_chunk(2)", "unsafe_split(2)", "unsafe_split_with_sizes([2, 2])"])
def test_unsafe_pieces_have_versions_of_their_own(cut):
    def run(lib, x):
        first, second = eval(f"(x * 1).{cut}")
        return first.sigmoid_() * second.tanh_(), first._base is None

    compare(run, sample(4, grad=True))


@pytest.mark.parametrize("line", ["flatten()", "reshape(6)", "reshape_as(x)"])
def test_a_reshape_that_copies_is_no_view(line):
    compare(lambda lib, x: (y := eval(f"x.t().{line}"), y._base is None, y.grad_fn.name()), sample(2, 3, grad=True))


def test_saved_tensors_may_be_written_to_when_allowed():
    def run(lib, x):
        if lib is not numtorch:  # the same with no writes, because PyTorch's own misses some
            z = lib.cat([x[:1], x[1:].sin()])
            return lib.autograd.grad((2 * (x * x).exp() - 2 * z * z).sum(), x)
        with lib.autograd.graph.allow_mutation_on_saved_tensors():
            y, factor = x.clone(), lib.ones(3)
            first = (y * y * factor).exp()
            y[1:].sin_()
            lib.neg(factor + 1, out=factor)
            second = y * y * factor
            first.mul_(2)
            y.zero_()
            return lib.autograd.grad((first + second).sum(), x)

    compare(run, sample(3, grad=True), order=0)

    def late(lib, x):
        with lib.autograd.graph.allow_mutation_on_saved_tensors():
            y = x.sin()
        y.backward()

    compare_errors(late, sample(grad=True))


def test_hooks_on_one_saved_tensor():
    def run(lib, x):
        class Square(lib.autograd.Function):
            forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * x)
            backward = staticmethod(lambda ctx, grad: 2 * grad * ctx.saved_tensors[0])

        results = x.sin(), x.exp(), Square.apply(x)
        a, b, c = (each.grad_fn for each in results)
        for raw in (a._raw_saved_self, b._raw_saved_result, c._raw_saved_tensors[0]):
            raw.register_hooks(lambda x: x * 3, lambda x: x / 2)
            with pytest.raises(RuntimeError, match="already been set"):
                raw.register_hooks(lambda x: x, lambda x: x)
        return results

    compare(run, sample(3, grad=True))


def test_a_write_that_is_hidden_from_autograd():
    def run(lib, x):
        y = x.clone()
        result = y.sin()
        with lib.no_grad(), lib.autograd._unsafe_preserve_version_counter(y):
            y.mul_(2)
        return result

    compare(run, sample(3, grad=True))

"""Programs that use function transforms and forward mode, on numtorch and on PyTorch."""

import copy
import functools
import itertools
import operator

import pytest
import torch
from oracle import to_array
from torch.utils._pytree import tree_flatten

import numtorch
from numtorch import func
from numtorch.core import batching

PROGRAMS = []
program = PROGRAMS.append


def inputs(t, *shapes):
    t.manual_seed(0)
    return [t.randn(shape, dtype=t.float64) for shape in shapes]


def assert_agree(got, want):
    (got, own), (want, theirs) = tree_flatten(got), tree_flatten(want)
    assert own == theirs
    for a, b in zip(got, want, strict=True):
        if isinstance(b, torch.Tensor | numtorch.Tensor):
            numtorch.testing.assert_close(
                a.detach(), numtorch.from_numpy(to_array(b.detach()).copy()), atol=1e-6, rtol=1e-6
            )
        else:
            assert a == b


def writing(t, x, w):
    """Views and writes of all kinds."""
    y = x.new_zeros(2, 3) + w.new_zeros(())
    row, z = y.unsqueeze_(0)[0, 0], (x * w).sin()
    y[0, 1] = z
    row.add_(x).mul_(y[0, 1].clone())
    y.mT[0, 2].exp_()
    return (y @ w).tanh().sum() * row.cumsum(0)[-1]


def without_writes(t, x, w):
    """The same, for PyTorch, some of whose transforms refuse the other."""
    z = (x * w).sin()
    y = t.stack([x * z, z])
    y = t.cat([y[:, :2], y[:, 2:].exp()], 1)
    return (y @ w).tanh().sum() * y[0].sum()


STEPS = {
    "grad": lambda t, f: lambda x, w: t.func.grad(f, 1)(x, w).square().sum(),
    "jvp": lambda t, f: lambda x, w: t.func.jvp(f, (x, w), (w.cos(), x))[1],
    "vmap": lambda t, f: lambda x, w: t.vmap(f, (0, None))(t.stack([x, x * w]), w).prod(),
    "backward": lambda t, f: lambda x, w: t.func.jacrev(f)(x, w).sum(),
}


@pytest.mark.parametrize("order", [*itertools.product(("grad", "jvp", "vmap"), repeat=3)], ids="-".join)
def test_any_nesting_under_autograd(order):
    def results(t, f):
        x, w = (each.requires_grad_() for each in inputs(t, 3, 3))
        value = functools.reduce(lambda f, name: STEPS[name](t, f), order, functools.partial(f, t))(x, w)
        return value, t.autograd.grad(value, (x, w))

    assert_agree(results(numtorch, writing), results(torch, without_writes))


@program
def dims_and_chunks(t):
    x, y = inputs(t, (2, 5, 3), (5, 3))

    def f(d, y, scale):
        return {"a": d["x"] * y * scale, "b": (y.sum(), 7)}

    options = ({"x": 1}, 0), {"a": -1, "b": (0, None)}
    whole = t.vmap(f, *options)({"x": x}, y, scale=2)
    return whole, t.vmap(t.dot, (1, None), chunk_size=2)(y, y[:, 0]), t.vmap(lambda _: y)(x), t.vmap(t.sin)(x[:0])


@program
def jacobians(t):
    x, w = inputs(t, (2, 3), 3)

    def f(x, p):
        return (x @ p["w"]).sin(), {"n": x.norm()}

    results = [jac(f, (0, 1))(x, {"w": w}) for jac in (t.func.jacrev, t.func.jacfwd)]
    results += [t.func.jacrev(f, has_aux=True, chunk_size=1)(x, {"w": w}), t.func.jacfwd(f, has_aux=True)(x, {"w": w})]
    return results, t.func.hessian(lambda x, w: (x @ w).logsumexp(0), (0, 1))(x, w)


@program
def what_requires_grad(t):
    x, w = inputs(t, 3, 3)
    w.requires_grad_()
    results = [t.func.grad(lambda x: x.sin().sum())(x), *t.func.grad_and_value(lambda x: (x * w).sin().sum())(x)]
    with t.no_grad():
        results.append(t.func.grad(lambda x: (x * w).sum())(x))
    results.append(t.func.grad(lambda x: x.sum() * t.no_grad()(t.sum)(x))(w))
    return results, [each.requires_grad for each in results], t.func.grad(lambda x: w.sum())(x)


@program
def linearized_and_functionalized(t):
    x, w = inputs(t, 3, 3)
    value, linear = t.func.linearize(lambda x: (x * w).sin(), x)

    def f(x):
        x[1:].mul_(2)
        return writing(t, x, w), x.view(3, 1)

    given = [x.clone(), x.clone()]
    results = [
        t.func.functionalize(f, remove=how)(y)
        for how, y in zip(("mutations", "mutations_and_views"), given, strict=True)
    ]
    return value, linear(w), results, given


def per_sample(t, model, *batches):
    def loss(parameters, x, y):
        return t.nn.functional.cross_entropy(t.func.functional_call(model, parameters, x[None]), y[None])

    return t.vmap(t.func.grad(loss), (None, 0, 0))({k: v.detach() for k, v in model.named_parameters()}, *batches)


def seeded(t, model):
    for number, each in enumerate(model.double().parameters()):
        each.data = (t.arange(each.numel(), dtype=t.float64) * 1.7 + number).sin().view(each.shape) / 2
    return model


@program
def per_sample_gradients(t):
    nn = t.nn
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1, groups=2)
    cnn = seeded(t, nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)))
    block = nn.TransformerEncoderLayer(4, 2, 8, 0.0, "gelu", batch_first=True)
    text = seeded(t, nn.Sequential(nn.Embedding(7, 4), block, nn.RMSNorm(4), nn.Flatten(), nn.Linear(20, 3)))
    labels, tokens = t.tensor([0, 2, 1]), t.arange(15).view(3, 5) ** 2 % 7
    return per_sample(t, cnn, *inputs(t, (3, 2, 6, 6)), labels), per_sample(t, text, tokens, labels)


@program
def an_ensemble_with_batch_norm(t):
    nn = t.nn
    models = [seeded(t, nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.LayerNorm(4), nn.Linear(4, 1)))] * 2
    parameters, buffers = t.func.stack_module_state(models)
    base = copy.deepcopy(models[0]).to("meta")
    y = t.vmap(lambda p, b, x: t.func.functional_call(base, (p, b), x))(parameters, buffers, *inputs(t, (2, 3, 2, 5)))
    return y, buffers, t.autograd.grad(y.sin().sum(), list(parameters.values()))


@program
def draws(t):
    x, results = t.ones(3, 4, dtype=t.float64), []
    steps = lambda x: x + t.randn(4, dtype=x.dtype), t.rand_like, lambda x: x.clone().uniform_()
    for randomness in "same", "different":
        for step in *steps, lambda x: t.randint(9, (2,)), lambda x: t.nn.functional.dropout(x, 0.5):
            t.manual_seed(1)
            results.append(t.vmap(step, randomness=randomness)(x))
    return results


def cube(t, has_rule):
    class Cube(t.autograd.Function):
        generate_vmap_rule = not has_rule

        @staticmethod
        def forward(x, w):
            return x**3 * w

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, grad):  # twice the true one, to show that it is used
            x, w = ctx.saved_tensors
            return 6 * grad * x**2 * w, grad * x**3

        @staticmethod
        def jvp(ctx, dx, dw):
            x, w = ctx.saved_tensors
            return 9 * dx * x**2 * w + dw * x**3

    def rule(info, in_dims, x, w):
        return Cube.apply(
            *(
                v.expand(info.batch_size, -1) if d is None else v.movedim(d, 0)
                for v, d in zip((x, w), in_dims, strict=True)
            )
        ), 0

    if has_rule:
        Cube.vmap = staticmethod(rule)
    return lambda x, w: Cube.apply(x, w).sin().sum()


@program
def custom_functions(t):
    x, w = inputs(t, 3, 3)
    pairs = list(itertools.product(("grad", "jvp", "vmap"), repeat=2))
    pairs.remove(("jvp", "jvp"))  # PyTorch does not differentiate a `jvp` step in forward mode
    return [STEPS[b](t, STEPS[a](t, cube(t, has_rule)))(x, w) for has_rule in (False, True) for a, b in pairs]


@program
def dual_tensors(t):
    ad, (x, v, w) = t.autograd.forward_ad, inputs(t, 3, 3, 3)
    x.requires_grad_()
    with ad.dual_level():
        dual, plain = ad.make_dual(x, v), t.zeros(2, 3, dtype=x.dtype)
        earlier = plain[:, 1]
        plain[1] = dual.exp()
        y = (without_writes(t, dual, w) + earlier.sum()).tanh()
        (slope,) = t.autograd.grad(y, dual, retain_graph=True)
        results = [tuple(ad.unpack_dual(each)) for each in (y, plain, slope, w, dual.detach())]
    return results, t.autograd.grad(results[0][1], x), ad.unpack_dual(y).tangent


@program
def vectorized_autograd(t):
    (x, w, seeds), functional = inputs(t, 3, (2, 3), (4, 2)), t.autograd.functional
    y = (w @ x.requires_grad_()).sin()
    results = [t.autograd.grad(y, x, seeds, is_grads_batched=True)]
    for way in "reverse-mode", "forward-mode":
        results.append(functional.jacobian(lambda x, w: (w @ x, x.sin()), (x, w), vectorize=True, strategy=way))
        results.append(
            functional.hessian(lambda x, w: (w @ x).prod(), (x, w), vectorize=True, outer_jacobian_strategy=way)
        )
    return tree_flatten(results)[0]


@pytest.mark.parametrize("case", PROGRAMS, ids=operator.attrgetter("__name__"))
def test_programs(case):
    batching.LOOPED.clear()
    assert_agree(case(numtorch), case(torch))
    assert not batching.LOOPED


def branching(x):
    return numtorch.cond(x[0] > 0, lambda x: (x[0].sqrt(), x), lambda x: (x.prod(), x * 2), (x,))[0]


def test_cond_gives_each_sample_its_own_branch_and_gradient():
    x = numtorch.tensor([[4.0, 1.0], [-2.0, 3.0]])
    want = numtorch.tensor([[0.25, 0.0], [3.0, -2.0]]), numtorch.tensor([2.0, -6.0])
    numtorch.testing.assert_close(func.vmap(func.grad_and_value(branching))(x), want)
    for compiled in numtorch.compile(branching), numtorch.compile(branching, fullgraph=True):
        rows = x.clone().requires_grad_()
        values = numtorch.stack([compiled(row) for row in rows])
        numtorch.testing.assert_close((*numtorch.autograd.grad(values.sum(), rows), values), want)


def test_a_batch_on_any_device(device):
    x, w = numtorch.randn(4, 3), numtorch.randn(3)
    got = func.vmap(func.hessian(functools.partial(writing, numtorch)), (0, None))(x, w)
    want = [numtorch.autograd.functional.hessian(lambda row: writing(numtorch, row, w), row) for row in x]
    numtorch.testing.assert_close(got, numtorch.stack(want), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("order", ["grad vmap", "vmap grad", "backward jvp", "vmap jvp grad"])
def test_compiled_as_one_graph(order):
    f = functools.reduce(lambda f, name: STEPS[name](numtorch, f), order.split(), functools.partial(writing, numtorch))
    x, w = (each.requires_grad_() for each in inputs(numtorch, 3, 3))
    got, want = numtorch.compile(f, fullgraph=True)(x, w), f(x, w)
    assert_agree(*([y, numtorch.autograd.grad(y, (x, w))] for y in (got, want)))


def test_a_compiled_model_and_a_vjp_that_outlives_its_graph():
    model = seeded(numtorch, numtorch.nn.Sequential(numtorch.nn.Linear(3, 4), numtorch.nn.Tanh()))
    compiled = numtorch.compile(per_sample, fullgraph=True)
    for size in 2, 5, 2:
        batches = *inputs(numtorch, (size, 3)), numtorch.arange(size) % 4
        assert_agree(compiled(numtorch, model, *batches), per_sample(numtorch, model, *batches))
    _, pull_back = numtorch.compile(lambda x: func.vjp(numtorch.sin, x * 2))(x := batches[0])
    assert_agree(pull_back(x), (x * (x * 2).cos(),))
    assert_agree(func.vmap(numtorch.compile(model))(x), model(x))


def test_users_ops():
    softplus = numtorch.extend.pointwise(lambda x: (1 + x.exp()).log())

    @numtorch.library.custom_op("func_tests::doubled", mutates_args=())
    def doubled(x: numtorch.Tensor) -> numtorch.Tensor:
        return numtorch.from_numpy(x.numpy() * 2)

    (x,) = inputs(numtorch, (2, 3))
    assert_agree(func.vmap(func.hessian(lambda x: softplus(x).sum()))(x), (x.sigmoid() * (-x).sigmoid()).diag_embed())
    assert_agree(func.vmap(doubled)(x), x * 2)
    with pytest.raises(RuntimeError, match="doubled"):
        func.jvp(doubled, (x,), (x,))
    doubled.register_autograd(lambda ctx, grad: doubled(grad))
    doubled.register_vmap(lambda info, in_dims, x: (doubled(x.t()), 1))
    batching.LOOPED.clear()
    assert_agree(func.vmap(func.grad(lambda x: doubled(x).square().sum()))(x), x * 8)
    assert_agree(func.jvp(doubled, (x,), (x + 1,))[1], x * 2 + 2)
    assert not batching.LOOPED


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: x.sum().item(), r"item\(\)"),
        (lambda x: x if x.sum() > 0 else -x, "control flow"),
        (lambda x: numtorch.zeros(3).add_(x), r"add_\(\)"),
        (lambda x: x.nonzero(), r"nonzero\(\)"),
        (lambda x: x[x > 0], "depends on values"),
        (lambda x: x + numtorch.rand(3), "randomness"),
        (lambda x: numtorch.from_numpy(x.numpy()), "memory"),
        (lambda x: numtorch.nn.BatchNorm1d(1)(x[:, None]), "batch_norm"),
    ],
)
def test_what_cannot_be_batched_says_so(step, message):
    with pytest.raises(RuntimeError, match=message):
        func.vmap(step)(numtorch.ones(2, 3))
    assert not numtorch._C._are_functorch_transforms_active()


def test_a_tensor_that_escapes():
    kept = []
    func.vmap(func.grad(lambda x: kept.append(x * 2) or x.sum()))(numtorch.ones(2, 3))
    with pytest.raises(RuntimeError, match="escaped"):
        kept[0] + 1


def test_gradcheck_finds_a_wrong_tangent():
    x, w = (each.requires_grad_() for each in inputs(numtorch, 3, 3))
    modes = {"check_forward_ad": True, "check_batched_grad": True, "check_batched_forward_grad": True}
    assert numtorch.autograd.gradcheck(functools.partial(writing, numtorch), (x, w), **modes)
    assert numtorch.autograd.gradgradcheck(functools.partial(writing, numtorch), (x, w), check_fwd_over_rev=True)
    with pytest.raises(RuntimeError, match="forward mode"):
        numtorch.autograd.gradcheck(cube(numtorch, False), (x, w), check_forward_ad=True, check_backward_ad=False)


def test_tangents_of_logcumsumexp_by_finite_differences():
    x = numtorch.tensor([[0.5, -2, 3, 1], [40, -30, 2, 41]], dtype=numtorch.float64, requires_grad=True)
    assert numtorch.autograd.gradcheck(lambda x: x.logcumsumexp(1), x, check_forward_ad=True)
    assert numtorch.autograd.gradgradcheck(lambda x: x.logcumsumexp(1), x, check_fwd_over_rev=True)


@pytest.mark.parametrize("name", ["jacrev", "jacfwd", "hessian"])
def test_inside_inference_mode(name):
    transformed, x = getattr(numtorch.func, name)(lambda x: x.softmax(0).cumprod(0)), numtorch.tensor([1.0, 0.5, 2])
    with numtorch.inference_mode():
        got = transformed(x)
    assert got.any() and got.equal(transformed(x))


def test_distributions_check_a_whole_batch():
    def density(scale):
        return numtorch.distributions.MultivariateNormal(numtorch.zeros(2), scale.diag()).log_prob(scale)

    scales = numtorch.tensor([[1.0, 2], [3, 4]])
    numtorch.testing.assert_close(numtorch.vmap(density)(scales), numtorch.stack([*map(density, scales)]))
    with pytest.raises(ValueError, match="constraint"):
        numtorch.vmap(density)(scales - 1.5)


def test_per_sample_gradients_under_autocast():
    gradients = numtorch.vmap(numtorch.func.grad(lambda w, x: (x @ w).sum()), (None, 0))
    with numtorch.autocast("cpu", numtorch.bfloat16):
        assert gradients(numtorch.ones(1, 1), numtorch.tensor([[[2.0]], [[3]]])).flatten().tolist() == [2, 3]


def test_an_optimised_model_can_be_batched_and_has_no_tangent():
    model, x = numtorch.optimize(numtorch.nn.Conv2d(17, 32, 3).eval(), "int8"), numtorch.randn(2, 1, 17, 5, 5)
    numtorch.testing.assert_close(numtorch.vmap(model)(x), numtorch.stack([*map(model, x)]))
    with pytest.raises(RuntimeError, match="has a tangent"), numtorch.no_grad():
        numtorch.func.jvp(model, (x[0],), (x[1],))

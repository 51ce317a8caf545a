"""`nn.utils` against PyTorch: parametrizations, the older hooks, fusion and stateless calls."""

import copy
import gc
import pickle
import weakref

import pytest
from cases import check, check_error, lines
from oracle import compare
from scenarios import agrees

import numtorch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

PREFIX = (
    "torch.manual_seed(0); nn = torch.nn; U = nn.utils; P = U.parametrize; Z = U.parametrizations; "
    "f64 = {'dtype': torch.float64}; m = nn.Linear(4, 3, **f64); "
    "static = lambda **methods: {name: staticmethod(each) for name, each in methods.items()}; "
    "map_ = lambda f, **more: type('Map', (nn.Module,), static(forward=f, **more))(); "
    "exp = map_(torch.exp, right_inverse=lambda t: t.abs().log()); "
    "outer = map_(torch.outer, right_inverse=lambda t: (t[:, 0].clone(), t[0].clone())); "
)


def state(module):
    return [*module.state_dict(keep_vars=True).items(), *(name for name, _ in module.named_parameters())]


def build(lib, line):
    scope = {"torch": lib}
    exec(PREFIX, scope)
    return eval(line, scope)


@lines("""
U.weight_norm(m)  |  U.weight_norm(m, dim=None)  |  U.weight_norm(nn.Conv1d(3, 2, 2, **f64), dim=1)
U.spectral_norm(m, n_power_iterations=2)  |  U.spectral_norm(nn.ConvTranspose1d(3, 2, 2, **f64))
Z.weight_norm(Z.weight_norm(m, dim=1), "bias", None)  |  Z.weight_norm(nn.RNN(4, 2, **f64), "weight_hh_l0")
Z.spectral_norm(Z.spectral_norm(m), "bias")  |  Z.spectral_norm(nn.ConvTranspose1d(3, 2, 2, **f64))
Z.orthogonal(m)  |  Z.orthogonal(m, use_trivialization=False)  |  Z.orthogonal(m, orthogonal_map="cayley")
Z.orthogonal(nn.Linear(4, 4, **f64))
Z.orthogonal(nn.Linear(4, 4, **f64), "weight", "householder", use_trivialization=False)
Z.orthogonal(nn.Conv1d(3, 2, 2, **f64), "weight", "matrix_exp", use_trivialization=False)
P.register_parametrization(m, "weight", exp)  |  P.register_parametrization(m, "weight", outer)
Z.spectral_norm(P.register_parametrization(Z.weight_norm(m), "weight", map_(torch.tril)))
P.register_parametrization(nn.BatchNorm1d(4, **f64).eval(), "running_var", exp)
P.transfer_parametrizations_and_params(Z.weight_norm(m), nn.Linear(4, 3, **f64))
""")
def test_training(line):
    """Two calls share each backward pass, as a discriminator's do."""

    def run(lib):
        module, seen = build(lib, line), []
        for is_training in (True, False):
            results = [module(lib.randn(3, 4, dtype=lib.float64)) for _ in range(2)]
            loss = sum((each[0] if isinstance(each, tuple) else each).sin().sum() for each in results)
            gradients = lib.autograd.grad(loss, list(module.parameters()))
            for parameter, gradient in zip(module.parameters(), gradients, strict=True):
                parameter.data -= 0.1 * gradient
            seen += [loss.detach(), gradients]
            module.train(not is_training)
        return seen, state(module), repr(module), dict(module.state_dict()._metadata)

    compare(run, order=0, strides=False, slack=100)


@lines("""
U.remove_weight_norm(U.weight_norm(m))  |  U.remove_spectral_norm(U.spectral_norm(m))
P.remove_parametrizations(Z.weight_norm(m), "weight")  |  P.remove_parametrizations(Z.orthogonal(m), "weight")
P.remove_parametrizations(Z.spectral_norm(Z.spectral_norm(m), "bias"), "weight", False)
U.fuse_linear_bn_eval(m.eval(), nn.BatchNorm1d(3, **f64).eval())
U.convert_conv2d_weight_memory_format(nn.Sequential(m, nn.Conv2d(2, 3, 2)), torch.channels_last)
U.convert_conv3d_weight_memory_format(nn.Sequential(m, nn.ConvTranspose3d(2, 3, 2)), torch.channels_last_3d)
""")
def test_what_is_left(line):
    def run(lib):
        module = build(lib, line)
        hooks = len(module._forward_pre_hooks), len(module._state_dict_hooks)
        return state(module), repr(module), hooks

    compare(run, order=0, strides="memory_format" in line)


@lines("""
[torch.norm_except_dim(cube, 2, dim) for dim in (0, 1, 2, -1, -2)], torch.norm_except_dim(row, 1)
torch._weight_norm(cube, column.view(1, 3, 1), 1)
P.register_parametrization(m, "weight", exp); m.weight = positive; m.weight, m.parametrizations.weight.original
Z.weight_norm(m); m.weight = x; m.weight  |  Z.orthogonal(m); m.weight = x; m.weight
Z.orthogonal(nn.Linear(2, 3, dtype=torch.complex128)).weight
own = m.weight; Z.orthogonal(m); P.remove_parametrizations(m, "weight").weight is own
Z.weight_norm(m); P.is_parametrized(m), P.is_parametrized(m, "bias"), P.type_before_parametrizations(m) is nn.Linear
P.register_parametrization(m, "bias", map_(torch.diag), unsafe=True).bias
new = Z.weight_norm(nn.Linear(4, 3, **f64)); new.load_state_dict(U.weight_norm(m).state_dict()); new.weight
U.parameters_to_vector([x, row, point])  |  U.vector_to_parameters(cube.view(-1), m.parameters()); m.weight, m.bias
conv = U.skip_init(nn.Conv1d, 2, 3, 4, **f64); conv.weight.shape, conv.weight.is_cpu, torch.rand(())
U.stateless.functional_call(m, {"weight": x}, y), m.weight
U.stateless.functional_call(m, {"weight": x, "bias": row[:3]}, kwargs={"input": y}, strict=True)
U.stateless.functional_call(nn.Sequential(Z.weight_norm(m)), {"0.parametrizations.weight.original1": x}, (y,))
U.fuse_conv_bn_weights(cube, None, x[:, 0], positive[:, 0], 0.1, None, y[:, 0], True)
U.fuse_linear_bn_weights(x, x[:, 1], x[:, 0], positive[:, 0], 0.1, y[:, 1], y[:, 0])
""")
def test_particulars(line):
    check(PREFIX + line, meta=False, strides=False, order=1)


@lines("""
U.weight_norm(U.weight_norm(m))  |  U.spectral_norm(U.spectral_norm(m))  |  U.weight_norm(nn.LazyLinear(2))
U.remove_weight_norm(m)  |  U.remove_spectral_norm(m)  |  U.spectral_norm(m, n_power_iterations=0)
Z.spectral_norm(m, dim=2)  |  Z.spectral_norm(m, "gain")  |  Z.orthogonal(m, "bias")  |  Z.orthogonal(m, "weight", "qr")
Z.orthogonal(m); m.weight = xt.T; 0  |  Z.orthogonal(m, "weight", "cayley", use_trivialization=False); m.weight = x; 0
P.register_parametrization(m, "gain", exp)  |  P.register_parametrization(m, "bias", map_(torch.diag))
P.register_parametrization(m, "bias", map_(torch.Tensor.float))  |  P.register_parametrization(m, "bias", map_(len))
P.register_parametrization(m, "bias", map_(abs, right_inverse=len))  |  P.remove_parametrizations(m, "bias")
P.register_parametrization(Z.weight_norm(m), "weight", map_(torch.t))
P.register_parametrization(m, "weight", map_(abs)); m.weight = x; 0  |  Z.spectral_norm(m); m.weight = a; 0
P.remove_parametrizations(Z.weight_norm(m), "weight", False)  |  import pickle; pickle.dumps(Z.weight_norm(m))
U.vector_to_parameters(row, m.parameters())  |  U.vector_to_parameters([1], m.parameters())  |  U.skip_init(nn.ReLU)
U.fuse_linear_bn_eval(m, nn.BatchNorm1d(3))  |  U.fuse_linear_bn_eval(m.eval(), nn.BatchNorm1d(2).eval())
U.stateless.functional_call(m, {"weight": x}, y, strict=True)  |  U.stateless.functional_call(m, {"weight": 1}, y)
U.stateless.functional_call(nn.Sequential(m, m), {"0.weight": x, "1.weight": y}, y)
""")
def test_refusals(line):
    check_error(PREFIX + line)


@agrees(order=1)
def test_a_stateless_call_keeps_ties_and_gives_back_assignments(lib, x, y):
    class Tied(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = self.second = lib.nn.Parameter(lib.ones(2, 3))
            self.register_buffer("count", lib.zeros(()))

        def forward(self):
            self.count = self.count + 1
            return self.first * self.second + self.extra

    module, given = Tied(), {"first": x, "count": lib.ones(()), "extra": y}
    results = [lib.nn.utils.stateless.functional_call(module, given, tie_weights=ties) for ties in (True, False)]
    with pytest.raises(TypeError):
        lib.nn.utils.stateless.functional_call(module, given, x)
    return results, list(given.items()), state(module), hasattr(module, "extra")


@agrees
def test_fusion_keeps_the_result(lib, x, y):
    conv = build(lib, "nn.Conv1d(2, 3, 2, bias=False, **f64)").eval()
    norm = lib.nn.BatchNorm1d(3, dtype=lib.float64)
    norm(x * y)
    fused = lib.nn.utils.fuse_conv_bn_eval(conv, norm.eval())
    lib.testing.assert_close(fused(x[None]), norm(conv(x[None])))
    return state(fused), conv.bias


@agrees
def test_spectral_norm_loads_its_oldest_form(lib, x, y):
    module = build(lib, "U.spectral_norm(nn.Linear(3, 2, bias=False, **f64))").eval()
    module.load_state_dict({"weight_orig": x.detach(), "weight": x.detach() / 3, "weight_u": y.detach()[:, 0]})
    return module(y)


def test_a_cache_lasts_until_the_outermost_block_ends():
    module, cached = build(numtorch, "Z.weight_norm(m)"), numtorch.nn.utils.parametrize.cached
    with cached():
        with cached():
            first = module.weight
        assert module.weight is first
    assert module.weight is not first


def test_copies_are_independent():
    module = build(numtorch, "Z.spectral_norm(Z.weight_norm(m), 'bias')")
    twin = copy.deepcopy(module)
    for name in ("weight", "bias"):
        numtorch.nn.utils.parametrize.remove_parametrizations(twin, name)
    assert type(pickle.loads(pickle.dumps(twin))) is numtorch.nn.Linear
    assert numtorch.equal(module.weight, twin.weight)
    assert module.parametrizations.bias.original is not twin.bias


def test_a_refused_parametrization_changes_nothing():
    module, wrong = build(numtorch, "m, map_(torch.t, right_inverse=torch.exp)")
    before = module.weight.clone()
    with pytest.raises(ValueError, match="shape"):
        numtorch.nn.utils.parametrize.register_parametrization(module, "weight", wrong)
    assert type(module) is numtorch.nn.Linear
    assert numtorch.equal(module.weight, before)


def test_a_parametrized_module_is_in_no_cycle():
    gc.disable()
    try:
        module = numtorch.nn.utils.parametrizations.weight_norm(numtorch.nn.Linear(2, 2))
        reference = weakref.ref(module)
        del module
        assert reference() is None
    finally:
        gc.enable()

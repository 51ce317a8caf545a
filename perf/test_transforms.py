"""Function transforms, sparse products and `flex_attention`. A compiled transform races PyTorch's eager one."""

import copy
import importlib

import numpy as np
import pytest
import scipy.sparse
from harness import random_array

import numtorch

FAMILY = "Transforms"


def seeded(lib, make):
    lib.manual_seed(0)
    return make(lib.nn)


def per_sample(lib, model, x, y):
    def loss(parameters, x, y):
        return lib.nn.functional.cross_entropy(lib.func.functional_call(model, parameters, x[None]), y[None])

    parameters = {name: each.detach() for name, each in model.named_parameters()}
    return lib.vmap(lib.func.grad(loss), (None, 0, 0)), (parameters, x, y)


def cnn_gradients(lib):
    def make(nn):
        layers = [
            each
            for n in (3, 32)
            for each in (nn.Conv2d(n, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.ReLU(), nn.MaxPool2d(2))
        ]
        return nn.Sequential(*layers, nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 36, 10))

    return per_sample(lib, seeded(lib, make), lib.tensor(random_array(64, 3, 32, 32)), lib.arange(64) % 10)


def transformer_gradients(lib):
    def make(nn):
        blocks = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True) for _ in range(2)]
        return nn.Sequential(nn.Embedding(1000, 128), *blocks, nn.Flatten(), nn.Linear(64 * 128, 4))

    return per_sample(lib, seeded(lib, make), lib.arange(32 * 64).view(32, 64) ** 2 % 997, lib.arange(32) % 4)


def ensemble(lib):
    def make(nn):
        return [
            nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
            for _ in range(16)
        ]

    models = seeded(lib, make)
    base, parameters = (
        copy.deepcopy(models[0]),
        {k: v.detach() for k, v in lib.func.stack_module_state(models)[0].items()},
    )
    return lib.vmap(lambda p, x: lib.func.functional_call(base, p, x), (0, None)), (
        parameters,
        lib.tensor(random_array(64, 784)),
    )


def hessians(lib):
    weights = [lib.tensor(random_array(*shape)) / 8 for shape in ((16, 64), (64, 64), (64,))]

    def energy(x):
        return ((x @ weights[0]).tanh() @ weights[1]).tanh() @ weights[2] + x.sin().square().sum()

    return lib.vmap(lib.func.hessian(energy)), (lib.tensor(random_array(256, 16)),)


WORK = {
    "per-sample gradients of a CNN": cnn_gradients,
    "per-sample gradients of a transformer": transformer_gradients,
    "an ensemble of 16 MLPs": ensemble,
    "256 Hessians of an MLP": hessians,
}


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", WORK, ids=lambda name: name.replace(" ", "_"))
def test_transform(bench, name, is_compiled):
    def build(lib):
        function, arguments = WORK[name](lib)
        function = lib.compile(function, fullgraph=True) if is_compiled and lib is numtorch else function
        return lambda: next(iter(result.values())) if isinstance(result := function(*arguments), dict) else result

    sets = ("Compiled transforms" if is_compiled else "Transforms",)
    bench(name + ", compiled" * is_compiled, build, family=FAMILY, sets=sets, tolerance=1e-3)


@pytest.mark.parametrize("passes", ["forward", "forward and backward"], ids=["forward", "both"])
@pytest.mark.parametrize(
    ("layout", "nodes", "width"), [("csr", 100_000, 64), ("csr", 20_000, 16), ("coo", 50_000, 128)]
)
def test_sparse_times_dense(bench, layout, nodes, width, passes):
    """A million edges. The gradient is that of the features, as in a graph network."""
    edges = np.random.default_rng(0).integers(nodes, size=(2, 10**6))
    matrix = scipy.sparse.csr_array((random_array(10**6), edges), (nodes, nodes))
    features, seed = random_array(nodes, width), random_array(nodes, width) + 1

    def build(lib):
        parts = lib.tensor(matrix.indptr).long(), lib.tensor(matrix.indices).long(), lib.tensor(matrix.data)
        a = lib.sparse_csr_tensor(*parts, matrix.shape).to_sparse(layout=getattr(lib, f"sparse_{layout}"))
        x, grad = lib.tensor(features, requires_grad=passes != "forward"), lib.tensor(seed)
        return lambda: lib.autograd.grad(a @ x, x, grad)[0] if x.requires_grad else a @ x

    peer = (lambda: matrix @ features) if passes == "forward" else lambda: (matrix @ features, matrix.T @ seed)[1]
    name = f"{layout.upper()} of {nodes} nodes times {width} features, {passes}"
    bench(name, build, family=FAMILY, sets=("Sparse products",), peers={"SciPy": peer}, tolerance=1e-3)


@pytest.mark.parametrize(("length", "window", "has_alibi"), [(4096, 256, False), (1500, 400, True)])
def test_flex_attention(bench, length, window, has_alibi):
    """PyTorch's is under `torch.compile`."""

    def build(lib):
        flex, x = (
            importlib.import_module(f"{lib.__name__}.nn.attention.flex_attention"),
            random_array(3, 1, 8, length, 64),
        )
        mask = flex.create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < window), None, None, length, length, "cpu")
        slopes, tensors = lib.arange(8) / 64, [lib.tensor(each) for each in x]
        score_mod = (lambda s, b, h, q, k: s + slopes[h] * (k - q)) if has_alibi else None
        attend = lib.compile(flex.flex_attention, dynamic=False)
        return lambda: attend(*tensors, score_mod, mask)

    name = f"flex_attention of {length} tokens in a causal window of {window}" + ", with ALiBi" * has_alibi
    bench(name, build, family=FAMILY, sets=("Flex attention",))

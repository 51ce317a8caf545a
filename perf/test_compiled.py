"""Compiled code against `torch.compile`, which needs a C++ compiler, and against both libraries' eager modes."""

import functools
import os
import statistics
import subprocess
import sys
from pathlib import Path

import model_cases
import pytest
import torch
from harness import random_array
from results import Row

import numtorch

STEPS = [name for name in model_cases.MODELS if " step" in name and "LSTM" not in name]  # PyTorch compiles no LSTM


def gelu(x):
    return 0.5 * x * (1 + (0.7978845608 * (x + 0.044715 * x * x * x)).tanh())


def squared_error(x, y):
    return (x * 2 + 1 - y).square().sum()


def softmax(x):
    exponentials = (x - x.amax(-1, keepdim=True)).exp()
    return exponentials / exponentials.sum(-1, keepdim=True)


def layer_norm(x, gain, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gain + bias


def residual_rms_norm(x, y, gain):
    total = x + y
    return total * (total.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gain


def swiglu(x, y):
    return x * x.sigmoid() * y


def dense_layer(x, weight, bias):
    return x + (x @ weight * 0.03 + bias).tanh()


# The arguments' shapes, in rows and columns.
CHAINS = {
    "GELU in ops": (gelu, ["rc"]),
    "squared error": (squared_error, ["rc", "rc"]),
    "softmax in ops": (softmax, ["rc"]),
    "layer norm in ops": (layer_norm, ["rc", "c", "c"]),
    "residual and RMS norm": (residual_rms_norm, ["rc", "rc", "c"]),
    "SwiGLU": (swiglu, ["rc", "rc"]),
    "product, bias, tanh and residual": (dense_layer, ["rc", "cc", "c"]),
}
SIZES = {"256x256": {"r": 256, "c": 256}, "4096x768": {"r": 4096, "c": 768}}


def _identifier(name):
    return name.replace(" ", "_")


@pytest.fixture
def bench_compiled(bench):
    """`build(lib, wrap)` returns the function to time, which has passed its model through `wrap`."""

    def run(name, build, sets=("Compiled", "Gain of compiling"), **options):
        def compiled(lib):
            lib.compiler.reset()
            return build(lib, wrap=functools.partial(lib.compile, fullgraph=True))

        def own(lib):
            return compiled(lib) if lib is numtorch else build(lib, wrap=lambda model: model)

        peers = {"torch.compile": compiled(torch), "numtorch eager": build(numtorch, wrap=lambda model: model)}
        bench(name, own, sets=sets, peers=peers, tolerance=1e-3, **options)

    return run


@pytest.mark.parametrize("name", STEPS, ids=_identifier)
def test_step(bench_compiled, name):
    bench_compiled(name, functools.partial(model_cases.build, name))


@pytest.mark.parametrize("passes", ["forward", "forward and backward"], ids=_identifier)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", CHAINS, ids=_identifier)
def test_chain(bench_compiled, name, size, passes):
    def build(lib, wrap):
        function, shapes = wrap(CHAINS[name][0]), CHAINS[name][1]
        arrays = [random_array(*map(SIZES[size].get, shape), seed=seed) for seed, shape in enumerate(shapes)]
        inputs = [lib.tensor(each, requires_grad=passes != "forward") for each in arrays]
        if passes == "forward":
            return lambda: function(*inputs)
        gradient = lib.tensor(random_array(*function(*inputs).shape, seed=9))
        return lambda: lib.autograd.grad(function(*inputs), inputs, gradient)

    bench_compiled(f"{name}, {size}, {passes}", build)


def test_tiny_mlp_forward_and_backward(bench_compiled):
    def build(lib, wrap):
        lib.manual_seed(0)
        nn = lib.nn
        model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))
        inputs, targets, parameters = lib.randn(16, 8), lib.randint(4, (16,)), list(model.parameters())
        loss_of = wrap(lambda inputs, targets: nn.functional.cross_entropy(model(inputs), targets))

        def step():
            for parameter in parameters:
                parameter.grad = None
            loss_of(inputs, targets).backward()
            return parameters[0].grad

        return step

    bench_compiled("Tiny MLP, forward and backward", build, sets=(), limit=0.5)


FIRST_STEP = """
import importlib, sys, time
from training import gpt_example

lib = importlib.import_module(sys.argv[1])
example = gpt_example(lib)
lib.manual_seed(0)
model = example.GPT(vocabulary=100)
optimizer, batch = example.make_optimizer(model), example.sample_batch(lib.randint(100, (100_000,)), 16, 128)
start = time.perf_counter()
loss = example.train_step(lib.compile(model), optimizer, *batch)
print(time.perf_counter() - start, loss)
"""


def test_first_gpt_step(report, threads, tmp_path):
    """From the call of `compile` to the end of the step, in a new process."""
    caches = {"NUMTORCH_CACHE_DIR": "ours", "TORCHINDUCTOR_CACHE_DIR": "theirs", "TMPDIR": "."}
    environment = os.environ | {name: str(tmp_path / folder) for name, folder in caches.items()}
    environment |= {"OMP_NUM_THREADS": str(threads), "PYTHONDONTWRITEBYTECODE": ""}

    def turn():
        commands = ([sys.executable, "-c", FIRST_STEP, library] for library in ("numtorch", "torch"))
        outputs = [subprocess.check_output(each, cwd=Path(__file__).parent, env=environment) for each in commands]
        seconds, losses = zip(*(map(float, output.split()) for output in outputs), strict=True)
        assert losses[0] == pytest.approx(losses[1], abs=1e-3)
        return seconds

    cold, warm = turn(), map(statistics.median, zip(*[turn() for _ in range(3)], strict=True))
    for name, seconds in {"cold": cold, "warm": warm}.items():
        figures = dict(zip(("numtorch", "torch.compile"), seconds, strict=True))
        report(Row(f"First GPT step, {name} caches", "", figures, ["First compiled step"]))

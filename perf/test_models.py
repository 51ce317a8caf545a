"""Whole training steps: forward, backward and the optimizer."""

import pytest
from harness import random_array
from networks import language_model, resnet18
from training import gpt_example, warmed


@pytest.mark.parametrize("manual_attention", [False, True])
def test_gpt(bench, manual_attention):
    def build(lib):
        example = gpt_example(lib)
        lib.manual_seed(0)
        model = example.GPT(
            vocabulary=100, layers=4, width=128, heads=4, context=128, manual_attention=manual_attention
        )
        optimizer, text = example.make_optimizer(model), lib.randint(100, (100_000,))
        batch = example.sample_batch(text, batch=16, context=128)
        return warmed(lambda: example.train_step(model, optimizer, *batch))

    bench("GPT training step" + ", hand-written attention" * manual_attention, build, limit=1.0)


def classifying(lib, model, optimizer, inputs, targets):
    def step():
        optimizer.zero_grad()
        loss = lib.nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss

    return warmed(step)


def test_mlp(bench):
    def build(lib):
        lib.manual_seed(0)
        model = lib.nn.Sequential(lib.nn.Linear(784, 256), lib.nn.ReLU(), lib.nn.Linear(256, 10))
        optimizer = lib.optim.AdamW(model.parameters(), lr=1e-5)
        return classifying(lib, model, optimizer, lib.from_numpy(random_array(64, 784)).clone(), lib.randint(10, (64,)))

    bench("MLP training step", build, limit=1.0)


@pytest.mark.parametrize("small_stem", [False, True])
def test_resnet(bench, small_stem):
    def build(lib):
        lib.manual_seed(0)
        model = resnet18(lib, 10, small_stem)
        optimizer = lib.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
        return classifying(lib, model, optimizer, lib.randn(32, 3, 32, 32), lib.randint(10, (32,)))

    bench("ResNet-18 training step" + ", 3x3 stem" * small_stem, build, limit=1.25)


@pytest.mark.parametrize(("batch", "width"), [(32, 256), (8, 64)])
def test_lstm(bench, batch, width):
    def build(lib):
        lib.manual_seed(0)
        model = language_model(lib, 100, width)
        optimizer = lib.optim.Adam(model.parameters(), lr=1e-5)
        return classifying(lib, model, optimizer, lib.randint(100, (64, batch)), lib.randint(100, (64 * batch,)))

    bench(f"Two-layer LSTM step, batch {batch}, width {width}", build, limit=1.25)

"""The models that are timed. Each is a function of the library that returns its step.

`python model_cases.py LIBRARY NAME` runs a few steps of one, for the measurement of its memory.
"""

import functools
import importlib
import itertools
import sys

import networks
from training import gpt_example, warmed


def _as_it_is(model):
    return model


def _classifying(lib, model, optimizer, inputs, targets):
    def step():
        optimizer.zero_grad()
        loss = lib.nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss

    return warmed(step)


def _mlp(batch, widths, lib, wrap=_as_it_is):
    layers = [each for pair in itertools.pairwise(widths) for each in (lib.nn.Linear(*pair), lib.nn.ReLU())]
    model = lib.nn.Sequential(*layers[:-1])
    optimizer = lib.optim.AdamW(model.parameters(), lr=1e-5)
    return _classifying(lib, wrap(model), optimizer, lib.randn(batch, widths[0]), lib.randint(widths[-1], (batch,)))


def _on_images(network, batch, side, lib, wrap=_as_it_is):
    model = network(lib, 10)
    optimizer = lib.optim.SGD(model.parameters(), lr=1e-7, momentum=0.9)
    return _classifying(lib, wrap(model), optimizer, lib.randn(batch, 3, side, side), lib.randint(10, (batch,)))


def _lstm(batch, width, lib):
    model = networks.language_model(lib, 100, width)
    optimizer = lib.optim.Adam(model.parameters(), lr=1e-5)
    return _classifying(lib, model, optimizer, lib.randint(100, (64, batch)), lib.randint(100, (64 * batch,)))


def _gpt(manual_attention, lib, wrap=_as_it_is):
    example = gpt_example(lib)
    model = example.GPT(vocabulary=100, layers=4, width=128, heads=4, context=128, manual_attention=manual_attention)
    optimizer, text = example.make_optimizer(model), lib.randint(100, (100_000,))
    batch, model = example.sample_batch(text, batch=16, context=128), wrap(model)
    return warmed(lambda: example.train_step(model, optimizer, *batch))


def _inferring(lib, model, inputs):
    model.eval()
    return warmed(lib.no_grad()(lambda: model(inputs)))


def _decoding(lib):
    model = networks.gpt2(lib).eval()
    with lib.no_grad():
        prompted = model(lib.randint(50257, (1, 100)))

    @lib.no_grad()
    def step():
        logits, caches = prompted
        for _ in range(8):
            logits, caches = model(logits.argmax(-1, keepdim=True), caches)
        return logits

    return warmed(step)


_resnet = functools.partial(networks.resnet18, small_stem=False)
_small_resnet = functools.partial(networks.resnet18, small_stem=True)
MODELS = {
    "Tiny MLP step": functools.partial(_mlp, 16, (8, 32, 32, 4)),
    "MLP step": functools.partial(_mlp, 64, (784, 256, 10)),
    "ResNet-18 step, 8x224x224": functools.partial(_on_images, _resnet, 8, 224),
    "ResNet-18 step, 32x32x32": functools.partial(_on_images, _resnet, 32, 32),
    "ResNet-18 step, 32x32x32, 3x3 stem": functools.partial(_on_images, _small_resnet, 32, 32),
    "MobileNetV2 step, 8x224x224": functools.partial(_on_images, networks.mobilenet_v2, 8, 224),
    "LSTM step, batch 32, width 256": functools.partial(_lstm, 32, 256),
    "LSTM step, batch 8, width 64": functools.partial(_lstm, 8, 64),
    "GPT step": functools.partial(_gpt, False),
    "GPT step, hand-written attention": functools.partial(_gpt, True),
    "ResNet-18 inference, 224x224": lambda lib: _inferring(lib, _resnet(lib, 1000), lib.randn(1, 3, 224, 224)),
    "BERT-base inference, 128 tokens": lambda lib: _inferring(
        lib, networks.bert_base(lib), lib.randint(30522, (1, 128))
    ),
    "GPT-2 decoding, 8 tokens after 100": _decoding,
}


def build(name, lib, **options):
    lib.manual_seed(0)
    return MODELS[name](lib, **options)


if __name__ == "__main__":
    build(sys.argv[2], importlib.import_module(sys.argv[1]))()

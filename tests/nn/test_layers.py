"""Every layer against PyTorch's: signature, repr, seeded initial values, output and gradients."""

import inspect

import pytest
import torch
from layers import CLASSES, LAYERS, NOT_LAYERS, ON_EVERY_DEVICE, WEIGHTS, X, Y
from oracle import assert_same, compare, compare_errors

import numtorch


def evaluate(source, lib, **names):
    return eval(source.strip(), {**vars(lib.nn), "lib": lib, "F": lib.nn.functional, **names})


def test_the_table_has_every_layer():
    assert {source.split("(")[0].strip() for source in LAYERS} >= set(numtorch.nn.__all__) - NOT_LAYERS


def check_layer(source):
    def run(lib, w, table, first, *others):
        lib.manual_seed(3)
        with lib.device("cpu"):  # for PyTorch's random numbers
            layer, next_draw = evaluate(source, lib, w=w, table=table).to(first.device), lib.rand(()).item()
        given = first.clone()
        output = layer(given, *others)
        if any(parameter.requires_grad for parameter in layer.parameters()):
            main = output[0] if isinstance(output, tuple) else output
            (main * main).sum().backward(retain_graph=True, inputs=list(layer.parameters()))
        gradients = [parameter.grad for parameter in layer.parameters()]
        return output, output is given, repr(layer), list(layer.state_dict().items()), gradients, next_draw

    compare(run, WEIGHTS, Y, *LAYERS[source], slack=10)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("source", ON_EVERY_DEVICE)
def test_layer(source, device):
    check_layer(source)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("source", [source for source in LAYERS if source not in ON_EVERY_DEVICE])
def test_layer_on_the_cpu(source):
    check_layer(source)


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, getattr(p.default, "__name__", p.default)) for p in parameters]


@pytest.mark.parametrize("name", sorted(set(numtorch.nn.__all__) - NOT_LAYERS))
def test_signature(name):
    got, want = getattr(numtorch.nn, name), getattr(torch.nn, name)
    deprecated = ("min_value", "max_value")
    assert name == "RNN" or parameters_of(got.__init__) == [
        p for p in parameters_of(want.__init__) if p[0] not in deprecated
    ]
    assert parameters_of(got.forward) == parameters_of(want.forward)
    assert got.__module__ == "num" + want.__module__


@pytest.mark.parametrize(
    "source",
    [
        "F.normalize(x)",
        "F.normalize(x, 1, 0, 20.0)",
        "F.relu6(x)",
        "F.relu6(x.clone(), True)",
        "F.leaky_relu_(x.clone(), 0.3)",
        "F.softmax(x, 1, dtype=lib.float64).float()",
        "F.mse_loss(x, y, weight=y * y)",
    ],
)
def test_functional(source, device):
    compare(lambda lib, x, y: evaluate(source, lib, x=x, y=y), X, Y)


@pytest.mark.parametrize(
    "source",
    ["Softmax()(x)", "F.log_softmax(x[None])", "MSELoss(size_average=False)(x, y)", "F.l1_loss(x, y, reduce=False)"],
)
def test_deprecated_forms_warn(source):
    def run(lib, x, y):
        with pytest.warns(UserWarning, match="deprecated"):
            return evaluate(source, lib, x=x, y=y)

    compare(run, X, Y)


def test_dropout_drops_in_training_only(device):
    numtorch.manual_seed(0)
    layer, ones = numtorch.nn.Dropout(0.75), numtorch.ones(4000)
    values = layer(ones).tolist()
    assert set(values) == {0, 4}
    assert 900 < values.count(4) < 1100
    assert_same(layer.eval()(ones), torch.ones(4000))
    assert_same(numtorch.nn.Dropout(1.0)(ones), torch.zeros(4000))


def test_a_parameter_needs_a_tensor():
    with pytest.raises(TypeError, match="must be a Tensor, not list"):
        numtorch.nn.Parameter([1.0])


@pytest.mark.parametrize(
    "source",
    [
        "Linear(5, 3)(x)",
        "Linear(-1, 3)",
        "Linear(2.5, 3)",
        "Linear(6, 3)(x.double())",
        "Linear(6, 3, dtype=lib.int64)",
        "Linear(6, 3)([1.0])",
        "LayerNorm(5)(x)",
        "RMSNorm(5)(x)",
        "Embedding(5, 3)(classes)",
        "Embedding(6, 3)(-classes)",
        "Embedding(6, 3)(x)",
        "Embedding(6, 3, padding_idx=6)",
        "Embedding.from_pretrained(x[0])",
        "Dropout(1.5)",
        "Hardtanh(1, 0)",
        "F.hardtanh(x, 1, 0)",
        "GELU('fast')(x)",
        "Softmax(2)(x)",
        "MSELoss(reduction='most')(x, x)",
        "CrossEntropyLoss()(x, classes + 1)",
        "CrossEntropyLoss()(x, classes[1:])",
        "CrossEntropyLoss(label_smoothing=2.0)(x, classes)",
        "BCEWithLogitsLoss()(x, x[0])",
        "Parameter(classes)",
        "Conv2d(3, 4, 3, groups=2)",
        "Conv1d(4, 4, 3, stride=2, padding='same')",
        "Conv1d(4, 4, 3, padding_mode='mirror')",
        "ConvTranspose1d(4, 4, 3, 2)(x, output_size=[40])",
        "BatchNorm2d(6)(x)",
        "BatchNorm1d(6)(x[:1])",
        "InstanceNorm1d(3, affine=True)(x)",
        "GroupNorm(4, 6)",
        "LSTM(5, 3)(x)",
        "LSTM(6, 3, proj_size=3)",
        "GRU(6, 3)(x, x)",
        "GRU(6, 3, dropout=2)",
        "RNN(6, 3, nonlinearity='gelu')",
        "GRUCell(6, 3)(x, x)",
        "MultiheadAttention(6, 4)",
        "AdaptiveLogSoftmaxWithLoss(6, 5, [3, 2])",
        "Unflatten(1, (4, 4))(x)",
    ],
)
def test_bad_arguments(source, device):
    compare_errors(lambda lib, x, classes: evaluate(source, lib, x=x, classes=classes), Y, CLASSES)

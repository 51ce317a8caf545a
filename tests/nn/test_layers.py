"""Every layer against PyTorch's: signature, repr, seeded initial values, output and gradients."""

import inspect

import pytest
import torch
from oracle import assert_same, compare, compare_errors, sample

import numtorch

pytestmark = pytest.mark.usefixtures("device")

X = sample(4, 6, low=-8, high=8, grad=True)
CUBE = sample(2, 4, 6, grad=True)
Y, CHANCES, WEIGHTS = sample(4, 6, seed=1), sample(4, 6, low=0, high=1), sample(6, low=0.5, high=2)
CLASSES = torch.tensor([5, 0, 2, 2])

# The expression that makes a layer, and its inputs. In the expression, `w` is WEIGHTS and `table` is Y.
LAYERS = {
    **{
        source: [X]
        for source in """
        ReLU(); ReLU(True); ReLU6(); ReLU6(True); SiLU(); SiLU(True); Mish(); Mish(True); Sigmoid(); Tanh()
        LeakyReLU(); LeakyReLU(0.2, True); ELU(); ELU(0.5, True); Hardtanh(); Hardtanh(-2, 3, True)
        GELU(); GELU('tanh'); Softplus(); Softplus(2, 5); Softmax(0); Softmax(dim=-1); LogSoftmax(1)
        Identity(3, unused=True); Dropout(0.0); Dropout(0.3, True).eval()
        Linear(6, 3); Linear(6, 20, bias=False); LayerNorm(6); LayerNorm(6, 0.1, bias=False)
        LayerNorm([6], elementwise_affine=False); RMSNorm(6); RMSNorm(6, 0.1, False)
        Sequential(Linear(6, 5), Tanh(), Sequential(Linear(5, 2)))
        """.strip()
        .replace("\n", ";")
        .split(";")
    },
    **{source: [CUBE] for source in ["Flatten()", "Flatten(0, 1)", "Linear(6, 2)", "LayerNorm((4, 6))"]},
    "Linear(0, 3)": [sample(4, 0)],
    "Linear(6, 3, dtype=lib.float64)": [sample(4, 6, dtype="float64")],
    "Embedding(6, 3)": [CLASSES.view(2, 2)],
    "Embedding(6, 3, padding_idx=-4)": [CLASSES],
    "Embedding(6, 3, max_norm=1.2, norm_type=1)": [CLASSES],
    "Embedding.from_pretrained(table)": [CLASSES[1:]],
    "Embedding.from_pretrained(table, freeze=False, padding_idx=0)": [CLASSES[1:]],
    **{f"{loss}(reduction={how!r})": [X, Y] for loss in ("MSELoss", "L1Loss") for how in ("mean", "sum", "none")},
    "NLLLoss()": [X, CLASSES],
    "NLLLoss(w, ignore_index=2, reduction='none')": [X, CLASSES],
    "CrossEntropyLoss()": [X, CLASSES],
    "CrossEntropyLoss(w, ignore_index=0, label_smoothing=0.1)": [X, CLASSES],
    "CrossEntropyLoss(reduction='sum')": [X, CHANCES],
    "BCEWithLogitsLoss()": [X, CHANCES],
    "BCEWithLogitsLoss(w, reduction='none', pos_weight=w * 2)": [X, CHANCES],
}
NOT_LAYERS = {
    "LinearCrossEntropyOptions",
    "Buffer",
    "Parameter",
    "Module",
    "ModuleDict",
    "ModuleList",
    "ParameterDict",
    "ParameterList",
}


def evaluate(source, lib, **names):
    return eval(source.strip(), {**vars(lib.nn), "lib": lib, "F": lib.nn.functional, **names})


def test_the_table_has_every_layer():
    assert {source.split("(")[0].strip() for source in LAYERS} >= set(numtorch.nn.__all__) - NOT_LAYERS


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("source", LAYERS, ids=str.strip)
def test_layer(source):
    def run(lib, w, table, first, *others):
        lib.manual_seed(3)
        with lib.device("cpu"):  # for PyTorch's random numbers
            layer, next_draw = evaluate(source, lib, w=w, table=table).to(first.device), lib.rand(()).item()
        given = first.clone()
        output = layer(given, *others)
        if any(parameter.requires_grad for parameter in layer.parameters()):
            (output * output).sum().backward(retain_graph=True, inputs=list(layer.parameters()))
        gradients = [parameter.grad for parameter in layer.parameters()]
        return output, output is given, repr(layer), list(layer.state_dict().items()), gradients, next_draw

    compare(run, WEIGHTS, Y, *LAYERS[source], slack=5)


def parameters_of(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", sorted(set(numtorch.nn.__all__) - NOT_LAYERS))
def test_signature(name):
    got, want = getattr(numtorch.nn, name), getattr(torch.nn, name)
    deprecated = ("min_value", "max_value")
    assert parameters_of(got.__init__) == [p for p in parameters_of(want.__init__) if p[0] not in deprecated]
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
def test_functional(source):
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


def test_dropout_drops_in_training_only():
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
    ],
)
def test_bad_arguments(source):
    compare_errors(lambda lib, x, classes: evaluate(source, lib, x=x, classes=classes), Y, CLASSES)


def test_sparse_embeddings_are_refused():
    with pytest.raises(NotImplementedError, match="sparse"):
        numtorch.nn.Embedding(3, 2, sparse=True)(numtorch.tensor([0]))

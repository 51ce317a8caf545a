"""After the same seed, `nn.init` gives PyTorch's numbers and leaves its generator in the same place."""

import pytest
from oracle import compare, compare_errors


def call(source, lib, shape):
    tensor = lib.nn.Parameter(lib.zeros(shape))
    return tensor, eval(source, {**vars(lib.nn.init), "t": tensor, "g": lib.Generator().manual_seed(5)})


@pytest.mark.parametrize("shape", [(3, 4), (5, 4, 3)])
@pytest.mark.parametrize(
    "source",
    [
        "uniform_(t)",
        "uniform_(t, -3, 2, generator=g)",
        "normal_(t, 1, 0.02)",
        "constant_(t, 0.3)",
        "ones_(t)",
        "zeros_(ones_(t))",
        "trunc_normal_(t, std=0.02)",
        "trunc_normal_(t, a=-0.5, b=1, generator=g)",
        "trunc_normal_(t, 0.5, 2, 1, 1.5)",
        "xavier_uniform_(t, calculate_gain('tanh'))",
        "xavier_normal_(t, calculate_gain('leaky_relu', 0.2), g)",
        "kaiming_uniform_(t)",
        "kaiming_uniform_(t, 0.3, 'fan_out')",
        "kaiming_normal_(t, nonlinearity='selu')",
        "kaiming_normal_(t, mode='FAN_OUT', nonlinearity='relu')",
        "kaiming_normal_(t, nonlinearity='conv_transpose2d')",
    ],
)
def test_values(source, shape):
    def run(lib):
        lib.manual_seed(7)
        tensor, result = call(source, lib, shape)
        return tensor, result is tensor, tensor.is_leaf, lib.rand(())

    compare(run)


def test_eye():
    compare(lambda lib: call("eye_(ones_(t))", lib, (3, 4)))


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        ("eye_(t)", (3,)),
        ("xavier_uniform_(t)", (3,)),
        ("kaiming_normal_(t)", (3,)),
        ("kaiming_normal_(t, mode='fan')", (3, 3)),
        ("calculate_gain('gelu')", ()),
        ("calculate_gain('leaky_relu', 'steep')", ()),
        ("uniform_(t, 1, 0)", (3,)),
        ("normal_(t, std=-1)", (3,)),
        ("trunc_normal_(t, a=1, b=0)", (3,)),
    ],
)
def test_bad_arguments(source, shape):
    compare_errors(lambda lib: call(source, lib, shape))

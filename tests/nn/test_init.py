"""After the same seed, `nn.init` gives PyTorch's numbers and leaves its generator in the same place."""

import pytest
import torch
from oracle import compare, compare_errors

import numtorch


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
        "kaiming_uniform(t, 0.3)",
    ],
)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_values(source, shape):
    def run(lib):
        lib.manual_seed(7)
        tensor, result = call(source, lib, shape)
        return tensor, result is tensor, tensor.is_leaf, lib.rand(())

    compare(run)


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        ("eye_(ones_(t))", (3, 4)),
        ("dirac_(ones_(t))", (3, 4, 2)),
        ("dirac_(ones_(t), 2)", (6, 2, 3, 4)),
        ("dirac_(t, 2)", (2, 3, 1, 3, 2)),
        ("orthogonal_(t)", (5, 3)),
        ("orthogonal_(t, 2, g)", (3, 4, 2)),
        ("orthogonal_(t.mT)", (4, 4)),
        ("orthogonal_(t)", (0, 4)),
        ("sparse_(t, 0.3)", (8, 3)),
        ("sparse_(t, 0.5, 2, g)", (8, 3)),
        ("kaiming_uniform_(t)", (3, 0)),
        ("trunc_normal_(t)", (0,)),
        ("_calculate_fan_in_and_fan_out(t), _calculate_correct_fan(t, 'fan_out')", (5, 4, 3)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*zero-element")
def test_particular_shapes(source, shape):
    compare(lambda lib: (lib.manual_seed(7).initial_seed(), call(source, lib, shape), lib.rand(())))


def test_meta_tensors_take_no_random_numbers():
    state = numtorch.get_rng_state()
    for name in (name for name in numtorch.nn.init.__all__ if name.endswith("_")):
        tensor = numtorch.empty((4, 3, 3) if name == "dirac_" else (4, 3), device="meta")
        assert getattr(numtorch.nn.init, name)(tensor, *[0.5] * (name in ("constant_", "sparse_"))) is tensor
    assert numtorch.equal(numtorch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        ("eye_(t)", (3,)),
        ("dirac_(t)", (3, 3)),
        ("dirac_(t, 2)", (3, 3, 3)),
        ("orthogonal_(t)", (3,)),
        ("sparse_(t, 0.5)", (3,)),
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


@pytest.mark.parametrize(
    ("name", "args"),
    [
        *[(name, ()) for name in ("trunc_normal_", "normal_", "uniform_", "orthogonal_")],
        *[(f"{who}_{law}_", ()) for who in ("xavier", "kaiming") for law in ("normal", "uniform")],
        ("trunc_normal_", (0.0, 1.0, 1.0, 2.0)),
        ("sparse_", (0.3,)),
    ],
)
def test_seeded_values_in_a_view_with_gaps(name, args):
    def filled(lib):
        lib.manual_seed(3)
        getattr(lib.nn.init, name)((base := lib.ones(9, 66))[:, ::2], *args)
        return base.flatten().tolist()

    assert filled(numtorch) == pytest.approx(filled(torch), abs=1e-5)

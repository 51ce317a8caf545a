"""What attention does differently in inference, how it lays out its results, and the choice of its kernel."""

import pytest
import torch.nn.attention  # noqa: F401
from oracle import compare, compare_errors, sample

import numtorch

X = sample(2, 4, 6)
# The layer's options, the encoder's, and a statement before the call.
ENCODERS = [
    ({}, {}, ""),
    ({"activation": "gelu"}, {}, "m.norm = lib.nn.LayerNorm(6); m.norm.bias.data += 1"),
    ({}, {}, "padding = lib.zeros(2, 4).masked_fill(padding, -lib.inf)"),
    ({}, {}, "padding[1] = True"),
    ({}, {}, "padding = padding.flip(1)"),
    ({}, {"mask_check": False}, "padding = padding.flip(1)"),
    ({}, {"enable_nested_tensor": False}, ""),
    ({}, {}, "mask = lib.zeros(4, 4).bool()"),
    ({}, {}, "m.train()"),
    ({}, {}, "grad = True"),
    ({}, {}, "grad = True; m.requires_grad_(False)"),
    ({}, {}, "lib.backends.mha.set_fastpath_enabled(False)"),
    ({"nhead": 3}, {}, ""),
    ({"norm_first": True}, {}, ""),
    ({"bias": False}, {}, ""),
    ({"activation": lambda x: x}, {}, ""),
]


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize(("layer_options", "options", "statement"), ENCODERS)
def test_an_encoder_in_inference_gives_zeros_at_padding_where_pytorch_does(layer_options, options, statement):
    def run(lib, x):
        lib.manual_seed(0)
        layer = lib.nn.TransformerEncoderLayer(
            6, **{"nhead": 2} | layer_options, dim_feedforward=5, dropout=0.0, batch_first=True
        )
        names = {"lib": lib, "m": lib.nn.TransformerEncoder(layer, 2, **options).eval(), "mask": None, "grad": False}
        names["padding"] = lib.tensor([[0, 0, 0, 1], [0, 1, 1, 1]]).bool()
        try:
            exec(statement, names)
            with lib.set_grad_enabled(names["grad"]):
                return names["m"](x, names["mask"], names["padding"]).detach()
        finally:
            lib.backends.mha.set_fastpath_enabled(True)

    compare(run, X, slack=10)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_self_attention_in_inference_is_contiguous(needs_grad):
    def run(lib, x):
        lib.manual_seed(0)
        return lib.nn.MultiheadAttention(6, 2, batch_first=True).eval().requires_grad_(needs_grad)(x, x, x)

    compare(run, X, slack=10)


def test_batch_sizes_do_not_broadcast():
    compare_errors(lambda lib, x: lib.nn.MultiheadAttention(6, 2)(x, x[:, :1], x[:, :1]), X, match="one batch size")


@pytest.mark.parametrize("positions", [3, 5])
@pytest.mark.parametrize(
    "arguments", ["q, q, q", "q, q[:1], q[:1]", "q, q, q[..., :2]", "q[0], q[0], q[0]", "q, q, q, q[0] @ q[0].mT > 0"]
)
def test_the_result_is_laid_out_as_pytorchs(positions, arguments):
    def run(lib, x):
        return lib.nn.functional.scaled_dot_product_attention(*eval(arguments, {"q": x.transpose(1, 2)}))

    compare(run, sample(2, positions, 2, 4, grad=True), slack=10)


@pytest.mark.parametrize("names", [["MATH"], ["FLASH_ATTENTION"], ["MATH", "FLASH_ATTENTION"]])
def test_sdpa_kernel_chooses_the_kernel(names):
    def run(lib, x):
        attention, cuda, q = lib.nn.attention, lib.backends.cuda, x.transpose(1, 2)
        with attention.sdpa_kernel([getattr(attention.SDPBackend, name) for name in names]):
            result = lib.nn.functional.scaled_dot_product_attention(q, q, q)
            inside = cuda.flash_sdp_enabled(), cuda.math_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
        return result, "Flash" in result.grad_fn.name(), inside, cuda.flash_sdp_enabled(), cuda.math_sdp_enabled()

    compare(run, sample(2, 5, 2, 4, grad=True), slack=10)


def test_sdpa_kernel_refuses_what_is_no_backend():
    with pytest.raises(AssertionError, match="SDPBackend"), numtorch.nn.attention.sdpa_kernel("flash"):
        pass

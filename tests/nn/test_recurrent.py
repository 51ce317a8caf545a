"""Recurrent layers and packed sequences against PyTorch's."""

import pytest
import torch
from oracle import compare, compare_errors, sample

LENGTHS = [2, 5, 1, 5, 3]


def built(lib, kind, like, *sizes, **options):
    lib.manual_seed(0)
    with lib.device("cpu"):
        return getattr(lib.nn, kind)(*sizes, **options).to(like.device, like.dtype)


def run_packed(kind, lib, steps, first, **options):
    layer = built(lib, kind, steps, 7, first.shape[-1], 2, bidirectional=True, **options)
    packed = lib.nn.utils.rnn.pack_padded_sequence(steps, LENGTHS, enforce_sorted=False)
    output, last = layer(packed, (first, first * 2) if kind == "LSTM" else first)
    padded = lib.nn.utils.rnn.pad_packed_sequence(output, total_length=6)[0]
    return padded, last, lib.autograd.grad(padded.square().sum(), list(layer.parameters()), retain_graph=True)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("width", [3, 70])
def test_packed_sequences_in_both_directions(kind, width):
    steps, first = sample(5, 5, 7, grad=True), sample(4, 5, width, grad=True)
    compare(lambda *given: run_packed(kind, *given), steps, first, slack=10, strides=False)


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_second_derivatives(kind):
    steps, first = sample(5, 5, 7, grad=True), sample(4, 5, 3, grad=True)
    compare(lambda *given: run_packed(kind, *given, bias=False), steps, first, order=2, slack=10, strides=False)


def test_a_product_deeper_than_one_slice():
    def run(lib, steps):
        with lib.no_grad():
            return built(lib, "GRU", steps, 3, 600)(steps)

    compare(run, sample(3, 13, 3), slack=10)


def test_only_the_last_state_is_used():
    compare(lambda lib, steps: built(lib, "LSTM", steps, 7, 3)(steps)[1][1], sample(5, 2, 7, grad=True), slack=10)


def test_halves_are_computed_in_float32():
    steps = sample(4, 2, 7, dtype="bfloat16", grad=True)
    compare(lambda lib, steps: built(lib, "GRU", steps, 7, 3)(steps), steps, slack=4)


def test_dropout_acts_between_layers_in_training():
    def run(lib, steps):
        layer = built(lib, "LSTM", steps, 7, 3, 2, dropout=1.0)
        return layer(steps)[0], layer.eval()(steps)[0]

    compare(run, sample(4, 2, 7))


@pytest.mark.parametrize(
    "source",
    [
        "pad_sequence(parts)",
        "pad_sequence(parts, True, 7, 'left')",
        "tuple(pack_sequence(parts, enforce_sorted=False))",
        "unpack_sequence(pack_sequence(parts, enforce_sorted=False))",
        "unpad_sequence(pad_sequence(parts), lib.tensor([2, 4, 1]))",
        "pad_packed_sequence(pack_sequence(parts[1:]), True, -1.0)",
    ],
)
def test_packing(source):
    def run(lib, data):
        return eval(source, {**vars(lib.nn.utils.rnn), "lib": lib, "parts": data.split([2, 4, 1])})

    compare(run, sample(7, 3, grad=True), strides=False)


@pytest.mark.parametrize("lengths", [[1, 2], [3, 0], [2], torch.tensor([[2, 1]])], ids=str)
def test_bad_lengths(lengths):
    compare_errors(lambda lib, x, lengths: lib.nn.utils.rnn.pack_padded_sequence(x, lengths), sample(3, 2, 4), lengths)


def test_an_input_of_another_dtype():
    compare_errors(lambda lib, x: lib.nn.LSTM(4, 2)(x), sample(3, 2, 4, dtype="float64"), match="the input is")

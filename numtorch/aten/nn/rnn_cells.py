"""The arithmetic of one recurrent step, after its two matrix products.

A cell is given each gate's share from the input (`x`) and from the hidden state (`h`), and the old states. It returns
the new states, and what its gradient needs besides the old ones. It takes its functions from `f`, so the same lines
serve scalars in a fused loop and whole tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numtorch.kernels import scalar
from numtorch.kernels.scalar import Scalar

Values = Sequence[Any]


class Cell(NamedTuple):
    gates: int
    states: int
    kept: int
    step: Callable[[Any, Values, Values, Values], tuple[Values, Values]]
    # (kept, old states, gradients of the new states) -> the gradients of `x`; of `h`, if they are others; and of the
    # old states, but for what passes through `h`.
    slopes: Callable[[Values, Values, Values], tuple[Values, Values, Values]]
    has_own_hidden_slopes: bool = False


class OfScalars:
    sigmoid, tanh = scalar.sigmoid, scalar.tanh

    @staticmethod
    def relu(x: Scalar) -> Scalar:
        return scalar.where(x < 0, 0, x)


def _nothing(like: Scalar) -> Scalar:
    return scalar.constant(0, like.dtype)


def _lstm(f: Any, x: Values, h: Values, states: Values) -> tuple[Values, Values]:
    admit, retain, emit = (f.sigmoid(x[gate] + h[gate]) for gate in (0, 1, 3))
    news = f.tanh(x[2] + h[2])
    memory = retain * states[1] + admit * news
    return (emit * f.tanh(memory), memory), (admit, retain, news, emit)


def _lstm_slopes(kept: Values, states: Values, grads: Values) -> tuple[Values, Values, Values]:
    admit, retain, news, emit = kept
    shown = scalar.tanh(retain * states[1] + admit * news)
    grad = grads[1] + grads[0] * emit * (1 - shown * shown)
    gates = (
        grad * news * admit * (1 - admit),
        grad * states[1] * retain * (1 - retain),
        grad * admit * (1 - news * news),
        grads[0] * shown * emit * (1 - emit),
    )
    return gates, (), (_nothing(grad), grad * retain)


def _gru(f: Any, x: Values, h: Values, states: Values) -> tuple[Values, Values]:
    reset, retain = f.sigmoid(x[0] + h[0]), f.sigmoid(x[1] + h[1])
    news = f.tanh(x[2] + reset * h[2])
    return (news + retain * (states[0] - news),), (reset, retain, news, h[2])


def _gru_slopes(kept: Values, states: Values, grads: Values) -> tuple[Values, Values, Values]:
    (reset, retain, news, recalled), (grad,) = kept, grads
    of_news = grad * (1 - retain) * (1 - news * news)
    shared = of_news * recalled * reset * (1 - reset), grad * (states[0] - news) * retain * (1 - retain)
    return (*shared, of_news), (*shared, of_news * reset), (grad * retain,)


def _elman(function: str, slope: Callable[[Scalar, Scalar], Scalar]) -> Cell:
    def step(f: Any, x: Values, h: Values, states: Values) -> tuple[Values, Values]:
        state = getattr(f, function)(x[0] + h[0])
        return (state,), (state,)

    return Cell(1, 1, 1, step, lambda kept, _, grads: ((slope(grads[0], kept[0]),), (), (_nothing(grads[0]),)))


CELLS = {
    "LSTM": Cell(4, 2, 4, _lstm, _lstm_slopes),
    "GRU": Cell(3, 1, 4, _gru, _gru_slopes, has_own_hidden_slopes=True),
    "RNN_TANH": _elman("tanh", lambda grad, state: grad * (1 - state * state)),
    "RNN_RELU": _elman("relu", lambda grad, state: scalar.where(state <= 0, 0, grad)),
}

"""Recurrent layers, and their single steps."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

from numtorch.amp.autocast_mode import is_autocast_enabled
from numtorch.aten.define.decorators import FUNCTIONS
from numtorch.aten.nn.rnn import _rnn, _rnn_cell
from numtorch.aten.nn.rnn_cells import CELLS
from numtorch.core import Tensor
from numtorch.nn import init
from numtorch.nn.modules._layer import Layer, new_parameter
from numtorch.nn.parameter import Parameter
from numtorch.nn.utils.rnn import PackedSequence


class _Recurrent(Layer):
    hidden_size: int

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size) if self.hidden_size else 0
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)


def _mode_of(nonlinearity: str, error: type[Exception]) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise error(f"a recurrent layer's nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
    return "RNN_" + nonlinearity.upper()


class RNNBase(_Recurrent):
    """Takes [time, batch, feature], [time, feature] or a `PackedSequence`. Returns the last layer's states at all
    times, and every layer's at the last."""

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.mode, self.input_size, self.hidden_size, self.num_layers = mode, input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.bidirectional, self.proj_size = bias, batch_first, bidirectional, proj_size
        self._check_settings(dropout)
        self.dropout = float(dropout)
        rows, width = CELLS[mode].gates * hidden_size, proj_size or hidden_size
        self._all_weights: list[list[str]] = []
        for layer in range(num_layers):
            shapes: dict[str, Any] = {"weight_ih": (rows, width * (1 + bidirectional) if layer else input_size)}
            shapes |= {"weight_hh": (rows, width)} | dict.fromkeys(("bias_ih", "bias_hh") if bias else (), rows)
            shapes |= {"weight_hr": (proj_size, hidden_size)} if proj_size else {}
            for suffix in ("", "_reverse")[: 1 + bidirectional]:
                self._all_weights.append([f"{name}_l{layer}{suffix}" for name in shapes])
                for name, shape in zip(self._all_weights[-1], shapes.values(), strict=True):
                    self.register_parameter(name, new_parameter(shape, device, dtype))
        self._flat_weights_names = [name for names in self._all_weights for name in names]
        self.reset_parameters()

    def _check_settings(self, dropout: Any) -> None:
        name = self._get_name()
        if not isinstance(self.hidden_size, int) or not isinstance(self.input_size, int):
            raise TypeError(f"{name}(): sizes must be ints, got {self.input_size!r} and {self.hidden_size!r}")
        if self.mode not in CELLS or min(self.input_size, self.hidden_size, self.num_layers) <= 0:
            raise ValueError(f"{name}(): expected a mode in {list(CELLS)}, and positive sizes and num_layers")
        if not isinstance(dropout, numbers.Real) or isinstance(dropout, bool) or not 0 <= float(dropout) <= 1:
            raise ValueError(f"{name}(): dropout must be a probability, got {dropout!r}")
        if not 0 <= self.proj_size < (self.hidden_size if self.mode == "LSTM" else 1):
            raise ValueError(f"{name}(): proj_size is for an LSTM, and below its hidden_size; got {self.proj_size}")
        if dropout and self.num_layers == 1:
            warnings.warn(f"{name}(): dropout acts between layers, and there is only one", stacklevel=4)

    @property
    def all_weights(self) -> list[list[Parameter]]:
        """The parameters, by layer and direction."""
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    @property
    def _flat_weights(self) -> list[Tensor]:
        """Read anew each time, so there is nothing to do when a program refreshes it by assignment."""
        return [getattr(self, name) for name in self._flat_weights_names]

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Tensor]) -> None:
        pass

    def flatten_parameters(self) -> None:
        """Does nothing: numtorch's kernels take the parameters wherever they lie."""

    def __getstate__(self) -> dict[str, Any]:
        """With the list of parameters that PyTorch keeps."""
        return super().__getstate__() | {"_flat_weights": [self._parameters.get(n) for n in self._flat_weights_names]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        kept = {name: value for name, value in state.items() if name not in ("_flat_weights", "_flat_weight_refs")}
        super().__setstate__({"proj_size": 0} | kept)

    # The parts from which a subclass writes a `forward` of its own.

    def check_input(self, input: Tensor, batch_sizes: Tensor | None) -> None:
        """Raise unless it is a batch of sequences, or with `batch_sizes` their packed rows."""
        if input.ndim != (3 if batch_sizes is None else 2) or input.shape[-1] != self.input_size:
            raise RuntimeError(f"{self._get_name()}(): cannot take an input of shape {list(input.shape)}")

    def get_expected_hidden_size(self, input: Tensor, batch_sizes: Tensor | None) -> tuple[int, int, int]:
        batch = input.shape[0 if self.batch_first else 1] if batch_sizes is None else int(batch_sizes[0])
        return len(self._all_weights), batch, self.proj_size or self.hidden_size

    def get_expected_cell_size(self, input: Tensor, batch_sizes: Tensor | None) -> tuple[int, int, int]:
        return (*self.get_expected_hidden_size(input, batch_sizes)[:2], self.hidden_size)

    def check_hidden_size(
        self, hx: Tensor, expected_hidden_size: Sequence[int], msg: str = "expected a state of shape {}, got {}"
    ) -> None:
        if hx.shape != tuple(expected_hidden_size):
            raise RuntimeError(msg.format(expected_hidden_size, list(hx.shape)))

    def check_forward_args(self, input: Tensor, hidden: Any, batch_sizes: Tensor | None) -> None:
        self.check_input(input, batch_sizes)
        shapes = self.get_expected_hidden_size(input, batch_sizes), self.get_expected_cell_size(input, batch_sizes)
        for state, shape in zip(hidden if self.mode == "LSTM" else [hidden], shapes, strict=False):
            self.check_hidden_size(state, shape)

    def permute_hidden(self, hx: Any, permutation: Tensor | None) -> Any:
        """The state, or an LSTM's pair, with its batch in another order."""
        if permutation is None:
            return hx
        return hx[:, permutation] if isinstance(hx, Tensor) else tuple(each[:, permutation] for each in hx)

    def _first_states(self, hx: Any, data: Tensor, batch: Sequence[int]) -> list[Tensor]:
        """Each as [layer and direction, batch, feature]. `batch` is empty for a single sequence."""
        widths = (self.proj_size or self.hidden_size, self.hidden_size)[: 2 if self.mode == "LSTM" else 1]
        shapes = [(len(self._all_weights), *batch, width) for width in widths]
        states = [hx] if isinstance(hx, Tensor) else list(map(data.new_zeros, shapes) if hx is None else hx)
        if [each.shape for each in states] != shapes:
            raise RuntimeError(f"{self._get_name()}(): expected states of {shapes}, got {[x.shape for x in states]}")
        return [each if batch else each.unsqueeze(1) for each in states]

    def _run(self, data: Tensor, states: list[Tensor], sizes: tuple[int, ...] | None) -> tuple[Tensor, list[Tensor]]:
        """Over packed rows, or with no `sizes` over [step, batch, feature]."""
        if data.shape[-1] != self.input_size:
            raise RuntimeError(f"{self._get_name()}(): expected {self.input_size} features, got {data.shape[-1]}")
        dropout = self.dropout if self.training else 0.0
        weights = [getattr(self, name) for name in self._flat_weights_names]
        if data.dtype is not weights[0].dtype and (data.is_meta or not is_autocast_enabled(data.device.type)):
            raise ValueError(f"{self._get_name()}(): the input is {data.dtype}, and the weights {weights[0].dtype}")
        if sizes is None:
            hx, settings = states if self.mode == "LSTM" else states[0], (self.bias, self.num_layers, dropout, True)
            data, *states = FUNCTIONS[self.mode.lower()](data, hx, weights, *settings, self.bidirectional, False)
        else:
            data, *states = _rnn(data, states, weights, self.mode, sizes, self.bias, dropout, self.bidirectional)
        return data, states

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        if isinstance(input, PackedSequence):
            sizes, order, inverse = tuple(input.batch_sizes.tolist()), input.sorted_indices, input.unsorted_indices
            states = self._first_states(hx, input.data, sizes[:1])
            data, states = self._run(input.data, [x if order is None else x[:, order] for x in states], sizes)
            output: Any = input._replace(data=data)
            states = [each if inverse is None else each[:, inverse] for each in states]
        elif input.ndim in (2, 3):
            is_swapped = self.batch_first and input.ndim == 3
            steps = input.transpose(0, 1) if is_swapped else input
            states = self._first_states(hx, steps, steps.shape[1:-1])
            output, states = self._run(steps if input.ndim == 3 else steps.unsqueeze(1), states, None)
            output = output.transpose(0, 1) if is_swapped else output if input.ndim == 3 else output.squeeze(1)
            states = states if input.ndim == 3 else [each.squeeze(1) for each in states]
        else:
            raise ValueError(f"{self._get_name()}(): expected 2 or 3 dimensions, got shape {list(input.shape)}")
        return output, tuple(states) if self.mode == "LSTM" else states[0]

    def extra_repr(self) -> str:
        changed = self._changed(proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0, bidirectional=False)
        return ", ".join([f"{self.input_size}, {self.hidden_size}", *changed])


class RNN(RNNBase):
    """Elman's network: `h = tanh(W_ih x + b_ih + W_hh h + b_hh)`, or the same with relu."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(_mode_of(nonlinearity, ValueError), input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity


class LSTM(RNNBase):
    """Long short-term memory, with the arguments of `RNNBase` after `mode`. Its state is the pair (h, c)."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", *args, **kwargs)


class GRU(RNNBase):
    """Gated recurrent units, with the arguments of `RNNBase` after `mode`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", *args, **kwargs)


class RNNCellBase(_Recurrent):
    """One step, on [batch, feature] or [feature]. Returns the new state."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool, num_chunks: int, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self.weight_ih = new_parameter((num_chunks * hidden_size, input_size), device, dtype)
        self.weight_hh = new_parameter((num_chunks * hidden_size, hidden_size), device, dtype)
        for name in ("bias_ih", "bias_hh"):
            self.register_parameter(name, new_parameter(num_chunks * hidden_size, device, dtype, bias))
        self.reset_parameters()

    def _step(self, mode: str, input: Tensor, given: Sequence[Tensor] | None) -> list[Tensor]:
        if any(each.ndim not in (1, 2) for each in (input, *(given or ()))):
            raise ValueError(f"{self._get_name()}(): the input and the state must have 1 or 2 dimensions")
        states = given or [input.new_zeros(*input.shape[:-1], self.hidden_size)] * (2 if mode == "LSTM" else 1)
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        if input.ndim == 2:
            return _rnn_cell(input, states, *weights, mode)
        return [each[0] for each in _rnn_cell(input[None], [each[None] for each in states], *weights, mode)]

    def extra_repr(self) -> str:
        others = self._changed(nonlinearity="tanh") if "nonlinearity" in vars(self) else []
        return ", ".join([f"{self.input_size}, {self.hidden_size}", *self._changed(bias=True), *others])


class RNNCell(RNNCellBase):
    """One step of `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._step(_mode_of(self.nonlinearity, RuntimeError), input, None if hx is None else [hx])[0]


class LSTMCell(RNNCellBase):
    """One step of `LSTM`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 4, device, dtype)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, ...]:
        return tuple(self._step("LSTM", input, hx))


class GRUCell(RNNCellBase):
    """One step of `GRU`."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 3, device, dtype)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._step("GRU", input, None if hx is None else [hx])[0]

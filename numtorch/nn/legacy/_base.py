"""What the legacy layers share: their settings, starting values and checks."""

from __future__ import annotations

from typing import Any

from numtorch.core import Tensor
from numtorch.nn import init
from numtorch.nn.modules._layer import Layer, Sizes, new_parameter


class Sized(Layer):
    """Its sizes become attributes. They are positive integers, but paddings may be 0."""

    def __init__(self, **sizes: int) -> None:
        super().__init__()
        for name, size in sizes.items():
            least = int(not name.startswith("pad"))
            if not isinstance(size, int) or size < least:
                raise ValueError(f"{self._get_name()}(): expected an int of at least {least} for {name}, got {size!r}")
        vars(self).update(sizes, _shown=tuple(sizes))

    def _check(self, input: Tensor, *sample_shape: int | None) -> None:
        """None stands for any size."""
        pairs = zip(reversed(input.shape), reversed(sample_shape), strict=False)
        if input.ndim - len(sample_shape) not in (0, 1) or any(want not in (None, got) for got, want in pairs):
            wanted = ", ".join(str(size or "any") for size in sample_shape)
            raise RuntimeError(f"{self._get_name()}: expected [{wanted}] or a batch of them, got {list(input.shape)}")


class Weighted(Sized):
    def _make_parameters(self, weight: Sizes, bias: Sizes, fan_in: int, device: Any, dtype: Any) -> None:
        self.weight, self.bias = new_parameter(weight, device, dtype), new_parameter(bias, device, dtype)
        self._fan_in = fan_in
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform, within one over the root of the number of inputs that an output sums."""
        for parameter in (self.weight, self.bias):
            init.uniform_(parameter, -(self._fan_in**-0.5), self._fan_in**-0.5)

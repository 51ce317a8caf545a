"""Making models smaller and faster. `numtorch.optimize` does more than what is here."""

from numtorch.ao import quantization as quantization

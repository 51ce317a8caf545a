"""The older name of `distributed.tensor`, by which libraries still import it."""

from numtorch.distributed.tensor import *  # noqa: F403
from numtorch.distributed.tensor import __all__ as __all__

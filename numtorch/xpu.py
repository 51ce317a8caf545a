"""Intel's GPUs, for which numtorch has no back end. These are the calls that programs make before they know that."""

from numtorch._absent_device import *  # noqa: F403
from numtorch._absent_device import __all__  # noqa: F401

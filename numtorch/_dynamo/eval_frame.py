"""Where libraries look for the class of a compiled module, and ask whether they can compile."""

import sys

from numtorch.compiler import OptimizedModule

__all__ = ["OptimizedModule", "is_dynamo_supported"]


def is_dynamo_supported() -> bool:
    from numtorch.compiler._capture.bytecode import KNOWN_VERSIONS

    return sys.version_info[:2] in KNOWN_VERSIONS

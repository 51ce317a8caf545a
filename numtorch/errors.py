"""The exceptions that a program can catch by name."""


class OutOfMemoryError(RuntimeError):
    """A GPU has no room for an allocation, even after its cache was released."""


class AcceleratorError(RuntimeError):
    """A call of the CUDA driver, or of one of NVIDIA's libraries, failed."""


OutOfMemoryError.__module__ = AcceleratorError.__module__ = "numtorch"

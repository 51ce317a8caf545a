"""The exceptions that a program can catch by name, and the wording of those for missing features."""


class OutOfMemoryError(RuntimeError):
    """A GPU has no room for an allocation, even after its cache was released."""


class AcceleratorError(RuntimeError):
    """A call of the CUDA driver, or of one of NVIDIA's libraries, failed."""


OutOfMemoryError.__module__ = AcceleratorError.__module__ = "numtorch"


WHERE_LISTED = "docs/compatibility.md, in numtorch's source, lists what it has and lacks."


def lacking(what: str) -> str:
    """The message for a part of PyTorch that is missing."""
    return f"numtorch lacks {what}. {WHERE_LISTED}"


def not_supported(what: str) -> NotImplementedError:
    """For an argument or a method of PyTorch's that is accepted by name, and not built."""
    return NotImplementedError(f"{what} is not supported: {lacking('it')}")


def install_extra(extra: str) -> str:
    """The end of the message for a missing package."""
    return f"run `pip install '.[{extra}]'` in numtorch's source folder."


def unknown_name(module: str, name: str) -> AttributeError:
    """For a name that may be one of PyTorch's, or a slip of the pen."""
    return AttributeError(
        f"module {module!r} has no attribute {name!r}. If PyTorch has it, numtorch lacks it. {WHERE_LISTED}"
    )

"""The errors for a file that cannot be loaded, and for what is no file."""

import pickle


class CheckpointError(pickle.UnpicklingError, RuntimeError):
    """PyTorch raises one base class or the other, depending on where the fault lies, and programs catch either."""


class NotAFile(TypeError, AttributeError):
    """The argument is of the wrong type. PyTorch finds that out when a method is missing, and programs catch that."""

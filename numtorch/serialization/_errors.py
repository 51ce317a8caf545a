"""The error for a file that cannot be loaded."""

import pickle


class CheckpointError(pickle.UnpicklingError, RuntimeError):
    """PyTorch raises one base class or the other, depending on where the fault lies, and programs catch either."""

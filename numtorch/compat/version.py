"""Pickles and checkpoints of the first release that hold `torch.__version__` name its class here."""

from numtorch.torch_version import TorchVersion

__all__ = ["TorchVersion"]

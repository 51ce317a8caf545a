"""Logs that TensorBoard reads. Writing them needs no other package."""

from numtorch.utils.tensorboard.writer import SummaryWriter

__all__ = ["SummaryWriter"]

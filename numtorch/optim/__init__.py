"""Optimizers and learning rate schedules."""

from numtorch.optim import lr_scheduler
from numtorch.optim.adam import Adam
from numtorch.optim.adamw import AdamW
from numtorch.optim.optimizer import Optimizer
from numtorch.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "lr_scheduler"]

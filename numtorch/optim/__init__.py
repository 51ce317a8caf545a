"""Optimizers, learning rate schedules and weight averaging."""

from numtorch.errors import explain_missing_names as _explain_missing_names
from numtorch.optim import lr_scheduler, swa_utils
from numtorch.optim._adafactor import Adafactor
from numtorch.optim._muon import Muon
from numtorch.optim.adadelta import Adadelta
from numtorch.optim.adagrad import Adagrad
from numtorch.optim.adam import Adam
from numtorch.optim.adamax import Adamax
from numtorch.optim.adamw import AdamW
from numtorch.optim.asgd import ASGD
from numtorch.optim.lbfgs import LBFGS
from numtorch.optim.nadam import NAdam
from numtorch.optim.optimizer import Optimizer, swap_in_optimizer_params_and_state
from numtorch.optim.radam import RAdam
from numtorch.optim.rmsprop import RMSprop
from numtorch.optim.rprop import Rprop
from numtorch.optim.sgd import SGD
from numtorch.optim.sparse_adam import SparseAdam

__all__ = [
    "ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "LBFGS", "Muon", "NAdam", "Optimizer",
    "RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam", "lr_scheduler", "swa_utils", "swap_in_optimizer_params_and_state",
]  # fmt: skip

Adafactor.__module__ = Muon.__module__ = __name__  # as PyTorch's pickles name them

_explain_missing_names(__name__)

"""The layers, a file per family, at the paths that PyTorch gives them: pickles and other packages name those."""

from numtorch.nn.modules.activation import (
    ELU,
    GELU,
    Hardtanh,
    LeakyReLU,
    LogSoftmax,
    Mish,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from numtorch.nn.modules.container import ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from numtorch.nn.modules.dropout import Dropout
from numtorch.nn.modules.flatten import Flatten
from numtorch.nn.modules.linear import Identity, Linear
from numtorch.nn.modules.loss import BCEWithLogitsLoss, CrossEntropyLoss, L1Loss, MSELoss, NLLLoss
from numtorch.nn.modules.module import Module
from numtorch.nn.modules.normalization import LayerNorm, RMSNorm
from numtorch.nn.modules.sparse import Embedding

__all__ = [
    "BCEWithLogitsLoss",
    "CrossEntropyLoss",
    "Dropout",
    "ELU",
    "Embedding",
    "Flatten",
    "GELU",
    "Hardtanh",
    "Identity",
    "L1Loss",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "Mish",
    "Module",
    "ModuleDict",
    "ModuleList",
    "NLLLoss",
    "ParameterDict",
    "ParameterList",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
]

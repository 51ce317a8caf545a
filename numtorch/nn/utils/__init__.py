"""Tools that work on a model's parameters."""

from numtorch.nn.utils import rnn
from numtorch.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_

__all__ = ["clip_grad_norm_", "clip_grad_value_", "rnn"]

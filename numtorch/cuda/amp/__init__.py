"""The older spellings of `amp`, which need no device type."""

from numtorch.cuda.amp.autocast_mode import autocast, custom_bwd, custom_fwd
from numtorch.cuda.amp.common import amp_definitely_not_available
from numtorch.cuda.amp.grad_scaler import GradScaler

__all__ = ["GradScaler", "amp_definitely_not_available", "autocast", "custom_bwd", "custom_fwd"]

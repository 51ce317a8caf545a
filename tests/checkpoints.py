"""State dicts, compared and carried between the two libraries."""

import copy

import oracle
import torch

import numtorch


def described(value):
    """Keys, types and values, in a form that `oracle.compare` follows."""
    if isinstance(value, torch.Tensor | numtorch.Tensor):
        return value.to(oracle.device) if isinstance(value, numtorch.Tensor) else value
    if isinstance(value, dict):
        return type(value).__name__, [(key, described(value[key])) for key in sorted(value, key=str)]
    return type(value).__name__, [described(item) for item in value] if isinstance(value, list | tuple) else value


def carried(value, lib):
    """A deep copy whose tensors are `lib`'s, on the CPU."""
    if isinstance(value, torch.Tensor | numtorch.Tensor):
        return lib.tensor(value.tolist(), dtype=getattr(lib, oracle.dtype_name(value)), device="cpu")
    if type(value) is dict:
        return {key: carried(item, lib) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(carried(item, lib) for item in value)
    return copy.deepcopy(value)

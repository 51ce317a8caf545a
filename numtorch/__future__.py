"""Switches for how a module's parameters take new values, in `to` and its kin and in `load_state_dict`."""

_overwrites = _swaps = False


def set_overwrite_module_params_on_conversion(value: bool) -> None:
    """Make conversions put new parameters in the old ones' places, so that whoever holds those keeps the old values."""
    global _overwrites
    _overwrites = value


def get_overwrite_module_params_on_conversion() -> bool:
    """What `set_overwrite_module_params_on_conversion` last set; at first False."""
    return _overwrites


def set_swap_module_params_on_conversion(value: bool) -> None:
    """Make conversions and loads use `utils.swap_tensors`, so that a parameter stays one object in any case.

    Loads then call `Tensor.module_load`. This switch wins over the other.
    """
    global _swaps
    _swaps = value


def get_swap_module_params_on_conversion() -> bool:
    """What `set_swap_module_params_on_conversion` last set; at first False."""
    return _swaps

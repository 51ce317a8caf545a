"""Apple's GPUs, for which numtorch has no back end. Each call does what it does on a machine that has none."""

from types import SimpleNamespace as _SimpleNamespace

from numtorch._absent_device import members as _members

_ANSWERS = {bool: "is_available", int: "device_count", type(None): "empty_cache manual_seed manual_seed_all"}
_ERRORS: dict[type[Exception], str] = {
    RuntimeError: """
        Event compile_shader current_allocated_memory driver_allocated_memory get_rng_state load_metallib
        recommended_max_memory seed set_per_process_memory_fraction set_rng_state synchronize
    """
}

globals().update(_members("mps", _ANSWERS, _ERRORS))
event = _SimpleNamespace(Event=globals()["Event"])

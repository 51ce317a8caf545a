"""Intel's GPUs, for which numtorch has no back end. Each call does what it does on a machine that has none."""

from numtorch._absent_device import members as _members

_ANSWERS = {
    bool: "is_available is_bf16_supported is_initialized is_tf32_supported",
    int: "device_count max_memory_allocated max_memory_reserved memory_allocated memory_reserved",
    list: "get_arch_list get_rng_state_all memory_snapshot",
    dict: "memory_stats memory_stats_as_nested_dict",
    str: "get_gencode_flags",
    type(None): "empty_cache manual_seed manual_seed_all seed seed_all set_rng_state set_rng_state_all",
}
_ERRORS: dict[type[Exception], str] = {
    AssertionError: """
        can_device_access_peer current_device current_stream get_device_capability get_device_name
        get_device_properties get_per_process_memory_fraction get_rng_state init initial_seed mem_get_info set_device
        set_per_process_memory_fraction set_stream synchronize
    """,
    RuntimeError: """
        Event MemPool Stream StreamContext XPUGraph device device_of graph graph_pool_handle is_current_stream_capturing
        make_graphed_callables reset_accumulated_memory_stats reset_peak_memory_stats stream
    """,
}
default_generators = ()

globals().update(_members("xpu", _ANSWERS, _ERRORS))

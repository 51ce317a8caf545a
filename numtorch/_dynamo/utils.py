"""What libraries ask before they compile."""

from numtorch.core import Device, DeviceLike


def is_compile_supported(device_type: DeviceLike) -> bool:
    """Whether `compile` takes tensors on this type of device."""
    return Device(device_type).type in ("cpu", "cuda")

"""Where a tensor lives."""

from __future__ import annotations

from typing import Any

# PyTorch programs name these before they ask whether one is there, so naming one is no error. Using it is.
_KNOWN_TYPES = ("cpu", "meta", "cuda", "mps", "xpu")


class Device:
    """A device type, with an optional index: `device("cpu")`, `device("cuda:1")`, `device("cuda", 1)`."""

    __slots__ = ("type", "index")
    type: str
    index: int | None

    def __init__(self, type: Device | str | int, index: int | None = None) -> None:
        if isinstance(type, int):
            raise RuntimeError(f"device({type}) names an accelerator, and numtorch has found none")
        if not isinstance(type, Device | str):
            raise TypeError(f"device(): expected a string or a device, got {type.__class__.__name__}")
        name, colon, number = str(type).partition(":")
        if name not in _KNOWN_TYPES:
            raise RuntimeError(f"device(): unknown device type in {type!r}; expected one of {', '.join(_KNOWN_TYPES)}")
        if (colon and not number.isdecimal()) or (index is not None and (colon or index < 0)):
            raise RuntimeError(f"device(): invalid index in {type!r}" + (f", {index}" if index is not None else ""))
        self.type = name
        self.index = int(number) if colon else index

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type={self.type!r}" + (")" if self.index is None else f", index={self.index})")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and (self.type, self.index) == (other.type, other.index)

    def __hash__(self) -> int:
        return hash((self.type, self.index))

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.type, self.index)


DeviceLike = Device | str | int
CPU, META = Device("cpu"), Device("meta")
_USABLE = {"cpu": CPU, "meta": META}


def as_device(value: DeviceLike) -> Device:
    """A `device=` argument, as the one instance that tensors on it share."""
    device = value if isinstance(value, Device) else _USABLE.get(str(value)) or Device(value)
    if device.type not in _USABLE:
        raise RuntimeError(f"numtorch has no back end for device '{device}'; it has {' and '.join(_USABLE)}")
    return _USABLE[device.type]

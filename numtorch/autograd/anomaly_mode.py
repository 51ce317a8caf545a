"""Finding the forward op that a failure in the backward pass comes from. The setting is shared by all threads."""

from __future__ import annotations

import contextlib
import traceback
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numtorch.autograd import observers

_OWN_CODE = (str(Path(__file__).parents[1]), "<numtorch ")
is_enabled, checks_nan = False, True


def is_anomaly_enabled() -> bool:
    """Whether nodes now remember where they were made."""
    return is_enabled


def is_anomaly_check_nan_enabled() -> bool:
    """Whether anomaly detection, when it is on, raises for a gradient with a NaN."""
    return checks_nan


def set_anomaly_enabled(enabled: bool, check_nan: bool = True) -> None:
    """Turn anomaly detection on or off."""
    global is_enabled, checks_nan
    is_enabled, checks_nan = bool(enabled), bool(check_nan)
    if enabled:
        observers.enable(_remember_caller)


def _remember_caller(node: Any) -> None:
    if is_enabled:
        frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_OWN_CODE)]
        node.metadata["traceback_"] = traceback.format_list(frames)


def check(node: Any, gradients: Sequence[Any]) -> None:
    for number, gradient in enumerate(gradients if checks_nan else ()):
        if gradient is not None and not gradient.is_meta and gradient.isnan().any():
            raise RuntimeError(f"Function '{type(node).__name__}' returned nan values in its {number}th output.")


def explain(node: Any, error: BaseException) -> None:
    stack = getattr(node, "_metadata", {}).get("traceback_")
    origin = (
        "Its forward op was called from:\n" + "".join(stack) if stack else "It was made with anomaly detection off."
    )
    text = f"Error detected in {type(node).__name__}. {origin}"
    error.add_note(text)
    with contextlib.suppress(UserWarning):  # where warnings are errors, it must not replace this one
        warnings.warn(text, stacklevel=1)


class set_detect_anomaly(contextlib.ContextDecorator):
    """Set anomaly detection at once. As a context manager, restore it afterwards."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._before = is_enabled, checks_nan
        set_anomaly_enabled(mode, check_nan)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        set_anomaly_enabled(*self._before)


class detect_anomaly(contextlib.ContextDecorator):
    """Inside the block, a backward step that fails or gives a NaN raises, and shows where its forward op was called."""

    def __init__(self, check_nan: bool = True) -> None:
        self._check_nan = check_nan
        warnings.warn("Anomaly Detection has been enabled. It slows programs down, so use it to debug.", stacklevel=2)

    def __enter__(self) -> None:
        self._setting = set_detect_anomaly(True, self._check_nan)

    def __exit__(self, *exception: object) -> None:
        self._setting.__exit__()

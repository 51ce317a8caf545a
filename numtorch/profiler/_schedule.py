"""Which steps are recorded."""

from __future__ import annotations

import enum
from collections.abc import Callable


class ProfilerAction(enum.Enum):
    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


def _default_schedule_fn(step: int) -> ProfilerAction:
    return ProfilerAction.RECORD


def schedule(
    *, wait: int, warmup: int, active: int, repeat: int = 0, skip_first: int = 0, skip_first_wait: int = 0
) -> Callable[[int], ProfilerAction]:
    """After `skip_first` steps come `repeat` cycles, or with 0 no end of them. Each records its last `active` steps."""
    if min(wait, warmup, active - 1, repeat, skip_first) < 0:
        raise ValueError(
            "schedule(): active must be positive and no count negative; "
            f"got {wait=}, {warmup=}, {active=}, {repeat=}, {skip_first=}"
        )
    cycle = (
        (ProfilerAction.NONE, wait),
        (ProfilerAction.WARMUP, wait + warmup),
        (ProfilerAction.RECORD, wait + warmup + active - 1),
    )

    def action(step: int) -> ProfilerAction:
        number, place = divmod(step - skip_first + (wait if skip_first_wait else 0), wait + warmup + active)
        if step < skip_first or 0 < repeat <= number:
            return ProfilerAction.NONE
        return next((each for each, end in cycle if place < end), ProfilerAction.RECORD_AND_SAVE)

    return action

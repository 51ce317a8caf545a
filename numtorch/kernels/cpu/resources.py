"""How many cores and how much memory this process may use. In a container, that is less than the host has."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")  # tests move it


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, each of which may set a limit."""
    for line in _words(ROOT / "proc/self/cgroup"):
        _, _, rest = line.partition(":")
        controllers, _, place = rest.partition(":")
        if not controllers or controller in controllers.split(","):  # version 2 has one hierarchy, with no name
            own = Path(place.lstrip("/"))
            yield from (ROOT / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def memory_bytes() -> int:
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = (word for group in _control_groups("memory") for name in names for word in _words(group / name))
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *(int(word) for word in limits if word.isdecimal())])


def _cpu_quotas() -> Iterator[int]:
    for group in _control_groups("cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and all(map(str.isdecimal, words)):
            yield math.ceil(int(words[0]) / int(words[1]))


def core_count() -> int:
    """The hardware threads of one core share its vector units, so they count once."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    siblings = (_words(ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in cpus)
    return min([len({(*each,) or cpu for cpu, each in zip(cpus, siblings, strict=True)}), *_cpu_quotas()])

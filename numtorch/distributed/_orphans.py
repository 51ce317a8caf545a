"""Ending the ranks that this process started, once it has failed to join their job.

They would otherwise wait for it until their timeout, by default half an hour.
"""

from __future__ import annotations

import contextlib
import os
import signal
from pathlib import Path


def _is_other_rank(variables: dict[bytes, bytes]) -> bool:
    is_same_job = b"MASTER_PORT" in variables and all(
        variables.get(name) == os.environb.get(name) for name in (b"MASTER_ADDR", b"MASTER_PORT")
    )
    return is_same_job and any(variables.get(name) != os.environb.get(name) for name in (b"RANK", b"LOCAL_RANK"))


def end_own_ranks() -> None:
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended already
            if int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                entries = (folder / "environ").read_bytes().split(b"\0")
                if _is_other_rank(dict(each.partition(b"=")[::2] for each in entries)):
                    os.kill(int(folder.name), signal.SIGKILL)

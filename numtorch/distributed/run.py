"""torchrun: `python -m numtorch.distributed.run`, and the same as functions. It is `numtorch run` with a job."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from numtorch.distributed.elastic.multiprocessing.api import SignalException
from numtorch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from numtorch.errors import not_supported

__all__ = ["get_args_parser", "main", "parse_args", "run"]

# The flags, with their defaults. A type stands for a flag that has none.
_OF_JOBS: dict[str, Any] = {
    "nnodes": "1:1", "nproc_per_node": "1", "rdzv_backend": "static", "rdzv_endpoint": "", "rdzv_id": "none",
    "rdzv_conf": "", "standalone": False, "max_restarts": 0, "node_rank": 0, "master_addr": "127.0.0.1",
    "master_port": int,
}  # fmt: skip
_WITHOUT_EFFECT = {"monitor_interval": 0.1, "start_method": "spawn", "role": "default"}
_REFUSED: dict[str, Any] = {
    "no_python": False, "run_path": False, "log_dir": str, "redirects": "0", "tee": "0", "local_ranks_filter": "",
    "local_addr": str,
}  # fmt: skip


def get_args_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Start the ranks of a job. `numtorch run --help` explains the flags.")
    for name, default in (_OF_JOBS | _WITHOUT_EFFECT | _REFUSED).items():
        options: dict[str, Any] = {"type": type(default), "default": default}
        options = {"type": default} if isinstance(default, type) else options
        flags = dict.fromkeys((f"--{name.replace('_', '-')}", f"--{name}"))
        parser.add_argument(*flags, **({"action": "store_true"} if default is False else options))
    parser.add_argument("-m", "--module", action="store_true")
    parser.add_argument("training_script")
    parser.add_argument("training_script_args", nargs=argparse.REMAINDER)
    return parser


def parse_args(args: Sequence[str] | None) -> argparse.Namespace:
    return get_args_parser().parse_args(args)


def run(args: argparse.Namespace) -> None:
    """Returns when all ranks have ended well. If one fails, it ends the others and raises `ChildFailedError`."""
    for name, default in _REFUSED.items():
        if getattr(args, name, None) not in (None, default):
            raise not_supported(f"the launcher's --{name.replace('_', '-')}")
    flags = {name: getattr(args, name) for name in _OF_JOBS}
    flags |= {name: str(flags[name]) for name in ("nnodes", "nproc_per_node")}  # libraries set them as they like
    flags |= {name: int(flags[name]) for name in ("master_port", "node_rank") if flags[name] is not None}
    launch = importlib.import_module("numtorch.cli.launch")  # the ranks are commands, and so is what starts them
    program = [args.training_script, *args.training_script_args]
    settings = launch.Settings(argparse.Namespace(**flags, kind="-m" if args.module else None), program)
    try:
        failure = launch.run(settings)
    except launch.Stopped as stopped:
        number = signal.Signals(stopped.args[0])
        raise SignalException(f"the launcher got {number.name}", number) from None
    if failure:
        failures = {rank: ProcessFailure(local, pid, code, "") for rank, (local, pid, code) in settings.exits.items()}
        error = ChildFailedError(args.training_script, failures) if failures else RuntimeError("the job failed")
        error.add_note(failure)
        raise error


def main(args: Sequence[str] | None = None) -> None:
    run(parse_args(args))


if __name__ == "__main__":
    os.execv(sys.executable, [sys.executable, "-m", "numtorch", "run", "--nproc-per-node=1", *sys.argv[1:]])

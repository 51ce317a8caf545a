"""A program for the tests of starting and failing: `job.py METHOD [FAULT RANK]`. It needs no kernels but a fill."""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist


def report(text):
    os.write(1, f"{text}\n".encode())


def main(rank, method, fault="none", culprit=-1, size=-1):
    is_culprit = int(culprit) == (int(os.environ["RANK"]) if rank < 0 else rank)
    if fault == "first time" and is_culprit and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(3)
    if fault == "early" and is_culprit:
        sys.exit(3)
    if fault == "absent" and is_culprit:
        return
    dist.init_process_group("gloo", method, timedelta(seconds=3 if fault == "absent" else 200), size, rank)
    group = dist.new_group(timeout=timedelta(seconds=1 if fault == "hang" else 200))
    if is_culprit and fault == "kill":
        subprocess.Popen(
            [sys.executable, "-c", "import time; time.sleep(200)", *sys.argv]
            if "LOCAL_RANK" in os.environ
            else ["true"]
        )
        os.kill(os.getpid(), signal.SIGKILL)
    elif is_culprit and fault == "raise":
        try:
            raise KeyError("a typo")
        finally:
            if method.startswith("file"):
                dist.destroy_process_group()
    elif is_culprit and fault == "leave":
        return
    elif fault == "sleep" or (is_culprit and fault == "hang"):
        report("asleep")
        time.sleep(200)

    for _ in range(1 + (fault == "again")):
        if not dist.is_initialized():
            dist.init_process_group("mpi", method, world_size=size, rank=rank)
            group = None
        total = torch.tensor([dist.get_rank() + 1.0] * int(os.environ.get("ELEMENTS", 1)))
        dist.all_reduce(total, group=group)
        variables = " ".join(
            os.environ.get(name, "-") for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS")
        )
        report(f"{dist.get_rank()} of {dist.get_world_size()}: {total[-1].item():g} {variables}")
        if fault == "again":
            dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] in ("spawn", "fork"):
        arguments = [*sys.argv[2:], "none", -1][:3]
        torch.multiprocessing.start_processes(main, (*arguments, 2), 2, start_method=sys.argv[1])
    else:
        main(-1, *sys.argv[1:])

"""`numtorch warmup`: fill the kernel cache by running a program, or the workloads in a process per core."""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor, as_completed

from tqdm import tqdm

import numtorch
from numtorch import dtypes
from numtorch.cli.workloads import WORKLOADS, Maker
from numtorch.core.device import Device, as_device, cuda_backend
from numtorch.kernels.jit import cache, loader, progress, target

Job = tuple[str, str, str]  # the names of a workload, a dtype and a device


def _start_worker(arch: str | None) -> None:
    if arch:
        cuda_backend().compile_only(arch)
    progress.enabled = False
    numtorch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, without a traceback


def _compile(workload: str, dtype: str, device: str) -> int:
    """Returns how many kernels it had to compile."""
    before = loader.ORIGINS["compiled"]
    numtorch.manual_seed(0)
    WORKLOADS[workload].run(Maker(dtypes.BY_NAME[dtype], device))
    return loader.ORIGINS["compiled"] - before


def _chosen(flag: str, given: list[list[str]], valid: Collection[str]) -> list[str]:
    names = list(dict.fromkeys(itertools.chain(*given)))
    if unknown := [name for name in names if name not in valid]:
        raise ValueError(f"{flag}: unknown name {unknown[0]!r}; choose from {', '.join(valid)}")
    return names


def _arch(arguments: argparse.Namespace) -> str | None:
    """None for the CPU."""
    device = Device(arguments.device)
    if device.type == "cuda":
        try:
            return cuda_backend().checked_arch(arguments.arch or cuda_backend().gpu.find_gpu(device.index).arch)
        except RuntimeError as error:
            raise ValueError(f"{error}" + " With --arch, warmup needs no GPU." * (not arguments.arch)) from None
    if as_device(device).type == "meta":
        raise ValueError("--device: meta tensors run no kernels; choose cpu or cuda")
    if arguments.arch:
        raise ValueError("--arch names a GPU architecture, so it needs --device cuda")
    return None


def _jobs(arguments: argparse.Namespace) -> list[Job]:
    device = Device(arguments.device).type
    workloads = _chosen("--ops", arguments.ops or [list(WORKLOADS)], WORKLOADS)
    names = _chosen("--dtypes", arguments.dtypes or [["float32"]], dtypes.BY_NAME)
    jobs = [
        (workload, name, device)
        for workload, name in itertools.product(workloads, names)
        if dtypes.BY_NAME[name]._category in WORKLOADS[workload].categories
    ]
    if not jobs:
        raise ValueError(f"none of {', '.join(workloads)} applies to {', '.join(names)}")
    return jobs


def _require_writable_cache() -> None:
    """Elsewhere an unusable cache only slows a program down. Here all the work would be lost."""
    mode = 0o755 if os.environ.get("NUMTORCH_CACHE_DIR") else 0o700  # a chosen folder may be for another user to read
    try:
        cache.folder().mkdir(mode=mode, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache.folder()).close()
    except OSError as error:
        raise SystemExit(
            f"numtorch warmup: cannot write to {cache.folder()} ({error.strerror}). "
            "Set NUMTORCH_CACHE_DIR to a writable folder."
        ) from None


def _run(jobs: list[Job], arch: str | None) -> int:
    processes = min(numtorch.get_num_threads(), len(jobs))
    workers = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start_worker, (arch,))
    try:
        finished = as_completed([workers.submit(_compile, *job) for job in jobs])
        return sum(job.result() for job in tqdm(finished, "Compiling", len(jobs), unit="workload", disable=None))
    finally:
        workers.shutdown(cancel_futures=True)


def _check_script(arguments: argparse.Namespace) -> None:
    if not arguments.script:
        raise ValueError("--script: name a program")
    given = {"--dtypes": arguments.dtypes, "--ops": arguments.ops, "--arch": arguments.arch}
    for flag, value in (given | {"--device": arguments.device != "cpu"}).items():
        if value:
            raise ValueError(
                f"{flag} cannot go with --script: the program decides what is compiled. "
                "Its own arguments follow its name."
            )


def _run_script(program: list[str]) -> tuple[int, int]:
    """How many entries the program and its children wrote, and its exit status."""

    def versions() -> set[tuple[str, int]]:
        return {(entry.name, entry.stat().st_mtime_ns) for entry in cache.entries()}

    before = versions()
    with subprocess.Popen([sys.executable, "-m", "numtorch", "run", *program]) as process:
        # A terminal sends Ctrl-C to the program too, and a server may take that as its way to finish.
        interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
        terminate = signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, terminate)
    return len(versions() - before), process.returncode if process.returncode >= 0 else 128 - process.returncode


def _choose_processor(arguments: argparse.Namespace) -> str:
    """Sets it for the processes that this one starts, and returns its name."""
    cpu = arguments.cpu if arguments.cpu is not None else os.environ.get("NUMTORCH_CPU") or "native"
    try:
        chosen = target.native() if cpu == "native" else target.named(cpu)
    except ValueError as error:
        arguments.error(str(error))
    _require_writable_cache()
    if cpu != "native":
        target.record(cpu)
    os.environ.update({"NUMTORCH_CPU": cpu, target.REHEARSING: "1"})
    return chosen.cpu


def main(arguments: argparse.Namespace) -> None:
    try:
        if arguments.script is None:
            arch, jobs = _arch(arguments), _jobs(arguments)
        else:
            _check_script(arguments)
    except (ValueError, RuntimeError) as error:
        arguments.error(str(error))
    cpu, start = _choose_processor(arguments), time.perf_counter()
    try:
        compiled, status = _run_script(arguments.script) if arguments.script else (_run(jobs, arch), 0)
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None  # what has been compiled stays in the cache
    seconds, whose = time.perf_counter() - start, f" for {cpu}" * (arguments.device == "cpu")
    print(f"Compiled {compiled} kernels{whose} in {seconds:.1f} s. {cache.folder()} holds {len(cache.entries())}.")
    if status:
        print(f"numtorch warmup: the program failed with status {status}, so kernels may be missing.", file=sys.stderr)
        raise SystemExit(status)

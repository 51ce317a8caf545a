import contextlib
import os
import pty
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from processes import finish, run_python, start_python

import numtorch
from numtorch.kernels.jit import cache, loader, shipped, target

PROGRAM = """
import sys
import numtorch
from numtorch.kernels.jit import loader

print((numtorch.ones(5) * 3).tolist(), "numba" in sys.modules, loader.ORIGINS["compiled"])
"""
ANSWER = "[3.0, 3.0, 3.0, 3.0, 3.0]"


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    """A folder that three processes filled at once."""
    folder = tmp_path_factory.mktemp("raced") / "new" / "cache"
    for process in [start_python(PROGRAM, NUMTORCH_CACHE_DIR=folder) for _ in range(3)]:
        output, errors = finish(process)
        assert output.startswith(ANSWER)
        assert not errors
    return folder


@pytest.fixture
def warm(raced, tmp_path):
    return shutil.copytree(raced, tmp_path / "cache")


def test_racing_writers_leave_whole_entries_in_a_private_folder(raced):
    assert {entry.suffix for entry in raced.iterdir()} == {".kernel", ".loop"}
    assert raced.stat().st_mode & 0o077 == 0


def test_a_warm_process_compiles_nothing_and_never_imports_numba(raced):
    assert run_python(PROGRAM, NUMTORCH_CACHE_DIR=raced) == f"{ANSWER} False 0"


def test_a_new_op_on_a_known_loop_needs_no_numba(warm):
    program = PROGRAM.replace("* 3", "/ (1 / 3)")
    assert run_python(program, NUMTORCH_CACHE_DIR=warm) == f"{ANSWER} False 1"
    for entry in warm.glob("*.loop"):
        entry.write_bytes(entry.read_bytes()[:-1])
    assert run_python(PROGRAM.replace("* 3)", "* 3).copysign(1)"), NUMTORCH_CACHE_DIR=warm) == f"{ANSWER} True 1"


@pytest.fixture
def installed(raced, tmp_path):
    """Runs `PROGRAM` with an empty cache, on a copy of the package that holds the kernels as a wheel's does."""
    package = shutil.copytree(Path(numtorch.__file__).parent, tmp_path / "numtorch", copy_function=shutil.copy2)
    assert shipped.pack(raced, target.host(), package / "kernels" / "jit" / shipped.FOLDER.name) > 5

    def run(program=PROGRAM, **variables):
        start = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
        return run_python(start + program, NUMTORCH_CACHE_DIR=tempfile.mkdtemp(dir=tmp_path), **variables)

    return package, run


def test_shipped_kernels_serve_until_their_source_is_edited(installed):
    package, run = installed
    assert run() == f"{ANSWER} False 0"
    assert run(PROGRAM.replace("* 3", "/ (1 / 3)")) == f"{ANSWER} False 1"
    damaged = next(package.glob("kernels/jit/compiled/*/*.kernel"))
    damaged.write_bytes(damaged.read_bytes()[:-1])
    assert run().endswith(" 1")
    with open(package / "kernels" / "cpu" / "walk.py", "a") as helper:
        helper.write("EDITED = True\n")
    assert int(run().split()[-1]) > 5


def test_shipped_kernels_serve_only_a_processor_that_would_plan_the_same(tmp_path, monkeypatch):
    def made(cpu, simd, *features):
        return target.Target("x86_64-unknown-linux-gnu", cpu, ",".join(features), target.SIMD[simd])

    narrow, wide = made("narrow", "avx2", "+avx2"), made("wide", "avx512", "+avx2", "+avx512f")
    for each in (narrow, wide):
        shipped.pack(tmp_path, each, tmp_path)
    monkeypatch.setattr(shipped, "FOLDER", tmp_path)
    assert shipped.folder_for(made("a", "avx2", "+avx2", "+sha", "-avx512f")) == tmp_path / "narrow"
    assert shipped.folder_for(made("b", "avx512", "+avx2", "+avx512f", "+gfni")) == tmp_path / "wide"
    assert not shipped.folder_for(made("c", "avx512", "+avx2", "+avx512f", "+avx512bf16"))
    assert not shipped.folder_for(made("d", "avx2", "-avx2"))
    assert not shipped.folder_for(wide._replace(triple="aarch64-unknown-linux-gnu"))


WAITS = """
import os, sys, time
from numtorch.kernels.jit import cache

try:
    os.wait()
except ChildProcessError:
    print("childless")
deadline = time.monotonic() + float(sys.argv[1])
while not cache.entries() and time.monotonic() < deadline:
    time.sleep(0.05)
print(bool(cache.entries()))
"""


@pytest.mark.parametrize(("threads", "seconds", "is_filled"), [("2", "300", True), ("1", "2", False)])
def test_other_cores_fill_an_empty_cache_while_the_program_lives(tmp_path, threads, seconds, is_filled):
    command = [sys.executable, "-m", "numtorch", "run", "-c", WAITS, seconds, str(tmp_path)]
    variables = os.environ | {"NUMTORCH_CACHE_DIR": str(tmp_path / "new"), "OMP_NUM_THREADS": threads}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=400)
    assert (done.stdout.split(), done.stderr) == (["childless", str(is_filled)], "")

    def is_alive(path):
        with contextlib.suppress(OSError):
            return str(tmp_path).encode() in path.read_bytes()

    deadline = time.monotonic() + 60
    while any(map(is_alive, Path("/proc").glob("*/cmdline"))):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert len(list(tmp_path.glob("new/*.kernel"))) < 15  # the workers did not go on to the end


def test_damaged_entries_are_misses_and_are_repaired(warm):
    empty, truncated, flipped, swapped, writable, *_ = entries = sorted(warm.glob("*.kernel"))
    swapped.write_bytes(empty.read_bytes())
    empty.write_bytes(b"")
    truncated.write_bytes(truncated.read_bytes()[:-20])
    flipped.write_bytes(flipped.read_bytes().replace(b"ELF", b"ELG")[:-1] + b"\xff")
    writable.chmod(0o666)
    assert run_python(PROGRAM, NUMTORCH_CACHE_DIR=warm) == f"{ANSWER} True 5"
    assert run_python(PROGRAM, NUMTORCH_CACHE_DIR=warm) == f"{ANSWER} False 0"
    assert sorted(warm.glob("*.kernel")) == entries


def test_an_entry_that_needs_a_missing_symbol_is_a_miss(warm, monkeypatch):
    monkeypatch.setenv("NUMTORCH_CACHE_DIR", str(warm))
    (entry,) = (entry for entry in warm.iterdir() if b"pthread_cond_wait" in entry.read_bytes())
    cache.write(entry.stem, cache.read(entry.stem).replace(b"pthread_cond_wait", b"pthread_cond_gone"))
    assert run_python(PROGRAM, NUMTORCH_CACHE_DIR=warm) == f"{ANSWER} True 1"


def test_an_unusable_folder_warns_once_and_works_from_memory(tmp_path):
    (tmp_path / "file").touch()
    output, errors = finish(start_python(PROGRAM, NUMTORCH_CACHE_DIR=tmp_path / "file" / "cache"))
    assert output.startswith(ANSWER)
    assert errors.count("cannot write its kernel cache") == 1


def test_the_key_covers_the_kernel_and_the_processor():
    host = target.host()
    others = [host._replace(cpu="other"), host._replace(features=""), host._replace(simd=target.Simd("other", 8, 8))]
    keys = [cache.key("a", host), cache.key("b", host), *(cache.key("a", other) for other in others)]
    assert len(set(keys)) == len(keys)


def test_an_edit_to_a_helper_changes_the_key(tmp_path):
    package = shutil.copytree(os.path.dirname(sys.modules["numtorch"].__file__), tmp_path / "numtorch")
    program = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from numtorch.kernels.jit import cache, target
        print(cache.key("kernel", target.host()))
    """
    assert run_python(program) == cache.key("kernel", target.host())
    with open(package / "kernels" / "cpu" / "walk.py", "a") as helper:
        helper.write("EDITED = True\n")
    assert run_python(program) != cache.key("kernel", target.host())


def test_signatures_are_described_without_addresses():
    """A description with an address in it would miss in every process."""
    (numtorch.ones(3, 3) @ numtorch.ones(3, 3)).softmax(1).sum()
    assert not [signature for _, signature in loader.LOADED if " at 0x" in repr(signature)]


def test_a_terminal_is_told_of_compilation(warm):
    next(warm.iterdir()).unlink()
    reader, terminal = pty.openpty()
    environment = os.environ | {"NUMTORCH_CACHE_DIR": str(warm)}
    subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, stderr=terminal, stdout=subprocess.DEVNULL, check=True
    )
    assert b"numtorch: compiling kernel 1" in os.read(reader, 4096)
    os.close(reader)
    os.close(terminal)


def test_the_least_recently_used_entries_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMTORCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 10_000)
    (tmp_path / "notes.txt").write_text("x" * 20_000)
    for number in range(40):
        cache.write(str(number), bytes(968))
        os.utime(tmp_path / f"{number}.kernel", (number, number))
        os.utime(tmp_path / "0.kernel", (number, 0))
        assert len(cache.entries()) <= 10
    assert {"0", "38", "39"} < {entry.stem for entry in cache.entries()} and (tmp_path / "notes.txt").exists()


def test_a_fork_while_another_thread_compiles(tmp_path):
    program = """
        import os, signal, sys, threading, time
        import numtorch
        import logging

        signal.alarm(500), sys.setswitchinterval(1e-4)
        threading.Thread(target=lambda: numtorch.ones(5).exp().sum()).start()
        for pause in (0.001, 0.003, 0.1):
            time.sleep(pause)
            if not os.fork():
                signal.alarm(200)
                os._exit(int(numtorch.ones(5).sum()))
        print(*(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(3)))
    """
    assert finish(start_python(program, NUMTORCH_CACHE_DIR=tmp_path)) == ("5 5 5", "")


def test_a_python_without_the_gil_is_refused():
    program = """
        import sys
        sys._is_gil_enabled = lambda: False
        try:
            import numtorch
        except ImportError as error:
            print(error)
    """
    assert "needs the GIL" in run_python(program)

"""A save over a file keeps the file itself, and loses nothing wherever it stops."""

import contextlib
import errno
import fcntl
import io
import itertools
import mmap
import os
import signal
import threading

import pytest
import torch
from processes import start_python

import numtorch
from numtorch.serialization import _files, _journal, _sharing

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def numbers(value, count=3000):
    return numtorch.full((count,), value, dtype=numtorch.uint8)


def held(source, lib=numtorch, **options):
    """The one value of all the elements."""
    (value,) = set(lib.load(source, **options).numpy().tobytes())
    return value


@pytest.fixture
def path(tmp_path):
    numtorch.save(numbers(1), tmp_path / "model.pt")
    return tmp_path / "model.pt"


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("count", [10, 5 << 20])
def test_handles_links_and_locks_stay(path, is_mapped, count):
    os.link(path, link := path.with_name("link"))
    (symbolic := path.with_name("symbolic")).symlink_to(path)
    path.chmod(0o640)
    before, mapped = path.stat(), numtorch.load(path, mmap=is_mapped)
    with open(path, "rb", buffering=0) as handle, open(path) as rival:
        fcntl.flock(handle, fcntl.LOCK_EX)
        for value, name in enumerate([path, symbolic, f"/proc/self/fd/{handle.fileno()}"], 2):
            numtorch.save(numbers(value, count), name)
            handle.seek(0)
            assert held(io.BytesIO(handle.read())) == held(link, torch) == held(path) == value
        with pytest.raises(BlockingIOError):
            fcntl.flock(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert path.stat()[:6] == before[:6]
    assert path.stat().st_size < count + 1000 + is_mapped * (2 * mmap.PAGESIZE)
    assert mapped.equal(numbers(1))
    assert held(path, mmap=True) == 4
    assert sorted(os.listdir(path.parent)) == ["link", "model.pt", "symbolic"]


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_mapped_file_that_nothing_else_uses_does_not_grow(path, is_zip):
    if os.geteuid() == 0:
        os.chown(path, 12, 34)
    path.chmod(0o640)
    before, mapped = path.stat(), numtorch.load(path, mmap=True)
    numtorch.save(mapped + 1, path, _use_new_zipfile_serialization=is_zip)
    after = path.stat()
    assert (after.st_uid, after.st_gid, after.st_mode) == (before.st_uid, before.st_gid, before.st_mode)
    assert after.st_size <= before.st_size
    assert (held(path), mapped.equal(numbers(1))) == (2, True)


@pytest.mark.parametrize("library", ["numtorch", "mmap"])
def test_another_process_has_mapped_it(path, library, monkeypatch):
    if library == "numtorch":
        monkeypatch.setattr(_sharing, "_read", lambda path: b"")  # as if it were in another container
    (ready, tell_ready), (saved, tell_saved) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        try:
            if library == "numtorch":
                view = numtorch.load(path, mmap=True).numpy()
            else:
                view = mmap.mmap(os.open(path, os.O_RDONLY), 0, access=mmap.ACCESS_COPY)
            os.write(tell_ready, b"1"), os.read(saved, 1)
            os._exit(bytes([1] * 3000) not in bytes(view))
        finally:
            os._exit(2)
    os.read(ready, 1)
    try:
        numtorch.save(numbers(2, 5), path)
    finally:
        os.write(tell_saved, b"1")
    assert (os.waitpid(child, 0)[1], held(path)) == (0, 2)


def test_a_folder_that_is_not_writable(path, monkeypatch):
    def refuse(path):
        raise PermissionError

    monkeypatch.setattr(_files, "new_file", refuse)  # root may write anywhere
    mapped = numtorch.load(path, mmap=True)
    numtorch.save(numbers(2), path)
    with pytest.raises(RuntimeError, match="mapped"):
        numtorch.save(numbers(3), path, _use_new_zipfile_serialization=False)
    assert (held(path), mapped.equal(numbers(1))) == (2, True)


def stop_at(step, stop, patch):
    """Call `stop` before or after the save's nth change of the file."""
    steps = itertools.count()

    def counted(function):
        def call(*args):
            next(steps) == step and stop()
            result = function(*args)
            next(steps) == step and stop()
            return result

        return call

    for owner, name in (_journal.Contents, "write"), (_journal, "_collapse"), (os, "fsync"):
        patch.setattr(owner, name, counted(getattr(owner, name)))


def was_killed(step, value, path, **options):
    if not (child := os.fork()):
        try:
            stop_at(step, lambda: os.kill(os.getpid(), signal.SIGKILL), pytest.MonkeyPatch())
            numtorch.save(value, path, **options)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitpid(child, 0)[1]
    assert status in (0, signal.SIGKILL)
    return bool(status)


@pytest.mark.parametrize("case", ["grows", "shrinks", "large", "mapped", "stream"])
def test_a_kill_at_every_step(path, case, monkeypatch):
    monkeypatch.setattr(_journal, "_WORTH_COLLAPSING", 0 if case == "large" else 1 << 30)
    os.link(path, path.with_name("link"))
    count, options = 100 if case == "shrinks" else 20000, {"_use_new_zipfile_serialization": case != "stream"}
    mapped, new, outcomes = numtorch.load(path, mmap=case == "mapped"), numbers(2, count), []
    for step in itertools.count():
        numtorch.save(numbers(1), path, **options)
        assert path.stat().st_size < 4000 + (case == "mapped") * 2 * mmap.PAGESIZE
        if not was_killed(step, new, path, **options):
            break
        outcomes.append(held(path))
        assert held(io.BytesIO(path.read_bytes())) == outcomes[-1]
        if was_killed(step // 2, numbers(3, count), path, **options):  # and again, in what the first left
            assert held(path) in (outcomes[-1], 3)
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {1, 2}
    assert mapped.equal(numbers(1))
    assert sorted(os.listdir(path.parent)) == ["link", "model.pt"]


def test_pytorch_reads_the_old_checkpoint_after_a_kill_among_the_tensors(path):
    assert was_killed(7, numbers(2, 200_000), path)
    assert held(path, torch) == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")], ids=repr)
def test_an_error_at_every_step(path, error):
    def fail():
        raise error

    old = path.read_bytes()
    for step in range(30):
        path.write_bytes(old)
        with pytest.MonkeyPatch.context() as patch, contextlib.suppress(type(error)):
            stop_at(step, fail, patch)
            numtorch.save(numbers(2, 20000), path)
        assert path.read_bytes() == old or held(path, torch) == 2
    assert held(path) == 2


def test_a_limit_on_the_size_of_files(path):
    old = path.read_bytes()
    process = start_python(f"""
        import resource, numtorch
        large = numtorch.empty(10**6)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        for name in {str(path)!r}, {str(path.with_name("new"))!r}:
            try:
                numtorch.save(large, name)
            except OSError:
                continue
            raise SystemExit(1)
    """)
    process.communicate()
    assert (process.returncode, path.read_bytes(), os.listdir(path.parent)) == (0, old, ["model.pt"])


@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_a_killed_first_save_leaves_nothing_for_long(tmp_path, has_nameless_files, monkeypatch):
    if not has_nameless_files:
        monkeypatch.setattr(_files, "_nameless_file", lambda folder: None)
    assert was_killed(0, numbers(1), tmp_path / "first")
    numtorch.save(numbers(1), tmp_path / "second")
    assert os.listdir(tmp_path) == ["second"]


def test_saves_and_loads_take_turns(path):
    values, seen = {value: numbers(value, 20000 * value) for value in (2, 3, 4)}, []

    def work(value):
        for _ in range(15):
            numtorch.save(values[value], path)
            seen.append(held(path))

    threads = [threading.Thread(target=work, args=[value]) for value in values]
    [each.start() for each in threads], [each.join() for each in threads]
    assert len(seen) == 45


def test_a_save_from_a_signal_handler_during_a_save(path, monkeypatch):
    stop_at(7, lambda: numtorch.save(numbers(3), path), monkeypatch)
    numtorch.save(numbers(2, 20000), path)
    assert held(path) == 3

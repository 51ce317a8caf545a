"""`numtorch warmup --script` and `--cpu`, and a cache that is then only read."""

import os
import platform
import re
import shutil
import subprocess
import sys

import pytest

from numtorch.cli import _parse, main
from numtorch.kernels.jit import cache, target

IS_X86 = platform.machine() == "x86_64"
CPU = "x86-64-v2" if IS_X86 else "generic"
x86_only = pytest.mark.skipif(not IS_X86, reason="on Arm, every machine runs the one named processor")

APP = """
import os, sys, torch
from numtorch.kernels.jit import cache, loader, target

if "older" in sys.argv:  # a machine that lacks one of the processor's features
    target._detected()[2]["popcnt"] = False
if "read-only" in sys.argv:  # permissions would not stop root
    def refuse(*_):
        raise OSError(30, "Read-only file system")
    cache.write_file = refuse
x = torch.ones(1 << 18)
if not os.fork():
    x.half()  # which needs a library call where the processor has no instruction
    os._exit(loader.ORIGINS["compiled"])
in_child = os.waitstatus_to_exitcode(os.wait()[1])
if "more" in sys.argv:
    x.abs(), x.sign()
print(x[0].item(), target.host().cpu, loader.ORIGINS["compiled"] + in_child, "numba" in sys.modules)
if "fail" in sys.argv:
    raise KeyError("its own")
"""


def numtorch(folder, *arguments, **environment):
    settings = {name: value for name, value in os.environ.items() if not name.startswith("NUMTORCH_")}
    settings |= {"NUMTORCH_CACHE_DIR": str(folder / "cache"), **environment}
    command = [sys.executable, "-m", "numtorch", *arguments]
    done = subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True, timeout=300, umask=0o022)
    return done.returncode, done.stdout, done.stderr


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Warmed with one thread, on a machine that cannot run the result, by a program that fails at its end."""
    folder = tmp_path_factory.mktemp("image")
    (folder / "app.py").write_text(APP)
    return folder, numtorch(folder, "warmup", "--script", "app.py", "older", "fail", "--cpu", CPU, OMP_NUM_THREADS="1")


@pytest.fixture
def image(built, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMTORCH_CACHE_DIR", str(tmp_path / "image" / "cache"))
    return shutil.copytree(built[0], tmp_path / "image")


def test_a_failing_program_gives_its_own_traceback_and_keeps_its_kernels(built):
    folder, (status, output, errors) = built
    assert status == 1
    assert re.match(r"Traceback.*\n  File \".*app.py\", line \d+, in <module>\n.*\nKeyError: 'its own'\n", errors)
    count = len(list((folder / "cache").glob("*.kernel")))
    assert count
    assert f"Compiled {count} kernels for {CPU} " in output
    assert all(path.stat().st_mode & 0o066 == 0o044 for path in (folder / "cache", *(folder / "cache").rglob("*")))


def test_another_machine_finds_the_kernels_and_compiles_nothing(image):
    assert numtorch(image, "run", "app.py", "read-only", OMP_NUM_THREADS="5") == (0, f"1.0 {CPU} 0 False\n", "")
    assert f"for {CPU}: in use" in numtorch(image, "cache")[1]
    assert f"{CPU}, chosen by what the cache holds" in numtorch(image, "info")[1]


def test_misses_in_a_read_only_cache_warn_once(image):
    status, output, errors = numtorch(image, "run", "app.py", "read-only", "more")
    assert (status, output) == (0, f"1.0 {CPU} 2 False\n")
    assert errors.count("Warning") == errors.count("needs one that was not warmed up") == 1


@pytest.fixture
def choose(image, monkeypatch):
    for name in ("NUMTORCH_CPU", "NUMTORCH_SIMD"):
        monkeypatch.delenv(name, raising=False)
    return target.host.__wrapped__


@x86_only
def test_kernels_that_the_processor_cannot_run_are_never_chosen(choose, monkeypatch):
    monkeypatch.setitem(target._detected()[2], "popcnt", False)
    assert choose() == target.native()
    monkeypatch.setenv("NUMTORCH_CPU", CPU)
    with pytest.raises(ValueError, match=f"cannot run kernels for {CPU}, as it lacks popcnt"):
        choose()


def test_a_machines_own_kernels_come_first_unless_the_variable_is_set(choose, monkeypatch):
    assert choose() == target.named(CPU)
    cache.write(cache.key("any", target.native()), b"")
    assert choose() == target.native()
    monkeypatch.setenv("NUMTORCH_CPU", CPU)
    assert choose() == target.named(CPU)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda entry: None, f"none for this exact processor .*, only kernels for {CPU}"),
        (lambda entry: entry.chmod(0o664), "not trusted"),
        (lambda entry: entry.write_bytes(b""), "damaged"),
        (lambda entry: entry.rename(entry.with_name("old" + entry.name.replace(".", ".0", 1))), "another version"),
        (lambda entry: entry.unlink(), "empty"),
    ],
)
def test_a_miss_is_explained(image, spoil, reason):
    for entry in cache.entries():
        spoil(entry)
    assert re.search(reason, cache._why_missing(cache.key("any", target.native())))


def test_clearing_forgets_the_processor(image):
    cache.clear()
    assert not os.listdir(cache.folder())


@pytest.mark.parametrize(
    ("words", "cpu", "script"),
    [
        ("--cpu a --script app.py --device cuda -h", "a", "app.py --device cuda -h"),
        ("--script=app.py --cpu=a x", "a", "app.py x"),
        ("--script -m app -- --cpu a", None, "-m app --cpu a"),
    ],
)
def test_arguments_after_the_script_are_its_own(words, cpu, script):
    arguments = _parse(["warmup", *words.split()])
    assert (arguments.cpu, arguments.script) == (cpu, script.split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--script", "name a program"),
        ("--ops matmul --script app.py", "--ops cannot go with --script"),
        ("--device cuda --script app.py", "--device cannot go with --script"),
        pytest.param("--cpu hasswell", "unknown processor 'hasswell'.* haswell", marks=x86_only),
        pytest.param("--cpu i686", "not a 64-bit processor", marks=x86_only),
        ("--cpu neoverse-n1", "Arm"),
    ],
)
def test_refusals(capfd, tmp_path, monkeypatch, words, message):
    monkeypatch.setenv("NUMTORCH_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(SystemExit, match="2"):
        main(["warmup", *words.split()])
    errors = capfd.readouterr().err
    assert re.search(message, errors)
    assert "LLVM ERROR" not in errors
    assert not (tmp_path / "cache").exists()


@x86_only
def test_a_named_processor_has_its_own_shape_and_no_system_features(choose):
    zen = target.named("znver4")
    assert (zen.simd.name, zen.multiplies_bfloat16_pairs) == ("avx512", True)
    assert {"-pku", "-avx512fp16", "+fma"} < set(zen.features.split(","))


def test_no_kernel_depends_on_the_threads_or_the_cache_size(monkeypatch):
    import workload

    import numtorch as lib
    from numtorch.kernels.jit import loader

    def kernels(threads, cache_bytes):
        asked = set()
        with monkeypatch.context() as patch:
            patch.setattr(target, "cache_bytes", lambda: cache_bytes)
            patch.setattr(loader, "address", lambda *key: asked.add(key) or address(*key))
            lib.set_num_threads(threads)  # which drops all plans
            for function, inputs in ((workload.block, workload.inputs), (workload.image_block, workload.image_inputs)):
                function(lib, *(lib.from_numpy(each.detach().numpy()) for each in inputs()))
        return asked

    address, before = loader.address, lib.get_num_threads()
    try:
        kernels(2, 512 << 10)  # the runtime is loaded once
        assert kernels(1, 256 << 10) == kernels(9, 1024 << 10) != set()
    finally:
        lib.set_num_threads(before)

"""examples/train_gpt.py is one program that runs on both libraries."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "train_gpt.py")
SMALL = ["--layers", "2", "--width", "32", "--heads", "2", "--context", "16", "--batch", "4", "--log-every", "1"]
TEXT = "Où est le café ?\n你好，世界 🙂\n" * 4  # noqa: RUF001


def on_numtorch(*arguments, script=EXAMPLE):
    command = [sys.executable, "-X", "utf8", "-m", "numtorch", "run", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def on_pytorch(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [EXAMPLE, *map(str, arguments)])
        runpy.run_path(EXAMPLE, run_name="__main__")
        return capsys.readouterr().out

    return run


def losses(output):
    return [float(loss) for loss in re.findall(r"^step +\d+  loss (\S+)", output, re.MULTILINE)]


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_the_first_50_losses_are_pytorchs(on_pytorch, dropout):
    arguments = "--steps", 50, "--dropout", dropout, "--log-every", 1, "--sample-length", 0
    got, want = losses(on_numtorch(*arguments)), losses(on_pytorch(*arguments))
    assert len(got) == 50
    assert got[-1] < got[0] - 1
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-3)


def test_manual_attention_on_a_users_text_gives_pytorchs_losses_and_sample(on_pytorch, tmp_path):
    (tmp_path / "mon texte.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    arguments = *SMALL, "--steps", 20, "--sample-length", 30, "--manual-attention", "--text", tmp_path / "mon texte.txt"
    got, want = on_numtorch(*arguments), on_pytorch(*arguments)
    assert got.startswith(f"{len(TEXT)} characters, {len(set(TEXT))} distinct;")
    assert len(losses(got)) == 20
    np.testing.assert_allclose(losses(got), losses(want), rtol=0, atol=1e-3)
    sample = got.partition("\n\n")[2]
    assert len(sample) == 31
    assert sample == want.partition("\n\n")[2]


def test_a_sample_is_printed_even_where_the_terminal_lacks_its_characters(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (tmp_path / "text").write_text("你好世界" * 5, encoding="utf-8")
    assert on_numtorch(*SMALL, "--steps", 1, "--sample-length", 3, "--text", tmp_path / "text").endswith("\n???\n")


def test_parameters_have_the_same_bits_on_one_thread_and_on_two(tmp_path):
    (tmp_path / "digest.py").write_text(f"""
import hashlib, runpy, torch
example = runpy.run_path({EXAMPLE!r})
for threads, steps in ((1, 3), (2, 3), (2, 2)):
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    data, model = torch.randint(90, (5000,)), example["GPT"](90)
    optimizer = example["make_optimizer"](model)
    for _ in range(steps):
        example["train_step"](model, optimizer, *example["sample_batch"](data, 16, 128))
    print(hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest())
""")
    one_thread, two_threads, fewer_steps = on_numtorch(script=tmp_path / "digest.py").split()
    assert one_thread == two_threads != fewer_steps


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_text_is_read_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert runpy.run_path(EXAMPLE)["read_text"](tmp_path / "text", len(TEXT) - 1) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*text: No such file"),
        (b"", "too short: 0 characters"),
        (b"x" * 16, "too short: 16 characters, but --context 16 needs 17"),
        ("café au lait".encode("cp1252"), "is not UTF-8 text: .* at byte 3"),
        (TEXT.encode("utf-16"), "is not UTF-8 text"),
    ],
    ids=["missing", "empty", "short", "cp1252", "utf-16"],
)
def test_unusable_text_is_refused(on_pytorch, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        on_pytorch(*SMALL, "--text", tmp_path / "text")


@pytest.mark.parametrize("arguments", ["--steps 0", "--heads 3", "--dropout 1.5"])
def test_bad_options_are_refused(on_pytorch, capsys, arguments):
    with pytest.raises(SystemExit):
        on_pytorch(*arguments.split())
    assert arguments.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_custom_kernels_example_checks_and_times_both():
    assert on_numtorch(script=Path(EXAMPLE).with_name("custom_kernels.py")).count("ms as one op") == 2


def test_the_warmup_workloads_use_every_kernel_that_the_example_does(tmp_path):
    (tmp_path / "count.py").write_text(f"""
import runpy, sys, torch
from numtorch.cli.workloads import WORKLOADS, Maker
from numtorch.kernels.jit.loader import LOADED
for workload in WORKLOADS.values():
    workload.run(Maker(torch.float32, "cpu"))
warmed = len(LOADED)
for options in ([], ["--manual-attention"], ["--dropout", "0.1"]):
    sys.argv[1:] = ["--steps", "2", "--sample-length", "130", *options]
    runpy.run_path({EXAMPLE!r}, run_name="__main__")
print(warmed, len(LOADED))
""")
    warmed, used = on_numtorch(script=tmp_path / "count.py").split()[-2:]
    assert int(used) == int(warmed) > 0

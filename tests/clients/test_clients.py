"""Other people's packages give the same results on numtorch, with PyTorch absent, as on PyTorch.

Each file in `programs` is an ordinary PyTorch program. It runs once on each library, and what its cases return is
compared: floats within 1e-3, and all else exactly.
"""

import functools
import pickle
import re
import runpy
import subprocess
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import pytest
from clients.environment import COMMANDS, PYTHON
from manual import ROOT, run_page

HERE = Path(__file__).parent
CASES = [
    (path.stem, name)
    for path in sorted(HERE.glob("programs/*.py"))
    for name in re.findall(r"^def (case_\w+)", path.read_text(), re.MULTILINE)
]

PACKAGES = tomllib.loads((HERE / "packages.toml").read_text()).values()
LACKING = {f"case_{name}" for entry in PACKAGES for name in entry.get("lacks", ())}


@functools.cache
def results_of(program):
    """The two libraries run side by side, on one thread each."""
    with tempfile.TemporaryDirectory() as folder:
        running = [
            subprocess.Popen(
                [*command, HERE / "run_cases.py", program, Path(folder, library)],
                env=variables | {"OMP_NUM_THREADS": "1"},
            )
            for library, (command, variables) in COMMANDS.items()
        ]
        assert [process.wait(timeout=1200) for process in running] == [0, 0]
        results = [pickle.loads(Path(folder, library).read_bytes()) for library in COMMANDS]
    assert [each["library"] for each in results] == ["numtorch", "torch"]
    return results


def assert_agrees(got, want, where):
    if isinstance(want, dict | list):
        keys = [list(each) if isinstance(each, dict) else range(len(each)) for each in (got, want)]
        assert keys[0] == keys[1], where
        for key in keys[1]:
            if key == "rounding error":  # of a half-precision run, against the library's own float32 run
                assert 0 < got[key] <= 1.5 * want[key], f"{where}[{key!r}]"
            else:
                assert_agrees(got[key], want[key], f"{where}[{key!r}]")
    elif np.asarray(want).dtype.kind in "fc":
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-3, err_msg=where, strict=True)
    else:
        np.testing.assert_array_equal(got, want, err_msg=where, strict=True)


def test_pytorch_is_absent():
    done = subprocess.run([PYTHON, "-I", "-c", "import torch"], capture_output=True, text=True)
    assert "No module named 'torch'" in done.stderr


def test_the_table_of_packages_has_every_case():
    working = {f"case_{name}" for entry in PACKAGES for name in entry.get("cases", "").split()}
    assert sorted(case for _, case in CASES) == sorted(working | LACKING)
    tool = runpy.run_path(str(ROOT / "tools" / "package_table.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run tools/package_table.py"


@pytest.mark.parametrize(("program", "case"), [each for each in CASES if each[1] in LACKING])
def test_what_is_lacking_says_so(program, case):
    got, want = (results[case] for results in results_of(program))
    assert not isinstance(want, Exception), want
    assert isinstance(got, Exception) and "numtorch lacks" in str(got), got


@pytest.mark.parametrize(("program", "case"), [each for each in CASES if each[1] not in LACKING])
def test_agrees_with_pytorch(program, case):
    got, want = (results[case] for results in results_of(program))
    for library, result in (("PyTorch", want), ("numtorch", got)):
        if isinstance(result, Exception):
            pytest.fail(f"on {library}:\n{result}", pytrace=False)
    assert want, "the case returns nothing to compare"
    assert_agrees(got, want, case)


def test_the_manual_page_runs_in_plain_python(tmp_path):
    assert run_page(ROOT / "docs" / "ecosystem.md", tmp_path, [PYTHON])

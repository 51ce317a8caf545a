"""Conjugate and negative views."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from oracle import assert_same, compare, compare_errors, sample

import numtorch

VIEWS = [
    "z.conj()", "z.mH", "z.H[1:]", "z.adjoint().conj()", "z.conj().real", "z.conj().imag", "z.mH.imag[:, ::2]",
    "z.conj().view(-1)", "z.conj().diagonal()", "z.mH.narrow(0, 1, 2)", "z.conj().as_strided((2,), (3,), 1)",
    "z[0, :1].conj().view(1, 1)", "lib.view_as_real(z.mH.conj())",
]  # fmt: skip
WRITES = [
    "v.fill_(2 + 3j if v.is_complex() else 2)", "v.zero_()", "v.copy_(w)", "v.add_(w)", "v.exp_()",
    "v.__setitem__(lib.tensor([0]), w[:1])", "v.__setitem__(0, w[0])", "v.index_add_(0, lib.tensor([0]), w[:1])",
    "v.masked_fill_(w.abs() > 1, 5)", "v.data.mul_(w.detach())", "z.mul_(2j)",
]  # fmt: skip


def like(view, lib):
    values = lib.arange(1, view.numel() + 1, dtype=lib.float64).view(view.shape) / 2
    return values * (1 - 2j) if view.is_complex() else values


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("write", WRITES)
def test_writes_reach_the_base_and_its_views(view, write):
    def run(lib, leaf):
        z = leaf.clone()
        v = eval(view)
        eval(write, {"lib": lib, "z": z, "v": v, "w": like(v, lib) * leaf.abs().sum() / 20})
        return z, v, v.is_conj(), v.is_neg(), v._base is z

    compare(run, sample(3, 3, dtype="complex128", grad=True), strides=False)


@pytest.mark.parametrize("view", VIEWS)
def test_out(view):
    def run(lib, z):
        v = eval(view)
        return lib.add(like(v, lib), 1, out=v) is v, z

    compare(run, sample(3, 3, dtype="complex128"))


def _saved(value, lib, reader=None):
    lib.save(value, file := io.BytesIO())
    file.seek(0)
    return (reader or lib).load(file)


READS = [
    "v.tolist()", "v[0, 0].item()", "repr(v)", "v.numpy(force=True).tolist()", "lib.tensor(v)", "v.clone().is_conj()",
    "v.resolve_conj().resolve_neg().numpy().tolist()", "v.to(lib.complex64)", "v.detach().is_conj()", "v.data",
    "copy.copy(v)", "copy.deepcopy(v)", "pickle.loads(pickle.dumps(v))", "_saved(v, lib)", "lib.nn.Parameter(v).data",
    "ForkingPickler.loads(ForkingPickler.dumps(v.clone().conj()))", "v.t_()", "v.reshape(-1)", "v.conj_physical()",
]  # fmt: skip


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("view", ["z.mH", "z.conj().imag"])
@pytest.mark.parametrize("read", READS)
def test_reads(view, read):
    def run(lib, z):
        names = {"copy": copy, "pickle": pickle, "ForkingPickler": ForkingPickler, "_saved": _saved}
        return eval(read, {"v": eval(view), "lib": lib, **names})

    z = sample(2, 3, dtype="complex128")
    if "Forking" in read:  # PyTorch loses the conjugation on the way
        ours = numtorch.from_numpy(z.numpy())
        assert run(numtorch, ours).tolist() == eval(view, {"z": ours}).conj().tolist()
    else:
        compare(run, z, strides=False)


@pytest.mark.parametrize(
    "line", ["v.numpy()", "v.imag.numpy()", "lib.view_as_real(v)", "v.view(lib.float64)", "v.__dlpack__()"]
)
def test_what_shows_memory_itself_is_refused(line):
    compare_errors(lambda lib, z: eval(line, {"v": z.conj(), "lib": lib}), sample(2, dtype="complex128"))


@pytest.mark.parametrize(("writer", "reader"), [(numtorch, numtorch), (numtorch, torch), (torch, numtorch)])
def test_checkpoints_keep_them_views(writer, reader):
    z = writer.tensor([1 + 2j])
    z, conjugate, imag = _saved([z, z.conj(), z.clone().conj().imag], writer, reader)
    z += 1j
    assert (conjugate.tolist(), imag.tolist()) == ([1 - 3j], [-2])


@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_optimizers(name):
    results = []
    for resolve in (lambda z: z, numtorch.resolve_conj):
        weight = numtorch.nn.Parameter(resolve(numtorch.tensor([1 + 2j]).conj()))
        weight.grad = resolve(numtorch.tensor([3 - 1j]).conj())
        getattr(numtorch.optim, name)([weight], 0.5).step()
        results.append(weight.tolist())
    assert results[0] == results[1] != [1 - 2j]


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic):
    def function(z, other):
        z.mH[0] += other[0]
        return z.conj().imag * other.real, other.mH

    compiled = numtorch.compile(function, dynamic=dynamic)
    for view in ("z", "z.conj()", "z"):
        seen = []
        for lib, run in ((torch, function), (numtorch, compiled)):
            z, other = (eval(view, {"z": like(lib.zeros(2, 2) * 1j, lib) + start}) for start in (0, 1j))
            results = run(z, other)
            other.mul_(2)
            seen.append((z, *results))
        assert_same(seen[1], seen[0], strides=False)

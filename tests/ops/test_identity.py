"""The private members by which packages ask whether two tensors are one, or share memory."""

import torch

import numtorch


def answers(lib):
    class Tagged(lib.Tensor):
        pass

    x = lib.nn.Parameter(lib.ones(2, 2))
    others = [x, x.contiguous(), x.data, x.detach(), x[0], x.detach().T, x.clone(), x.as_subclass(Tagged)]
    return [(each._cdata == x._cdata, each._is_view()) for each in others], type(others[-1] + 1) is Tagged


def test_identity_and_views():
    assert answers(numtorch) == answers(torch)

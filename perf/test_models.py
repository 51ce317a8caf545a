"""Whole training steps, with backward and the optimizer, and inference."""

import functools

import pytest
from model_cases import MODELS, build


@pytest.mark.parametrize("name", MODELS, ids=lambda name: name.replace(" ", "_"))
def test_model(bench, name):
    bench(name, functools.partial(build, name), family="Models", sets=["Models"], tolerance=1e-3)

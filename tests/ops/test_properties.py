"""Seeded searches over shapes, strides and dtypes, with PyTorch as the judge."""

import math

import pytest
import torch
from cases import check_outcome
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracle import compare, sample

pytestmark = pytest.mark.usefixtures("device")

DTYPES = st.sampled_from(["float32", "int64", "uint8"])
SHAPES = st.lists(st.sampled_from([1, 2, 3, 2, 3, 5, 0, 37]), max_size=4).filter(lambda shape: math.prod(shape) < 6000)


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


@st.composite
def tensors(draw, shapes=SHAPES, dtypes=DTYPES, steps=(1, 1, 1, 2, 0)):
    """Dimensions in any order, with gaps or repeats, at an offset."""
    shape = draw(shapes)
    strides, reach = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape)))):
        strides[dim] = reach * draw(st.sampled_from(steps))
        reach = max(reach, strides[dim] * shape[dim])
    offset = draw(st.integers(0, 3))
    return sample(reach + offset, dtype=draw(dtypes), seed=draw(st.integers(0, 9))).as_strided(shape, strides, offset)


@st.composite
def broadcastable(draw, shape):
    return [draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, len(shape))) :]]


@st.composite
def subscripts(draw, shape):
    items = []
    for size in shape[: draw(st.integers(0, len(shape)))]:
        place = st.integers(-size, max(size - 1, 0))
        bound = st.none() | st.integers(-size - 1, size + 1)
        choices = [st.builds(slice, bound, bound, st.sampled_from([None, 2, 3])), place]
        if size:
            choices.append(st.lists(place, min_size=2, max_size=2).map(torch.tensor))
            choices.append(place.map(lambda at: torch.tensor([[at]] * 3)))
            choices.append(st.just(torch.arange(size) == 0))
        items += [None] * draw(st.sampled_from([0, 0, 0, 1])) + [draw(st.one_of(choices))]
    return (*items, ...) if draw(st.booleans()) else tuple(items)


@seeded(150)
@given(st.data(), tensors())
def test_maps(data, p):
    q = data.draw(tensors(broadcastable(p.shape), st.just("float32")))
    check_outcome(data.draw(st.sampled_from(["p * q", "q * p"])), p=p, q=q)


@seeded(80)
@given(st.data(), tensors(dtypes=st.just("float32")))
def test_maps_in_place(data, p):
    check_outcome("p.mul_(q)", p=p, q=data.draw(tensors(broadcastable(p.shape), st.just("float32"))))


@seeded(150)
@given(st.data(), tensors(dtypes=st.sampled_from(["float64", "int64"])), st.booleans())
def test_reductions(data, p, keepdim):
    dims = data.draw(st.lists(st.integers(0, max(p.ndim - 1, 0)), min_size=1, unique=True))
    check_outcome(f"p.sum({dims}, {keepdim}), p.argmax({dims[0]}, {keepdim})", p=p)


@seeded(300)
@given(st.data(), tensors(dtypes=st.just("float32")))
def test_views(data, p):
    sizes = data.draw(st.permutations([*p.shape, 1]))
    cut = data.draw(st.integers(0, len(sizes)))
    shape = [math.prod(sizes[:cut]), *sizes[cut:]]
    check_outcome(f"p.view({shape})", p=p)
    check_outcome(f"p.reshape({shape}), p.clone(), torch.ones_like(p), p.flip(0), torch.stack([p, p], -1)", p=p)


@seeded(300)
@given(st.data(), tensors(dtypes=st.just("float32")))
def test_reading_subscripts(data, p):
    check_outcome("p[key]", p=p, key=data.draw(subscripts(p.shape)))


@seeded(150)
@given(st.data(), tensors(SHAPES.filter(all), st.just("float32"), steps=(1, 1, 2)))
def test_writing_subscripts(data, p):
    def write(lib, p, key):
        p[key] = p[key] * 2

    compare(write, p, data.draw(subscripts(p.shape)))

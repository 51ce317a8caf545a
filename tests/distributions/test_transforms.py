"""Transforms, constraints, and the registries that join them, against PyTorch."""

import pytest
import torch
from cases import check, check_error, lines, program
from oracle import sample

import numtorch
from numtorch import distributions as D

PREFIX = "D = torch.distributions; C = D.constraints; "
BLOCK = sample(2, 3, 3, dtype="float64", grad=True)
TRANSFORMS = """
D.ExpTransform()  |  D.SigmoidTransform()  |  D.SoftplusTransform()  |  D.TanhTransform()  |  D.AbsTransform()
D.AffineTransform(1, -2.0)  |  D.AffineTransform(column, x[:, :3], event_dim=1)  |  D.transforms.identity_transform
D.ComposeTransform([D.ExpTransform(), D.PowerTransform(column), D.ExpTransform().inv])
D.ComposeTransform([D.TanhTransform(), D.StickBreakingTransform(), D.AffineTransform(0, 2)])
D.ComposeTransform([D.AffineTransform(0, 2), D.ReshapeTransform([3, 3], [9])]).with_cache()
D.SoftmaxTransform()  |  D.StickBreakingTransform()  |  D.CorrCholeskyTransform()  |  D.ReshapeTransform([3], [1, 3])
D.LowerCholeskyTransform()  |  D.PositiveDefiniteTransform()  |  D.IndependentTransform(D.ExpTransform(), 2)
D.CatTransform([D.ExpTransform(), D.TanhTransform()], -1, [1, 2])
D.CatTransform([D.StickBreakingTransform(), D.StickBreakingTransform()], 1, [2, 1])
D.StackTransform([D.ExpTransform(), D.TanhTransform()])  |  D.CumulativeDistributionTransform(D.Normal(column, 2))
"""
CONSTRAINTS = """
C.real  |  C.real_vector  |  C.positive  |  C.nonnegative  |  C.unit_interval  |  C.simplex  |  C.greater_than(column)
C.less_than(1)  |  C.interval(-1, column.exp())  |  C.half_open_interval(0, 3)  |  C.independent(C.positive, 2)
C.lower_cholesky  |  C.corr_cholesky  |  C.positive_definite  |  C.boolean  |  C.integer_interval(0, 1)  |  C.one_hot
C.nonnegative_integer  |  C.positive_integer  |  C.multinomial(2)  |  C.lower_triangular  |  C.square  |  C.symmetric
C.positive_semidefinite  |  C.cat([C.real, C.positive], -1, [1, 2])  |  C.stack([C.unit_interval, C.positive])
"""


def check_if_defined(line):
    """An undefined method raises the same error in both libraries."""
    function, *inputs = program(PREFIX + line, block=BLOCK)
    try:
        function(torch, *inputs)
    except NotImplementedError:
        check_error(PREFIX + line, block=BLOCK)
    else:
        check(PREFIX + line, meta=False, strides=False, order=1, slack=100, block=BLOCK)


@lines(TRANSFORMS)
def test_transform(line):
    for expression in (
        "mapped, t.inv(mapped.clone()), t.codomain.check(mapped), t.domain.check(block)",
        "t.log_abs_det_jacobian(block, mapped), t.inv.log_abs_det_jacobian(mapped, block)",
        "tuple(t.forward_shape(block.shape)), tuple(t.inverse_shape(mapped.shape))",
        "t.bijective, t.domain.event_dim, t.codomain.event_dim, t.inv.inv == t, t == D.ExpTransform(), repr(t)",
        "t.sign",
    ):
        check_if_defined(f"t = {line}; mapped = t(block); {expression}")


@lines(CONSTRAINTS)
def test_constraint(line):
    values = (
        "block, block.round(), block.tril().abs(), block.softmax(-1), block @ block.mT, torch.eye(3).repeat(2, 1, 1)"
    )
    check_if_defined(f"c = {line}; [c.check(each) for each in ({values})], c.is_discrete, c.event_dim, repr(c)")
    for registry in ("biject_to", "transform_to"):
        check_if_defined(f"c = {line}; mapped = D.{registry}(c)(block); mapped, c.check(mapped)")


@lines("""
D.ExpTransform(cache_size=2)  |  D.ReshapeTransform([2], [3])  |  D.ReshapeTransform([2], [2]).forward_shape([3])
D.CorrCholeskyTransform().forward_shape([4])  |  D.StickBreakingTransform().forward_shape([])
D.IndependentTransform(D.ExpTransform(), 2)(row)  |  D.CorrCholeskyTransform().event_dim
C.independent(C.real, 2).check(row)  |  C.dependent.check(row)  |  C.dependent.event_dim  |  D.biject_to.register(3, id)
""")
def test_refusals(line):
    check_error(PREFIX + line)


def test_a_cache_inverts_what_rounding_has_lost():
    large, tanh = numtorch.tensor([30.0]), D.TanhTransform()
    cached = tanh.with_cache()
    assert cached.inv(cached(large)) is large
    assert tanh.inv(tanh(large)).isinf()


def test_users_register_their_own_constraints():
    class Even(D.constraints.Constraint):
        pass

    registry = D.constraint_registry.ConstraintRegistry()
    registry.register(Even)(lambda constraint: D.AffineTransform(0, 2))
    assert registry(Even())(numtorch.tensor(3.0)) == 6
    with pytest.raises(NotImplementedError, match="Even"):
        D.biject_to(Even())

"""Checking gradients against finite differences. A complex tensor counts as pairs of reals."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numtorch import dtypes
from numtorch.autograd.backward import grad
from numtorch.autograd.forward_level import ForwardLevel
from numtorch.autograd.function import Function
from numtorch.autograd.grad_mode import enable_grad
from numtorch.core import Generator, Tensor
from numtorch.core.batching import BatchLevel
from numtorch.core.dispatch_keys import SPARSE
from numtorch.core.dispatcher import OPERATORS
from numtorch.core.formats import strided

__all__ = ["GradcheckError", "gradcheck", "gradgradcheck"]


class GradcheckError(RuntimeError):
    """A gradient is wrong."""


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _inexact(value: Any) -> list[Tensor]:
    return [each for each in _as_tuple(value) if isinstance(each, Tensor) and each._spec.is_differentiable]


def _as_reals(tensor: Tensor) -> Tensor:
    """Flat, in float64."""
    tensor = tensor.detach().resolve_conj()
    return (OPERATORS["view_as_real"].entry(tensor) if tensor.is_complex() else tensor).flatten().double()


def _from_reals(values: Tensor, model: Tensor) -> Tensor:
    values = OPERATORS["view_as_complex"].entry(values.view(-1, 2)) if model.is_complex() else values
    return values.view(model.shape).to(model.device, model.dtype)


def _random(count: int, generator: Generator) -> Tensor:
    return OPERATORS["rand"].entry(count, generator=generator, dtype=dtypes.float64, device="cpu")


def _directions(tensor: Tensor, generator: Generator | None) -> Iterator[Tensor]:
    """Each unit vector; or given a generator, one at random."""
    count = tensor.numel() * (1 + tensor.is_complex())
    for place in range(count if generator is None else min(count, 1)):
        if generator is None:
            direction = tensor.new_zeros(count, dtype=dtypes.float64)
            direction[place] = 1
        else:
            direction = _random(count, generator).to(tensor.device)
        yield direction / direction.norm()


def _along(vectors: Sequence[Tensor], directions: Sequence[Tensor], is_projected: bool) -> Tensor:
    stacked = OPERATORS["stack"].entry(vectors)
    return stacked @ directions[0].unsqueeze(1) if is_projected else stacked


def _difference_quotients(func: Callable[[], Any], x: Tensor, direction: Tensor, eps: float) -> list[Tensor]:
    """The input is changed where it lies, because the function may reach it by another way too."""
    data, sides, kinds = x.data, [], []
    original = data.clone()
    try:
        for step in (eps, -eps):
            data.copy_(original + _from_reals(direction * step, x))
            outputs = _inexact(func())
            kinds.append([(list(y.shape), y.dtype) for y in outputs])
            sides.append([_as_reals(y).clone() for y in outputs])
    finally:
        data.copy_(original)
    if kinds[0] != kinds[1]:
        raise AssertionError(f"gradcheck(): a step of {eps} changes the outputs from {kinds[0]} to {kinds[1]}")
    return [(ahead - behind) / (2 * eps) for ahead, behind in zip(*sides, strict=True)]


def _pulled_back(y: Tensor, x: Tensor, direction: Tensor) -> Tensor:
    (found,) = (
        grad(y, x, _from_reals(direction, y), retain_graph=True, allow_unused=True) if y.requires_grad else [None]
    )
    return _as_reals(x.new_zeros(x.shape) if found is None else found)


def _check_jacobians(
    func: Callable[[], Any], wanted: dict[int, Tensor], eps: float, atol: float, rtol: float, noise: float, fast: bool
) -> None:
    outputs, generator = _inexact(func()), Generator().manual_seed(0) if fast else None
    skips_constants = any(y.requires_grad for y in outputs)  # as results that were marked not differentiable
    for place, x in wanted.items():
        steps = list(_directions(x, generator))
        quotients = [_difference_quotients(func, x, step, eps) for step in steps]
        for number, y in enumerate(outputs):
            if not (steps and y.numel()) or (skips_constants and not y.requires_grad):
                continue
            probes = list(_directions(y, generator))
            numerical = _along([each[number] for each in quotients], probes, fast).t().to(x.device)
            analytical, again = (_along([_pulled_back(y, x, p) for p in probes], steps, fast) for _ in range(2))
            if not analytical.allclose(numerical, rtol, atol):
                raise GradcheckError(
                    f"Jacobian mismatch for output {number} with respect to input {place}. Rows are the output's "
                    f"elements.\nnumerical:\n{numerical}\nanalytical:\n{analytical}"
                )
            if not analytical.allclose(again, 0, noise):
                raise GradcheckError(f"two backward passes from output {number} differ by more than nondet_tol={noise}")


def _pushed_forward(
    func: Callable[..., Any], arguments: tuple[Any, ...], place: int, tangent: Tensor, x: Tensor
) -> Any:
    level = ForwardLevel()
    try:
        dual = level.dual(x, tangent)
        with level:
            outputs = _inexact(func(*[dual if each is arguments[place] else each for each in arguments]))
        return [y.new_zeros(y.shape) if (found := level.tangent(y)) is None else found for y in outputs]
    finally:
        level.close()


def _check_forward(
    func: Callable[[], Any], push: Any, place: int, x: Tensor, eps: float, atol: float, rtol: float, fast: bool
) -> None:
    for step in _directions(x, Generator().manual_seed(0) if fast else None):
        pairs = zip(push(_from_reals(step, x), x), _difference_quotients(func, x, step, eps), strict=True)
        for number, (tangent, numerical) in enumerate(pairs):
            if not (analytical := _as_reals(tangent)).allclose(numerical, rtol, atol):
                raise GradcheckError(
                    f"Jacobian computed with forward mode mismatch for output {number} with respect to input {place}, "
                    f"along {step}.\nnumerical:\n{numerical}\nanalytical:\n{analytical}"
                )


def _check_batched(derivatives: Callable[[Tensor, Tensor], Sequence[Any]], models: Sequence[Tensor]) -> None:
    """`derivatives(vector, model)` must give under `vmap` what it gives in a loop."""
    for model in models:
        generator, count = Generator().manual_seed(0), model.numel() * (1 + model.is_complex())
        vectors = OPERATORS["stack"].entry([_from_reals(_random(count, generator), model) for _ in range(2)])
        try:
            with BatchLevel(len(vectors)) as level:
                found = derivatives(level.wrap(vectors), model)
        except RuntimeError as error:
            raise GradcheckError(f"while computing batched gradients: {error}") from error
        for number, vector in enumerate(vectors):
            for got, want in zip(found, derivatives(vector, model), strict=True):
                if want is not None and not level.unwrap(got)[number].allclose(want, equal_nan=True):
                    raise GradcheckError(
                        f"a batched gradient differs from a loop's:\n{level.unwrap(got)[number]}\n{want}"
                    )


def _on_dense(func: Callable[..., Any], arguments: tuple[Any, ...], is_masked: bool) -> tuple[Any, tuple[Any, ...]]:
    """Sparse inputs become their values, or unless `is_masked` all their elements; and sparse outputs become dense."""
    patterns = {}
    for place, x in enumerate(arguments):
        if isinstance(x, Tensor) and x._keys & SPARSE and x.requires_grad:
            whole = x.new_ones(x.shape, layout=strided).to_sparse(layout=x.layout, dense_dim=x.dense_dim())
            patterns[place] = (x.detach().coalesce() if x.is_sparse else x.detach()) if is_masked else whole

    def dense(*given: Any) -> Any:
        results = func(*[x.sparse_mask(patterns[n]) if n in patterns else x for n, x in enumerate(given)])
        return [y.to_dense() if isinstance(y, Tensor) else y for y in _as_tuple(results)]

    return dense, tuple(x.detach().to_dense().requires_grad_() if n in patterns else x for n, x in enumerate(arguments))


class _Undefined(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        return None


def _check_undefined(outputs: list[Tensor], inputs: list[Tensor]) -> None:
    """A gradient of None must act as one of zero."""
    if roots := [_Undefined.apply(y) for y in outputs if y.requires_grad]:
        found = grad(roots, inputs, [y.new_zeros(y.shape) for y in roots], allow_unused=True)
        if any(each is not None and each.any() for each in found):
            raise GradcheckError("with no gradient for any output, an input got one that is not zero")


def _wanted(inputs: tuple[Any, ...]) -> dict[int, Tensor]:
    wanted = {place: x for place, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad}
    if not wanted:
        raise ValueError("gradcheck(): at least one input must be a tensor that requires grad")
    for place, x in wanted.items():
        if x._spec.repeats:
            raise RuntimeError(f"gradcheck(): input {place} has a stride of 0, so its elements cannot be moved singly")
        if x.dtype.to_real() is not dtypes.float64:
            warnings.warn(f"gradcheck(): input {place} is {x.dtype}. Below double precision it may fail.", stacklevel=5)
    return wanted


@enable_grad()
def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Whether the gradients of `func` at `inputs` match central differences of step `eps`.

    `fast_mode` compares one random projection of each Jacobian. Gradients always have their inputs' dtypes here.
    """
    needs = (check_forward_ad, check_batched_forward_grad), (check_backward_ad, check_batched_grad)
    if not (check_forward_ad or check_backward_ad) or any(batched and not mode for mode, batched in needs):
        raise AssertionError("gradcheck(): check forward or backward mode, and each one whose batched form is checked")
    func, arguments = _on_dense(func, _as_tuple(inputs), bool(masked))
    wanted = _wanted(arguments)
    try:
        if check_backward_ad:
            _check_jacobians(lambda: func(*arguments), wanted, eps, atol, rtol, nondet_tol, fast_mode)
        if check_batched_grad:
            _check_batched(
                lambda seed, y: grad(y, [*wanted.values()], seed, True, allow_unused=True),
                [y for y in _inexact(func(*arguments)) if y.requires_grad],
            )
        for place, x in wanted.items() if check_forward_ad else ():
            push = functools.partial(_pushed_forward, func, arguments, place)
            _check_forward(lambda: func(*arguments), push, place, x, eps, atol, rtol, fast_mode)
            if check_batched_forward_grad:
                _check_batched(push, [x])
        if check_undefined_grad and check_backward_ad:
            _check_undefined(_inexact(func(*arguments)), list(wanted.values()))
    except GradcheckError:
        if raise_exception:
            raise
        return False
    return True


@enable_grad()
def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    gen_non_contig_grad_outputs: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    **options: Any,
) -> bool:
    """`gradcheck` of the gradient, as a function of the inputs and of `grad_outputs`, which are random by default."""
    arguments, generator = _as_tuple(inputs), Generator().manual_seed(0)

    def differentiable_outputs(*given: Any) -> list[Tensor]:
        return [y for y in _inexact(func(*given)) if y.requires_grad]

    def random_like(y: Tensor) -> Tensor:
        values = _from_reals(_random(y.numel() * (1 + y.is_complex()), generator) * 2 - 1, y)
        spread = y.new_empty((*y.shape, 2))[..., 0].copy_(values) if gen_non_contig_grad_outputs else values
        return spread.detach().requires_grad_()

    def gradients(*given: Any) -> tuple[Tensor, ...]:
        own, seeds = given[: len(arguments)], given[len(arguments) :]
        wanted = [x for x in own if isinstance(x, Tensor) and x.requires_grad]
        found = grad(differentiable_outputs(*own), wanted, seeds, create_graph=True, allow_unused=True)
        return tuple(each for each in found if each is not None)

    seeds = map(random_like, differentiable_outputs(*arguments)) if grad_outputs is None else _as_tuple(grad_outputs)
    modes = {"check_forward_ad": check_fwd_over_rev, "check_backward_ad": check_rev_over_rev}
    return gradcheck(gradients, (*arguments, *seeds), **modes, **options)

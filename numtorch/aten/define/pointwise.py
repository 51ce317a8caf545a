"""`@pointwise`: an op from a scalar body.

The body's annotations say what each parameter is:

| Annotation | The op takes | The body gets |
| --- | --- | --- |
| `Scalar` | a tensor or a number, which takes part in type promotion | a value of the common dtype |
| `Coefficient` | a number, which does not | a value of the common dtype |
| `Mask` | a bool tensor | a bool |
| anything else | a setting; each distinct value gets its own kernel | the Python value |

Halves are widened to float32 on the way in and rounded on the way out. A body may also return a bool, or the real
counterpart of a complex input.

Where the arguments must first be checked, changed or chosen by, the definition takes tensors, and returns a `Call`: a
`@scalar_kernel` with its arguments.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection
from typing import Any, Unpack

from numtorch import dtypes
from numtorch.aten.define.decorators import (
    FUNCTIONS,
    IMPLICIT,
    Decorator,
    Op,
    Options,
    define,
    in_place_options,
    python_operator,
)
from numtorch.aten.define.overflow import as_launch_argument, check_fits
from numtorch.autograd.recording import Derivative
from numtorch.core import Spec, Tag, allocate, codegen, overlap, planned, schema
from numtorch.core.device import CPU
from numtorch.core.dispatcher import Kernel
from numtorch.core.entry_points import NUMBERS
from numtorch.core.iterator import TensorIterator, common_dtype, dtype_of
from numtorch.core.spec import Kind, TracedSpec, contiguous_spec
from numtorch.dtypes import Category, DType
from numtorch.kernels import recording
from numtorch.kernels.jit.forking import cached_property
from numtorch.kernels.scalar import Scalar
from numtorch.kernels.space import Launch

Coefficient = Scalar
Mask = Scalar
Call = tuple[Any, ...]
_ALWAYS_TENSORS = {"Mask": "Tensor", "Call": "Tensor"}
_ROLES = ("Scalar", "Coefficient", "Mask")
TENSOR_OR_NUMBER = "Scalar(self, other: Number); Tensor"  # the overloads of many binary ops
EITHER_A_NUMBER = "Scalar(self, other: Number); Scalar_Tensor(self: Number, other); Tensor"
SPECIAL_OVERLOADS = "other_scalar(self, other: Number); self_scalar(self: Number, other); default"

# (op, *arguments), with specs for tensors and types for numbers. It raises for those that the op refuses.
Check = Callable[..., None]

FLOATS = (Category.FLOATING,)
INEXACT = (Category.FLOATING, Category.COMPLEX)
INTEGRAL = (Category.BOOL, Category.INTEGER)
REAL = (Category.BOOL, Category.INTEGER, Category.FLOATING)
REAL_NUMBERS = (Category.INTEGER, Category.FLOATING)
NUMERIC = (Category.INTEGER, Category.FLOATING, Category.COMPLEX)


class Promotion(enum.Enum):
    COMMON = "compute in the operands' common dtype"
    INT_TO_FLOAT = "the same, but integers and bools become the default float"
    COMPARISON = "the same as COMMON, but a number is first rounded to it, so that `half == 0.1` can hold"
    FIRST = "compute in the dtype of the first operand"
    NO_WRAP = "the same as COMMON, but a number that an integer dtype cannot hold is refused, not wrapped around"


COMMON, INT_TO_FLOAT, COMPARISON, FIRST, NO_WRAP = Promotion


class PointwiseKernel:
    """The kernels of one scalar body: `functional` makes a result, and `in_place` writes to the first operand."""

    def __init__(
        self,
        name: str,
        body: Callable[..., Scalar],
        promotion: Promotion = COMMON,
        accepts: Collection[Category] = tuple(Category),
        check: Check | None = None,
    ) -> None:
        self.name, self.body, self.promotion, self.accepts, self.check = name, body, promotion, accepts, check
        self.functional = codegen.on_first_call(name, functools.partial(self._generate, writes=False))
        self.in_place = codegen.on_first_call(name + "_", functools.partial(self._generate, writes=True))

    def _name(self, writes: bool) -> str:
        return f"{self.name}_" if writes else self.name

    @cached_property
    def _arguments(self) -> tuple[schema.Argument, ...]:
        return schema.parse(self.name, self.body).arguments

    def _generate(self, namespace: dict[str, Any], writes: bool) -> Any:
        """Generate the kernel. For `mul`, in essence:

        result_spec, launch = plan(False, input._spec, other._spec)
        result = allocate(result_spec)
        launch(result._ptr, input._ptr, other._ptr)
        """
        namespace.update(
            plan=planned(self._plan), allocate=allocate, NUMBERS=NUMBERS, overlap=overlap, op=self._name(writes)
        )
        namespace["with_large_ints"] = functools.partial(self._with_large_ints, writes)
        return self._kernel(namespace, writes, False)

    def _kernel(self, namespace: dict[str, Any], writes: bool, sizes_vary: bool) -> Any:
        names = [argument.name for argument in self._arguments]
        lines, keys, passed = [f"result = {names[0]}"] * writes, [], []
        for name, role, is_optional, *_ in self._arguments:
            keys.append(f"type({name})" if role == "Coefficient" else f"{name}_key" if role in _ROLES else name)
            if role == "Coefficient":
                passed.append(name)
            elif role in _ROLES:
                passed.append(f"{name}_at")
                lines += [f"if type({name}) in NUMBERS: {name}_key, {name}_at = type({name}), {name}"]
                lines += [f"elif {name} is None: {name}_key, {name}_at = None, 0"] * is_optional
                lines += ["else:"]
                lines += [f"    {name} = overlap.readable_beside(op, result, {name})"] * (writes and name != names[0])
                lines += [f"    {name}_key, {name}_at = {name}._spec, {name}._ptr"]

        def launching(spec: str, *more: str) -> list[str]:
            return [
                "overlap.begin_write(op, result)" if writes else f"result = allocate({spec})",
                "try:",
                f"    if launch(result._ptr, {', '.join([*passed, *more])}):",
                "        raise RuntimeError(f'{op}(): ZeroDivisionError')",
                "except OverflowError as error:",
                f"    return with_large_ints(error, {', '.join(names)})",
                "return result",
            ]

        if sizes_vary:
            tensors = [key for key in keys if key.endswith("_key")]
            kinds = ", ".join(f"_kind if {key} is _spec else {key}" if key in tensors else key for key in keys)
            are_alike = " and ".join(f"({key} is _spec or type({key}) is not Spec)" for key in tensors)
            made = launching("_spec.reshaped(_spec.shape, _dtype) if _dtype else _spec", "_spec.numel")
            lines += [
                f"_spec = {''.join(f'{key} if type({key}) is Spec else ' for key in tensors)}None",
                f"if _spec and (_kind := _spec.kind) and {are_alike} and _local.recorder is None:",
                f"    _most, _dtype, launch = plan_rows({writes}, {kinds})",
                "    if 0 < _spec.numel <= _most:",
                *codegen.indent(codegen.indent(made)),
            ]
        lines += [f"result_spec, launch = plan({writes}, {', '.join(keys)})", *launching("result_spec")]
        return codegen.generate(
            f"{namespace['op']} kernel", [f"def kernel({', '.join(names)}):", *codegen.indent(lines)], namespace
        )

    def _expect_new_sizes(self, writes: bool) -> None:
        """From now on, small operands of one spec skip the cache of plans, whose misses cost as much as their op."""
        kernel: Any = self.in_place if writes else self.functional
        if "plan_rows" not in (namespace := kernel.__globals__):
            namespace.update(plan_rows=planned(self._plan_rows), Spec=Spec, _local=recording.local)
            kernel.__code__ = self._kernel(namespace, writes, True).__code__

    def _plan_rows(self, writes: bool, *given: Any) -> tuple[int, DType | None, Launch | None]:
        """For specs of one kind: the most elements, the result's dtype if it is another, and a launch for any count."""
        kind = next(each for each in given if isinstance(each, Kind))
        for most in (8192, 2048, 512) if kind.is_row_major and kind.ndim and not kind.math_bits else ():
            spec = contiguous_spec((*[1] * (kind.ndim - 1), most), kind.dtype, CPU)
            result, launch = self._plan(writes, *(spec if each is kind else each for each in given))
            if shorter := spec.templates.for_shorter_rows(launch):
                return most, None if result.dtype is kind.dtype else result.dtype, shorter
        return 0, None, None

    def _with_large_ints(self, writes: bool, error: OverflowError, *values: Any) -> Any:
        """Run again, after the launch has refused an int of 2**63 or more."""
        keys = {
            argument: value if value is None or argument.type not in _ROLES else getattr(value, "_spec", type(value))
            for argument, value in zip(self._arguments, values, strict=True)
        }
        common = self._common_dtype(self.name, keys)
        given = [as_launch_argument(value, common) for value in values]
        if all(new is old for new, old in zip(given, values, strict=True)):
            raise error
        return (self.in_place if writes else self.functional)(*given)

    def _common_dtype(self, op: str, keys: dict[schema.Argument, Any]) -> DType:
        operands = [key for argument, key in keys.items() if argument.type == "Scalar" and key is not None]
        common = common_dtype(operands[:1] if self.promotion is FIRST else operands)
        if self.promotion is INT_TO_FLOAT and common._category < Category.FLOATING:
            common = dtypes.get_default_dtype()
        if common._category not in self.accepts:
            raise NotImplementedError(f"{op}() is not implemented for {common}")
        for argument, key in keys.items():
            if argument.type == "Mask" and dtype_of(key) is not dtypes.bool:
                raise RuntimeError(f"{op}(): expected '{argument.name}' to be a bool tensor, got {dtype_of(key)}")
            if argument.type == "Coefficient" and dtype_of(key)._category > max(common._category, Category.INTEGER):
                raise RuntimeError(f"{op}(): '{argument.name}' must not be a {key.__name__} for tensors of {common}")
        return common

    def _plan(self, writes: bool, *given: Any) -> tuple[Spec, Launch]:
        op, keys = self._name(writes), dict(zip(self._arguments, given, strict=True))
        if TracedSpec in map(type, given):
            self._expect_new_sizes(writes)
        if self.check:
            self.check(op, *given)
        common = self._common_dtype(op, keys)
        compute = dtypes.compute_dtype(common)

        def convert(argument: schema.Argument, value: Scalar) -> Scalar | None:
            key = keys[argument]
            if key is None or argument.type == "Mask":
                return None if key is None else value
            keeps_precision = self.promotion is not COMPARISON and (isinstance(key, type) or not key.ndim)
            return (value if keeps_precision else value.to(common)).to(compute)

        def body(*values: Scalar) -> Scalar:
            rest = iter(values)
            result = self.body(
                **{a.name: convert(a, next(rest)) if a.type in _ROLES else key for a, key in keys.items()}
            )
            if result.dtype is compute:
                result = result.to(common)
            elif common.to_real() is dtypes.float16 and result.dtype.to_real() is dtypes.float32:  # `abs`, `complex`
                result = result.to(dtypes.complex32 if result.dtype.is_complex else dtypes.float16)
            if writes and not dtypes.can_cast(result.dtype, given[0].dtype):
                raise RuntimeError(
                    f"{op}(): a result of {result.dtype} cannot be stored in a tensor of {given[0].dtype}"
                )
            return result.to(given[0].dtype) if writes else result

        operands = [(argument, key) for argument, key in keys.items() if argument.type in _ROLES]
        iterator = TensorIterator(op, *(key or int for _, key in operands))
        program = iterator.trace(body)
        if writes:
            result = given[0]
        else:
            converted = (_as_converted(argument, key, common) for argument, key in operands)
            result = TensorIterator(op, *converted).result_spec(program.output_dtypes[0])
        launch = iterator.plan_map(program, result)
        must_fit = [
            place
            for place, (argument, key) in enumerate(operands, 1)
            if key is int and (argument.type == "Coefficient" or self.promotion is NO_WRAP)
        ]
        if must_fit and common._category is Category.INTEGER and common is not dtypes.int64:
            launch = functools.partial(_launch_if_fits, launch, op, common, must_fit)
        return result, launch


def _launch_if_fits(launch: Launch, op: str, dtype: DType, places: list[int], *arguments: Any) -> int:
    for place in places:
        check_fits(op, arguments[place], dtype)
    return launch(*arguments)


def _as_converted(argument: schema.Argument, key: Any, common: DType) -> Any:
    """PyTorch makes a dense copy of an operand of another dtype, and the copy decides the result's strides."""
    return key.like() if argument.type == "Scalar" and isinstance(key, Spec) and key.dtype is not common else key or int


def tensors_only(op: str, *operands: Spec | type) -> None:
    for operand in operands:
        if isinstance(operand, type):
            raise TypeError(f"{op}(): expected a Tensor, not {operand.__name__}")


def tensor_first(op: str, first: Spec | type, *_: Any) -> None:
    tensors_only(op, first)


def some_tensor(op: str, first: Spec | type, second: Spec | type) -> None:
    if isinstance(first, type) and isinstance(second, type):
        raise TypeError(f"{op}(): expected at least one Tensor, got {first.__name__} and {second.__name__}")


def scalar_kernel(**rules: Any) -> Callable[[Callable[..., Scalar]], PointwiseKernel]:
    """A scalar body that is no op. It takes `promotion`, `accepts` and `check`, and its errors name the body."""
    return lambda body: PointwiseKernel(body.__name__.lstrip("_"), body, **rules)


def _calling(definition: Callable[..., Call]) -> tuple[Kernel, Kernel]:
    choose = codegen.all_positional(definition)

    def functional(*arguments: Any) -> Any:
        kernel, *operands = choose(*arguments)
        return kernel.functional(*operands)

    def in_place(*arguments: Any) -> Any:
        kernel, *operands = choose(*arguments)
        return kernel.in_place(*operands)

    return functional, in_place


def pointwise(
    derivative: Derivative | None = None,
    *,
    promotion: Promotion = COMMON,
    accepts: Collection[Category] = tuple(Category),
    check: Check | None = None,
    operator: str | None = None,
    **options: Unpack[Options],
) -> Decorator:
    """Define `name`, with `out=`, and `name_`, which is the returned function's `in_place` attribute.

    That is a top-level function too if `name` is one of one operand. `operator="add"` also defines `__add__`, and where
    Python has them `__radd__` and `__iadd__`.
    """

    def decorate(definition: Callable[..., Any]) -> Op:
        name, kinds = options.get("name", definition.__name__), list(definition.__annotations__.values())
        is_call = kinds.pop() == "Call"
        has_several = sum(kind.startswith(("Scalar", "Tensor")) for kind in kinds) > 1
        synonyms = {"Scalar": "Tensor | Number" if has_several else "Tensor", "Coefficient": "Number"}
        read = functools.partial(schema.parse, function=definition, synonyms=synonyms | _ALWAYS_TENSORS)
        kernel = PointwiseKernel(name.partition(".")[0].lstrip("_"), definition, promotion, accepts, check)
        functional, writing = _calling(definition) if is_call else (kernel.functional, kernel.in_place)
        own: Options = {"out": True, "is_flat": not is_call, **options, "tags": {Tag.pointwise}}
        form = own.pop("in_place", True)
        op = define(definition, functional, derivative or {}, own, read)
        if form:
            is_function = form == "function" or (form is True and name in FUNCTIONS and not has_several)
            op.in_place = define(definition, writing, derivative or {}, in_place_options(name, own, is_function), read)
        if operator:
            python_operator(operator, op)
            if has_several and promotion is not COMPARISON:
                python_operator("r" + operator, op, reflected=True)
                python_operator("i" + operator, op.in_place)
        return op

    return decorate


def pointwise_backward(derivative: Derivative = IMPLICIT, **options: Unpack[Options]) -> Decorator:
    """The fused gradient of a pointwise op. With no derivative, its body runs on tensors too: see `formulas`."""
    return pointwise(derivative, in_place=False, out=False, **options)  # type: ignore[misc]


def in_place(op: Any) -> Any:
    """`name_`, from `name`."""
    return op.in_place

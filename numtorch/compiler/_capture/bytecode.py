"""CPython's bytecode as the interpreter's own few instructions. All differences between Python versions are here.

Most become `apply`: pop some values, and push what a function makes of them.
"""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from numtorch.autograd import grad_mode
from numtorch.compiler._capture import helpers
from numtorch.compiler._capture.helpers import DONE, NULL

KNOWN_VERSIONS = (3, 11), (3, 12), (3, 13), (3, 14)
VERSION = sys.version_info[:2]
# These read the frame that calls them, and an interpreted function has none.
_INTROSPECTING = frozenset(("locals", "eval", "exec", "dir", "globals", "breakpoint"))
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE


class Handler(NamedTuple):
    target: int
    depth: int
    pushes_place: bool
    kind: str  # "try", "with", or "cleanup" for one that the compiler added
    sees_closing: bool  # whether the program's code may run in it when its generator is closed


class Instruction(NamedTuple):
    op: str
    argument: Any
    line: int
    handler: Handler | None


class Uninterpretable(Exception):
    pass


Ops = list[tuple[str, Any]]
JUMPS = ("jump", "jump_if", "jump_unless", "exit_loop", "send")  # their argument is an instruction's number
POP: Ops = [("pop", None)]
_BINARY = dict(zip(
    ["+", "&", "//", "<<", "@", "*", "%", "|", "**", ">>", "-", "/", "^"],
    ["add", "and_", "floordiv", "lshift", "matmul", "mul", "mod", "or_", "pow", "rshift", "sub", "truediv", "xor"],
    strict=True,
))  # fmt: skip
_COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
_FUNCTION_PARTS = {1: "defaults", 2: "kwdefaults", 4: "annotations", 8: "closure", 16: "annotate"}


def _apply(function: Callable[..., Any], count: int, *order: int) -> Ops:
    """`order` says which of the popped values, the deepest first, each argument is."""
    return [("apply", (function, count, order))]


def _constants(*values: Any) -> Ops:
    return [("constant", value) for value in values]


def _copy(*depths: int) -> Ops:
    return [("copy", depth) for depth in depths]


def _into(function: Callable[..., Any], depth: int) -> Ops:
    """Put the top value into the container that lies so far below it."""
    return _copy(depth + 1) + _apply(function, 2, 1, 0) + POP


def _named(name: str, function: Callable[..., Any], count: int, *order: int) -> Ops:
    return _constants(name) + _apply(function, count, *order)


def _null(is_wanted: Any) -> Ops:
    """Versions put it above or below the callable. A call takes both, and ignores whichever is NULL."""
    return _constants(NULL) if is_wanted else []


def _branch(op: str, i: Any) -> Ops:
    return [*_apply(bool, 1), (op, i.argval)]


def _branch_on_none(op: str, i: Any) -> Ops:
    return [*_constants(None), *_apply(operator.is_, 2), (op, i.argval)]


def _binary(i: Any) -> Ops:
    if i.argrepr == "[]":
        return _apply(operator.getitem, 2)
    name = _BINARY[i.argrepr.removesuffix("=")]
    return _apply(getattr(operator, "i" + name.rstrip("_") if i.argrepr.endswith("=") else name), 2)


def _convert(kind: int) -> Ops:
    return _apply((str, repr, ascii)[kind - 1], 1) if kind else []


def _format_value(i: Any) -> Ops:
    if i.arg & 4:
        return [("swap", 2), *_convert(i.arg & 3), *_apply(format, 2, 1, 0)]
    return _convert(i.arg & 3) + _apply(format, 1)


def _make_function(flags: list[int]) -> Ops:
    """The parts that the flags name lie below the code."""
    return [("make_function", tuple(_FUNCTION_PARTS[flag] for flag in flags))]


def _intrinsic(i: Any) -> Ops:
    if i.argrepr == "INTRINSIC_STOPITERATION_ERROR":  # the interpreter's generators see to that
        return []
    functions: dict[str, Any] = {"INTRINSIC_LIST_TO_TUPLE": tuple, "INTRINSIC_UNARY_POSITIVE": operator.pos}
    return _apply(functions[i.argrepr], 1)


def _slice_ops(i: Any) -> Ops:
    return _apply(slice, 2) + _TABLE[i.opname.replace("SLICE", "SUBSCR")](i)


def _load_global(i: Any) -> Ops:
    """Before 3.13 the NULL goes first, and attributes may be read from the global before it is called."""
    load = _FUNCTION + _named(i.argval, helpers.load_global, 2)
    return load + _null(i.arg & 1) if VERSION >= (3, 13) else _null(i.arg & 1) + load


_FUNCTION: Ops = [("function", None)]
_TABLE: dict[str, Callable[[Any], Ops]] = {
    **dict.fromkeys(("POP_TOP", "POP_ITER"), lambda i: POP),
    "PUSH_NULL": lambda i: _null(True),
    "COPY": lambda i: _copy(i.arg),
    "SWAP": lambda i: [("swap", i.arg)],
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), lambda i: _constants(i.argval)),
    "LOAD_COMMON_CONSTANT": lambda i: _constants((AssertionError, NotImplementedError, tuple, all, any)[i.arg]),
    "LOAD_ASSERTION_ERROR": lambda i: _constants(AssertionError),
    "RETURN_VALUE": lambda i: [("return", None)],
    "RETURN_CONST": lambda i: [*_constants(i.argval), ("return", None)],
    # Variables
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_CLOSURE"), lambda i: [("load", i.arg)]),
    "STORE_FAST": lambda i: [("store", i.arg)],
    "DELETE_FAST": lambda i: [("load", i.arg), *POP, ("take", i.arg), *POP],
    "LOAD_FAST_AND_CLEAR": lambda i: [("take", i.arg)],
    **dict.fromkeys(
        ("LOAD_FAST_LOAD_FAST", "LOAD_FAST_BORROW_LOAD_FAST_BORROW"),
        lambda i: [("load", i.arg >> 4), ("load", i.arg & 15)],
    ),
    "STORE_FAST_LOAD_FAST": lambda i: [("store", i.arg >> 4), ("load", i.arg & 15)],
    "STORE_FAST_STORE_FAST": lambda i: [("store", i.arg >> 4), ("store", i.arg & 15)],
    "MAKE_CELL": lambda i: [("make_cell", i.arg)],
    "LOAD_DEREF": lambda i: [("load", i.arg), *_named(i.argval, helpers.read_cell, 2)],
    "STORE_DEREF": lambda i: [("load", i.arg), *_named("cell_contents", setattr, 3, 1, 2, 0), *POP],
    "DELETE_DEREF": lambda i: [("load", i.arg), *_named("cell_contents", delattr, 2), *POP],
    "LOAD_GLOBAL": _load_global,
    "STORE_GLOBAL": lambda i: (
        _FUNCTION + _apply(helpers.globals_of, 1) + _named(i.argval, operator.setitem, 3, 1, 2, 0) + POP
    ),
    "IMPORT_NAME": lambda i: _FUNCTION + _named(i.argval, helpers.import_name, 4, 2, 3, 0, 1),
    "IMPORT_FROM": lambda i: _copy(1) + _named(i.argval, helpers.import_from, 2),
    # Attributes and items
    "LOAD_ATTR": lambda i: _named(i.argval, getattr, 2) + _null(VERSION >= (3, 12) and i.arg & 1),
    "LOAD_METHOD": lambda i: _named(i.argval, getattr, 2) + _null(True),
    "LOAD_SUPER_ATTR": lambda i: _apply(operator.call, 3) + _named(i.argval, getattr, 2) + _null(i.arg & 1),
    "STORE_ATTR": lambda i: _named(i.argval, setattr, 3, 1, 2, 0) + POP,
    "DELETE_ATTR": lambda i: _named(i.argval, delattr, 2) + POP,
    "BINARY_SUBSCR": lambda i: _apply(operator.getitem, 2),
    "STORE_SUBSCR": lambda i: _apply(operator.setitem, 3, 1, 2, 0) + POP,
    "DELETE_SUBSCR": lambda i: _apply(operator.delitem, 2) + POP,
    **dict.fromkeys(("BINARY_SLICE", "STORE_SLICE"), _slice_ops),
    # Operators
    "UNARY_POSITIVE": lambda i: _apply(operator.pos, 1),
    "UNARY_NEGATIVE": lambda i: _apply(operator.neg, 1),
    "UNARY_INVERT": lambda i: _apply(operator.invert, 1),
    "UNARY_NOT": lambda i: _apply(operator.not_, 1),
    "TO_BOOL": lambda i: _apply(bool, 1),
    "BINARY_OP": _binary,
    "COMPARE_OP": lambda i: _apply(getattr(operator, _COMPARISONS[i.argval]), 2)
    + _apply(bool, 1) * (VERSION >= (3, 13) and bool(i.arg & 16)),
    "IS_OP": lambda i: _apply(operator.is_, 2) + _apply(operator.not_, 1) * i.arg,
    "CONTAINS_OP": lambda i: _apply(operator.contains, 2, 1, 0) + _apply(operator.not_, 1) * i.arg,
    "CALL_INTRINSIC_1": _intrinsic,
    # Containers and text
    "BUILD_TUPLE": lambda i: _apply(helpers.build_tuple, i.arg),
    "BUILD_LIST": lambda i: _apply(helpers.build_list, i.arg),
    "BUILD_SET": lambda i: _apply(helpers.build_list, i.arg) + _apply(set, 1),
    "BUILD_MAP": lambda i: _apply(helpers.build_pairs, 2 * i.arg) if i.arg else _apply(dict, 0),
    "BUILD_CONST_KEY_MAP": lambda i: [
        *_apply(helpers.build_tuple, i.arg + 1), ("split_last", None), *_apply(helpers.build_dict, 2, 1, 0)
    ],
    "BUILD_SLICE": lambda i: _apply(slice, i.arg),
    "BUILD_STRING": lambda i: _apply(helpers.build_list, i.arg) + _named("", str.join, 2, 1, 0),
    "LIST_TO_TUPLE": lambda i: _apply(tuple, 1),
    "LIST_APPEND": lambda i: _into(list.append, i.arg),
    "LIST_EXTEND": lambda i: _into(list.extend, i.arg),
    "SET_ADD": lambda i: _into(set.add, i.arg),
    "SET_UPDATE": lambda i: _into(set.update, i.arg),
    "DICT_UPDATE": lambda i: _into(dict.update, i.arg),
    "DICT_MERGE": lambda i: _into(helpers.merge_keywords, i.arg),
    "MAP_ADD": lambda i: _copy(i.arg + 2) + _apply(operator.setitem, 3, 2, 0, 1) + POP,
    "UNPACK_SEQUENCE": lambda i: [*_constants(i.arg, None), *_apply(helpers.unpack, 3), ("spread", None)],
    "UNPACK_EX": lambda i: [*_constants(i.arg & 255, i.arg >> 8), *_apply(helpers.unpack, 3), ("spread", None)],
    "FORMAT_VALUE": _format_value,
    "CONVERT_VALUE": lambda i: _convert(i.arg),
    "FORMAT_SIMPLE": lambda i: _apply(format, 1),
    "FORMAT_WITH_SPEC": lambda i: _apply(format, 2),
    # Control
    **dict.fromkeys(("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"), lambda i: [("jump", i.argval)]),
    "POP_JUMP_IF_TRUE": functools.partial(_branch, "jump_if"),
    "POP_JUMP_IF_FALSE": functools.partial(_branch, "jump_unless"),
    "POP_JUMP_IF_NONE": functools.partial(_branch_on_none, "jump_if"),
    "POP_JUMP_IF_NOT_NONE": functools.partial(_branch_on_none, "jump_unless"),
    "JUMP_IF_TRUE_OR_POP": lambda i: _copy(1) + _branch("jump_if", i) + POP,
    "JUMP_IF_FALSE_OR_POP": lambda i: _copy(1) + _branch("jump_unless", i) + POP,
    **dict.fromkeys(("GET_ITER", "GET_YIELD_FROM_ITER"), lambda i: _apply(iter, 1)),
    # A loop ends with its iterator and DONE on the stack. From 3.12 on, the code at its end pops them.
    "FOR_ITER": lambda i: [*_copy(1), *_constants(DONE), *_apply(next, 2), ("exit_loop", i.argval)],
    "END_FOR": lambda i: POP * (2 if VERSION == (3, 12) else 1),
    "RETURN_GENERATOR": lambda i: _constants(None),
    "YIELD_VALUE": lambda i: [("yield", None)],
    "SEND": lambda i: [("send", i.argval)],
    "END_SEND": lambda i: [("swap", 2), *POP],
    # Calls
    "CALL_FUNCTION_EX": lambda i: [
        *_null(VERSION < (3, 14) and not i.arg & 1), ("swap", 2), *_apply(tuple, 1), ("call_spread", None)
    ],
    "CALL_KW": lambda i: [("call_with_names", i.arg)],
    "MAKE_FUNCTION": lambda i: _make_function([flag for flag in _FUNCTION_PARTS if flag & i.arg]),
    # Exceptions
    "RAISE_VARARGS": lambda i: [
        *[("current_error", None)] * (not i.arg),
        *_apply(helpers.throw_from if i.arg == 2 else helpers.throw, i.arg or 1),
    ],
    **dict.fromkeys(("RERAISE", "CLEANUP_THROW"), lambda i: [("reraise", None)]),
    "PUSH_EXC_INFO": lambda i: [("begin_handling", None)],
    "POP_EXCEPT": lambda i: [("end_handling", None)],
    "CHECK_EXC_MATCH": lambda i: _copy(2) + _apply(isinstance, 2, 1, 0),
    "BEFORE_WITH": lambda i: [
        *_copy(1), *_named("__exit__", helpers.special_method, 2), ("swap", 2),
        *_named("__enter__", helpers.special_method, 2), *_apply(operator.call, 1),
    ],
    "LOAD_SPECIAL": lambda i: _named(i.argrepr, helpers.special_method, 2) + _null(True),
    "WITH_EXCEPT_START": lambda i: _copy(4 if VERSION < (3, 14) else 5, 2) + _apply(helpers.call_exit, 2),
    # Patterns
    "GET_LEN": lambda i: _copy(1) + _apply(len, 1),
    "MATCH_SEQUENCE": lambda i: _copy(1) + _apply(helpers.is_sequence, 1),
    "MATCH_MAPPING": lambda i: _copy(1) + _apply(helpers.is_mapping, 1),
    "MATCH_KEYS": lambda i: _copy(2, 2) + _apply(helpers.match_keys, 2),
    "MATCH_CLASS": lambda i: _constants(i.arg) + _apply(helpers.match_class, 4),
    **dict.fromkeys(("NOP", "NOT_TAKEN", "RESUME", "PRECALL", "KW_NAMES", "EXTENDED_ARG"), lambda i: []),
    **dict.fromkeys(("COPY_FREE_VARS", "SET_FUNCTION_ATTRIBUTE"), lambda i: []),
}  # fmt: skip


def _translate(code: CodeType, listed: list[Any], place: int) -> Ops:
    i = listed[place]
    name = i.opname.replace("_FORWARD_IF", "_IF").replace("_BACKWARD_IF", "_IF")
    if name == "CALL":
        before = next(listed[n] for n in reversed(range(place)) if listed[n].opname not in ("PRECALL", "EXTENDED_ARG"))
        return [
            *_constants(code.co_consts[before.arg] if before.opname == "KW_NAMES" else ()),
            ("call_with_names", i.arg),
        ]
    if name == "MAKE_FUNCTION" and VERSION >= (3, 13):
        end = next(n for n in range(place + 1, len(listed)) if listed[n].opname != "SET_FUNCTION_ATTRIBUTE")
        return _make_function([each.arg for each in reversed(listed[place + 1 : end])])
    if name == "LOAD_GLOBAL" and (
        i.argval in _INTROSPECTING or (i.argval == "vars" and listed[place + 1].opname.endswith("CALL"))
    ):
        raise Uninterpretable(f"it calls {i.argval}()")
    try:
        ops = _TABLE[name](i)
    except KeyError:
        raise Uninterpretable(f"it has the instruction {name} {i.argrepr}".strip()) from None
    if VERSION == (3, 11) and name in ("FOR_ITER", "SEND"):  # what later versions do at the target
        ending = POP * 2 if name == "FOR_ITER" else _TABLE["END_SEND"](i)
        return [*ops[:-1], (ops[-1][0], _Ahead(2)), ("jump", _Ahead(len(ending) + 2)), *ending, ("jump", i.argval)]
    return ops


class _Ahead(int):
    """A jump's target, counted in our instructions from the jump."""


def _handler_kind(code: CodeType, listed: list[Any], place: int) -> str:
    if listed[place].opname != "PUSH_EXC_INFO":
        return "cleanup"
    if code.co_filename == grad_mode.__file__ and listed[place + 1].argval == "KeyboardInterrupt":
        return "cleanup"  # of a decorator of grad mode, which only does again what its `with` block does
    return "with" if listed[place + 1].opname == "WITH_EXCEPT_START" else "try"


def _sees_closing(listed: list[Any], place: int) -> bool:
    """Not if it is `except` clauses alone, each with the name of a built-in `Exception`."""
    if listed[place].opname != "PUSH_EXC_INFO":
        return False
    place += 1
    while listed[place].opname == "LOAD_GLOBAL" and listed[place + 1].opname == "CHECK_EXC_MATCH":
        caught, jump = getattr(builtins, listed[place].argval, None), listed[place + 2]
        if not (isinstance(caught, type) and issubclass(caught, Exception) and jump.opname.startswith("POP_JUMP")):
            return True
        place = next(number for number, each in enumerate(listed) if each.offset == jump.argval)
    return listed[place].opname != "RERAISE"


_DECODED: weakref.WeakKeyDictionary[CodeType, tuple[Instruction, ...]] = weakref.WeakKeyDictionary()


def decode(code: CodeType) -> tuple[Instruction, ...]:
    return _DECODED.get(code) or _DECODED.setdefault(code, _decoded(code))


def _decoded(code: CodeType) -> tuple[Instruction, ...]:
    if code.co_flags & _ASYNCHRONOUS:
        raise Uninterpretable("it is asynchronous")
    bytecode: Any = dis.Bytecode(code)
    listed, ops, starts = list(bytecode), list[Any](), {}
    for place, i in enumerate(listed):
        starts[i.offset] = len(ops)
        ops += [(*op, i) for op in _translate(code, listed, place)]
    places, handlers = {i.offset: place for place, i in enumerate(listed)}, dict[int, Handler]()
    for entry in bytecode.exception_entries:
        kind, sees_closing = (
            _handler_kind(code, listed, places[entry.target]),
            _sees_closing(listed, places[entry.target]),
        )
        handler = Handler(starts[entry.target], entry.depth, entry.lasti, kind, sees_closing)
        handlers |= dict.fromkeys(range(entry.start, entry.end), handler)
    result, line = [], code.co_firstlineno
    for number, (op, argument, i) in enumerate(ops):
        if op in JUMPS:
            argument = number + argument if isinstance(argument, _Ahead) else starts[argument]
        line = i.positions.lineno or line
        result.append(Instruction(op, argument, line, handlers.get(i.offset)))
    return tuple(result)


def variable_names(code: CodeType) -> tuple[str, ...]:
    """In the order in which instructions number them."""
    return *code.co_varnames, *(name for name in code.co_cellvars if name not in code.co_varnames), *code.co_freevars


def is_live(instructions: tuple[Instruction, ...], start: int, variable: int) -> bool:
    """Whether some path from there reads the variable before it writes it."""
    seen, pending = set(), [start]
    while pending:
        if (place := pending.pop()) in seen or place >= len(instructions):
            continue
        seen.add(place)
        op, argument, _, handler = instructions[place]
        if op in ("load", "take", "make_cell") and argument == variable:
            return True
        if op != "store" or argument != variable:
            pending += [argument] * (op in JUMPS) + [place + 1] * (op not in ("jump", "return", "reraise"))
        pending += [handler.target] if handler else []
    return False

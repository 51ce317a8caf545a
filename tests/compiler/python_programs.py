"""Functions with no tensors, for which CPython is the oracle. Each takes a number, a list and an object."""
# ruff: noqa: C417, RUF017

import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import math
import operator
import sys
import typing

PROGRAMS = {}
WITH_BREAKS = set()
LIMIT = 3
counter = 0


class Holder:
    shared = 7

    def __init__(self):
        self.value, self.table, self.log = 1, {"a": 1, "b": 2}, []

    @property
    def doubled(self):
        return 2 * self.value

    @doubled.setter
    def doubled(self, value):
        self.value = value // 2

    def method(self, a, b=2, *rest, c, **more):
        return self.value, a, b, rest, c, more

    @classmethod
    def named(cls):
        return cls.__name__

    @staticmethod
    def plain(a):
        return a + 1


class Base:
    def __init__(self, a):
        self.a = a

    def describe(self):
        return ["base", self.a]

    def __eq__(self, other):
        return type(other) is type(self) and vars(self) == vars(other)


class Derived(Base):
    def __init__(self, a, b):
        super().__init__(a)
        self.b = b

    def describe(self):
        return [*super().describe(), *super(Derived, self).describe(), self.b]  # noqa: UP008

    def __add__(self, other):
        return Derived(self.a + other, self.b) if isinstance(other, int) else NotImplemented

    def __radd__(self, other):
        return "reflected"

    def __getitem__(self, index):
        return (self.a, self.b)[index]

    def __len__(self):
        return 2

    def __call__(self, x):
        return self.a * x

    def __getattr__(self, name):
        if name.startswith("virtual"):
            return name.upper()
        raise AttributeError(name)


class Slotted:
    __slots__ = ("left", "right")


class Manager:
    def __init__(self, log, swallows=False):
        self.log, self.swallows = log, swallows

    def __enter__(self):
        self.log.append("enter")
        return len(self.log)

    def __exit__(self, kind, error, traceback):
        self.log.append(kind and kind.__name__)
        return self.swallows


class Countdown:
    def __init__(self, start):
        self.left = start

    def __iter__(self):
        return self

    def __next__(self):
        if self.left <= 0:
            raise StopIteration
        self.left -= 1
        return self.left


class Colour(enum.Enum):
    RED, GREEN = 1, 2


class Pair(typing.NamedTuple):
    first: int
    second: int = 5


@dataclasses.dataclass
class Point:
    x: int
    y: int = 0
    tags: list = dataclasses.field(default_factory=list)


class Oops(Exception):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def with_breaks(function):
    WITH_BREAKS.add(function.__name__)
    return program(function)


def untraceable(value=None):
    sys.getrecursionlimit()
    return value


@program
def arithmetic(n, items, holder):
    a = (n + 2) * 3 - n // 2 % 5 + 2**n
    a += n << 2 | 1
    a ^= ~n & 0xFF
    return a, -a, +n, a / 4, not n, abs(-n), divmod(a, 3), round(a / 7, 2), math.sqrt(n), float(n), int(2.5 * n)


@program
def comparisons(n, items, holder):
    return 0 < n <= 3, n != 2, n in items, n not in (1, 2), holder is None, items is not None, n and items, n or "no"


@program
def branches(n, items, holder):
    if n > LIMIT and items:
        return "large"
    elif not n or holder.value is None:
        return "none"
    return "even" if n % 2 == 0 else "odd"


@program
def loops(n, items, holder):
    total = 0
    for i in range(n + 3):
        if i == 1:
            continue
        for j, item in enumerate(items, 1):
            if j > i:
                break
            total += i * item
        else:
            total += 1000
    while n:
        n -= 1
        if n == 3:
            break
    else:
        total = -total
    return total, n


@program
def unpacking(n, items, holder):
    a, (b, c), *rest, last = n, "xy", *items, 9
    a, b = b, a
    return a, b, c, rest, last, [*items, *range(2)], (*items,), {*items}, {**holder.table, "z": n}


@program
def unpacking_too_few(n, items, holder):
    a, b, c = items
    return a, b, c


@program
def comprehensions(n, items, holder):
    x = "kept"
    squares = [x * x for x in items if x != n]
    nested = {k: [v + x for x in range(v)] for k, v in holder.table.items()}
    return x, squares, nested, {x % 2 for x in items}, sum(x * n for x in items), [y := n, y + 1]


@program
def subscripts(n, items, holder):
    own = [*items, 4, 5, 6]
    own[0], own[1:3] = n, [7, 8, 9]
    own[-1] += 1
    del own[2], own[:1]
    return own, own[::-1], own[n:], "hello"[1:n], (1, 2, 3)[-1], items[n]


@program
def container_methods(n, items, holder):
    own, table, seen = list(items), dict(holder.table, c=n), set()
    own.extend(x + 1 for x in items)
    own.insert(1, own.pop())
    own.sort(key=lambda x: -x)
    table.update(d=table.pop("a"), e=table.get("q", 0))
    table.setdefault("f", []).append(n)
    seen.add(n)
    groups = collections.defaultdict(list)
    for item in items:
        groups[item % 2].append(item)
    ordered = collections.OrderedDict(table)
    ordered.move_to_end("b")
    return own, own.count(2), table, seen | {1}, groups, list(ordered), own + own * 2, own == items


@program
def builtins(n, items, holder):
    return (
        list(zip(items, reversed(items), strict=True)), list(map(str, items)), list(filter(None, [0, n])),
        min(items, default=0), max(n, 2, key=lambda x: -x), any(x > n for x in items), all(items), sorted(items)[::-1],
        isinstance(n, int | str), type(holder).__name__, getattr(holder, "missing", n), hasattr(holder, "value"),
        callable(len), functools.reduce(operator.mul, items, 1), list(itertools.chain(items, [n])), math.prod(items),
        list(itertools.islice(itertools.count(n), 2)), next(iter(items), None), functools.partial(divmod, 7)(n + 1),
    )  # fmt: skip


@program
def text(n, items, holder):
    return (
        f"{n} {n:03d} {items!r:>12} {'a'!s} {n / 3:.{n}f}",
        "%d-%s" % (n, "x"),  # noqa: UP031
        ",".join(map(str, items)),
        ["a", "b"],
    )


@program
def calls(n, items, holder):
    def local(a, /, b=n, *, c=3):
        return a, b, c

    return (
        holder.method(1, c=2), holder.method(*items, 0, c=n, **{"d": 4}), Holder.method(holder, b=1, a=2, c=3),
        holder.named(), Holder.plain(n), local(1), local(1, c=0, b=2), (lambda *a, **k: (a, k))(n, key=n),
    )  # fmt: skip


@program
def a_call_with_wrong_arguments(n, items, holder):
    return holder.method(*items, **({"c": 1} if n else {}))


@program
def closures(n, items, holder):
    total = 0

    def add(amount):
        nonlocal total
        total += amount * n
        return total

    def factorial(k):
        return 1 if k < 2 else k * factorial(k - 1)

    late = [lambda: i for i in range(3)]  # noqa: B023
    return [add(x) for x in items], total, factorial(n), [f() for f in late]


@program
def a_closure_that_escapes(n, items, holder):
    count = n

    def advance(step=1):
        nonlocal count
        count += step
        return count

    advance()
    return advance


@program
def decorators(n, items, holder):
    def twice(function):
        @functools.wraps(function)
        def wrapper(x):
            return function(function(x))

        return wrapper

    @twice
    def increment(x: int) -> int:
        return x + 1

    return increment(n), increment.__name__


@program
def objects(n, items, holder):
    made = Derived(n, items)
    made.c = 3
    del made.c
    slotted = Slotted()
    slotted.left = n
    return made, made.describe(), (made + 1).a, 1 + made, made[0], list(made), made(3), made.virtual, slotted.left


@program
def records(n, items, holder):
    point, pair = Point(n), Pair(n)
    point.tags.append(pair._replace(second=1))
    first, second = pair
    return point, point == Point(n), pair, pair.second, first + second, Colour.RED, Colour.GREEN.value, Colour(1).name


@program
def side_effects(n, items, holder):
    global counter
    counter += n
    holder.doubled = 2 * n + holder.shared
    holder.log.append(holder.doubled)
    holder.table["new"] = holder.fresh = [n]
    holder.fresh.append(counter)
    del holder.table["a"]
    items.reverse()
    return holder.fresh is holder.table["new"], items


@program
def cycles(n, items, holder):
    own = [n]
    own.append(own)
    holder.log += [len(own[1][1])]
    return own[1] is own


@program
def exceptions(n, items, holder):
    log = holder.log
    try:
        try:
            if n == 1:
                raise Oops(n)
            log.append(6 // n + holder.table["z" if n == 2 else "a"])
        except (KeyError, IndexError) as error:
            log.append(error.args)
            raise ValueError("translated") from error
        except Oops as error:
            log.append((error.code, str(error)))
        else:
            log.append("else")
        finally:
            log.append("finally")
    except ValueError as error:
        return type(error.__cause__), str(error)
    except ZeroDivisionError:
        return "zero"


@program
def finally_overrides(n, items, holder):
    for item in items:
        try:
            if item == n:
                return "found"
            continue
        finally:
            holder.log.append(item)


@program
def an_exception_that_escapes(n, items, holder):
    holder.log.append("before")
    assert n < 2, f"{n} is too large"
    if n:
        raise Oops(n)
    return undefined  # noqa: F821


@program
def an_unbound_variable(n, items, holder):
    if n:
        value = n
    if n == 2:
        del value
    return value


@program
def context_managers(n, items, holder):
    @contextlib.contextmanager
    def noted(name):
        holder.log.append(name)
        try:
            yield name * 2
        finally:
            holder.log.append("closed")

    with Manager(holder.log, swallows=True) as depth, noted("x") as name, contextlib.nullcontext():
        holder.log.append((depth, name, 1 // n))
    with contextlib.suppress(KeyError):
        holder.table["missing"]
    return len(holder.log)


@program
def generators(n, items, holder):
    def inner():
        received = yield 1
        yield received
        return "done"

    def outer():
        holder.log.append((yield from inner()))
        yield from items

    running = outer()
    return next(running), running.send(n), list(running), list(Countdown(n)), [x for x in Countdown(2)]  # noqa: C416


@program
def a_generator_that_escapes(n, items, holder):
    running = (n * x for x in [1, 2, 3])
    next(running)
    return running


@program
def patterns(n, items, holder):
    found = []
    for subject in n, items, holder.table, Point(n, 1), Pair(n), "text":
        match subject:
            case 0 | 1:
                found.append("small")
            case int(value) if value > 2:
                found.append(value)
            case [first, *rest]:
                found.append((first, rest))
            case {"a": a, **rest}:
                found.append((a, rest))
            case Point(x, y=1):
                found.append(x)
            case _:
                found.append(None)
    return found


@program
def imports(n, items, holder):
    import math as renamed
    from os import sep

    return renamed.floor(n / 2), sep


@program
def lazy_iterators_see_what_their_consumer_has_taken(n, items, holder):
    made, table, kept = [n], {0: n}, {0}
    made.extend(made[-1] * 2 for _ in range(2))
    made += map(lambda k: len(made) + k, range(2))
    items.extend(len(items) for _ in range(2))
    table.update((k, table[k - 1] + 1) for k in (1, 2))
    table |= zip("ab", (len(table) for _ in range(2)), strict=True)
    holder.table.update((str(k), len(holder.table)) for k in range(2))
    kept.update(filter(lambda k: k - 1 not in kept, (2, 3, 4)))
    kept.difference_update(k for k in (0, 2, 4) if len(kept) > 1)
    made[:1] = (len(made) for _ in range(2))
    made.extend(made)
    return made, table, kept


@program
def consumers_that_stop_early(n, items, holder):
    def counted():
        for k in range(5):
            holder.log.append(k)
            yield k

    first, second = itertools.islice(counted(), 2)
    return (
        any(k > n for k in counted()), all(counted()), {1}.isdisjoint(counted()), holder.table.keys().isdisjoint(items),
        {0: 0}.keys().isdisjoint(counted()), n in counted(), list(zip(items, counted(), strict=False)), first, second,
    )  # fmt: skip


@program
def consumers_keep_what_came_before_an_error(n, items, holder):
    table, inverses = {}, map(lambda k: 6 // k, [1, n, 0, 3])
    with contextlib.suppress(ZeroDivisionError):
        items.extend(inverses)
    with contextlib.suppress(ZeroDivisionError):
        table.update((k, 6 // (k - n)) for k in range(3))
    with contextlib.suppress(ZeroDivisionError):
        items.append(next(inverses))
    source = iter([1, 2])
    return table, list(map(lambda _: next(source), range(5))), isinstance(inverses, map)


@program
def sums_round_as_the_builtin_does(n, items, holder):
    return sum([0.1] * 10), sum([1e100, n * 0.1, -1e100]), sum((k * 0.1 for k in items), 0.3), sum([[n], items], [])


@with_breaks
def breaks_in_a_loop_that_writes_to_its_dict(n, items, holder):
    table = {"a": 1, "b": 2, "c": 3}
    for value in table.values():
        table["c"] = table["b"] = untraceable(value) + n
    holder.table["c"] = 0
    del holder.table["a"]
    for key, value in holder.table.items():
        holder.table["c"] = untraceable(value) + len(list(holder.table))
        holder.log.append(key)
    doubled = map(lambda k: 2 * k, filter(None, items))
    return table, untraceable(n), list(doubled)


@with_breaks
def breaks_in_expressions(n, items, holder):
    return [n + 1, untraceable(n) * 2, holder.method(n, c=untraceable(3)), [untraceable(x) for x in items]]


@with_breaks
def breaks_in_loops(n, items, holder):
    total = 0
    for i, (a, b) in enumerate(zip(items, reversed(items), strict=True)):
        total += i * untraceable(a) + b
    for key, value in holder.table.items():
        holder.log.append(untraceable(key) * value)
    for x in (x + n for x in range(3)):
        total += untraceable(x)
    return total


@with_breaks
def breaks_in_handlers(n, items, holder):
    with Manager(holder.log, swallows=n == 0):
        try:
            holder.log.append(1 // untraceable(n) + int(untraceable("1" * (n != 2))))
        except ValueError:
            holder.log.append(untraceable(type(sys.exception())))
            raise
        finally:
            holder.log.append(untraceable("finally"))
    return "after"


@with_breaks
def breaks_in_closures_and_generators(n, items, holder):
    total = n

    def produce():
        nonlocal total
        for item in items:
            total += untraceable(item)
            yield total

    made = Derived(n, [])
    for value in produce():
        made.b.append(value + total)
    return made, total


@with_breaks
def reads_its_own_frame(n, items, holder):
    return sorted(locals()), eval("n + 1")


@with_breaks
def defines_a_class(n, items, holder):
    class Local:
        size = n

    return Local.size

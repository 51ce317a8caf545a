"""Seeded random programs against eager mode, on changing shapes and in changing surroundings.

They have views, writes, control flow, breaks, custom Functions, lazy iterators, hooks, and steps that fail halfway.
"""

import abc
import random
import textwrap
import types

import pytest
from versus_eager import assert_same, copied, randn, tensors_in

import numtorch
from numtorch.core import codegen

EXPRESSIONS = """
    A + B; A * B; A - 0.5 * B; A / (B.abs() + 1); A * scale; A + n; -A; A.tanh(); A.relu(); A * A; A.clone()
    torch.where(A > 0.1, A, B); A.masked_fill(B > 0.3, 0); A.detach(); torch.zeros_like(A)
    A + torch.arange(A.shape[-1]); A.sum(-1, keepdim=True); A.mean(0, keepdim=True); A.sum(D); A.amax(D, keepdim=True)
    A.sum() * 0.01; A.cumsum(D); A - A.mean(-1, keepdim=True); A.softmax(-1); A @ B.t() * 0.1; A @ B * 0.1
    F.linear(A, w).relu(); F.linear(A, w, w[0]); A.t(); A.transpose(0, -1).contiguous(); A[1:]; A[:-1]; A[..., ::2]
    A[..., 1:3]; A[0]; A[-1:]; A[:, 1]; A[None]; A.flip(D); A.view(-1); A.reshape(-1, A.shape[-1]); A.flatten()
    A.view(A.shape[0], 2, -1); A.expand_as(B); A.view_as(B); A.chunk(2, D)[-1]; A.diagonal(); A[: A.shape[0] // 2]
    torch.cat([A, B], D); torch.stack([A, B]).sum(0); A[torch.tensor([1, 0, 1])]; A.float().double() * 0 + B
    A / A.shape[0]; A.new_ones(A.shape[-1]); A.roll(1, D); A if A.shape[0] > 5 else B
    sum(each * k for k, each in enumerate([A, B]))
"""
IN_SURROUNDINGS = """
    s.Scaled.apply(A); s.Scaled.apply(A) * B; s.Watched.apply(A, s.peak); s.InPlace.apply(A); s.Passing.apply(A)
    s.fused(A); A.boosted(); A * s.thing.gain; A * getattr(s.thing, "shift", 1); A + isinstance(s.thing, s.Kind)
    A * type(next(iter(s.table)))(1.5); A + A[s.index].sum(); A * B[s.index].mean(); A + torch.rand_like(A)
    F.dropout(A, 0.25); A * len(s.log); items[-1] * 1; sum(map(torch.sum, items)) + A
"""
WRITES = """
    A.add_(B); A.mul_(0.5); A -= B; A.copy_(B); A.zero_(); A.relu_(); A.fill_(n); A.clamp_(-0.5, 0.5); A[0] = 2.0
    A[1:] = B[:-1].clone(); A[..., ::2] *= 3; A.t().add_(1); A[:, 0] += B[:, -1].clone(); A.masked_fill_(B > 0.2, 1.0)
    A[-1].copy_(B[0].clone()); A.addcmul_(B, B); state.add_(A.detach().mean()); state[s.index] = 1.0
"""
EFFECTS = """
    s.log.append(n); s.gain = scale; s.slope += 0.25; s.log.extend(len(s.log) for _ in range(2))
    items += (items[-1] * 0.5 for _ in range(2)); items.extend(map(lambda k: items[-1] + k, (1, 2)))
    s.table.update((len(s.table) + 2, k) for k in (0, 1)); A.register_hook(lambda g: g * 0.5); A.retain_grad()
"""
BLOCKS = [
    "if A.sum() > 0.01:",
    "if n % 2:",
    "if A.shape[0] % 2:",
    "for _ in range(2):",
    "with torch.no_grad():",
    "try:",
]
BREAKS = ["torch.compiler.graph_break()", "n = n + int(A.sum().item() > 0.01)"]
SMALL, LARGE = [(4, 6), (7, 6), (6, 6), (4, 6), (7, 6)], [(256, 96), (96, 96), (256, 96)]


def choices(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


def surroundings():
    """What a program reads and writes beside its arguments."""
    s = types.SimpleNamespace(gain=1.0, slope=1.0, log=[], peak=numtorch.zeros((), dtype=numtorch.float64))

    def function(forward, backward):
        return type(
            "Own", (numtorch.autograd.Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        )

    def keep(ctx, x, peak):
        ctx.peak = peak
        return x * 1

    def watch(ctx, g):
        ctx.peak.copy_(ctx.peak.maximum(g.detach().abs().amax()))
        return g, None

    def dirty(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(0.5)

    s.Scaled = function(lambda ctx, x: x * s.gain, lambda ctx, g: g * s.slope)
    s.Watched, s.InPlace = function(keep, watch), function(dirty, lambda ctx, g: g * 0.5)
    s.Passing = function(lambda ctx, x: x.view_as(x), lambda ctx, g: -g)
    s.fused = numtorch.extend.pointwise(lambda x: x.sin() * s.gain)
    s.Kind, s.thing = abc.ABCMeta("Kind", (), {}), type("Thing", (), {})()
    s.thing.gain = 2
    return s


def change(s, number, patch):
    """Before the call of that number. Every other one has an index that is out of range."""
    s.gain, s.table = 1 + number / 4, {(1, 1.0, True)[number % 3]: 0}
    s.index = numtorch.tensor([0, 100_000 if number % 2 else 1])
    patch.setattr(numtorch.Tensor, "boosted", (numtorch.sin, lambda x: x * s.gain)[number > 1], raising=False)
    if number == 2:
        type(s.thing).gain = property(lambda self: 3)
        s.Kind.register(type(s.thing))
    elif number == 4:
        type(s.thing).__getattr__ = lambda self, name: 0.5


def arguments_for(shape, number):
    x, y, w = (
        randn(*each, seed=n, grad=True, dtype=numtorch.float64)
        for n, each in enumerate([shape, shape, (shape[1],) * 2])
    )
    return x, y, w, randn(*shape, seed=3, dtype=numtorch.float64), number, 0.5 + number


def gradients(results, leaves, s, way):
    """0: of the leaves. 1: of the results too, which have hooks. 2: and of those gradients."""
    if not (roots := [each for each in results if each.requires_grad]):
        return None
    weights = [randn(*each.shape, seed=n, dtype=each.dtype) for n, each in enumerate(roots)]
    inputs, options = [*leaves, *roots[: 9 * way]], {"allow_unused": True, "materialize_grads": True}
    for each in roots[1:] if way else ():
        each.register_hook(lambda g: g * 2)
    s.slope += way == 1
    found = numtorch.autograd.grad(roots, inputs, weights, create_graph=way == 2, **options)
    total = sum(each.square().sum() for each in found)
    return found, total.requires_grad and numtorch.autograd.grad(total, inputs, **options)


def observed(source, calls, way, wrap=lambda program: program):
    """All calls come first: a later one must not overwrite what an earlier one returned."""
    s, seen = surroundings(), []
    namespace = {"torch": numtorch, "F": numtorch.nn.functional, "s": s}
    program = wrap(codegen.generate(f"random {hash(tuple(source))}", source, namespace))
    for number, arguments in enumerate(map(copied, calls)):
        with pytest.MonkeyPatch.context() as patch:
            change(s, number, patch)
            numtorch.manual_seed(0)
            try:
                results = program(*arguments)
            except IndexError as error:
                if "100000" not in str(error):
                    raise
                results = ()
            tensors = tensors_in((results, arguments))
            homes = [each.untyped_storage().data_ptr() for each in tensors if each.numel()]
            found = {"results": results, "arguments": arguments, "sharing": [homes.index(each) for each in homes]}
            found["requires_grad"] = [each.requires_grad for each in tensors]
            found["gradients"] = gradients(results, arguments[:3], s, way)
            found["effects"] = [*s.log], [*s.table], s.gain, s.slope, s.peak.clone(), numtorch.rand(1)
        seen.append(found)
    return seen


def source_of(lines, returned):
    return ["def program(x, y, w, state, n, scale):", *codegen.indent([*lines, f"return {', '.join(returned)},"])]


def random_program(generator, calls, way):
    """A statement is kept if eager mode accepts it in all of the calls."""
    lines, names = ["a, b = x * 1.5, y + state", "items = [a]"], ["x", "y", "state", "a", "b"]

    def filled(template):
        a, b = (generator.choice(names[-3:] if generator.random() < 0.7 else names) for _ in range(2))
        return template.replace("A", a).replace("B", b).replace("D", generator.choice(["0", "-1"]))

    def pick(*texts):
        return filled(generator.choice(choices(generator.choice(texts))))

    for _ in range(100):
        kind, made, expression = generator.random(), [], pick(EXPRESSIONS, EXPRESSIONS, IN_SURROUNDINGS)
        if kind < 0.58:
            made = [f"v{len(lines)}"]
            more = [f"{made[0]} = {expression}"]
        elif kind < 0.86:
            more = [pick(WRITES, WRITES, EFFECTS)]
        elif kind < 0.97:
            assignment = f"{generator.choice(names[3:])} = {expression}"
            more = [filled(generator.choice(BLOCKS)), "    " + generator.choice([assignment, pick(WRITES)])]
            more += [filled("    A[s.index]"), "except IndexError:", "    " + pick(WRITES, EFFECTS)] * (
                more[0] == "try:"
            )
        else:
            more = [filled(generator.choice(BREAKS))]
        try:
            for call in observed(source_of(lines + more, (names + made)[3:]), calls, way):
                assert all(each.numel() < 200_000 for each in call["results"])
        except (RuntimeError, IndexError, ValueError, AssertionError):
            continue
        lines, names = lines + more, names + made
        if len(lines) > 15:
            break
    return source_of(lines, [names[-1], *generator.sample(names[2:], generator.randrange(3))])


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(600 if metafunc.config.getoption("--all") else 10))


def test_a_random_program(seed, monkeypatch):
    monkeypatch.setattr(numtorch.compiler.config, "recompile_limit", 64)
    calls = [arguments_for(shape, number % 3) for number, shape in enumerate(LARGE if seed % 3 == 2 else SMALL)]
    way, compile = (0, 1, 0, 2)[seed % 4], numtorch.compile(backend="aot_eager" if seed % 10 == 7 else "inductor")
    source = random_program(random.Random(seed), calls, way)
    for number, pair in enumerate(
        zip(observed(source, calls, way, compile), observed(source, calls, way), strict=True)
    ):
        try:
            assert_same(*pair, tolerance=1e-9)
        except AssertionError as error:
            pytest.fail(
                f"in call {number} of\n" + "\n".join(source) + "\n" + textwrap.shorten(str(error), 400), pytrace=False
            )

"""Seeded random programs of views, writes, control flow and breaks, on changing shapes, against eager mode."""

import random
import textwrap

import pytest
from versus_eager import assert_same, copied, observe, randn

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
WRITES = """
    A.add_(B); A.mul_(0.5); A -= B; A.copy_(B); A.zero_(); A.relu_(); A.fill_(n); A.clamp_(-0.5, 0.5); A[0] = 2.0
    A[1:] = B[:-1].clone(); A[..., ::2] *= 3; A.t().add_(1); A[:, 0] += B[:, -1].clone(); A.masked_fill_(B > 0.2, 1.0)
    A[-1].copy_(B[0].clone()); A.addcmul_(B, B)
"""
BLOCKS = ["if A.sum() > 0.01:", "if n % 2:", "if A.shape[0] % 2:", "for _ in range(2):", "with torch.no_grad():"]
BREAKS = ["torch.compiler.graph_break()", "n = n + int(A.sum().item() > 0.01)"]
SMALL, LARGE = [(4, 6), (7, 6), (6, 6), (4, 6), (7, 6)], [(256, 96), (96, 96), (256, 96)]


def choices(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


def arguments_for(shape, number):
    x, y, w = (
        randn(*each, seed=n, grad=True, dtype=numtorch.float64)
        for n, each in enumerate([shape, shape, (shape[1],) * 2])
    )
    return x, y, w, randn(*shape, seed=3, dtype=numtorch.float64), number, 0.5 + number


def defined(lines, returned):
    source = ["def program(x, y, w, state, n, scale):", *codegen.indent([*lines, f"return {', '.join(returned)},"])]
    return codegen.generate(
        f"random {hash(tuple(source))}", source, {"torch": numtorch, "F": numtorch.nn.functional}
    ), source


def random_program(generator, calls):
    """A statement is kept if eager mode accepts it in all of the calls."""
    lines, names = ["a, b = x * 1.5, y + state"], ["x", "y", "state", "a", "b"]

    def filled(template):
        a, b = (generator.choice(names[-3:] if generator.random() < 0.7 else names) for _ in range(2))
        return template.replace("A", a).replace("B", b).replace("D", generator.choice(["0", "-1"]))

    for _ in range(100):
        kind, made = generator.random(), []
        if kind < 0.62:
            made = [f"v{len(lines)}"]
            more = [f"{made[0]} = {filled(generator.choice(choices(EXPRESSIONS)))}"]
        elif kind < 0.86:
            more = [filled(generator.choice(choices(WRITES)))]
        elif kind < 0.97:
            assignment = f"{generator.choice(names[3:])} = {generator.choice(choices(EXPRESSIONS))}"
            more = [
                filled(generator.choice(BLOCKS)),
                "    " + filled(generator.choice([assignment, generator.choice(choices(WRITES))])),
            ]
        else:
            more = [filled(generator.choice(BREAKS))]
        try:
            for arguments in calls:
                results = observe(defined(lines + more, (names + made)[3:])[0], arguments)["result"]
                assert max(each.numel() for each in results) < 200_000
        except (RuntimeError, IndexError, ValueError, AssertionError):
            continue
        lines, names = lines + more, names + made
        if len(lines) > 14:
            break
    return defined(lines, [names[-1], *generator.sample(names[2:], generator.randrange(3))])


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(600 if metafunc.config.getoption("--all") else 10))


def test_a_random_program(seed, monkeypatch):
    monkeypatch.setattr(numtorch.compiler.config, "recompile_limit", 64)
    calls = [arguments_for(shape, number % 3) for number, shape in enumerate(LARGE if seed % 3 == 2 else SMALL)]
    program, source = random_program(random.Random(seed), calls)
    compiled = numtorch.compile(program, backend="aot_eager" if seed % 10 == 7 else "inductor")
    # All calls come first: a later one must not overwrite what an earlier one returned.
    seen = [(observe(compiled, copied(arguments)), observe(program, arguments)) for arguments in calls]
    for number, pair in enumerate(seen):
        try:
            assert_same(*pair, tolerance=1e-9)
        except AssertionError as error:
            pytest.fail(
                f"in call {number} of\n" + "\n".join(source) + "\n" + textwrap.shorten(str(error), 400), pytrace=False
            )

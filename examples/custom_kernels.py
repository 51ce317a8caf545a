"""Two new ops in a few lines each, timed against the same maths in ordinary ops. Run it with `python`."""

import timeit

import numba

import numtorch as torch
from numtorch import extend


def snake(x, alpha):
    """The activation of Ziyin, Hartwig and Ueda (2020)."""
    return x + torch.sin(alpha * x) ** 2 / alpha


fused_snake = extend.pointwise(snake)


@extend.array_op(lambda rewards, discount: torch.empty_like(rewards))
@numba.njit(nogil=True)
def discounted_returns(rewards, discount, out):
    """Each step's reward, plus the discounted return of the next step."""
    for episode in range(rewards.shape[0]):
        total = 0.0
        for step in range(rewards.shape[1] - 1, -1, -1):
            out[episode, step] = total = rewards[episode, step] + discount * total


discounted_returns.register_autograd(
    lambda ctx, grad: (discounted_returns(grad.flip(1), ctx.discount).flip(1), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "discount", inputs[1]),
)


def stepwise_returns(rewards, discount):
    totals = [torch.zeros(len(rewards))]
    for column in reversed(rewards.unbind(1)):
        totals.append(column + discount * totals[-1])
    return torch.stack(totals[:0:-1], 1)


def milliseconds(function):
    return min(timeit.repeat(function, number=5, repeat=7)) / 5 * 1000


def compare(name, plain, custom, *arguments):
    inputs = [each for each in arguments if isinstance(each, torch.Tensor)]
    seed = torch.rand_like(inputs[0])

    def step(function):
        result = function(*arguments)
        return result, torch.autograd.grad(result, inputs, seed)

    torch.testing.assert_close(step(custom), step(plain), rtol=1e-3, atol=1e-3)
    before, after = (milliseconds(lambda function=function: step(function)) for function in (plain, custom))
    print(f"{name}, forward and backward: {before:.2f} ms in ordinary ops, {after:.2f} ms as one op")


if __name__ == "__main__":
    torch.manual_seed(0)
    x, alpha = torch.randn(1024, 1024, requires_grad=True), (torch.rand(1024) + 0.5).requires_grad_()
    compare("snake of 1024 x 1024", snake, fused_snake, x, alpha)
    rewards = torch.randn(64, 1000, requires_grad=True)
    compare("returns of 64 episodes of 1000 steps", stepwise_returns, discounted_returns, rewards, 0.99)

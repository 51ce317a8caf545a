"""Training a small model on ranks, and in one process on the whole batch."""

import numtorch
import numtorch.distributed as dist
from numtorch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 9), nn.Linear(9, width)
        self.gain = nn.Parameter(numtorch.tensor(0.5))

    def inner(self, x):
        return self.down(self.up(self.norm(x)).tanh())

    def forward(self, x):
        return x + self.gain * self.inner(x)


class Net(nn.Module):
    """No size divides by 4, some are below it, and the first and last layers are tied."""

    def __init__(self, width=6, block=Block):
        numtorch.manual_seed(0)
        super().__init__()
        self.embedding, self.head = nn.Embedding(3, width), nn.Linear(width, 3, bias=False)
        self.blocks = nn.Sequential(*[block(width) for _ in range(3)])
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def batch(step, is_shared):
    generator = numtorch.Generator("cpu").manual_seed(step)
    tokens = numtorch.randint(3, (2, 8, 5), generator=generator, device="cpu").to(numtorch.get_default_device())
    return tokens.chunk(dist.get_world_size(), 1)[dist.get_rank()] if is_shared else tokens


def loss_of(model, step, is_shared=True):
    inputs, targets = batch(step, is_shared)
    return nn.functional.cross_entropy(model(inputs).float().flatten(0, 1), targets.flatten())


def adam(model):
    return numtorch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


def trained(model, is_shared=True, steps=range(3), optimizer=None):
    """The gradients' norms, and the parameters."""
    optimizer, norms = optimizer or adam(model), []
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step, is_shared).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
    return norms, list(model.parameters())


def gradients(model):
    return [each.grad for each in model.parameters()]

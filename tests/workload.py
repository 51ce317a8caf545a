"""A small transformer block's forward and backward passes: every tuned kernel, at ragged sizes."""

from oracle import sample


def inputs(length=75):
    shapes = [(3, length, 72), (72,), (72,), (216, 72), (216,), (131, 72)]
    return [(sample(*shape, seed=seed) / shape[-1] ** 0.5).requires_grad_() for seed, shape in enumerate(shapes)]


def block(lib, x, gain, shift, projection, bias, head):
    functional = lib.nn.functional
    normal = functional.layer_norm(x, (72,), gain, shift)
    q, k, v = (
        part.unflatten(2, (3, 24)).transpose(1, 2) for part in functional.linear(normal, projection, bias).split(72, 2)
    )
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    logits = functional.gelu(x + mixed).flatten(0, 1) @ head.t()
    loss = functional.cross_entropy(logits, lib.arange(len(logits)) % 131)
    return loss, logits.softmax(1), logits.sum(0), logits.exp().sum(), head @ gain, shift @ head.t().contiguous()

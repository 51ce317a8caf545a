"""A small transformer block and some image layers, whose forward and backward passes use the tuned kernels."""

import math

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


def image_inputs():
    shapes = [(3, 70, 13, 18), (90, 70, 3, 3), (90, 1, 3, 3), (90,), (21, 90, 2, 2)]
    return [
        (sample(*shape, seed=seed) / math.prod(shape[1:]) ** 0.5).requires_grad_() for seed, shape in enumerate(shapes)
    ]


def image_block(lib, x, dense, depthwise, gain, strided):
    functional = lib.nn.functional
    maps = functional.group_norm(lib.conv2d(x * 100, dense, padding=1), 3, gain)
    maps = functional.interpolate(lib.conv2d(maps, depthwise, stride=2, groups=90), (12, 16), mode="bilinear")
    return lib.conv2d(maps, strided, stride=2).softmax(1), lib.max_pool2d(x, 3, 2)

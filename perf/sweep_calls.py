"""The sweep's calls: one for each public op, and some for the Python around them. `sweep_inputs` defines their names.

An op's required parameters get the inputs in `BY_PARAMETER`, unless `ARGUMENTS` has its calls. A test fails for an op
whose call PyTorch refuses, so a new op cannot stay out.
"""

import inspect
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import numtorch

NAMESPACES = {
    "torch": "",
    "F": "nn.functional",
    "torch.linalg": "linalg",
    "torch.fft": "fft",
    "torch.special": "special",
    "torch.Tensor": "Tensor",
}
BY_PARAMETER = {
    "dim": "1",
    "dim0": "0",
    "dim1": "1",
    "tensors": "[x, y, z]",
    "size": "(r, c)",
    "window_length": "r * c",
}

# For some ops, the arguments of their calls, with " | " between them.
_ARGUMENTS = {
    "acos asin arcsin atanh arctanh erfinv logit log log10 log1p log2 sqrt rsqrt entr ndtri bernoulli": "p",
    "bessel_y0 bessel_y1 modified_bessel_k0 modified_bessel_k1": "p",
    "scaled_modified_bessel_k0 scaled_modified_bessel_k1": "p",
    "igamma igammac xlogy xlog1py float_power": "p, q",
    "acosh": "p + 1",
    "zeta": "p + 2, q",
    "pow": "p, y | x, 2 | p, 1.5",
    "add mul div": "x, y | x, v | x, 3",
    "sum mean amax amin prod std var argmax argmin max min median nanmedian all any logsumexp": "x, 1 | x, 0",
    "cumsum cumprod softmax log_softmax sort": "x, 1 | x, 0",
    "norm vector_norm": "x | x, dim=1 | x, 1, 0",
    "softmin": "x, 1",
    "clamp": "x, -1, 1",
    "clamp_min clamp_max fill full_like randint_like": "x, 2",
    "threshold": "x, 0, 2",
    "where": "mask, x, y",
    "masked_fill": "x, mask, 2",
    "masked_select": "x, mask",
    "masked_scatter": "x, mask, y",
    "mvlgamma": "p + 2, 2",
    "polygamma": "1, p",
    "poisson": "p * 20",
    "binomial": "degrees * 10, probabilities",
    "multinomial": "probabilities, 1 | probabilities, 5, True",
    "normal": "x, probabilities",
    "randint": "100, (r, c)",
    "randperm arange fftfreq rfftfreq": "r * c",
    "range": "0, r * c",
    "linspace logspace": "0, 1, r * c",
    "eye tril_indices triu_indices": "r, c",
    "full": "(r, c), 2",
    "new_full": "x, (r, c), 2",
    "scalar_tensor": "2",
    "empty_permuted": "(r, c), (1, 0)",
    "empty_strided": "(r, c), (1, r)",
    "new_empty_strided as_strided as_strided_copy": "x, (r, c), (1, r)",
    "as_strided_scatter": "x, v, (c,), (2,)",
    "dropout alpha_dropout native_dropout": "x, 0.1, True",
    "feature_dropout feature_alpha_dropout dropout2d": "image, 0.1, True",
    "dropout1d": "sequence",
    "dropout3d": "volume",
    "cat stack": "[x, y, z] | [x, y, z], 1 | [v] * 100",
    "chunk unsafe_chunk tensor_split": "x, 4",
    "split split_copy unsafe_split": "x, r // 4",
    "split_with_sizes split_with_sizes_copy unsafe_split_with_sizes": "x, [3, r - 3]",
    "hsplit vsplit": "x, [3, 7]",
    "dsplit": "image, 2",
    "unbind unbind_copy": "image",
    "broadcast_to expand expand_copy": "v, (r, c)",
    "expand_as": "v, x",
    "reshape view_copy": "x, (c, r)",
    "resize": "x, c, r",
    "sum_to_size": "x, (1, c)",
    "unflatten": "x, 1, (2, -1)",
    "permute permute_copy": "x, (1, 0)",
    "moveaxis": "x, 0, 1",
    "narrow narrow_copy": "x, 1, 2, c // 2",
    "select select_copy": "x, 1, 2",
    "select_scatter": "x, v, 0, 2",
    "diagonal_scatter": "square, column",
    "Tensor.unfold unfold_copy": "x, 1, 4, 2",
    "flip": "x, (0,) | x, (1,)",
    "roll": "x, 3, 1",
    "tile repeat": "x, (1, 2)",
    "repeat_interleave": "x, 2, 0 | x, 2, 1",
    "pad": "x, (1, 2) | image, (1, 1, 1, 1) | image, (1, 1, 1, 1), 'reflect' | image, (1, 1, 1, 1), 'replicate'",
    "constant_pad_nd": "x, (1, 2, 1, 2)",
    "diag diag_embed diagflat combinations": "v",
    "vander": "v, N=8",
    "kron": "tile, tile[:16, :16]",
    "imag view_as_real view_as_real_copy": "waves",
    "view_as_complex view_as_complex_copy": "pairs",
    "is_nonzero": "v[0]",
    "gather": "x, 1, columns",
    "take_along_dim": "x, columns, 1",
    "scatter scatter_add": "x, 1, columns, y | x, 0, rows[:, None].expand(r, c), y",
    "scatter_reduce": "x, 1, columns, y, 'sum' | x, 0, rows[:, None].expand(r, c), y, 'amax'"
        " | x, 0, rows[:, None].expand(r, c), y, 'mean'",
    "segment_reduce": "x, 'sum', lengths=torch.tensor([3, r - 3])",
    "index_select": "x, 0, rows | x, 1, labels",
    "index_add": "x, 0, rows, y",
    "index_copy": "x, 0, order, y",
    "index_fill": "x, 0, rows, 2",
    "index_reduce": "x, 0, rows, y, 'amax'",
    "index_put": "x, (order,), y | x, (rows,), y, True",
    "take": "x, places",
    "put": "x, places, long[: r * c // 4], True",
    "embedding": "x, tokens",
    "F.embedding": "tokens, x",
    "embedding_bag": "x, tokens, bags",
    "F.embedding_bag": "tokens, x, bags | tokens, x, bags, mode='max'",
    "one_hot": "labels, c",
    "unravel_index": "places, (r, c)",
    "nonzero argwhere count_nonzero": "mask",
    "nonzero_static": "mask, size=r * c // 2",
    "bincount": "counts",
    "unique unique_consecutive": "counts | x",
    "isin": "counts, labels",
    "bucketize": "x, ordered",
    "searchsorted": "ordered, x",
    "histogramdd": "triples, 4",
    "topk kthvalue": "x, 5",
    "quantile nanquantile": "x, 0.3, 1",
    "mode": "degrees",
    "renorm": "x, 2, 0, 1.0",
    "frobenius_norm": "x, (0, 1)",
    "dot vdot": "long, long2",
    "mv": "x, v",
    "addmv": "column, x, v",
    "ger": "column, v",
    "addr": "x, column, v",
    "mm": "x, wide",
    "matmul": "x, wide | batched, batched2 | triples, wide[:3, :3] | x, v",
    "addmm": "square, x, wide",
    "linear": "x, weight | x[:1], weight",
    "bmm": "batched, batched2",
    "baddbmm": "batched, batched2, batched3",
    "addbmm": "batched[0], batched2, batched3",
    "bilinear": "points, points2, gain[:, None, None].repeat(1, 3 + n % 14, 3 + n % 14)",
    "multi_dot": "[x, wide, x]",
    "cross": "triples, triples2, dim=1",
    "cdist": "points, points2 | points, points2, 1",
    "pdist": "points",
    "cov corrcoef": "batched[0]",
    "cholesky cholesky_ex eigh eigvalsh ldl_factor ldl_factor_ex logdet": "S",
    "det": "A / n**0.5 / 2",
    "slogdet inverse inv inv_ex pinverse pinv cond matrix_rank svd svdvals eig eigvals qr geqrf": "A",
    "lu lu_factor lu_factor_ex svd_lowrank pca_lowrank": "A",
    "nuclear_norm": "tile",
    "matrix_exp": "A / n",
    "matrix_power": "A, 5",
    "solve solve_ex lstsq": "A, B",
    "cholesky_inverse": "L",
    "cholesky_solve": "B, L",
    "triangular_solve": "B, L, False",
    "solve_triangular": "L, B, upper=False",
    "lu_unpack": "LU, pivots",
    "lu_solve": "B, LU, pivots",
    "torch.linalg.lu_solve": "LU, pivots, B",
    "ldl_solve": "LD, ld_pivots, B",
    "orgqr householder_product": "reflectors, tau",
    "ormqr": "reflectors, tau, B",
    "tensorinv": "A, 1",
    "tensorsolve": "A, B[:, 0]",
    "fft rfft irfft": "x | x, 1024 if r > 99 else 32 | long, 2**19 if r > 99 else 256",
    "fft2 rfft2 irfft2": "x | image, (64, 64) if r > 99 else (8, 8)",
    "stft": "long, 128, window=window, return_complex=True",
    "istft": "spectrum, 128, window=window",
    "conv1d conv_transpose1d": "sequence, kernel1",
    "conv2d": "image, kernel2, bias, 1, 1 | image, kernel2, None, 2 | image, pointwise"
        " | image, depthwise, None, 1, 1, 1, ch",
    "conv_transpose2d": "image, kernel2, None, 2",
    "conv3d conv_transpose3d": "volume, kernel3",
    "conv_tbc": "emissions, kernel1.permute(2, 0, 1), bias",
    "convolution": "image, kernel2, None, (1, 1), (2, 2), (2, 2), False, (0, 0), 1",
    "avg_pool1d max_pool1d max_pool1d_with_indices adaptive_avg_pool1d": "sequence, 4",
    "adaptive_max_pool1d adaptive_max_pool1d_with_indices": "sequence, 4",
    "avg_pool2d max_pool2d max_pool2d_with_indices": "image, 2 | image, 3, 2, 1",
    "adaptive_avg_pool2d adaptive_max_pool2d adaptive_max_pool2d_with_indices": "image, 1 | image, 7",
    "avg_pool3d max_pool3d max_pool3d_with_indices adaptive_avg_pool3d": "volume, 2",
    "adaptive_max_pool3d adaptive_max_pool3d_with_indices": "volume, 2",
    "fractional_max_pool2d fractional_max_pool2d_with_indices": "image, 2, (h // 2, w // 2)",
    "fractional_max_pool3d fractional_max_pool3d_with_indices": "volume, 2, (2, h // 4, w // 4)",
    "lp_pool1d": "sequence, 2, 2",
    "lp_pool2d": "image, 2, 2",
    "lp_pool3d": "volume, 2, 2",
    "max_unpool1d": "*F.max_pool1d(sequence, 2, return_indices=True), 2",
    "max_unpool2d": "*F.max_pool2d(image, 2, return_indices=True), 2",
    "max_unpool3d": "*F.max_pool3d(volume, 2, return_indices=True), 2, output_size=volume.shape",
    "interpolate": "image, scale_factor=2 | image, None, 1.5, 'bilinear' | image, None, 0.7, 'bicubic'"
        " | image, None, 0.5, 'bilinear', antialias=True",
    "upsample upsample_bilinear upsample_nearest": "image, scale_factor=2",
    "grid_sample": "image, grid | image, grid, 'nearest', 'border' | image, grid, 'bicubic'",
    "grid_sampler grid_sampler_2d": "image, grid, 0, 2, True",
    "grid_sampler_3d": "volume, grid3, 0, 0, False",
    "affine_grid affine_grid_generator": "theta, (b, ch, 4 * h, 4 * w), False",
    "channel_shuffle pixel_shuffle pixel_unshuffle group_norm local_response_norm F.unfold": "image, 2",
    "fold": "patches, (h, w), 2",
    "prelu": "image, gain",
    "F.batch_norm": "image, mean.clone(), var.clone(), gain, bias, True | image, mean, var, gain, bias",
    "native_batch_norm": "image, gain, bias, None, None, True, 0.1, 1e-5",
    "batch_norm instance_norm": "image, gain, bias, None, None, True, 0.1, 1e-5, False",
    "F.instance_norm": "image",
    "batch_norm_update_stats": "image, None, None, 0.1",
    "native_group_norm": "image.contiguous(), gain.contiguous(), bias.contiguous(), b, ch, h * w, 2, 1e-5",
    "layer_norm native_layer_norm": "x, (c,), v, u, 1e-5",
    "rms_norm": "x, (c,), v",
    "scaled_dot_product_attention": "heads, keys, values | heads, keys, values, is_causal=True"
        " | heads[:, :, :1], keys, values",
    "multi_head_attention_forward": "*[emissions] * 3, ch, 2, pointwise[:ch, :, 0, 0].repeat(3, 1), None, None,"
        " None, False, 0.0, pointwise[:ch, :, 0, 0], None",
    "cross_entropy nll_loss": "x, labels | image, pixel_labels",
    "multi_margin_loss": "x, labels",
    "multilabel_margin_loss": "x, columns.where(torch.arange(c) < 3, -1)",
    "linear_cross_entropy": "x, weight, labels // 2",
    "binary_cross_entropy binary_cross_entropy_with_logits multilabel_soft_margin_loss kl_div": "p, probabilities",
    "hinge_embedding_loss soft_margin_loss": "x, signs",
    "triplet_margin_loss": "x, y, z",
    "margin_ranking_loss": "x, y, signs",
    "cosine_embedding_loss": "x, y, signs[:, 0]",
    "gaussian_nll_loss": "x, y, p",
    "poisson_nll_loss": "x, p, True, False, 1e-8, 1",
    "F.poisson_nll_loss": "x, p",
    "ctc_loss": "emissions, transcripts, [4 * h] * 2 * b, [h] * 2 * b",
}  # fmt: skip
ARGUMENTS = {name: calls.split(" | ") for names, calls in _ARGUMENTS.items() for name in names.split()}
for _name in ["sum", "mean", "amax", "max", "median", "any"]:
    ARGUMENTS[_name] = [*ARGUMENTS[_name], "x"]

# What is no op: a function to time, and then the arguments that are made beforehand.
PYTHON_SIDE = [
    *("torch.from_numpy(array)", "torch.as_tensor(array)", "torch.tensor(array)", "torch.tensor(array[0].tolist())"),
    *("torch.Tensor.numpy(x)", "np.asarray(x)", "torch.Tensor.item(v[0])", "float(v[0])", "torch.Tensor.tolist(v)"),
    *("torch.Tensor.to(x, torch.float16)", "torch.Tensor.long(x)", "torch.Tensor.contiguous(x.t())"),
    *("torch.Tensor.copy_(x.clone(), y)", "torch.Tensor.add_(x.clone(), y)", "torch.Tensor.zero_(x.clone())"),
    *("torch.Tensor.uniform_(x.clone())", "torch.Tensor.exponential_(x.clone())", "torch._standard_gamma(p * 5)"),
    *("torch.einsum('bij,bkj->bik', batched, batched2)", "torch.einsum('ij,ij->i', x, y)"),
    *(f"operator.getitem(x, np.s_[{each}])" for each in ("3", "2:7, 1", "..., None", "mask", "[1, 5, 2]")),
    *(f"operator.getitem(x, np.s_[{each}])" for each in ("rows", ":, labels", "rows, labels")),
    *(f"operator.setitem(x.clone(), np.s_[{each}], 2)" for each in ("3", "2, 1", ":, 2:9", "rows", "mask")),
    *(f"nn.Module.__call__(nn.{each}(ch, 4 * ch).to(dtype), emissions)" for each in ("Linear", "LSTM", "GRU")),
    "nn.Module.__call__(nn.TransformerEncoderLayer(ch, 2, 4 * ch, 0).to(dtype), emissions)",
    "nn.Module.state_dict(nn.Transformer(8, 2, 2, 2, 8))",
    "nn.utils.rnn.pad_sequence([x[: r - n] for n in range(8)])",
    "torch.utils.data.default_collate([(row, 1) for row in array])",
    "list(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, labels), 8))",
    "list(torch.utils.data.DataLoader(array, 8))",
    "(lambda state: torch.save(state, io.BytesIO()))({'x': x, 'y': y, 'v': v})",
    "(lambda file: torch.load(io.BytesIO(file)))(saved(torch, {'x': x, 'y': y, 'v': v}))",
    "copy.deepcopy(x)",
    "repr(x)",
]  # fmt: skip


class Call(NamedTuple):
    function: str
    arguments: str

    def __str__(self) -> str:
        return f"{self.function.removeprefix('torch.')}({self.arguments})"


def _calls_of(path: str, function: Any) -> list[str]:
    name = path.rpartition(".")[2]
    if listed := ARGUMENTS.get(path) or ARGUMENTS.get(path.removeprefix("torch.")) or ARGUMENTS.get(name):
        is_loss = path == f"torch.{name}" and inspect.signature(function).parameters.get("reduction") is not None
        return [each + ", reduction=1" * (is_loss and name != "poisson_nll_loss") for each in listed]
    if "polynomial" in name:
        return ["p, degrees.clamp(max=5)"]
    required = [each.name for each in inspect.signature(function).parameters.values() if each.default is each.empty]
    tensors = itertools.cycle("xyz")
    return [", ".join(BY_PARAMETER.get(each) or next(tensors) for each in required if each != "options")]


def op_calls() -> Iterator[Call]:
    """Each op of the table that has a public name, once, and the functions that are written on them."""
    seen = set()
    for prefix, path in NAMESPACES.items():
        ours, theirs = (operator.attrgetter(path)(lib) if path else lib for lib in (numtorch, torch))
        for name in sorted(set(dir(ours)) & set(dir(theirs))):
            function = None if "_" in (name[0], name[-1]) else getattr(ours, name, None)  # `name_` has `name`'s kernel
            identity = getattr(function, "_op", function if prefix == "F" and "torch_function" not in name else None)
            if inspect.isfunction(function) and identity is not None and identity not in seen:
                seen.add(identity)
                yield from (Call(f"{prefix}.{name}", each) for each in _calls_of(f"{prefix}.{name}", function))


def python_calls() -> Iterator[Call]:
    for source in PYTHON_SIDE:
        split = source.index(")(") + 1 if source[0] == "(" else source.index("(")
        yield Call(source[:split], source[split + 1 : -1])

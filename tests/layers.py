"""Every layer, as the expression that makes it, with its inputs. In the expression, `w` is WEIGHTS and `table` is Y."""

import torch
from oracle import sample

X = sample(4, 6, low=-8, high=8, grad=True)
CUBE, IMAGE, VOLUME = (sample(2, 4, *sizes, grad=True) for sizes in [(6,), (6, 7), (4, 5, 6)])
Y, CHANCES, WEIGHTS = sample(4, 6, seed=1), sample(4, 6, low=0, high=1), sample(6, low=0.5, high=2)
CLASSES = torch.tensor([5, 0, 2, 2])
MEMORY, HIDDEN = sample(3, 4, 6, seed=2, grad=True), sample(4, 3, seed=3, grad=True)


def taking(text, *inputs):
    return {source.strip(): inputs for source in text.strip().replace("\n", ";").split(";")}


def in_each_dimension(text):
    """`#` stands for 1, 2 and 3."""
    return {
        source.replace("#", str(count)): [image]
        for count, image in enumerate((CUBE, IMAGE, VOLUME), 1)
        for source in taking(text)
    }


ON_EVERY_DEVICE = {
    **taking(
        """
        ReLU(); ReLU(True); ReLU6(); ReLU6(True); SiLU(); SiLU(True); Mish(); Mish(True); Sigmoid(); Tanh()
        LeakyReLU(); LeakyReLU(0.2, True); ELU(); ELU(0.5, True); Hardtanh(); Hardtanh(-2, 3, True)
        GELU(); GELU('tanh'); Softplus(); Softplus(2, 5); Softmax(0); Softmax(dim=-1); LogSoftmax(1)
        Identity(3, unused=True); Dropout(0.0); Dropout(0.3, True).eval()
        Linear(6, 3); Linear(6, 20, bias=False); LayerNorm(6); LayerNorm(6, 0.1, bias=False)
        LayerNorm([6], elementwise_affine=False); RMSNorm(6); RMSNorm(6, 0.1, False)
        Sequential(Linear(6, 5), Tanh(), Sequential(Linear(5, 2)))
        """,
        X,
    ),
    **taking("Flatten(); Flatten(0, 1); Linear(6, 2); LayerNorm((4, 6)); LSTM(6, 3); GRU(6, 3)", CUBE),
    **taking("Conv2d(4, 3, 3, padding=1); BatchNorm2d(4); MaxPool2d(2)", IMAGE),
    "Linear(0, 3)": [sample(4, 0)],
    "Linear(6, 3, dtype=lib.float64)": [sample(4, 6, dtype="float64")],
    "Embedding(6, 3)": [CLASSES.view(2, 2)],
    **taking("Embedding(6, 3, padding_idx=-4); Embedding(6, 3, max_norm=1.2, norm_type=1)", CLASSES),
    "Embedding.from_pretrained(table)": [CLASSES[1:]],
    "Embedding.from_pretrained(table, freeze=False, padding_idx=0)": [CLASSES[1:]],
    **{f"{loss}(reduction={how!r})": [X, Y] for loss in ("MSELoss", "L1Loss") for how in ("mean", "sum", "none")},
    **taking("NLLLoss(); NLLLoss(w, ignore_index=2, reduction='none'); CrossEntropyLoss()", X, CLASSES),
    "CrossEntropyLoss(w, ignore_index=0, label_smoothing=0.1)": [X, CLASSES],
    **taking("CrossEntropyLoss(reduction='sum'); BCEWithLogitsLoss()", X, CHANCES),
    "BCEWithLogitsLoss(w, reduction='none', pos_weight=w * 2)": [X, CHANCES],
}
# The others add no kernel to those that the op database runs on a GPU.
LAYERS = {
    **ON_EVERY_DEVICE,
    **taking(
        """
        CELU(0.5); SELU(); GLU(); Hardshrink(1); Hardsigmoid(); Hardswish(); LogSigmoid(); PReLU(); PReLU(6, 0.1)
        RReLU().eval(); Softmin(1); Softshrink(1); Softsign(); Tanhshrink(); Threshold(1, 7); AlphaDropout().eval()
        LazyLinear(3); Unflatten(1, (2, 3)); RNNCell(6, 3, False, 'relu'); LSTMCell(6, 3); LSTM(6, 3, 2)
        """,
        X,
    ),
    **in_each_dimension(
        """
        Conv#d(4, 6, 3, 2, 1, groups=2); Conv#d(4, 2, 2, padding='same', bias=False, padding_mode='circular')
        ConvTranspose#d(4, 2, 3, 2, 1, 1); LazyConv#d(3, 2); LazyConvTranspose#d(3, 2)
        BatchNorm#d(4, momentum=None); BatchNorm#d(4, affine=False).eval(); LazyBatchNorm#d()
        InstanceNorm#d(4); InstanceNorm#d(4, affine=True, track_running_stats=True); LazyInstanceNorm#d()
        MaxPool#d(3, 2, 1, ceil_mode=True); AvgPool#d(3, 2, 1); LPPool#d(2, 2); Dropout#d().eval()
        AdaptiveAvgPool#d(3); AdaptiveMaxPool#d(2, True)
        ZeroPad#d(1); ConstantPad#d(2, 0.5); ReflectionPad#d(2); ReplicationPad#d(1); CircularPad#d(2)
        """
    ),
    **{
        f"MaxUnpool{count}d(2)": getattr(torch.nn, f"MaxPool{count}d")(2, return_indices=True)(sample(2, *[4] * count))
        for count in (1, 2, 3)
    },
    **taking(
        """
        Softmax2d(); ChannelShuffle(2); PixelShuffle(2); Sequential(PixelShuffle(2), PixelUnshuffle(2)); GroupNorm(2, 4)
        PixelUnshuffle(1); LocalResponseNorm(3, 0.5); SyncBatchNorm(4).eval(); Unfold(2, 2, 1)
        Upsample(9, mode='bicubic'); UpsamplingNearest2d(scale_factor=2); UpsamplingBilinear2d((3, 4))
        FractionalMaxPool2d(2, 3); FeatureAlphaDropout().eval()
        """,
        IMAGE,
    ),
    **taking("CrossMapLRN2d(3, 0.5); CrossMapLRN2d(2)", IMAGE.detach()),  # PyTorch's gradient fails its own gradcheck
    "FractionalMaxPool3d(2, output_ratio=0.5)": [VOLUME],
    **taking(
        """
        Fold((3, 4), 2); RNN(6, 3, 2, 'relu', bidirectional=True); GRU(6, 3, 2, False, True)
        LSTM(6, 4, 2, bidirectional=True, proj_size=2); TransformerEncoderLayer(6, 2, 5, 0.0, 'gelu', norm_first=True)
        TransformerEncoder(TransformerEncoderLayer(6, 3, 5, 0.0, batch_first=True), 2, LayerNorm(6))
        """,
        CUBE,
    ),
    **taking(
        """
        TransformerDecoderLayer(6, 2, 5, 0.0); TransformerDecoder(TransformerDecoderLayer(6, 2, 5, 0.0, bias=False), 2)
        Transformer(6, 2, 1, 1, 5, 0.0)
        """,
        CUBE,
        MEMORY,
    ),
    **taking("MultiheadAttention(6, 2); MultiheadAttention(6, 3, 0.0, False, True, True)", CUBE, MEMORY, MEMORY),
    "MultiheadAttention(6, 2, kdim=3, vdim=3)": [X, HIDDEN, HIDDEN],
    **taking("GRUCell(6, 3); Bilinear(6, 3, 2)", X, HIDDEN),
    **taking("EmbeddingBag(6, 3); EmbeddingBag(6, 3, mode='max', padding_idx=2)", CLASSES.view(2, 2)),
    "EmbeddingBag.from_pretrained(table, mode='sum')": [CLASSES[1:], torch.tensor([0, 1])],
    **taking(
        """
        CosineSimilarity(); PairwiseDistance(1, keepdim=True); HuberLoss('sum', 2); SmoothL1Loss(beta=2)
        KLDivLoss(reduction='batchmean'); PoissonNLLLoss(); MultiLabelSoftMarginLoss(w)
        """,
        X,
        CHANCES,
    ),
    "BCELoss(w)": [CHANCES.clone().requires_grad_(), CHANCES.flip(0)],
    **taking("SoftMarginLoss(); HingeEmbeddingLoss(2)", X, Y.sign()),
    **taking(
        """
        MultiMarginLoss(2, weight=w); LinearCrossEntropyLoss(6, 7); AdaptiveLogSoftmaxWithLoss(6, 7, [2, 4], 1.5)
        """,
        X,
        CLASSES,
    ),
    "NLLLoss2d()": [CUBE, torch.ones(2, 6, dtype=torch.int64)],
    "MultiLabelMarginLoss()": [X, torch.tensor([[3, 0, -1, 1, 1, 1]] * 4)],
    "CosineEmbeddingLoss(0.1)": [X, Y, Y[:, 0].sign()],
    "MarginRankingLoss(0.5)": [X, Y, Y.sign()],
    **taking(
        "GaussianNLLLoss(full=True); TripletMarginLoss(swap=True); TripletMarginWithDistanceLoss()", X, Y, CHANCES
    ),
    "CTCLoss()": [MEMORY.detach().log_softmax(2), CLASSES.view(4, 1) % 5 + 1, (3, 3, 2, 3), (1, 1, 1, 1)],
}
NOT_LAYERS = {
    "factory_kwargs",
    *("Buffer", "Parameter", "UninitializedBuffer", "UninitializedParameter", "LinearCrossEntropyOptions"),
    *("Module", "Container", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "RNNBase", "RNNCellBase"),
    "DataParallel",
}

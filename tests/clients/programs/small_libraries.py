"""safetensors, einops, torchdiffeq, torchmetrics, TensorBoard, matplotlib and scikit-learn."""

import einops
import numpy as np
import safetensors.torch
import torch
import torchdiffeq
import torchmetrics
from einops.layers.torch import EinMix, Rearrange
from google.protobuf import text_format
from matplotlib.figure import Figure
from PIL import Image
from sklearn import linear_model, metrics, model_selection
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins import projector
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.tensorboard import SummaryWriter

DTYPES = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64"


def case_safetensors(folder):
    tensors = {name: torch.arange(12).reshape(3, 4).to(getattr(torch, name)) for name in DTYPES.split()}
    tensors |= {"empty": torch.zeros(0, 2), "scalar": torch.tensor(2.5)}
    safetensors.torch.save_file(tensors, folder / "all.safetensors")
    with safetensors.safe_open(folder / "all.safetensors", "pt") as file:
        part = file.get_slice("bfloat16")[1:, :2]
    tied = [torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5)) for _ in range(2)]
    for model in tied:
        model[1].weight = model[0].weight
    safetensors.torch.save_model(tied[0], folder / "tied.safetensors")
    safetensors.torch.load_model(tied[1], folder / "tied.safetensors")
    return {
        "file": (folder / "all.safetensors").read_bytes(),
        "loaded": dict(sorted(safetensors.torch.load_file(folder / "all.safetensors").items())),
        "from bytes": dict(sorted(safetensors.torch.load(safetensors.torch.save(tensors)).items())),
        "part": part,
        "tied": tied[1].state_dict(),
    }


def case_einops(folder):
    images = torch.randn(2, 3, 4, 6, requires_grad=True)
    layers = torch.nn.Sequential(Rearrange("b c h w -> b (h w) c"), EinMix("b t c -> b t d", "c d", "d", c=3, d=5))
    results = [einops.reduce(images, "b c (h 2) w -> b h w", how) for how in ("max", "mean", "prod")]
    results += [
        einops.repeat(images, "b c h w -> b (2 c) w h"),
        einops.einsum(images, images, "b c h w, b d h w -> b c d"),
        *einops.unpack(*einops.pack([images, images[:, 0]], "b * w"), "b * w"),
        layers(images),
    ]
    return [results, torch.autograd.grad(sum(each.sum() for each in results), images)]


class Dynamics(torch.nn.Sequential):
    def forward(self, time, state):
        return super().forward(state)


def case_torchdiffeq(folder):
    dynamics = Dynamics(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    start, times, results = torch.randn(3, 2), torch.linspace(0, 1, 4), {}
    for solve in (torchdiffeq.odeint, torchdiffeq.odeint_adjoint):
        for method in ("dopri5", "rk4"):
            path = solve(dynamics, start, times, method=method, rtol=1e-5, atol=1e-6)
            results[solve.__name__, method] = path, torch.autograd.grad(path[-1].square().sum(), dynamics.parameters())
    falling = lambda time, state: torch.stack([state[1], torch.tensor(-9.8)])  # noqa: E731
    hit = torchdiffeq.odeint_event(falling, torch.tensor([5.0, 0]), times[0], event_fn=lambda time, state: state[0])
    return results | {"event": hit}


def case_torchmetrics(folder):
    task = {"task": "multiclass", "num_classes": 4}
    kinds = torchmetrics.Accuracy, torchmetrics.F1Score, torchmetrics.AUROC, torchmetrics.AveragePrecision
    kinds += torchmetrics.ConfusionMatrix, torchmetrics.CalibrationError, torchmetrics.MatthewsCorrCoef
    classes = torchmetrics.MetricCollection([kind(**task) for kind in kinds])
    kinds = torchmetrics.MeanSquaredError, torchmetrics.R2Score, torchmetrics.PearsonCorrCoef
    numbers = torchmetrics.MetricCollection([kind() for kind in (*kinds, torchmetrics.SpearmanCorrCoef)])
    for _ in range(2):
        last = classes(torch.randn(32, 4), torch.randint(4, (32,)))
        numbers.update(torch.randn(32), torch.randn(32))
    image = torch.rand(1, 3, 24, 24)
    similarity = torchmetrics.image.StructuralSimilarityIndexMeasure(data_range=1.0)(image, image.square())
    perplexity = torchmetrics.text.Perplexity()(torch.randn(2, 5, 7), torch.randint(7, (2, 5)))
    return [last, classes.compute(), numbers.compute(), similarity, perplexity]


def case_tensorboard(folder):
    with SummaryWriter(folder) as writer:
        for step in range(3):
            writer.add_scalar("loss", torch.rand(()), step)
        writer.add_histogram("weights", torch.randn(100), 0)
        writer.add_image("picture", torch.rand(3, 8, 6), 0)
        writer.add_text("note", "a < b", 0)
    events = EventAccumulator(str(folder)).Reload()
    (histogram,), (image,) = events.Histograms("weights"), events.Images("picture")
    return {
        "tags": events.Tags(),
        "losses": [(event.step, event.value) for event in events.Scalars("loss")],
        "histogram": [getattr(histogram.histogram_value, field) for field in ("min", "max", "num", "sum", "bucket")],
        "image": (image.width, image.height),
    }


def case_tensorboard_for_models(folder):
    with SummaryWriter(folder) as writer:
        writer.add_graph(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.ReLU()), torch.ones(1, 3))
        writer.add_pr_curve("curve", torch.randint(2, (50,)), torch.rand(50), 0, num_thresholds=11)
        writer.add_audio("sound", torch.arange(-8.0, 8)[None] / 8, 0, 8000)
        writer.add_embedding(torch.randn(5, 3), list("abcde"), torch.rand(5, 3, 4, 4), 7, "points")
    events = EventAccumulator(str(folder)).Reload()
    (curve,), (sound,) = events.Tensors("curve"), events.Audio("sound")
    config = text_format.Parse((folder / "projector_config.pbtxt").read_text(), projector.ProjectorConfig())
    (points,) = config.embeddings
    return {
        "scopes": [
            any(f"Sequential/{each}/" in node.name for node in events.Graph().node) for each in ("Linear[0]", "ReLU[1]")
        ],
        "curve": [make_ndarray(curve.tensor_proto), events.SummaryMetadata("curve").plugin_data.SerializeToString()],
        "sound": [sound.encoded_audio_string, sound.sample_rate, sound.length_frames],
        "projector": [
            str(config),
            np.loadtxt(folder / points.tensor_path),
            (folder / points.metadata_path).read_text(),
        ],
        "sprite": np.array(Image.open(folder / points.sprite.image_path)),
    }


def case_matplotlib(folder):
    figure = Figure(figsize=(3, 3))
    (left, right), (below, corner) = figure.subplots(2, 2)
    x = torch.arange(8.0)
    left.plot(x, x * x)
    left.scatter(x, x.flip(0), c=x)
    right.imshow(torch.arange(48.0).reshape(3, 4, 4).permute(1, 2, 0) / 64)
    below.hist(x)
    corner.bar(torch.arange(8), x)
    figure.savefig(folder / "figure.raw")
    return {"pixels": np.fromfile(folder / "figure.raw", np.uint8)}


def case_scikit_learn(folder):
    features = torch.randn(40, 3)
    labels = (features.sum(1) > 0).long()
    known, held_out, known_labels, held_out_labels = model_selection.train_test_split(features, labels, random_state=0)
    model = linear_model.LogisticRegression().fit(known, known_labels)
    return [held_out, model.predict_proba(held_out), metrics.accuracy_score(held_out_labels, model.predict(held_out))]

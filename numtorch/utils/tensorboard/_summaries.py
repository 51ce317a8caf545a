"""TensorBoard's messages, with the field numbers of its .proto files. Most functions here give a `Summary.Value`."""

from __future__ import annotations

import io
import numbers
import wave
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from numtorch.core import Tensor
from numtorch.utils.tensorboard._wire import field

FILE_VERSION = field(3, "brain.Event:2")
RESTART = field(7, field(1, 1))  # readers drop the earlier events from this one's step on
_FLOAT, _DOUBLE, _STRING = 1, 2, 7  # a tensor's types
_SETTING_TYPES = {str: 1, bool: 2, float: 3}
_SETTING_FIELDS = {float: 2, str: 3, bool: 4}  # of a google.protobuf.Value
_MOST_THRESHOLDS = 127  # as in PyTorch
_GROWING = 1e-12 * 1.1 ** np.arange(774)  # to 1e20
TENSORFLOW_BINS = np.concatenate([-_GROWING[::-1], [0], _GROWING])


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() and value.itemsize < 4 else value).numpy()
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"SummaryWriter: expected real numbers, got {type(value).__name__} of {array.dtype}")
    return array


def event(walltime: float, step: int | None, what: bytes) -> bytes:
    return field(1, walltime) + field(2, step) + what


def summary(value: bytes) -> bytes:
    return field(5, field(1, value))


def _tagged(tag: str, plugin: str | None = None, content: bytes | None = None) -> bytes:
    if not isinstance(tag, str):
        raise TypeError(f"SummaryWriter: a tag must be a string, got {tag!r}")
    return field(1, tag) + field(9, plugin and field(1, field(1, plugin) + field(2, content)))


def shape(sizes: Sequence[int]) -> bytes:
    return field(2, [field(1, size) for size in sizes])


def scalar(tag: str, value: Any, as_tensor: bool = False, is_double: bool = False) -> bytes:
    array = as_array(value)
    if array.size != 1:
        raise ValueError(f"SummaryWriter: the scalar {tag!r} has shape {list(array.shape)}")
    with np.errstate(over="ignore"):
        double, single = float(array.item()), np.float32(array.item())
    if not as_tensor:
        return _tagged(tag) + field(2, single)
    tensor = field(1, _DOUBLE) + field(6, double) if is_double else field(1, _FLOAT) + field(5, single)
    return _tagged(tag, "scalars") + field(8, tensor)


def text(tag: str, string: str) -> bytes:
    if not isinstance(string, str):
        raise TypeError(f"add_text(): expected a string, got {type(string).__name__}")
    return _tagged(f"{tag}/text_summary", "text") + field(
        8, field(1, _STRING) + field(2, shape([1])) + field(8, string)
    )


def histogram(tag: str, given: Any, bins: Any, max_bins: int | None) -> bytes:
    values = as_array(given).astype(np.float64).ravel()
    counts, edges = np.histogram(values, TENSORFLOW_BINS if isinstance(bins, str) and bins == "tensorflow" else bins)
    if max_bins is not None and len(counts) > max_bins:
        starts = np.arange(0, len(counts), len(counts) // max_bins)
        counts, edges = np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
    if not counts.any():
        raise ValueError(f"add_histogram(): none of the {values.size} values of {tag!r} is in any bin")
    # A bucket has only its right edge, so an empty one goes first.
    first, last = np.flatnonzero(counts)[[0, -1]]
    buckets = edges[first : last + 2], np.append(0, counts[first : last + 1])
    fields = values.min(), values.max(), float(values.size), values.sum(), np.square(values).sum(), *buckets
    return _tagged(tag) + field(5, b"".join(field(number, each) for number, each in enumerate(fields, 1)))


def image(tag: str, shape: Sequence[int], png: bytes) -> bytes:
    return _tagged(tag) + field(4, b"".join(field(number, each) for number, each in enumerate((*shape, png), 1)))


def audio(tag: str, given: Any, sample_rate: int) -> bytes:
    samples = np.atleast_1d(as_array(given).squeeze())
    if samples.ndim != 1:
        raise ValueError(f"add_audio(): expected one channel, got shape {list(samples.shape)}")
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, sample_rate, len(samples), "NONE", ""))
        sound.writeframes((samples.clip(-1, 1) * 32767.0).astype(np.int16).tobytes())
    fields = np.float32(sample_rate), 1, len(samples), file.getvalue(), "audio/wav"
    return _tagged(tag) + field(6, b"".join(field(number, each) for number, each in enumerate(fields, 1)))


def pr_curve(tag: str, labels: Any, predictions: Any, count: int, weights: Any) -> bytes:
    truth, chances = as_array(labels).astype(np.float64), as_array(predictions)
    if truth.shape != chances.shape:
        raise ValueError(
            f"add_pr_curve(): labels of shape {list(truth.shape)}, but predictions of {list(chances.shape)}"
        )
    count, weights = min(count, _MOST_THRESHOLDS), 1.0 if weights is None else as_array(weights)
    buckets = np.floor(chances * (count - 1))
    true, false = (  # the positives at each threshold
        np.histogram(buckets, count, (0, count - 1), weights=share * weights)[0][::-1].cumsum()[::-1]
        for share in (truth, 1 - truth)
    )
    precision, recall = true / np.maximum(true + false, 1e-7), true / max(true[0], 1e-7)
    table = np.stack([true, false, false[0] - false, true[0] - true, precision, recall])
    tensor = field(1, _FLOAT) + field(2, shape(table.shape)) + field(5, table.astype("<f4").tobytes())
    return _tagged(tag, "pr_curves", field(2, count)) + field(8, tensor)


def _plain(name: str, value: Any) -> str | bool | float:
    value = value.item() if isinstance(value, Tensor | np.generic) else value
    if not isinstance(value, str | numbers.Real):
        raise ValueError(f"add_hparams(): {name!r} must be a number, string, bool or tensor, got {value!r}")
    return str(value) if isinstance(value, str) else value if isinstance(value, bool) else float(value)


def _setting(value: str | bool | float) -> bytes:
    return field(_SETTING_FIELDS[type(value)], value)


def hparams(given: Mapping[str, Any], metrics: Iterable[str], domains: Mapping[str, Sequence[Any]]) -> list[bytes]:
    """The experiment's columns, this run's settings, and its successful end."""
    settings = {name: _plain(name, value) for name, value in given.items() if value is not None}
    choices = {name: [_plain(name, each) for each in domain] for name, domain in domains.items()}
    for name, domain in choices.items():
        if name not in settings or any(type(each) is not type(settings[name]) for each in domain):
            raise TypeError(f"add_hparams(): the domain of {name!r} must list values of that setting's type")
    columns = [
        field(1, name)
        + field(4, _SETTING_TYPES[type(value)])
        + field(5, field(1, [*map(_setting, choices.get(name, ()))]) or None)
        for name, value in settings.items()
    ]
    messages = {
        "experiment": field(2, field(4, columns) + field(5, [field(1, field(2, metric)) for metric in metrics])),
        "session_start_info": field(3, field(1, [field(1, k) + field(2, _setting(v)) for k, v in settings.items()])),
        "session_end_info": field(4, field(1, 1)),
    }
    return [_tagged(f"_hparams_/{name}", "hparams", content) for name, content in messages.items()]

"""The writer of a run's event files."""

from __future__ import annotations

import itertools
import os
import platform
import re
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from numtorch.errors import not_supported
from numtorch.nn import Module
from numtorch.utils.tensorboard import _graphs, _pictures, _projector, _summaries, _wire

__all__ = ["SummaryWriter"]

_UNSUPPORTED = """
custom_scalars custom_scalars_marginchart custom_scalars_multilinechart histogram_raw image_with_boxes mesh onnx_graph
pr_curve_raw tensor video
"""
_file_numbers = itertools.count()


def _record(what: bytes, step: Any = None, walltime: float | None = None) -> bytes:
    when = time.time() if walltime is None else float(walltime)
    return _wire.record(_summaries.event(when, None if step is None else int(step), what))


def _local_folder(log_dir: str | os.PathLike[str]) -> str:
    path = os.fsdecode(log_dir).removeprefix("file://")
    if re.match(r"[\w+.:-]+://", path):
        raise NotImplementedError(f"SummaryWriter(): {path} is a URL. Give a local folder, or mount the bucket.")
    return os.path.abspath(path)


class SummaryWriter:
    """Writes events to a new file in `log_dir`; by default, in a folder under runs/ that ends with `comment`.

    TensorBoard hides what earlier files there hold from `purge_step` on. Each event is in its file when the call
    returns, whatever `max_queue` and `flush_secs` would allow.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
    ) -> None:
        self.log_dir = log_dir or os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{platform.node()}{comment}")
        self.purge_step, self.max_queue, self.flush_secs = purge_step, max_queue, flush_secs
        self.filename_suffix = filename_suffix
        self._root, self._files, self._lock = _local_folder(self.log_dir), dict[str, str](), threading.Lock()
        self._append("", b"" if purge_step is None else _record(_summaries.RESTART, purge_step))

    def _append(self, run: str, records: bytes) -> None:
        """No file stays open, so a sweep may have any number of runs, and a crash loses nothing."""
        with self._lock:
            if run not in self._files:
                os.makedirs(folder := os.path.join(self._root, run), exist_ok=True)
                name = f"events.out.tfevents.{int(time.time())}.{platform.node()}.{os.getpid()}.{next(_file_numbers)}"
                self._files[run] = os.path.join(folder, name + self.filename_suffix)
                records = _record(_summaries.FILE_VERSION) + records
            with open(self._files[run], "ab") as file:
                file.write(records)

    def _add(self, values: Sequence[bytes], step: Any, walltime: float | None, run: str = "") -> None:
        self._append(run, b"".join(_record(_summaries.summary(value), step, walltime) for value in values))

    def get_logdir(self) -> str | os.PathLike[str]:
        """The folder that it writes to."""
        return self.log_dir

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """A point of a curve. With `new_style` it is stored as a tensor, which alone can have `double_precision`."""
        self._add([_summaries.scalar(tag, scalar_value, new_style, double_precision)], global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """A point of each of several curves in one chart. Each curve is a run, in a folder of its own."""
        for name, value in tag_scalar_dict.items():
            run = f"{main_tag.replace('/', '_')}_{name}"
            self._add([_summaries.scalar(main_tag, value)], global_step, walltime, run)

    def add_text(
        self, tag: str, text_string: str, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """A piece of Markdown."""
        self._add([_summaries.text(tag, text_string)], global_step, walltime)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: int | None = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """`bins` is as for NumPy, or by default grows by a tenth. Neighbours merge to leave about `max_bins`."""
        self._add([_summaries.histogram(tag, values, bins, max_bins)], global_step, walltime)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """An image of 1, 3 or 4 channels: uint8, or else from 0 to 1. `dataformats` names its dimensions."""
        pixels = _pictures.tiled(_summaries.as_array(img_tensor), dataformats)
        self._add([_summaries.image(tag, pixels.shape, _pictures.png(pixels))], global_step, walltime)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """A batch as one image, in rows of eight."""
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_figure(
        self, tag: str, figure: Any, global_step: int | None = None, close: bool = True, walltime: float | None = None
    ) -> None:
        """A Matplotlib figure, or a list of equal sizes, as an image."""
        figures = figure if isinstance(figure, list) else [figure]
        self.add_image(tag, np.stack([_pictures.drawn(each, close) for each in figures]), global_step, walltime, "NHWC")

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: int | None = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        """One channel of sound, from -1 to 1."""
        self._add([_summaries.audio(tag, snd_tensor, sample_rate)], global_step, walltime)

    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: int | None = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Precision against recall, for labels of 0 or 1 and the predicted chances of a 1."""
        self._add([_summaries.pr_curve(tag, labels, predictions, num_thresholds, weights)], global_step, walltime)

    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: int | None = None,
        tag: str = "default",
        metadata_header: Sequence[str] | None = None,
    ) -> None:
        """Points for the projector, a row each. Each may have a label, or with a header several, and an NCHW image."""
        with self._lock:
            _projector.write(Path(self._root), tag, int(global_step or 0), mat, metadata, metadata_header, label_img)

    def add_graph(
        self, model: Any, input_to_model: Any = None, verbose: bool = False, use_strict_trace: bool = True
    ) -> None:
        """The ops that a module runs on this input, or on this tuple or list of inputs, in eval mode."""
        if not isinstance(model, Module):
            raise TypeError(f"add_graph(): expected a Module, got {type(model).__name__}")
        if verbose:
            raise not_supported("add_graph(): verbose=True")
        inputs = input_to_model if isinstance(input_to_model, tuple | list) else [input_to_model]
        self._append("", _record(_graphs.event(_graphs.traced(model, inputs))))

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Mapping[str, Sequence[Any]] | None = None,
        run_name: str | None = None,
        global_step: int | None = None,
    ) -> None:
        """Settings and the results that they gave, as a run in the folder `run_name`; by default, the time."""
        if not isinstance(hparam_dict, Mapping) or not isinstance(metric_dict, Mapping):
            raise TypeError("add_hparams(): the settings and the metrics must both be dicts")
        values = _summaries.hparams(hparam_dict, metric_dict, hparam_domain_discrete or {})
        values += itertools.starmap(_summaries.scalar, metric_dict.items())
        self._add(values, global_step, None, run_name or str(time.time()))

    def flush(self) -> None:
        """Nothing is ever held back."""

    def close(self) -> None:
        """Later events go to new files."""
        with self._lock:
            self._files.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _refusal(name: str) -> Any:
    def refuse(self: SummaryWriter, *args: Any, **kwargs: Any) -> None:
        raise not_supported(f"SummaryWriter.{name}()")

    return refuse


for _kind in _UNSUPPORTED.split():
    setattr(SummaryWriter, f"add_{_kind}", _refusal(f"add_{_kind}"))

"""Batches of images and Matplotlib's figures, as one PNG."""

from __future__ import annotations

import struct
import zlib
from typing import Any

import numpy as np

_COLOUR_TYPES = {3: 2, 4: 6}  # PNG's, by the number of channels


def tiled(array: np.ndarray, dataformats: str, per_row: int = 8) -> np.ndarray:
    """Bytes as [height, width, 3 or 4], with a batch in rows. Other dtypes go from 0 to 1."""
    axes = dataformats.upper()
    if len(axes) != array.ndim or "".join(sorted(axes)) not in ("HW", "CHW", "HNW", "CHNW"):
        raise ValueError(f"SummaryWriter: dataformats={dataformats!r} does not fit images of shape {list(array.shape)}")
    present = array.transpose([axes.index(axis) for axis in "NHWC" if axis in axes])
    batch = np.expand_dims(present, [dim for dim, axis in enumerate("NHWC") if axis not in axes])
    count, height, width, channels = batch.shape
    if channels not in (1, 3, 4) or not batch.size:
        raise ValueError(f"SummaryWriter: expected images of 1, 3 or 4 channels, got {axes} {list(array.shape)}")
    if batch.dtype != np.uint8:
        batch = (np.nan_to_num(batch.astype(np.float32)).clip(0, 1) * 255).astype(np.uint8)
    columns = min(count, per_row)
    cells = np.zeros((count + -count % columns, height, width, max(channels, 3)), np.uint8)
    cells[:count] = batch
    return cells.reshape(-1, columns, *cells.shape[1:]).swapaxes(1, 2).reshape(-1, columns * width, cells.shape[-1])


def drawn(figure: Any, close: bool) -> np.ndarray:
    """A figure's pixels, as [height, width, 3]."""
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    own_canvas, canvas = figure.canvas, FigureCanvasAgg(figure)
    canvas.draw()
    figure.set_canvas(own_canvas)
    if close:
        pyplot.close(figure)
    return np.asarray(canvas.buffer_rgba())[..., :3]


def png(pixels: np.ndarray) -> bytes:
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, _COLOUR_TYPES[channels], 0, 0, 0)
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # each starts with its filter: none
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)

"""Reading and writing images with Pillow, which torchvision depends on. Decoded ones have their channels last."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from numtorch import dtypes
from numtorch.aten.shape.cat import cat, stack
from numtorch.core import Device, Tensor
from numtorch.core.numpy_exchange import from_numpy
from numtorch.errors import lacking

_MODES = (None, "L", "LA", "RGB", "RGBA")  # by torchvision's numbers
_PNG_DEPTH = 24  # the header's byte for bits per sample. The next is the colour type, in which 0 is grey.


def _as_tensor(data: bytes) -> Tensor:
    return from_numpy(np.frombuffer(data, np.uint8).copy())


def _as_bytes(op: str, data: Tensor) -> bytes:
    if data.dtype is not dtypes.uint8 or data.ndim != 1 or not data.is_cpu:
        raise RuntimeError(f"{op}(): expected a vector of torch.uint8 on the CPU, got {data._spec}")
    return data.numpy().tobytes()


def read_file(filename: str) -> Tensor:
    try:
        data = Path(filename).read_bytes()
    except OSError as error:
        raise RuntimeError(str(error)) from error
    if not data:
        raise RuntimeError(f"read_file(): {filename!r} is empty")
    return _as_tensor(data)


def write_file(filename: str, data: Tensor) -> None:
    try:
        Path(filename).write_bytes(_as_bytes("write_file", data))
    except OSError as error:
        raise RuntimeError(str(error)) from error


def _pixels(image: Image.Image) -> Tensor:
    return from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def _png(image: Image.Image, mode: str | None) -> Tensor:
    if image.mode == "I;16":
        grey = _pixels(image)
        planes = [grey] * (3 if mode in ("RGB", "RGBA") else 1)
        return cat(planes + ([grey.new_full(grey.shape, 65535)] if mode in ("LA", "RGBA") else []))
    if mode not in ("L", "LA") or image.mode in ("1", "L", "LA"):
        return _pixels(image.convert(mode or ("L" if image.mode == "1" else image.mode)))
    # libpng rounds down, with weights in 15 bits.
    red, green, blue, alpha = _pixels(image.convert("RGBA")).int()
    return stack([(red * 9794 + green * 19234 + blue * 3740) >> 15, alpha][: len(mode)], 2).byte().permute(2, 0, 1)


def _decoded(op: str, formats: list[str], data: Tensor, number: int = 0, turns: bool = False) -> Tensor:
    if number not in range(len(_MODES)):
        raise RuntimeError(f"{op}(): there is no mode {number}")
    encoded, mode = _as_bytes(op, data), _MODES[number]
    try:
        image: Image.Image = Image.open(io.BytesIO(encoded), formats=formats)
        if (kind := image.format) == "GIF":
            frames = [_pixels(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]
            return stack(frames) if len(frames) > 1 else frames[0]
        if kind == "PNG" and encoded[_PNG_DEPTH] == 16 and encoded[_PNG_DEPTH + 1]:
            raise NotImplementedError(
                lacking("a decoder for 16-bit PNG with colour or alpha: Pillow keeps only 8 bits")
            )
        if kind in ("JPEG", "MPO") and mode in ("LA", "RGBA"):
            raise RuntimeError(f"{op}(): a JPEG has no alpha channel")
        if mode == "L":
            image.draft("L", None)  # a JPEG's own luminance
        image = ImageOps.exif_transpose(image) if turns and kind != "WEBP" else image
        if kind == "WEBP" and mode in ("L", "LA"):
            raise RuntimeError(f"{op}(): a WebP image cannot be read as grey")
        if image.mode == "CMYK" and mode is None:
            return 255 - _pixels(image)  # as the file holds them
        return _png(image, mode) if kind == "PNG" else _pixels(image.convert(mode or image.mode))
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        cause = "" if isinstance(error, Image.UnidentifiedImageError) else f": {error}"
        raise RuntimeError(f"{op}(): the data is no whole {' or '.join(formats)} image{cause}") from error


def decode_image(data: Tensor, mode: int, apply_exif_orientation: bool = False) -> Tensor:
    return _decoded("decode_image", ["JPEG", "PNG", "GIF", "WEBP"], data, mode, apply_exif_orientation)


def decode_jpeg(data: Tensor, mode: int, apply_exif_orientation: bool = False) -> Tensor:
    return _decoded("decode_jpeg", ["JPEG"], data, mode, apply_exif_orientation)


def decode_png(data: Tensor, mode: int, apply_exif_orientation: bool = False) -> Tensor:
    return _decoded("decode_png", ["PNG"], data, mode, apply_exif_orientation)


def decode_gif(data: Tensor) -> Tensor:
    return _decoded("decode_gif", ["GIF"], data)


def decode_webp(encoded_data: Tensor, mode: int) -> Tensor:
    return _decoded("decode_webp", ["WEBP"], encoded_data, mode)


def _encoded(op: str, kind: str, data: Tensor, **options: int) -> Tensor:
    if data.dtype is not dtypes.uint8 or data.ndim != 3 or len(data) not in (1, 3) or not data.numel():
        raise RuntimeError(f"{op}(): expected torch.uint8 of shape [1 or 3, H, W], got {data._spec}")
    file = io.BytesIO()
    Image.fromarray(data.permute(1, 2, 0).squeeze(2).contiguous().numpy(force=True)).save(file, kind, **options)
    return _as_tensor(file.getvalue())


def encode_jpeg(data: Tensor, quality: int) -> Tensor:
    return _encoded("encode_jpeg", "JPEG", data, quality=quality)


def encode_png(data: Tensor, compression_level: int) -> Tensor:
    if not 0 <= compression_level <= 9:
        raise RuntimeError(f"encode_png(): compression_level must be from 0 to 9, got {compression_level}")
    return _encoded("encode_png", "PNG", data, compress_level=compression_level)


def decode_jpegs_cuda(images: Sequence[Tensor], mode: int, device: Device) -> list[Tensor]:
    """The CPU decodes them."""
    return [decode_jpeg(each, mode).to(device) for each in images]


def encode_jpegs_cuda(images: Sequence[Tensor], quality: int) -> list[Tensor]:
    """The CPU encodes them."""
    return [encode_jpeg(each, quality).to(each.device) for each in images]


OPS = (
    read_file, write_file, decode_image, decode_jpeg, decode_png, decode_gif, decode_webp, encode_jpeg, encode_png,
    decode_jpegs_cuda, encode_jpegs_cuda,
)  # fmt: skip

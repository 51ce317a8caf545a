"""The files of TensorBoard's embedding projector."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from numtorch.utils.tensorboard import _pictures
from numtorch.utils.tensorboard._summaries import as_array


def _line(cells: Sequence[Any]) -> str:
    return "\t".join(re.sub(r"[\t\r\n]", " ", str(cell)) for cell in cells) + "\n"


def _sprite(images: np.ndarray) -> np.ndarray:
    """The images in a square grid."""
    side = math.ceil(math.sqrt(len(images)))
    return _pictures.tiled(np.pad(images, [(0, side**2 - len(images))] + [(0, 0)] * 3), "NCHW", side)


def write(root: Path, name: str, step: int, points: Any, labels: Any, header: Any, images: Any) -> None:
    points, images = as_array(points), None if images is None else as_array(images)
    if points.ndim != 2:
        raise ValueError(f"add_embedding(): expected a row for each point, got shape {list(points.shape)}")
    for what, given in (("labels", labels), ("images", images)):
        if given is not None and len(given) != len(points):
            raise ValueError(f"add_embedding(): there are {len(points)} points, but {len(given)} {what}")
    files = {"tensors.tsv": "".join(map(_line, points.tolist())).encode()}
    folder = f"{step:05}/{quote(name, safe=' ').replace('.', '%2E')}"
    settings = [f"tensor_name: {json.dumps(f'{name}:{step:05}', ensure_ascii=False)}"]
    settings.append(f'tensor_path: "{folder}/tensors.tsv"')
    if labels is not None:
        labels = labels.tolist() if hasattr(labels, "tolist") else labels
        rows = [[label] for label in labels] if header is None else [header, *labels]
        if any(len(row) != len(rows[0]) for row in rows):
            raise ValueError(f"add_embedding(): each label must have the header's {len(header)} columns")
        files["metadata.tsv"] = "".join(map(_line, rows)).encode()
        settings.append(f'metadata_path: "{folder}/metadata.tsv"')
    if images is not None:
        if images.ndim != 4:
            raise ValueError(f"add_embedding(): expected NCHW images, got shape {list(images.shape)}")
        files["sprite.png"] = _pictures.png(_sprite(images))
        size = f"single_image_dim: {images.shape[3]} single_image_dim: {images.shape[2]}"
        settings.append(f'sprite {{ image_path: "{folder}/sprite.png" {size} }}')
    (root / folder).mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        (root / folder / file).write_bytes(content)
    with open(root / "projector_config.pbtxt", "a+", encoding="utf-8") as config:
        config.seek(0)
        if (entry := f"embeddings {{ {' '.join(settings)} }}\n") not in config.read():
            config.write(entry)

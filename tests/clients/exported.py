"""Exporting other people's models. It runs on either library: `exported.py ACTION FOLDER MODEL...`.

The weights are random. Each model is exported at one size, and checked at another.
"""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers

DYNAMIC = torch.export.Dim.DYNAMIC
IS_SMALL = bool(os.environ.get("FEW_LAYERS"))


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(1000, 128), torch.nn.Linear(512, 10)
        self.lstm = torch.nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)

    def forward(self, input_ids, attention_mask):
        return self.head(self.lstm(self.table(input_ids))[0] * attention_mask[..., None])


def layers(count):
    return 2 if IS_SMALL else count


def minilm():
    sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    return transformers.BertModel(transformers.BertConfig(**sizes, num_hidden_layers=layers(6)))


def whisper():
    sizes = {"d_model": 384, "encoder_attention_heads": 6, "decoder_attention_heads": 6, "encoder_ffn_dim": 1536}
    return transformers.WhisperModel(
        transformers.WhisperConfig(**sizes, encoder_layers=layers(4), decoder_layers=1)
    ).encoder


def vit():
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    return transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, num_hidden_layers=layers(12)))


def tokens(batch, length):
    mask = torch.arange(length) < torch.tensor([length - 3 * row for row in range(batch)])[:, None]
    return {"input_ids": torch.randint(1000, (batch, length)), "attention_mask": mask.long()}


TEXT = tokens, {"input_ids": {0: DYNAMIC, 1: DYNAMIC}, "attention_mask": {0: DYNAMIC, 1: DYNAMIC}}
# How to make it, its inputs for a batch and a length, and their dynamic sizes.
MODELS = {
    "ResNet-18": (
        torchvision.models.resnet18,
        lambda n, length: {"x": torch.randn(n, 3, 4 * length, 224)},
        {"x": {0: DYNAMIC, 2: DYNAMIC}},
    ),
    "ViT": (vit, lambda n, _: {"pixel_values": torch.randn(n, 3, 224, 224)}, {"pixel_values": {0: DYNAMIC}}),
    "MiniLM": (minilm, *TEXT),
    "DistilGPT2": (
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=layers(6), use_cache=False)),
        *TEXT,
    ),
    "Whisper": (whisper, lambda n, _: {"input_features": torch.randn(n, 80, 3000)}, {"input_features": {0: DYNAMIC}}),
    "LSTM": (Recurrent, *TEXT),
}


def assert_close(got, want):
    got, want = ([np.asarray(x) for x in torch.utils._pytree.tree_leaves(each)] for each in (got, want))
    assert [x.shape for x in got] == [x.shape for x in want]
    error = max(np.abs(one - other).max() for one, other in zip(got, want, strict=True))
    assert error < 1e-4, error
    return float(error)


def run_onnx(path, inputs):
    import onnx
    import onnxruntime

    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path).run(None, {name: x.numpy() for name, x in inputs.items()})


def yolo(folder):
    (folder / "Ultralytics").mkdir()
    os.environ.update(YOLO_CONFIG_DIR=str(folder), YOLO_AUTOINSTALL="false")
    os.chdir(folder)
    import ultralytics

    ultralytics.settings.update(sync=False)
    model, x = ultralytics.YOLO("yolo11n.yaml", verbose=False), torch.rand(3, 3, 96, 160)
    path = model.export(format="onnx", dynamic=True, simplify=False, imgsz=64, verbose=False)
    scale = torch.tensor([160.0] * 4 + [1] * 80)[:, None]  # boxes are in pixels
    return assert_close(run_onnx(path, {"images": x})[0] / scale.numpy(), model.model.eval()(x)[0] / scale)


@torch.no_grad()
def main(action, folder, *names):
    for name in names:
        torch.manual_seed(0)
        if name == "YOLO":
            print(json.dumps({"model": name, "error": yolo(Path(folder))}))
            continue
        make, inputs, shapes = MODELS[name]
        model, example, other, path = make().eval(), inputs(2, 16), inputs(3, 56), Path(folder, name)
        start, error = time.perf_counter(), None
        if action == "save":
            torch.export.save(torch.export.export(model, (), example, dynamic_shapes=shapes), path.with_suffix(".pt2"))
            torch.save((other, torch.utils._pytree.tree_leaves(model(**other))), path.with_suffix(".pt"))
        elif action == "load":
            other, want = torch.load(path.with_suffix(".pt"))
            error = assert_close(torch.export.load(path.with_suffix(".pt2")).module()(**other), want)
        else:
            options = {"kwargs": example, "dynamic_shapes": shapes, "input_names": list(example), "verbose": False}
            torch.onnx.export(model, (), path.with_suffix(".onnx"), **options)
        seconds = time.perf_counter() - start
        if action != "save" and action != "load":
            np.savez(path.with_suffix(".npz"), **{key: x.numpy() for key, x in other.items()})
        if action == "onnx":
            error = assert_close(run_onnx(path.with_suffix(".onnx"), other), model(**other))
        print(json.dumps({"model": name, "seconds": seconds, "error": error}))


if __name__ == "__main__":
    warnings.filterwarnings("error", "the exported model is only right")
    main(*sys.argv[1:])

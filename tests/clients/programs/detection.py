"""The compiled half of torchvision, and ultralytics."""

import io
import itertools
import os

import numpy as np
import torch
import torchvision
from PIL import Image
from programs.vision import picture
from torchvision import ops
from torchvision.models import detection
from torchvision.transforms import v2


def boxes(count, extent, largest):
    corners = torch.rand(count, 2) * extent * 1.2 - 0.1 * extent
    return torch.cat([corners, corners + torch.rand(count, 2) * largest], 1)


def with_gradients(function, *inputs):
    result = function(*[each.requires_grad_() for each in inputs])
    return result, torch.autograd.grad(result, inputs, torch.randn(result.shape, dtype=result.dtype))


def refusal(function, *arguments):
    try:
        function(*arguments)
    except RuntimeError:
        return True
    return False


def case_suppression(folder):
    results = []
    for count, threshold, dtype in itertools.product(
        (0, 1, 255, 257, 1500), (0.0, 0.3, 0.7), (torch.float, torch.double)
    ):
        found, scores = boxes(count, 100, 40).round().to(dtype), torch.rand(count, dtype=dtype).round(decimals=2)
        results += [
            ops.nms(found, scores, threshold),
            ops.batched_nms(found, torch.randperm(count).to(dtype), torch.arange(count) % 3, threshold),
        ]
    with torch.autocast("cpu"):
        results.append(ops.nms(boxes(50, 20, 10).bfloat16(), torch.rand(50), 0.5))
    return results, refusal(ops.nms, torch.ones(3, 5), torch.ones(3), 0.5)


def case_rotated_boxes(folder):
    found = torch.rand(40, 5) * torch.tensor([10, 10, 8, 8, 360])
    found[:10] = found[:10].round().clamp(min=1) * torch.tensor([1, 1, 1, 1, 90])
    return ops.box_iou(found, found[5:], fmt="cxcywhr"), ops.box_iou(found[:0], found, fmt="cxcywhr")


def case_regions(folder):
    results = []
    for count, (height, width), dtype in itertools.product((0, 1, 37), [(1, 1), (13, 22)], (torch.float, torch.double)):
        rois = torch.cat([torch.randint(2, (count, 1)), boxes(count, 40, 45)], 1).to(dtype)
        functions = [
            *(
                lambda x, ratio=ratio, aligned=aligned, rois=rois: ops.roi_align(x, rois, (3, 2), 0.5, ratio, aligned)
                for ratio, aligned in itertools.product((-1, 1, 3), (False, True))
            ),
            lambda x, rois=rois: ops.roi_pool(x, rois, (3, 2), 0.5),
            lambda x, rois=rois: ops.ps_roi_align(x, rois, (3, 2), 0.5),
        ]
        results += [with_gradients(each, torch.randn(2, 18, height, width, dtype=dtype)) for each in functions]
        # At the image's last pixel, torchvision's gradient is not that of its result.
        results.append(ops.ps_roi_pool(torch.randn(2, 18, height, width, dtype=dtype), rois, (3, 2), 0.5))
    inside = torch.tensor([[0, 1.0, 2, 9, 7]])
    return results, with_gradients(lambda x: ops.ps_roi_pool(x, inside, 2), torch.randn(1, 8, 12, 12))


def case_deformable_convolution(folder):
    results = []
    for groups, parts, masks, batch in (1, 1, False, 2), (2, 3, True, 3), (6, 2, True, 1):
        settings = {"stride": (2, 1), "padding": (1, 0), "dilation": (2, 1)}
        inputs = [torch.randn(batch, 6, 9, 7), 2 * torch.randn(batch, 12 * parts, 4, 6)]
        inputs += [torch.randn(12, 6 // groups, 3, 2), torch.randn(12), *[torch.rand(batch, 6 * parts, 4, 6)] * masks]

        def convolve(x, offset, weight, bias, mask=None, settings=settings):
            return ops.deform_conv2d(x, offset, weight, bias, mask=mask, **settings)

        results.append(with_gradients(convolve, *inputs))
    return results, refusal(ops.deform_conv2d, torch.ones(1, 1, 5, 5), torch.ones(1, 18, 4, 4), torch.ones(1, 1, 3, 3))


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def case_image_files(folder):
    image, modes, results = picture(size=(21, 14)), ["UNCHANGED", "GRAY", "GRAY_ALPHA", "RGB", "RGBA"], {}
    see_through = Image.merge("RGBA", [*image.split(), picture(1, (21, 14)).convert("L")])
    deep = Image.fromarray(np.arange(0, 60000, 1000, dtype=np.uint16).reshape(6, 10))
    for source in image, see_through, see_through.convert("LA"), image.convert("L"), image.convert("1"), deep:
        for mode in modes[: 2 if source.mode == "1" else None]:  # torchvision gives those an alpha of 1 in 255
            results["png", source.mode, mode] = torchvision.io.decode_image(encoded(source, "PNG"), mode)
    for mode in "UNCHANGED", "RGB":
        results["palette", mode] = torchvision.io.decode_image(encoded(image.quantize(200), "PNG"), mode)
        results["webp", mode] = torchvision.io.decode_image(encoded(see_through, "WEBP", lossless=True), mode)
    for source, mode in itertools.product((image, image.convert("L")), ("UNCHANGED", "GRAY", "RGB")):
        results["jpeg", source.mode, mode] = torchvision.io.decode_jpeg(encoded(source, "JPEG"), mode)
    results["cmyk"] = torchvision.io.decode_jpeg(encoded(image.convert("CMYK"), "JPEG"))
    for orientation in range(1, 9):
        (exif := Image.Exif())[274] = orientation
        results[orientation] = torchvision.io.decode_image(encoded(image, "JPEG", exif=exif), "RGB", True)
    frames = encoded(image, "GIF", save_all=True, append_images=[picture(2, (21, 14))])
    results["gif"] = [torchvision.io.decode_image(each) for each in (frames, encoded(image, "GIF"))]
    pixels = results["png", "RGB", "RGB"]
    torchvision.io.write_png(pixels, folder / "é.png")
    results["written"] = torchvision.io.read_image(folder / "é.png"), v2.functional.jpeg(pixels, 60)
    damaged = [encoded(image, "PNG")[:60], encoded(image, "JPEG")[:200], torch.ones(99, dtype=torch.uint8)]
    results["refused"] = [refusal(torchvision.io.decode_image, each) for each in (*damaged, str(folder / "none"))]
    return results


def case_mask_rcnn(folder):
    options = {"min_size": 64, "max_size": 96, "rpn_post_nms_top_n_test": 20, "box_batch_size_per_image": 16}
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    model = detection.MaskRCNN(backbone, 3, box_detections_per_img=5, **options).double()
    image = v2.functional.to_dtype(v2.functional.to_image(picture()), torch.double, scale=True)
    target = {"boxes": torch.tensor([[5.0, 8, 50, 60]]).double(), "labels": torch.tensor([1]), "masks": image[:1] > 0.5}
    losses = model([image], [target])
    sum(losses.values()).backward()
    return losses, backbone.fpn.layer_blocks[0][0].bias.grad, model.eval()([image])


def case_ultralytics(folder):
    (folder / "Ultralytics").mkdir()
    (folder / "Ultralytics" / "Arial.ttf").touch()  # or it downloads the font
    os.environ.update(YOLO_CONFIG_DIR=str(folder), YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    import ultralytics

    ultralytics.settings.update(sync=False, tensorboard=False)
    for kind in "images", "labels":
        (folder / kind).mkdir()
    for number in range(4):
        picture(number, (64, 64)).save(folder / "images" / f"{number}.png")
        (folder / "labels" / f"{number}.txt").write_text(f"{number % 2} 0.5 0.4 0.5 0.6")
    (folder / "data.yaml").write_text(f"path: {folder}\ntrain: images\nval: images\nnames: [a, b]")
    model = ultralytics.YOLO("yolo11n.yaml")
    options = {"epochs": 1, "imgsz": 64, "batch": 4, "workers": 0, "plots": False, "amp": False, "verbose": False}
    model.train(data=folder / "data.yaml", project=folder, **options)
    found = model.predict(picture(), imgsz=64, conf=1e-6, max_det=3, verbose=False)[0].boxes
    return dict(model.trainer.label_loss_items(model.trainer.tloss)), found.conf, found.xyxyn.shape

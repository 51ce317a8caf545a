"""timm, and the Python half of torchvision."""

import copy
import struct

import numpy as np
import timm
import timm.optim
import torch
import torchvision
from PIL import Image
from torchvision import transforms, tv_tensors
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.transforms import v2


def picture(seed=0, size=(96, 72)):
    blots = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(blots).resize(size, Image.Resampling.BICUBIC)


def train(model, optimizer, images):
    losses = []
    for _ in range(2):
        loss = torch.nn.functional.cross_entropy(model(images), torch.arange(len(images)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def case_timm_resnet(folder):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([prepare(picture(seed)) for seed in range(2)])
    with torch.inference_mode():
        logits = model(images)
    model.reset_classifier(3)
    # The stem's gradient is so large that one ReLU input rounded across zero moves the next loss by over 1e-3, even
    # between PyTorch's own two convolutions. So the stem learns only in float64.
    wide = copy.deepcopy(model).double()
    timm.utils.freeze(model, ["conv1", "bn1"], include_bn_running_stats=False)
    losses = [
        train(each.train(), timm.optim.create_optimizer_v2(each, "sgd", lr=1e-3), inputs)
        for each, inputs in ((model, images), (wide, images.double()))
    ]
    return {"logits": logits, "top": logits.topk(5).indices, "losses": losses}


def case_timm_vit(folder):
    model = timm.create_model("vit_tiny_patch16_224", num_classes=10, img_size=64)
    images, average = torch.randn(2, 3, 64, 64), timm.utils.ModelEmaV3(model, decay=0.5)
    logits = model(images)
    losses = train(model, timm.optim.create_optimizer_v2(model, "adamw", lr=1e-5, weight_decay=0.05), images)
    average.update(model)
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    again = timm.create_model("vit_tiny_patch16_224", num_classes=10, img_size=64)
    timm.models.load_checkpoint(again, str(folder / "model.safetensors"))
    return {"logits": logits, "losses": losses, "average": average(images), "loaded": again(images)}


def case_timm_optimizers(folder):
    results = {}
    for name in ("lion", "lamb", "adan", "nadamw", "rmsproptf", "adabelief", "adopt", "sgdw", "madgrad"):
        model = torch.nn.Linear(4, 3)
        train(model, timm.optim.create_optimizer_v2(model, name, lr=0.1, weight_decay=0.1), torch.randn(3, 4))
        results[name] = model.weight
    return results


def case_classifiers(folder):
    results, images = {}, torch.randn(2, 3, 64, 64)
    for name in ("resnet18", "mobilenet_v3_small", "shufflenet_v2_x0_5", "squeezenet1_1"):
        model = torchvision.models.get_model(name, num_classes=5)
        for module in model.modules():
            module.train(isinstance(module, torch.nn.BatchNorm2d))
        results[name] = model(images)
    return results


def case_weights_from_a_url(folder):
    torch.save(torchvision.models.squeezenet1_1().state_dict(), folder / "weights.pth")
    torch.hub.set_dir(folder / "hub")
    weights = torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    weights.value.url = (folder / "weights.pth").as_uri()
    model = torchvision.models.squeezenet1_1(weights=weights).eval()
    return {"logits": model(weights.transforms()(picture())[None]), "kept": len([*folder.glob("hub/checkpoints/*")])}


def case_feature_extractor(folder):
    extractor = create_feature_extractor(torchvision.models.resnet18(), {"layer1": "early", "avgpool": "late"})
    return copy.deepcopy(extractor).eval()(torch.randn(1, 3, 32, 32))


def augmentations(lib):
    return [
        lib.RandomResizedCrop(32), lib.RandomHorizontalFlip(1), lib.RandomCrop(64, padding=4),
        lib.Resize(40), lib.CenterCrop(50), lib.ColorJitter(0.3, 0.3, 0.3, 0.1), lib.GaussianBlur(5),
        lib.RandomAffine(20, (0.1, 0.1), interpolation=transforms.InterpolationMode.BILINEAR), lib.Grayscale(3),
        lib.RandomPerspective(p=1), lib.RandomAdjustSharpness(2, 1), lib.RandomAutocontrast(1),
    ]  # fmt: skip


def case_transforms(folder):
    image = transforms.ToTensor()(picture())
    for_images_alone = transforms.RandomErasing(1), transforms.Pad(4, padding_mode="reflect")
    results = {"tensors": [step(image) for step in (*augmentations(transforms), *for_images_alone)]}
    steps = transforms.Compose([transforms.RandAugment(), *augmentations(transforms)[:2], transforms.ToTensor()])
    grid = torchvision.utils.make_grid([steps(picture(seed)) for seed in range(4)], nrow=2)
    return results | {"normalised": transforms.Normalize(0.5, 0.25)(grid), "image": np.array(v2.ToPILImage()(image))}


def case_transforms_v2(folder):
    """Boxes and masks are subclasses of Tensor, and follow their image."""
    pixels = v2.ToImage()(picture())
    sample = {
        "image": v2.ToDtype(torch.float32, scale=True)(pixels),
        "boxes": tv_tensors.BoundingBoxes([[10.0, 12, 60, 50], [30, 5, 90, 40]], format="XYXY", canvas_size=(72, 96)),
        "mask": tv_tensors.Mask(pixels[0] // 64),
    }
    moved = [step(sample) for step in augmentations(v2)]
    return {
        "samples": moved,
        "classes": [type(each).__name__ for each in moved[0].values()],
        "bytes": [step(pixels) for step in (v2.RandomEqualize(1), v2.RandomPosterize(3, 1), v2.Pad(2))],
        "mixed": v2.MixUp(alpha=1e6, num_classes=3)(torch.zeros(2, 3, 4, 4), torch.tensor([0, 2]))[1].round(decimals=2),
        "overlap": torchvision.ops.box_iou(sample["boxes"], moved[1]["boxes"]),
    }


def case_datasets(folder):
    for number in range(6):
        (folder / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        picture(number).save(folder / "photos" / "ab"[number % 2] / f"{number}.png")
    steps = transforms.Compose([transforms.RandomCrop(16), transforms.ToTensor()])
    photos = torchvision.datasets.ImageFolder(folder / "photos", steps)
    (raw := folder / "MNIST" / "raw").mkdir(parents=True)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 2, 28, 28) + bytes(range(196)) * 8)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 2) + bytes([7, 1]))
    digits = torchvision.datasets.MNIST(folder, transform=transforms.ToTensor())
    return {
        "photos": list(torch.utils.data.DataLoader(photos, batch_size=3, shuffle=True, num_workers=2)),
        "digits": list(torch.utils.data.DataLoader(digits, batch_size=2)),
    }

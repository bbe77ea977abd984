"""Images with masks: files beside Pillow, transforms beside torchvision, losses beside PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional
from torchvision.tv_tensors import Mask

from .case import gives, refused, scores
from .case import put as put_bytes
from .images import encoded, picture, planes

Table = dict[str, Any]
Cases = Iterator[Table]
NO_CLASS = -100
COLOURS = [[0, 0, 0], [128, 0, 0], [0, 128, 0]]


def table(path: str, **keys: object) -> Table:
    return {"plugin": "image-masks", "path": path, **keys}


def put(path: str, image: Image.Image, kind: str = "PNG", **options: object) -> None:
    put_bytes(path, encoded(image, kind, **options))


def grey(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.astype(np.uint8))


def paletted(values: np.ndarray) -> Image.Image:
    image = grey(values)
    image.putpalette(np.resize(COLOURS, 3 * (values.max() + 1)).tolist())
    return image


def layouts(random: np.random.Generator) -> Cases:
    images = [picture(random, 8, 9 + nth) for nth in range(2)]
    classes = [random.integers(0, 3, (8, 9 + nth)) for nth in range(2)]
    binary = [mask % 2 for mask in classes]
    edged = [np.where(random.random(mask.shape) < 0.2, 255, mask) for mask in classes]
    unedged = [np.where(mask == 255, NO_CLASS, mask) for mask in edged]

    def lay_out(
        image_name: str, mask_name: str, masks: list[Image.Image], kind: str = "PNG"
    ) -> None:
        for stem, image, mask in zip(["a.1", "b 2"], images, masks, strict=True):
            put(image_name.format(stem), image)
            put(mask_name.format(stem), mask, kind)

    def reads(name: str, target: list[np.ndarray], names: list[str], **keys: object) -> Table:
        inputs = [planes(image) for image in images]
        return gives(name, table(name, **keys), input=inputs, target=target, classes=names)

    two, three = ["0", "1"], ["0", "1", "2"]
    for name, masks, target, names in [
        ("grey", [grey(mask) for mask in edged], unedged, three),
        ("two-bit palette", [paletted(mask) for mask in classes], classes, three),
        ("deep", [Image.fromarray(mask.astype(np.uint16)) for mask in classes], classes, three),
        ("grey as colour", [grey(mask).convert("RGB") for mask in classes], classes, three),
        ("black and white", [grey(mask * 255) for mask in binary], binary, two),
        ("one bit", [Image.fromarray(mask == 1) for mask in binary], binary, two),
    ]:
        lay_out(name + "/images/{}.png", name + "/masks/{}.png", masks)
        yield reads(name, target, names)

    lay_out("voc/JPEGImages/{}.jpg", "voc/SegmentationClass/{}.png", list(map(paletted, edged)))
    put("voc/JPEGImages/unmasked.jpg", images[0])
    put_bytes("voc/sets/val.txt", "\ufeffa.1\r\nb 2\r\n\r\n")
    names = ["background", "cat", "犬"]
    yield reads("voc", unedged, names, list="sets/val.txt", classes=names)
    yield refused("no mask", table("voc"), "unmasked.jpg has no mask", "1 of 3", "`list`")
    put_bytes("voc/sets/wrong.txt", "#Image CLASS-ID\na.1 7 1\nc 3 1\n")
    yield refused("no image", table("voc", list="sets/wrong.txt"), "wrong.txt:3", "no image `c`")

    trimaps = [grey(mask + 1) for mask in classes]
    lay_out("pets/images/{}.jpg", "pets/annotations/trimaps/{}.png", trimaps)
    put_bytes("pets/annotations/trimaps/._a.1.png", "litter")
    pets = [np.array([1, 0, NO_CLASS])[mask] for mask in classes]
    yield reads("pets", pets, two, values=[2, 1], ignore=3)
    yield reads("pets", pets, two, values=[2, 1], ignore_others=True)

    cars = list(map(paletted, binary))
    lay_out("carvana/train/{}.jpg", "carvana/train_masks/{}_mask.gif", cars, "GIF")
    yield reads("carvana", binary, two, images="train", masks="train_masks")
    yield refused("no folder", table("carvana"), "`images`", "JPEGImages")

    plain = list(map(grey, classes))
    lay_out("city/images/x/{}_left.png", "city/masks/x/{}_ids.png", plain)
    yield reads("city", classes, three, image_suffix="_left", mask_suffix="_ids")
    for name, mask_name in [("mixed", "{}_mask.png"), ("namesakes", "{}.png")]:
        lay_out(name + "/{}.jpg", f"{name}/{mask_name}", plain)
        yield reads(name, classes, three, images=".", masks=".")

    painted = [paletted(mask).convert("RGB") for mask in classes]
    lay_out("painted/images/{}.png", "painted/masks/{}.png", painted)
    yield reads("painted", classes, three, colors=COLOURS)
    yield refused("colours", table("painted"), "masks/a.1.png", "set `colors`")
    yield refused("a stray colour", table("painted", colors=COLOURS[:2]), "[0, 128, 0]")

    halves = [(np.indices(mask.shape)[1] > 3).astype(int) for mask in classes]
    lay_out("lossy/images/{}.png", "lossy/masks/{}.jpg", [grey(255 * it) for it in halves], "JPEG")
    yield reads("lossy", halves, two)
    yield refused("lossy classes", table("lossy", classes=three), "save masks as PNG")

    yield refused("out of range", table("grey", classes=two), "masks/a.1.png", "is 2", "2 classes")
    yield refused("a new class", table("grey"), "is 2", train=table("one bit"))
    lay_out("sizes/images/{}.png", "sizes/masks/{}.png", plain[::-1])
    yield refused("another size", table("sizes"), "masks/a.1.png is 10", "image is 9")


def transforms(random: np.random.Generator) -> Cases:
    # Every pixel has a class of its own, which is also its grey.
    pixels = random.permutation(11 * 18).reshape(11, 18)
    for nth in range(8):
        put(f"moved/images/{nth}.png", grey(pixels))
        put(f"moved/masks/{nth}.png", grey(pixels))
    mask = Mask(pixels.astype(np.int16))

    def moved(*steps: Table) -> Table:
        return table("moved", channels=1, transforms=list(steps))

    def like(expected: torch.Tensor, plugin: str, **keys: object) -> Table:
        target = [expected.numpy()] * 8
        return gives(f"{plugin} {keys}", moved({"plugin": plugin, **keys}), target=target)

    exact = InterpolationMode.NEAREST_EXACT
    for size in [[5, 7], [23, 40], 8]:
        yield like(functional.resize(mask, size, exact), "resize", size=size)
    yield like(functional.horizontal_flip(mask), "flip", probability=1)
    yield like(functional.vertical_flip(mask), "flip", probability=1, axis="vertical")
    yield like(functional.center_crop(mask, [4, 7]), "crop", size=[4, 7], center=True)
    yield like(functional.pad(mask, [2], NO_CLASS), "crop", size=[15, 22], padding=2)
    middle = functional.resize(functional.crop(mask, 0, 3, 11, 11), [7, 7], exact)
    yield like(middle, "random-resized-crop", size=7, scale=[1, 1], ratio=[1, 1])
    yield like(functional.rotate(mask, 23, fill=NO_CLASS), "rotate", degrees=[23, 23])
    yield like(mask, "blur", kernel=3)
    yield like(mask, "erase", probability=1)
    yield like(mask, "normalize", mean=3)

    for step in [
        {"plugin": "flip"},
        {"plugin": "crop", "size": 6},
        # At this size no centre lies on the edge between two pixels.
        {"plugin": "random-resized-crop", "size": 32, "filter": "nearest"},
    ]:
        yield {**gives(f"one draw for {step}", moved(step)), "alike": ["input", "target"]}
    both = {"plugin": "flip", "field": ["input", "target"]}
    yield refused("a draw each", moved(both), "moves with `input`")
    for plugin in ["mixup", "cutmix"]:
        yield refused(plugin, moved({"plugin": plugin}), "as a mask does")


def focal(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    surprise = cross_entropy(output, target, reduction="none")[target != NO_CLASS]
    return ((1 - (-surprise).exp()) ** 2 * surprise).mean()


def figures(output: torch.Tensor, target: torch.Tensor) -> dict[str, float]:
    actual, predicted = target[target != NO_CLASS], output.argmax(1)[target != NO_CLASS]
    pairs = [(actual == nth, predicted == nth) for nth in range(3)]
    ious = {f"iou_{nth}": float((a & b).sum() / (a | b).sum()) for nth, (a, b) in enumerate(pairs)}
    right = float((actual == predicted).float().mean())
    return {**ious, "mean_iou": sum(ious.values()) / 3, "pixel_accuracy": right, "accuracy": right}


def losses(random: np.random.Generator) -> Cases:
    pixels, classes = random.integers(0, 256, (6, 4, 5)), random.integers(0, 3, (6, 4, 5))
    classes[random.random(classes.shape) < 0.3] = 255
    # A whole micro-batch has no pixel that counts.
    classes[2:4] = 255
    for nth in range(6):
        put(f"scored/images/{nth}.png", grey(pixels[nth]))
        put(f"scored/masks/{nth}.png", grey(classes[nth]))
    steps = [{"plugin": "crop", "size": [4, 5]}, {"plugin": "normalize", "std": 255}]
    inputs = torch.tensor(pixels / 255, dtype=torch.float32).flatten(1)
    target = torch.tensor(np.where(classes == 255, NO_CLASS, classes))

    weights = [0.5, 1.0, 2.0]
    variants: list[tuple[Table, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]] = [
        ({"plugin": "cross-entropy"}, cross_entropy),
        (
            {"plugin": "cross-entropy", "weights": weights, "smoothing": 0.1},
            partial(cross_entropy, weight=torch.tensor(weights), label_smoothing=0.1),
        ),
        ({"plugin": "focal"}, focal),
    ]
    for keys, loss in variants:
        torch.manual_seed(0)
        layer = torch.nn.Linear(20, 60)
        save_file(layer.state_dict(prefix="layers.0."), "start.safetensors")
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
        for _ in range(5):
            optimizer.zero_grad()
            loss(layer(inputs).view(6, 3, 4, 5), target).backward()
            optimizer.step()
        output = layer(inputs).view(6, 3, 4, 5).detach()
        rest = {
            "model": {"plugin": "mlp", "hidden": [], "weights": "start.safetensors"},
            "loss": keys,
            "metrics": [{"plugin": "iou"}],
            "optimizer": {"kind": "sgd", "lr": 0.5},
            "train": {"epochs": 5, "batch": 6, "micro_batch": 2},
            "sampler": {"plugin": "sequential"},
        }
        expected = {"loss": float(loss(output, target)), **figures(output, target)}
        yield scores(str(keys), table("scored", channels=1, transforms=steps), rest, expected)


def doubtful_values(random: np.random.Generator) -> Cases:
    soft = np.repeat([[0] * 8 + list(range(15, 255, 20)) + [255] * 8], 4, 0)
    sparse = np.repeat([[0] * 9 + [128] * 9 + [255] * 10], 4, 0)
    for name, mask in {"soft": soft, "sparse": sparse}.items():
        put(f"{name}/images/0.png", picture(random, 4, 28))
        put(f"{name}/masks/0.png", grey(mask))
    for keys in [{}, {"classes": ["off", "on"]}]:
        yield refused(f"soft edges with {keys}", table("soft", **keys), "threshold = 128")
    yield gives("a threshold", table("soft", threshold=128), target=[(soft >= 128).astype(int)])
    yield refused("values far apart", table("sparse"), "values = [0, 128, 255]", "ignore = 255")
    yield gives("listed values", table("sparse", values=[0, 128, 255]), target=[sparse // 127])


def cases(random: np.random.Generator) -> Cases:
    for part in [layouts, doubtful_values, transforms, losses]:
        yield from part(random)

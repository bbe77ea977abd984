"""timm and torchvision on recipe.toml, and then on from its best epoch. Prints the accuracy."""

import copy
import sys
import tomllib
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data.mixup import Mixup
from timm.optim._optim_factory import create_optimizer_v2
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

PATH = Path(sys.argv[1])
CONFIG = tomllib.loads(PATH.read_text())


def loader(part: str, transforms: list[Any]) -> DataLoader[Any]:
    images = ImageFolder(PATH.parent / CONFIG["data"][part]["path"], v2.Compose(transforms))
    return DataLoader(images, CONFIG["train"]["batch"], shuffle=part == "train")


def main() -> None:
    torch.manual_seed(CONFIG["seed"])
    crop, _flip, augment, normalize, erase, mix = CONFIG["data"]["train"]["transforms"]
    resize, centre, _ = CONFIG["data"]["eval"]["transforms"]
    scaled = [
        v2.PILToTensor(),
        v2.ToDtype(torch.float32),
        v2.Normalize(normalize["mean"], normalize["std"]),
    ]
    augmented = [
        v2.RandomResizedCrop(crop["size"], crop["scale"]),
        v2.RandomHorizontalFlip(),
        v2.RandAugment(magnitude=augment["magnitude"], interpolation=v2.InterpolationMode.BILINEAR),
    ]
    train = loader("train", [*augmented, *scaled, v2.RandomErasing(erase["probability"])])
    held_out = loader("eval", [v2.Resize(resize["size"]), v2.CenterCrop(centre["size"]), *scaled])
    mixup = Mixup(mix["alpha"], label_smoothing=CONFIG["loss"]["smoothing"], num_classes=10)
    model = timm.create_model(
        "resnet18.a1_in1k",
        pretrained=True,
        num_classes=10,
        drop_path_rate=CONFIG["model"]["drop_path"],
    )
    settings = CONFIG["optimizer"]
    optimizer = create_optimizer_v2(
        model, "adamw", weight_decay=settings["weight_decay"], layer_decay=settings["layer_decay"]
    )

    def epoch(number: int, lr: float) -> float:
        model.train()
        for step, batch in enumerate(train, number * len(train) + 1):
            for group in optimizer.param_groups:
                group["lr"] = lr * group["lr_scale"] * min(1, step / len(train))
            images, targets = mixup(*batch)
            optimizer.zero_grad()
            cross_entropy(model(images), targets).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            return float(torch.cat([model(x).argmax(1) == y for x, y in held_out]).float().mean())

    best, saved = -1.0, (0, model.state_dict(), optimizer.state_dict())
    for number in range(CONFIG["train"]["epochs"]):
        if (accuracy := epoch(number, settings["lr"])) > best:
            best, saved = (
                accuracy,
                copy.deepcopy((number + 1, model.state_dict(), optimizer.state_dict())),
            )
    model.load_state_dict(saved[1])
    optimizer.load_state_dict(saved[2])
    print([epoch(number, float(sys.argv[2])) for number in range(saved[0], int(sys.argv[3]))][-1])


if __name__ == "__main__":
    main()

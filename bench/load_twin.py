"""The twin of loading*.toml: a DataLoader with torchvision, whose batches nothing consumes."""

import sys
import tomllib
import warnings
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, default_collate
from torchvision import datasets, io
from torchvision.transforms import v2

from stretch import serve, time_steps


def read_config(name: str) -> tuple[dict[str, Any], int]:
    """Its transforms by plugin, and its batch size."""
    config = tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text())
    transforms = {it["plugin"]: it for it in config["data"]["train"]["transforms"]}
    return transforms, config["train"]["batch"]


def decode(path: str) -> Tensor:
    image: Tensor = io.decode_jpeg(io.read_file(path), io.ImageReadMode.RGB)
    return image


def photos(folder: str, decoder: str, config: str = "loading") -> datasets.ImageFolder:
    tables, _ = read_config(config)
    crop, normalize = tables["random-resized-crop"], tables["normalize"]
    is_pil = decoder == "PIL"
    # Pixels stay bytes for as long as they can.
    transforms = [
        v2.RandomResizedCrop(crop["size"]),
        v2.RandomHorizontalFlip(),
        *[v2.RandAugment(interpolation=v2.InterpolationMode.BILINEAR)] * ("rand-augment" in tables),
        *[v2.PILToTensor()] * is_pil,
        v2.ToDtype(torch.float32),
        v2.Normalize(normalize["mean"], normalize["std"], inplace=True),
    ]
    if "erase" in tables:
        transforms.append(v2.RandomErasing(tables["erase"]["probability"], inplace=True))
    read = datasets.folder.pil_loader if is_pil else decode
    return datasets.ImageFolder(folder, v2.Compose(transforms), loader=read)


def speed(seconds: float, decoder: str, workers: int, config: str = "loading") -> float:
    images, (tables, size) = photos(sys.argv[1], decoder, config), read_config(config)

    def collate(samples: list[tuple[Tensor, int]]) -> object:
        batch = default_collate(samples)
        if "mixup" in tables:
            return v2.MixUp(alpha=tables["mixup"]["alpha"], num_classes=2)(*batch)
        return batch

    # One endless epoch, so that the workers never start again.
    sampler = RandomSampler(images, num_samples=sys.maxsize)
    loader = DataLoader(images, size, sampler=sampler, num_workers=workers, collate_fn=collate)
    # Workers finish their batches together, so only whole turns of them are timed.
    sizes = (len(batch) for batch, _labels in loader)
    turns = (sum(islice(sizes, max(1, workers))) for _ in count())
    return time_steps(turns, seconds, settle=lambda: None)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    serve(speed)

"""The twin of loading.toml: a DataLoader with torchvision, whose batches nothing consumes."""

import sys
import tomllib
import warnings
from itertools import count, islice
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler
from torchvision import datasets, io
from torchvision.transforms import v2

from stretch import serve, time_steps

CONFIG = tomllib.loads(Path(__file__).with_name("loading.toml").read_text())


def decode(path: str) -> Tensor:
    image: Tensor = io.decode_jpeg(io.read_file(path), io.ImageReadMode.RGB)
    return image


def photos(folder: str, decoder: str) -> datasets.ImageFolder:
    crop, _flip, normalize = CONFIG["data"]["train"]["transforms"]
    is_pil = decoder == "PIL"
    # Pixels stay bytes for as long as they can.
    transforms = [
        v2.RandomResizedCrop(crop["size"]),
        v2.RandomHorizontalFlip(),
        *[v2.PILToTensor()] * is_pil,
        v2.ToDtype(torch.float32),
        v2.Normalize(normalize["mean"], normalize["std"], inplace=True),
    ]
    read = datasets.folder.pil_loader if is_pil else decode
    return datasets.ImageFolder(folder, v2.Compose(transforms), loader=read)


def speed(seconds: float, decoder: str, workers: int) -> float:
    images = photos(sys.argv[1], decoder)
    # One endless epoch, so that the workers never start again.
    sampler = RandomSampler(images, num_samples=sys.maxsize)
    loader = DataLoader(images, CONFIG["train"]["batch"], sampler=sampler, num_workers=workers)
    # Workers finish their batches together, so only whole turns of them are timed.
    sizes = (len(batch) for batch, _labels in loader)
    turns = (sum(islice(sizes, max(1, workers))) for _ in count())
    return time_steps(turns, seconds, settle=lambda: None)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    serve(speed)

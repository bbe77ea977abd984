"""Trains the PyTorch twin of a benchmark config, and writes `summary.json` as `trainer` does."""

import argparse
import gzip
import json
import math
import time
import tomllib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from twins import Cnn, Mlp

# `trainer` leaves the same steps out of its own figure.
UNTIMED_STEPS = 3


def read_idx(folder: Path, name: str) -> Tensor:
    plain = folder / name
    with plain.open("rb") if plain.exists() else gzip.open(folder / f"{name}.gz") as file:
        axes = file.read(4)[3]
        shape = [int.from_bytes(file.read(4)) for _ in range(axes)]
        return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8).view(shape)


def load(folder: Path, data: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The whole split in one tensor, normalized before the clock starts."""
    (normalize,) = data["transforms"]
    images = read_idx(folder, f"{data['split']}-images-idx3-ubyte").unsqueeze(1).float()
    labels = read_idx(folder, f"{data['split']}-labels-idx1-ubyte").long()
    return images.sub_(normalize["mean"]).div_(normalize["std"]), labels


def build(model: dict[str, Any], image: torch.Size, classes: int) -> nn.Module:
    settings = {key: value for key, value in model.items() if key != "plugin"}
    if model["plugin"] == "mlp":
        return Mlp(math.prod(image), classes, **settings)
    twin = Cnn(image, classes, **settings)
    twin.to(memory_format=torch.channels_last)
    return twin


def shuffled_batches(samples: int, batch: int) -> Iterator[Tensor]:
    while True:
        yield from torch.split(torch.randperm(samples), batch)


def samples_per_second(config: dict[str, Any], folder: Path) -> float:
    torch.manual_seed(config["seed"])
    images, labels = load(folder, config["data"]["train"])
    model = build(config["model"], images.shape[1:], int(labels.max()) + 1)
    settings = {key: value for key, value in config["optimizer"].items() if key != "kind"}
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **settings)
    batches = shuffled_batches(len(images), config["train"]["batch"])

    def train(steps: int) -> int:
        samples = 0
        for batch in islice(batches, steps):
            loss = functional.cross_entropy(model(images.index_select(0, batch)), labels[batch])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            samples += len(batch)
        return samples

    train(UNTIMED_STEPS)
    start = time.perf_counter()
    return train(config["train"]["max_steps"] - UNTIMED_STEPS) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True, help="the folder of IDX files")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    speed = samples_per_second(tomllib.loads(args.config.read_text()), args.data)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "summary.json").write_text(json.dumps({"samples_per_second": speed}))


if __name__ == "__main__":
    main()

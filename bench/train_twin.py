"""Trains the PyTorch twin of a benchmark config, and writes `summary.json` as `trainer` does."""

import argparse
import gzip
import json
import math
import time
import tomllib
from collections.abc import Iterator
from contextlib import nullcontext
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


def shuffled_batches(samples: int, batch: int, device: str) -> Iterator[Tensor]:
    while True:
        yield from torch.split(torch.randperm(samples, device=device), batch)


def samples_per_second(config: dict[str, Any], folder: Path, device: str, precision: str) -> float:
    torch.manual_seed(config["seed"])
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    images, labels = (tensor.to(device) for tensor in load(folder, config["data"]["train"]))
    model = build(config["model"], images.shape[1:], int(labels.max()) + 1).to(device)
    settings = {key: value for key, value in config["optimizer"].items() if key != "kind"}
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **settings)
    batches = shuffled_batches(len(images), config["train"]["batch"], device)
    autocast = torch.autocast(device, torch.bfloat16) if precision == "bf16" else nullcontext()

    def train(steps: int) -> int:
        samples = 0
        for batch in islice(batches, steps):
            with autocast:
                loss = functional.cross_entropy(model(images.index_select(0, batch)), labels[batch])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            samples += len(batch)
        # A GPU may still be at work until a value is read back.
        loss.item()
        return samples

    train(UNTIMED_STEPS)
    start = time.perf_counter()
    return train(config["train"]["max_steps"] - UNTIMED_STEPS) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True, help="the folder of IDX files")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["f32", "tf32", "bf16"], default="f32")
    parser.add_argument("--steps", type=int, help="in place of the config's")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    torch.set_num_threads(args.threads or torch.get_num_threads())
    config = tomllib.loads(args.config.read_text())
    config["train"]["max_steps"] = args.steps or config["train"]["max_steps"]
    speed = samples_per_second(config, args.data, args.device, args.precision)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "summary.json").write_text(json.dumps({"samples_per_second": speed}))


if __name__ == "__main__":
    main()

"""Takes one step of a benchmark's job, as a PyTorch user would, and prints the seconds until then.

With `fit`, that leaves a run folder whose config can be timed as any other.
"""

import argparse
import time
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset, default_collate

import trainer
import zoo_models
from compare import HERE
from faults.events import EventLog

SAMPLES = 256
Loss = Callable[[Tensor, Tensor], Tensor]


def dataset_of(name: str) -> Dataset[Any]:
    if name in zoo_models.TIMM:
        return TensorDataset(torch.randn(SAMPLES, 3, 224, 224), torch.randint(1000, [SAMPLES]))
    if name == "distilbert":
        return TensorDataset(torch.randint(30522, [SAMPLES, 128]), torch.randint(2, [SAMPLES]))
    return TensorDataset(*torch.randint(49152, [2, SAMPLES, 256]))


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), target.flatten())


def binary_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits[:, 0], target.float())


def by_fit(model: nn.Module, data: Dataset[Any], loss: Loss, config: Path, out: Path) -> float:
    given = tomllib.loads(config.read_text())
    given["optimizer"].pop("groups", None)
    tables = {"optimizer": given["optimizer"], "train": given["train"] | {"max_steps": 1}}
    log, began = EventLog(out / "events.jsonl"), time.time()
    trainer.fit(model, data, loss=loss, config=tables, out=out, device="cpu")
    log.read()
    return float(log.find("step")[0].time - began)


def by_compile(model: nn.Module, data: Dataset[Any], config: Path) -> float:
    size = tomllib.loads(config.read_text())["train"]["batch"]
    began = time.time()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    inputs, target = default_collate([data[nth] for nth in range(size)])
    cross_entropy(torch.compile(model)(inputs), target).backward()  # type: ignore[no-untyped-call]
    optimizer.step()
    return time.time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a model of the zoo, or with --photos a decoder")
    parser.add_argument("--photos", help="the folder of the loading benchmark")
    parser.add_argument("--out", type=Path, help="without it, `torch.compile` takes the step")
    args = parser.parse_args()
    if args.photos:
        from load_twin import photos

        model: nn.Module = nn.Sequential(nn.Flatten(), head := nn.Linear(3 * 224 * 224, 1))
        head.weight.requires_grad_(False)
        data, config = photos(args.photos, args.name), HERE / "loading.toml"
        print(by_fit(model, data, binary_cross_entropy, config, args.out))
        return
    model, data = zoo_models.build(args.name).train(), dataset_of(args.name)
    config = HERE / f"zoo/{args.name}.toml"
    if args.out:
        print(by_fit(model, data, cross_entropy, config, args.out))
    else:
        print(by_compile(model, data, config))


if __name__ == "__main__":
    main()

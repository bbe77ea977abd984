"""Leaves the config of a `trainer.fit` job, whose samples Python workers load and augment."""

import os
import random
import sys

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import trainer


class Noisy(Dataset[tuple[Tensor, int]]):
    def __len__(self) -> int:
        return 1000

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.randn(16) * random.random() + index % 4, index % 4


def main() -> None:
    os.environ["TRAINER"], out = sys.argv[1:]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))
    config = {
        "optimizer": {"kind": "adamw"},
        "train": {"max_steps": 1, "batch": 32, "micro_batch": 4},
    }
    trainer.fit(model, Noisy(), loss=nn.CrossEntropyLoss(), config=config, out=out, device="cpu")


if __name__ == "__main__":
    main()

"""A script of a PyTorch user's. It prints the run's accuracy, and then the model's own."""

import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import trainer


def digits(folder: str, name: str) -> TensorDataset:
    table = torch.tensor(np.loadtxt(f"{folder}/{name}.csv", delimiter=",", skiprows=1))
    return TensorDataset(table[:, :64].float().view(-1, 1, 8, 8) / 16, table[:, 64].long())


def main(folder: str, out: str, epochs: str) -> None:
    torch.manual_seed(0)
    body = [nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
    model = nn.Sequential(*body, nn.Dropout(0.1), nn.Linear(8 * 8 * 8, 10))
    train, held_out = digits(folder, "train"), digits(folder, "eval")
    config = {
        "optimizer": {"kind": "adamw", "lr": 0.01},
        "train": {"epochs": int(epochs), "batch": 64},
    }
    loss = nn.CrossEntropyLoss()
    run = trainer.fit(
        model, train, eval_data=held_out, loss=loss, config=config, out=out, device="cuda"
    )
    images, labels = held_out.tensors
    is_right = model.eval()(images).argmax(1) == labels
    print(run.summary["eval"]["accuracy"], is_right.double().mean().item())


if __name__ == "__main__":
    main(*sys.argv[1:])

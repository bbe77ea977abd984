"""A user's script, with no `__main__` guard."""

import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

import trainer


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 140

    def __getitem__(self, index):
        if Path("slowly").exists():
            time.sleep(0.02)
        return torch.randn(4) + index % 3, index % 3


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))


def loss(output, target):
    return nn.functional.cross_entropy(output, target, label_smoothing=0.1)


(out,) = sys.argv[1:]
# Under a launcher, only the first process has the usual seed.
torch.manual_seed(int(os.environ.get("RANK", os.environ.get("SLURM_PROCID", 0))))
model = Net()
config = {"train": {"epochs": 20, "batch": 28, "micro_batch": 4}}
try:
    trainer.fit(model, Points(), loss=loss, config=config, out=out, device="cpu")
except KeyboardInterrupt:
    sys.exit("interrupted")
print("sum", sum(it.sum().item() for it in model.state_dict().values()), flush=True)

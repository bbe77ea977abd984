"""What only `fit` asks of a back end, against the stand-ins for NVIDIA's libraries."""

import os
import subprocess
import sysconfig
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional as F

from support import Case, classified, events, plain
from test_capture import KEPT
from test_losses import dice

ROOT = Path(__file__).resolve().parents[2]
STAND_INS = ROOT / "target/tmp/standins"


def two_stand_in_gpus():
    nvidia = Path(sysconfig.get_path("platlib"), "nvidia")
    subprocess.run([ROOT / "tests/standins/build", nvidia, STAND_INS], check=True)
    variables = {
        "LD_LIBRARY_PATH": str(STAND_INS),
        "TRAINER_CUDA_LIBRARIES": str(STAND_INS),
        "XDG_CACHE_HOME": str(STAND_INS / "cache"),
        "STANDIN_DEVICES": "2",
    }
    return patch.dict(os.environ, variables)


class Cuda(Case):
    def test_it_trains_as_pytorch_does(self):
        self.enterContext(two_stand_in_gpus())
        for make, loss in [
            (plain, dice),
            (KEPT["clamped weight"], lambda *it: F.cross_entropy(*it, reduction="sum") / 10),
        ]:
            with self.subTest(loss):
                self.assert_trains_as_pytorch(make(), classified(), loss, device="cuda", ranks=2)
                self.assertIn("cuda", events("run", "started")[0]["device"])

        config = {
            "model": {"lora": {"rank": 2}, "trainable": ["*.bias"]},
            "optimizer": {"kind": "adamw", "lr": 0.05, "layer_decay": 0.5},
        }
        trained = []
        for device in ["cpu", "cuda"]:
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
            self.fit(model, classified(), None, config, loss=F.cross_entropy, device=device)
            trained.append(model.state_dict())
        torch.testing.assert_close(*trained, atol=1e-4, rtol=0)

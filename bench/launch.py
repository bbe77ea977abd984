"""The time from launch to the first committed step on two ranks, beside DDP under torchrun."""

import os
import subprocess
import sys
import time
from pathlib import Path

from compare import HERE, Bench, heading, row, spread
from ours import DEADLINE_SECONDS, running

CONFIGS = {"MLP": "bench/mlp.toml", "Digits": "examples/digits.toml"}
TORCHRUN = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def our_launch(bench: Bench, config: Path) -> float:
    with running(bench.command(config, "--ranks=2")) as run:
        return run.steps_until(bool)[0].time - run.launched


def their_launch(config: Path) -> float:
    command = [sys.executable, "-m", *TORCHRUN, str(HERE / "ddp_twin.py"), str(config)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    launched = time.time()
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=DEADLINE_SECONDS
    )
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
    return float(done.stdout.split()[-1]) - launched


def compare_launch(bench: Bench) -> None:
    heading("Launch to first step, 2 ranks", "trainer", "DDP under torchrun", "As fast")
    # An untimed launch of each side fills its caches.
    their_launch(HERE.parent / CONFIGS["MLP"])
    for name, path in CONFIGS.items():
        config = HERE.parent / path
        our_launch(bench, config)
        rounds = [(our_launch(bench, config), their_launch(config)) for _ in range(bench.rounds)]
        ours, theirs = zip(*rounds, strict=True)
        row(
            f"[{name}](../{path})",
            spread(ours, ".3f", " s"),
            spread(theirs, ".1f", " s"),
            spread([their / our for our, their in rounds], ".0f"),
        )

"""Faster R-CNN beside torchvision's, from the same weights and on the same images."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import (
    CORES,
    HERE,
    Bench,
    heading,
    layout,
    mebibytes,
    note,
    peak,
    ratios,
    row,
    speed,
    spread,
)
from ours import trainer_side
from theirs import serving

EXAMPLES = HERE.parent / "examples"
BATCH = 2
# The shorter side of an image. The first is torchvision's default.
SIDES = [800, 320]


def settings(folder: Path, side: int) -> list[str]:
    data = {"plugin": '"coco"', "path": json.dumps(str(folder)), "images": '"."'}
    data |= {"annotations": '"train.json"', "transforms.0.size": str(side)}
    keys = {f"data.{part}.{key}": it for part in ("train", "eval") for key, it in data.items()}
    keys |= {"model.weights": json.dumps(str(folder / "weights.pth")), "optimizer.lr": "1e-5"}
    keys |= {"sampler.plugin": "sequential", "train.epochs": "1000", "train.batch": str(BATCH)}
    return [f"--set={key}={value}" for key, value in keys.items()]


def compare_side(bench: Bench, folder: Path, side: int) -> None:
    config = EXAMPLES / "faster-rcnn-coco.toml"
    our_side = trainer_side(bench.command(config, *settings(folder, side), *layout(1, CORES)))
    arguments = [folder / "train.json", folder / "weights.pth", side, BATCH]
    with serving("detection_twin.py", *map(str, arguments)) as twin:
        note(f"{side} pixels")
        layouts = [twin.side(threads=CORES, channels_last=it) for it in (False, True)]
        # The twin goes first, since it makes the weights.
        *runs, ours = bench.take_turns(*layouts, our_side)
    theirs, their_peak = max(runs, key=speed), min(map(peak, runs))
    row(
        f"{side} pixels",
        *(f"{speed(it):.2f}" for it in (ours, *runs)),
        spread(ratios(ours, theirs)),
        f"{mebibytes(peak(ours))} to {mebibytes(their_peak)} ({peak(ours) / their_peak:.2f})",
    )


def compare_detection(bench: Bench) -> None:
    heading(
        "Shorter side",
        "trainer, images/s",
        "torchvision",
        "Channels-last",
        "Ratio to the best (spread)",
        "Peak memory, to torchvision's",
    )
    with tempfile.TemporaryDirectory() as folder:
        make = [sys.executable, "-m", "make_data", "faster-rcnn", "--count=64", f"--out={folder}"]
        subprocess.run(make, cwd=EXAMPLES, stdout=sys.stderr, check=True)
        for side in SIDES:
            compare_side(bench, Path(folder), side)

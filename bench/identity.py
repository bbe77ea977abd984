"""What it costs a run to know its data: at 100,000 images, and on an array of 5 GB."""

import io
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from compare import Bench, heading, row
from ours import running

IMAGES = 100_000
ROWS, WIDTH = 1_220_704, 1024
BATCH = 1024
DATA = {
    "100,000 images": 'plugin = "image-folder", transforms = [{ plugin = "crop", size = 8 }]',
    "An array of 5 GB": 'plugin = "npy"',
}


def write_images(folder: Path) -> int:
    jpeg = io.BytesIO()
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(noise).save(jpeg, "JPEG")
    for label in range(10):
        (folder / str(label)).mkdir()
    for nth in range(IMAGES):
        (folder / f"{nth % 10}/{nth}.jpg").write_bytes(jpeg.getvalue())
    return IMAGES


def write_array(folder: Path) -> int:
    rows = np.lib.format.open_memmap(folder / "x.npy", "w+", np.float32, (ROWS, WIDTH))
    rows[:] = np.random.default_rng(0).random(WIDTH)
    rows.flush()
    np.save(folder / "y.npy", np.arange(ROWS) % 10)
    return ROWS


def seconds_of(command: list[str]) -> float:
    began = time.monotonic()
    subprocess.run(command, check=True, capture_output=True)
    return time.monotonic() - began


def measure(bench: Bench, folder: Path, samples: int) -> list[str]:
    command = [str(bench.trainer), "--device", "cpu", "--config", str(folder / "trainer.toml")]
    with running(command) as run:
        steps = run.steps_until(lambda steps: steps[-1].epoch > 2)
    ends = {step.epoch: step.time for step in steps}
    epochs = [ends[1] - steps[0].time, ends[2] - ends[1]]

    def until(step: int, out: str) -> float:
        return seconds_of(
            [*command, "--set", f"train.max_steps={step}", "--out", f"{folder}/{out}"]
        )

    epoch = -(-samples // BATCH)
    starts = [until(1, "new")]
    until(epoch, "old")
    size = (folder / "old/digests.bin").stat().st_size
    starts.append(until(epoch + 1, "old"))
    for path in (folder / "data").rglob("*"):
        os.utime(path)
    starts += [until(epoch + 2, "old"), until(epoch + 3, "old")]
    return [*(f"{seconds:.2f}" for seconds in [*epochs, *starts]), f"{size / 1e6:.2f} MB"]


def show_identity(bench: Bench) -> None:
    columns = ["First epoch, s", "Second", "A new run of one step, s", "Resumed", "After a copy"]
    heading("Data", *columns, "Once more", "`digests.bin`")
    for (name, data), write in zip(DATA.items(), [write_images, write_array], strict=True):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            (folder / "data").mkdir()
            (folder / "trainer.toml").write_text(
                f'data.train = {{ path = "data", {data} }}\nloss.plugin = "cross-entropy"\n'
                f'model = {{ plugin = "mlp", hidden = [] }}\noptimizer.kind = "sgd"\n'
                f"train = {{ batch = {BATCH}, epochs = 1000 }}\n"
            )
            row(name, *measure(bench, folder, write(folder / "data")))

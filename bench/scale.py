"""Times opening and one epoch on 100,000 and on 1,000,000 tiny samples, for each kind of file."""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

SIZES = [100_000, 1_000_000]
CLASSES = 10
# File systems bound the links to one file.
LINKS = 50_000

CLASSIFIER = 'model = { plugin = "mlp", hidden = [] }\nloss.plugin = "cross-entropy"'
DETECTOR = 'model = { plugin = "detector", channels = [1], blocks = 0 }\nloss.plugin = "detector"'
GPT = 'model = { plugin = "gpt", layers = 1, heads = 1, width = 2 }\nloss.plugin = "cross-entropy"'
SIZED = 'transforms = [{ plugin = "crop", size = 2 }]'

# Each case's dataset, its model and loss, and its sampler.
CASES = {
    "csv": ('plugin = "csv", path = "a.csv", label = "y"', CLASSIFIER, '"shuffle"'),
    "jsonl": ('plugin = "jsonl", path = "a.jsonl", label = "y"', CLASSIFIER, '"shuffle"'),
    "parquet": ('plugin = "parquet", path = "a.parquet", label = "y"', CLASSIFIER, '"shuffle"'),
    "npy": ('plugin = "npy", path = "a.npz"', CLASSIFIER, '"shuffle"'),
    "tokens": ('plugin = "tokens", path = "ids.npy", context = 2', GPT, '"shuffle"'),
    "image-folder": (f'plugin = "image-folder", path = "images", {SIZED}', CLASSIFIER, '"shuffle"'),
    "image-list, bucket": (
        f'plugin = "image-list", path = ".", list = "a.txt", {SIZED}',
        CLASSIFIER,
        '"bucket"',
    ),
    "webdataset": (f'plugin = "webdataset", path = "a.tar", {SIZED}', CLASSIFIER, '"shuffle"'),
    "coco": (
        f'plugin = "coco", path = ".", annotations = "a.json", {SIZED}',
        DETECTOR,
        '"shuffle"',
    ),
    "synthetic, class-balanced": (
        'plugin = "synthetic", length = SIZE',
        CLASSIFIER,
        '"class-balanced"',
    ),
    "synthetic, active": (
        'plugin = "synthetic", length = SIZE',
        CLASSIFIER,
        '"active", initial = 1000, add = 1000',
    ),
}


def write_lines(path: Path, size: int, line: Callable[[int], str], header: str = "") -> None:
    path.write_text(header + "".join(f"{line(nth)}\n" for nth in range(size)))


def write_tables(folder: Path, size: int) -> None:
    x, y = np.arange(size) % 7 / 7, np.arange(size) % CLASSES
    write_lines(folder / "a.csv", size, lambda nth: f"{x[nth]},{y[nth]}", "x,y\n")
    write_lines(folder / "a.jsonl", size, lambda nth: f'{{"x": {x[nth]}, "y": {y[nth]}}}')
    pyarrow.parquet.write_table(pyarrow.table({"x": x, "y": y}), folder / "a.parquet")
    np.savez(folder / "a.npz", x=x, y=y)
    np.save(folder / "ids.npy", np.arange(2 * size + 1) % CLASSES)


def write_images(folder: Path, size: int) -> None:
    def name(nth: int) -> str:
        return f"images/{nth % CLASSES}/{nth}.png"

    png = io.BytesIO()
    Image.new("RGB", (2, 2), "teal").save(png, "PNG")
    for label in range(CLASSES):
        (folder / f"images/{label}").mkdir(parents=True)
    with tarfile.open(folder / "a.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
        for nth in range(size):
            if nth % LINKS:
                os.link(folder / name(nth - nth % LINKS), folder / name(nth))
            else:
                (folder / name(nth)).write_bytes(png.getvalue())
            for extension, contents in [("png", png.getvalue()), ("cls", b"%d" % (nth % CLASSES))]:
                member = tarfile.TarInfo(f"{nth}.{extension}")
                member.size = len(contents)
                shard.addfile(member, io.BytesIO(contents))
    write_lines(folder / "a.txt", size, lambda nth: f"{name(nth)}\t{nth % CLASSES}")
    scenes = {
        "images": [{"id": nth, "file_name": name(nth)} for nth in range(size)],
        "annotations": [
            {"image_id": nth, "category_id": 1, "bbox": [0, 0, 1, 1]} for nth in range(size)
        ],
        "categories": [{"id": 1, "name": "dot"}],
    }
    (folder / "a.json").write_text(json.dumps(scenes))


def measure(trainer: Path, folder: Path, case: str, size: int) -> tuple[float, float]:
    """Seconds from the launch to the first step, and from the first epoch's end to the second's."""
    data, network, sampler = CASES[case]
    (folder / "trainer.toml").write_text(
        f"data.train = {{ {data.replace('SIZE', str(size))} }}\n"
        f"sampler = {{ plugin = {sampler} }}\n"
        f'{network}\noptimizer.kind = "sgd"\ntrain = {{ epochs = 2, batch = 1024 }}\n'
    )
    launch = time.time()
    command = [str(trainer), "--ranks", "2", "--device", "cpu", "--out", "run", "--overwrite"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    events = map(json.loads, (folder / "run/events.jsonl").read_text().splitlines())
    steps = [event for event in events if event["event"] == "step"]
    ends = {step["epoch"]: step["time"] for step in steps}
    return steps[0]["time"] - launch, ends[2] - ends[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainer", type=Path, required=True)
    trainer = parser.parse_args().trainer.resolve()
    times: dict[str, list[tuple[float, float]]] = {case: [] for case in CASES}
    for size in SIZES:
        with tempfile.TemporaryDirectory() as name:
            write_tables(Path(name), size)
            write_images(Path(name), size)
            os.sync()
            for case, found in times.items():
                # The first run of all also compiles the plugins.
                runs = [measure(trainer, Path(name), case, size) for _ in range(1 + (not found))]
                found.append(runs[-1])
                print(f"{case}: {size:,} samples done", file=sys.stderr)
    print("| Case | Opening, s | Ratio | An epoch, s | Ratio |\n|---|---|---|---|---|")
    for case, (few, many) in times.items():
        cells = [f"{a:.2f} to {b:.2f} | {b / a:.1f}" for a, b in zip(few, many, strict=True)]
        print(f"| {case} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

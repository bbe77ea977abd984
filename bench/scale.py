"""Time and memory at ten times the data, for each kind of file, and ten times the parameters."""

import io
import json
import os
import tarfile
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

from compare import CORES, HERE, Bench, heading, layout, note, row
from measure import PeakMemory
from ours import ENDLESS, running, trainer_side
from training import WORKLOADS

CLASSES = 10
# File systems bound the links to one file.
LINKS = 50_000
# A run goes on for this long at least, so that its memory is sampled.
SHORTEST_SECONDS = 1
TIMED_EPOCHS = 3

# A setting, and two values of it, of which the second gives ten times the parameters.
WIDTHS: dict[str, tuple[str, list[object]]] = {
    "mlp": ("hidden", [[1000, 1000], [3860, 3860]]),
    "gpt": ("width", [96, 320]),
}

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


def write_config(folder: Path, case: str, size: int) -> Path:
    data, network, sampler = CASES[case]
    config = folder / "trainer.toml"
    config.write_text(
        f"data.train = {{ {data.replace('SIZE', str(size))} }}\n"
        f"sampler = {{ plugin = {sampler} }}\n"
        f'{network}\noptimizer.kind = "sgd"\ntrain.batch = 1024\n'
    )
    return config


def measure_data(command: list[str]) -> list[float]:
    """Seconds from the launch to the first step, and between epochs' ends; and the peak MiB."""
    with running(command) as run, PeakMemory(run.process.pid) as peak:
        steps = run.steps_until(
            lambda steps: steps[-1].epoch > 2 and steps[-1].time > steps[0].time + SHORTEST_SECONDS
        )
    # The last epoch is still under way.
    *ends, _ = {step.epoch: step.time for step in steps}.values()
    epoch = median(end - start for start, end in pairwise(ends[: TIMED_EPOCHS + 1]))
    return [steps[0].time - run.launched, epoch, peak.bytes / 2**20]


def growth_row(name: str, forms: list[str], small: list[float], large: list[float]) -> None:
    results = zip(forms, small, large, strict=True)
    row(name, *(f"{a:{form}} to {b:{form}} | {b / a:.1f}" for form, a, b in results))


def show_data(bench: Bench, samples: int) -> None:
    found: dict[str, list[list[float]]] = {case: [] for case in CASES}
    for size in (samples, 10 * samples):
        with tempfile.TemporaryDirectory() as name:
            write_tables(Path(name), size)
            write_images(Path(name), size)
            os.sync()
            for case, results in found.items():
                note(f"{case}: {size:,} samples")
                command = bench.command(write_config(Path(name), case, size), "--ranks=2", ENDLESS)
                if not results:
                    # So that compiling the plugins is not timed.
                    with running(command) as run:
                        run.steps_until(bool)
                results.append(measure_data(command))
    title = f"{samples:,} to {10 * samples:,} samples"
    heading(title, "Opening, s", "Ratio", "An epoch, s", "Ratio", "Peak memory, MiB", "Ratio")
    for case, results in found.items():
        growth_row(case, [".2f", ".3f", ",.0f"], *results)


def show_parameters(bench: Bench) -> None:
    heading("Model", "Parameters", "Ratio", "A sample, ms", "Ratio", "Peak memory, MiB", "Ratio")
    for name, (key, values) in WIDTHS.items():
        command = bench.command(HERE / f"{name}.toml", *layout(1, CORES))
        runs = [trainer_side([*command, f"--set=model.{key}={it}"])(bench.seconds) for it in values]
        results = [
            [it.parameters, 1e3 / it.samples_per_second, it.peak_bytes / 2**20] for it in runs
        ]
        title = f"{WORKLOADS[name]}, `{key}` {values[0]} to {values[1]}"
        growth_row(title, [",", ",.2f", ",.0f"], *results)


def show_scale(bench: Bench, samples: int) -> None:
    show_data(bench, samples)
    show_parameters(bench)

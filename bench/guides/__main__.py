"""Runs guides, each beside the usual Python tool or a baseline, on the same data."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any

from compare import heading, row

from . import byol

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[1] / "examples"
# By table: its label, its metric, and the columns that give the label away.
TABLES = {
    "titanic": ("survived", "accuracy", ["boat", "body"]),
    "adult": ("income", "accuracy", []),
    "diamonds": ("price", "rmse", []),
}
SPLITS = 3
SEEDS = [1, 2, 3]
GUIDES = ["topics", "chat", "tables", "recipe", "video-actions", "byol-segformer"]


def timed(*words: object, folder: Path = HERE.parent) -> tuple[str, float]:
    start = time.monotonic()
    done = subprocess.run(
        [*map(str, words)], cwd=folder, stdout=subprocess.PIPE, text=True, check=True
    )
    return done.stdout, time.monotonic() - start


def make_data(name: str) -> None:
    timed(sys.executable, "-m", "make_data", name, folder=EXAMPLES)


def ours(trainer: Path, out: Path, *flags: object) -> tuple[Any, float]:
    _, seconds = timed(
        trainer, "--device=cpu", "--overwrite", "--out", out, *flags, folder=out.parent
    )
    return json.loads((out / "summary.json").read_text())["eval"], seconds


def theirs(*words: object) -> tuple[float, float]:
    said, seconds = timed(*words)
    return float(said.split()[-1]), seconds


def show(name: str, metric: str, *sides: tuple[float, float]) -> None:
    row(name, metric, *(f"{value:.4g} in {seconds:.1f} s" for value, seconds in sides))


def compare_tables(trainer: Path, python: Path, folder: Path) -> None:
    make_data("tables")
    for name, (label, metric, leaks) in TABLES.items():
        header, *lines = (EXAMPLES / f"data/tables/{name}.csv").read_text().splitlines(True)
        own, peer = [], []
        for seed in range(SPLITS):
            random.Random(seed).shuffle(lines)
            train, held_out, cut = folder / "train.csv", folder / "eval.csv", len(lines) // 5
            train.write_text("".join([header, *lines[cut:]]))
            held_out.write_text("".join([header, *lines[:cut]]))
            (folder / "trainer.toml").unlink(missing_ok=True)
            flags = [f"--eval={held_out}", f"--label={label}", *(f"--ignore={it}" for it in leaks)]
            _, preparing = timed(trainer, "init", train, *flags, folder=folder)
            figures, seconds = ours(trainer, folder / "run")
            own.append((figures[metric], preparing + seconds))
            peer.append(theirs(python, HERE / "tables.py", folder / "trainer.toml"))
        show(
            name,
            metric,
            *((mean(it[0] for it in runs), mean(it[1] for it in runs)) for runs in (own, peer)),
        )


def compare_text(trainer: Path, name: str, metric: str, folder: Path) -> None:
    make_data(name)
    config = EXAMPLES / f"{name}.toml"
    figures, seconds = ours(trainer, folder / "run", "--config", config)
    show(name, metric, (figures[metric], seconds), theirs(sys.executable, HERE / "text.py", config))


def compare_recipe(trainer: Path, folder: Path) -> None:
    make_data("finetune")
    config, lr, epochs = EXAMPLES / "recipe.toml", 0.0004, 11
    _, first = ours(trainer, folder / "first", "--config", config)
    changes = [f"--set=optimizer.lr={lr}", f"--set=train.epochs={epochs}"]
    figures, second = ours(
        trainer, folder / "second", "--from=first", "--checkpoint=best", *changes
    )
    peer = theirs(sys.executable, HERE / "recipe.py", config, lr, epochs)
    show("recipe", "accuracy", (figures["accuracy"], first + second), peer)


def compare_labels(trainer: Path, folder: Path) -> None:
    """Both sides go on from one first stage, whose time each counts."""
    make_data("video-actions")
    for seed in SEEDS:
        first, second = (
            ["--ranks=2", f"--set=seed={seed}", "--config", EXAMPLES / f"video-actions/{it}.toml"]
            for it in ["boxes", "actions"]
        )
        _, before = ours(trainer, folder / "boxes", *first)
        sides = [
            ours(trainer, folder / it, *second, "--from=boxes", f"--set=sampler.strategy={it}")
            for it in ["margin", "random"]
        ]
        for metric in ["frame_map", "video_map_50"]:
            results = ((figures[metric], before + seconds) for figures, seconds in sides)
            show(f"video-actions, seed {seed}", metric, *results)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./x bench guides", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(GUIDES))
    parser.add_argument("--trainer", type=Path, required=True)
    parser.add_argument("--scikit-learn", type=Path, required=True, help="a Python that has it")
    args = parser.parse_args()
    trainer = args.trainer.resolve()
    heading("Guide", "Metric", "trainer", "Beside it")
    for name in args.names or GUIDES:
        with tempfile.TemporaryDirectory() as folder:
            match name:
                case "topics":
                    compare_text(trainer, name, "accuracy", Path(folder))
                case "chat":
                    compare_text(trainer, name, "perplexity", Path(folder))
                case "tables":
                    compare_tables(trainer, args.scikit_learn.absolute(), Path(folder))
                case "recipe":
                    compare_recipe(trainer, Path(folder))
                case "video-actions":
                    compare_labels(trainer, Path(folder))
                case "byol-segformer":
                    make_data(name)
                    byol.compare(trainer, EXAMPLES / name, Path(folder))
                case _:
                    parser.error(f"there is no guide {name!r}")


if __name__ == "__main__":
    main()

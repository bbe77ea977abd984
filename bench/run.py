"""Measures `trainer` on the cores this process may use, and prints tables in Markdown."""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from compare import Bench, add_common_arguments, note, positive
from costs import show_costs
from detection import compare_detection
from fitting import compare_fit, compare_fit_loading, compare_fit_start
from identity import show_identity
from large import show_large
from launch import compare_launch
from llama_7b import show_7b
from loading import compare_loading
from ranks import compare_ranks
from scale import show_scale
from training import WORKLOADS, Peer, compare_training

PARTS = [*WORKLOADS, "loading", "launch", "costs", "ranks", "scale", "large", "7b", "identity"]
PARTS += ["loading-recipe", "fit", "fit-loading", "fit-start", "faster-rcnn"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./x bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default {', '.join(PARTS)}")
    add_common_arguments(parser)
    parser.add_argument("--native", type=Path, help="for `costs`: the program of bench/native")
    parser.add_argument(
        "--samples", type=positive(int), default=10_000, help="for `scale`: the smaller size"
    )
    parser.add_argument("--eager", action="store_true", help="leave compiled PyTorch out")
    parser.add_argument(
        "--precision", choices=["f32", "bf16"], default="f32", help="bf16 is timed beside autocast"
    )
    args = parser.parse_args()
    parts = args.parts or PARTS
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if "costs" in parts and not args.native:
        parser.error("`costs` needs --native")

    bench = Bench(args.trainer.resolve(), args.rounds, args.seconds)
    # What is not a contest with PyTorch in speed gets three rounds for every five.
    brief = replace(bench, rounds=args.rounds // 2 + 1)
    tasks: dict[str, Callable[[], None]] = {
        "loading": partial(compare_loading, bench, "loading"),
        "loading-recipe": partial(compare_loading, bench, "loading-recipe"),
        "launch": partial(compare_launch, brief),
        "costs": partial(show_costs, brief, args.native),
        "ranks": partial(compare_ranks, brief),
        "scale": partial(show_scale, bench, args.samples),
        "large": partial(show_large, bench),
        "7b": partial(show_7b, bench),
        "identity": partial(show_identity, bench),
        "fit": partial(compare_fit, bench),
        "fit-loading": partial(compare_fit_loading, bench),
        "fit-start": partial(compare_fit_start, bench),
        "faster-rcnn": partial(compare_detection, brief),
    }
    tasks = {part: task for part, task in tasks.items() if part in parts}
    if workloads := [name for name in WORKLOADS if name in parts]:
        peer = Peer(args.precision, compiles=not args.eager)
        tasks = {"training": partial(compare_training, bench, workloads, peer), **tasks}
    for part, task in tasks.items():
        start = time.monotonic()
        task()
        note(f"{part} took {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()

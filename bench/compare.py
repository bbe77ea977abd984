"""What all comparisons share: their settings, trials, rounds and tables.

Trial runs pick each side's fastest way to use the cores, and count in no speed. The sides then take
turns, so that a machine whose speed drifts slows all alike.
"""

import argparse
import json
import os
import sys
import tomllib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TypeVar

from stretch import Side, Stretch

HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0))
TRIALS = 3
# A way that is slower than this share of the best gets no more trials.
CONTENDING = 2 / 3

Name = TypeVar("Name", bound=Hashable)
Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Bench:
    trainer: Path
    rounds: int
    seconds: float

    def command(self, config: Path, *flags: str, device: str = "cpu") -> list[str]:
        command = [str(self.trainer), f"--config={config}", f"--device={device}"]
        return [*command, *data_flags(config), *flags]

    def trials(self, sides: Mapping[Name, Side]) -> dict[Name, list[Stretch]]:
        """The sides that are in contention, fastest first."""
        runs: dict[Name, list[Stretch]] = {name: [] for name in sides}
        for _ in range(min(TRIALS, self.rounds)):
            for name, found in runs.items():
                found.append(sides[name](self.seconds / 3))
                note(f"trial of {name}: {found[-1].samples_per_second:,.1f} samples/s")
            ranked = sorted(runs.items(), key=lambda it: -speed(it[1]))
            runs = {name: it for name, it in ranked if speed(it) > CONTENDING * speed(ranked[0][1])}
            if len(runs) == 1:
                break
        return runs

    def fastest(self, sides: Mapping[Name, Side]) -> Name:
        return next(iter(self.trials(sides) if len(sides) > 1 else sides))

    def take_turns(self, *sides: Side) -> list[list[Stretch]]:
        """Each side's stretches, one a round."""
        rounds = [[side(self.seconds) for side in sides] for _ in range(self.rounds)]
        return [list(runs) for runs in zip(*rounds, strict=True)]


def find_data(config: Path) -> Path:
    data = tomllib.loads(config.read_text())["data"]["train"]
    folder = Path(os.environ.get("FASHION_MNIST_DIR", data["path"])).absolute()
    if not any(folder.glob("train-images-idx3-ubyte*")):
        raise SystemExit(
            f"Fashion-MNIST is not in {folder}.\n{data['if_missing']}\n"
            "FASHION_MNIST_DIR names that folder for every benchmark."
        )
    return folder


def data_flags(config: Path) -> list[str]:
    if tomllib.loads(config.read_text())["data"]["train"]["plugin"] != "idx":
        return []
    return [f"--set=data.train.path={json.dumps(str(find_data(config)), ensure_ascii=False)}"]


def layout(ranks: int, threads: int) -> list[str]:
    return [f"--ranks={ranks}", f"--threads={threads}"]


def speed(runs: Sequence[Stretch]) -> float:
    return median(run.samples_per_second for run in runs)


def peak(runs: Sequence[Stretch]) -> int:
    return max(run.peak_bytes for run in runs)


def ratios(these: Sequence[Stretch], those: Sequence[Stretch]) -> list[float]:
    """Of speed, round by round."""
    pairs = zip(these, those, strict=True)
    return [this.samples_per_second / that.samples_per_second for this, that in pairs]


def spread(
    values: Sequence[float], form: str = ".2f", unit: str = "\N{MULTIPLICATION SIGN}"
) -> str:
    return f"{median(values):{form}}{unit} ({min(values):{form}} to {max(values):{form}})"


def rate(runs: Sequence[Stretch]) -> str:
    return f"{speed(runs):,.{1 if speed(runs) < 100 else 0}f}"


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"


def counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"


def note(text: str) -> None:
    """Progress goes to standard error, so that standard output is Markdown alone."""
    print(f"  {text}", file=sys.stderr, flush=True)


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|", flush=True)


def positive(kind: type[Number]) -> Callable[[str], Number]:
    def number(text: str) -> Number:
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError("it must be above 0")
        return kind(text)

    return number


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trainer", type=Path, required=True, help="the binary to time")
    parser.add_argument("--rounds", type=positive(int), default=5)
    parser.add_argument("--seconds", type=positive(float), default=3, help="of a timed stretch")

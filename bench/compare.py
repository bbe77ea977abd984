"""Compares `trainer` with PyTorch, in speed and peak memory, on the cores this process may use.

Trial runs of each way to use the cores pick each side's fastest. The sides then take turns, so
that a machine whose speed drifts slows both alike. The trial runs count in no figure.
"""

import argparse
import json
import os
import sys
import tomllib
from pathlib import Path
from statistics import median

from measure import Measurement, measure

HERE = Path(__file__).parent
NETS = ["mlp", "cnn"]
TRIALS = 3

# A command for each way to use the cores, by its description.
Setups = dict[str, list[str]]
Setup = tuple[str, list[str]]


def find_data(config: Path) -> Path:
    data = tomllib.loads(config.read_text())["data"]["train"]
    folder = Path(os.environ.get("FASHION_MNIST_DIR", data["path"])).absolute()
    if not any(folder.glob("train-images-idx3-ubyte*")):
        raise SystemExit(
            f"Fashion-MNIST is not in {folder}.\n{data['if_missing']}\n"
            "FASHION_MNIST_DIR names that folder for every benchmark."
        )
    return folder


def trainer_command(trainer: Path, config: Path, data: Path, device: str) -> list[str]:
    path = f"data.train.path={json.dumps(str(data), ensure_ascii=False)}"
    return [str(trainer), f"--config={config}", f"--set={path}", f"--device={device}"]


def trainer_setups(trainer: Path, config: Path, data: Path, cores: int) -> Setups:
    command = trainer_command(trainer, config, data, "cpu")
    return {
        f"ranks {ranks}, threads {threads}": [*command, f"--ranks={ranks}", f"--threads={threads}"]
        for ranks, threads in [(1, max(1, cores // 2)), (1, cores), (cores, 1)]
    }


def twin_command(config: Path, data: Path) -> list[str]:
    return [sys.executable, str(HERE / "train_twin.py"), f"--config={config}", f"--data={data}"]


def pytorch_setups(config: Path, data: Path, cores: int) -> Setups:
    command = twin_command(config, data)
    counts = sorted({1, max(1, cores // 2), cores})
    return {f"threads {threads}": [*command, f"--threads={threads}"] for threads in counts}


def fastest(setups: Setups) -> Setup:
    trials = [
        {name: measure(command).samples_per_second for name, command in setups.items()}
        for _ in range(TRIALS)
    ]
    return max(setups.items(), key=lambda setup: median(trial[setup[0]] for trial in trials))


def peak(runs: list[Measurement]) -> int:
    return max(run.peak_bytes for run in runs)


def report(side: str, setup: str, runs: list[Measurement]) -> None:
    speed = median(run.samples_per_second for run in runs)
    print(f"  {side:<8}{speed:>10,.0f} samples/s{peak(runs) / 2**20:>8,.0f} MiB   {setup}")


def compare(net: str, trainer: Path, rounds: int) -> None:
    config = HERE / f"{net}.toml"
    data = find_data(config)
    cores = len(os.sched_getaffinity(0))
    print(f"{net}: {cores} cores, median of {rounds} rounds", flush=True)

    ours, theirs = trainer_setups(trainer, config, data, cores), pytorch_setups(config, data, cores)
    take_turns(fastest(ours), fastest(theirs), rounds)


def take_turns(ours: Setup, theirs: Setup, rounds: int) -> None:
    (our_name, our_command), (their_name, their_command) = ours, theirs
    our_runs, their_runs = [], []
    for _ in range(rounds):
        our_runs.append(measure(our_command))
        their_runs.append(measure(their_command))

    report("trainer", our_name, our_runs)
    report("PyTorch", their_name, their_runs)
    pairs = zip(our_runs, their_runs, strict=True)
    ratios = [our.samples_per_second / their.samples_per_second for our, their in pairs]
    print(
        f"  speed {median(ratios):.2f}x PyTorch's (from {min(ratios):.2f} to {max(ratios):.2f}),"
        f" peak memory {peak(our_runs) / peak(their_runs):.2f}x",
        flush=True,
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("net", nargs="?", choices=NETS, help="both, unless one is named")
    parser.add_argument("--trainer", type=Path, required=True, help="the binary to time")
    parser.add_argument("--rounds", type=positive, default=9)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./x bench", description=__doc__)
    add_common_arguments(parser)
    args = parser.parse_args()
    for net in [args.net] if args.net else NETS:
        compare(net, args.trainer, args.rounds)


if __name__ == "__main__":
    main()

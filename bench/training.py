"""Training beside PyTorch: speed, peak memory, and GFLOP/s against the FMA peak."""

import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from compare import (
    CORES,
    HERE,
    Bench,
    counted,
    heading,
    layout,
    mebibytes,
    note,
    peak,
    rate,
    ratios,
    row,
    speed,
    spread,
)
from ours import trainer_side
from stretch import Side, Stretch
from theirs import serving

ZOO = {
    "llama": "Llama",
    "distilbert": "DistilBERT",
    "vit": "ViT-tiny",
    "mobilenet": "MobileNetV3",
    "resnet50": "ResNet-50",
}
WORKLOADS = {"mlp": "MLP", "cnn": "CNN", "resnet18": "ResNet-18", "gpt": "GPT", **ZOO}
# PyTorch's counter takes a grouped convolution's weight gradient for a dense one.
GROUPED = {"mobilenet"}
THREADS = sorted({1, max(1, CORES // 2), CORES})
PEAK_TRIES = 5


class Peer(NamedTuple):
    precision: str
    compiles: bool


def fma_peak() -> float:
    """GFLOP/s of all cores at once, at the best of a few tries."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "fma_peak")
        flags = ["-O2", "-march=native", "-ffp-contract=fast"]
        subprocess.run(["cc", *flags, HERE / "fma_peak.c", "-o", program], check=True)

        def together() -> float:
            copies = [subprocess.Popen(program, stdout=subprocess.PIPE) for _ in range(CORES)]
            return sum(float(copy.communicate()[0]) for copy in copies)

        return max(together() for _ in range(PEAK_TRIES))


def our_fastest(bench: Bench, config: Path, precision: str) -> tuple[str, Side]:
    layouts = {(1, max(1, CORES // 2)), *((CORES // threads, threads) for threads in THREADS)}
    sides = {
        f"{counted(ranks, 'rank')} of {counted(threads, 'thread')}": trainer_side(
            bench.command(config, f"--set=train.precision={precision}", *layout(ranks, threads))
        )
        for ranks, threads in sorted(layouts)
    }
    best = bench.fastest(sides)
    return best, sides[best]


def config_of(name: str) -> Path:
    if not (HERE / f"zoo/{name}.toml").exists():
        return HERE / f"{name}.toml"
    if not (file := HERE.parent / f"target/zoo/{name}.onnx").exists():
        note(f"{name}: exporting")
        subprocess.run(
            [sys.executable, HERE / "zoo_models.py", file], stdout=sys.stderr, check=True
        )
    return HERE / f"zoo/{name}.toml"


def compare_workload(bench: Bench, name: str, peak_gflops: float, peer: Peer) -> None:
    config = config_of(name)
    twin_command = ["train_twin.py", str(config), f"--precision={peer.precision}"]
    note(f"{name}: trainer")
    our_setup, our_side = our_fastest(bench, config, peer.precision)
    with ExitStack() as stack:
        note(f"{name}: eager PyTorch, by threads")
        eager = stack.enter_context(serving(*twin_command))
        trials = bench.trials({threads: eager.side(threads=threads) for threads in THREADS})
        # Taken now, since a second twin would share the libraries' pages and halve their count.
        their_peak = peak(next(iter(trials.values())))

        # Short trials may err, which must never be in our favour. So the rounds choose for PyTorch.
        contenders = sorted({*trials, CORES})
        eager_sides = {
            counted(n, "thread") + ", oneDNN" * onednn: eager.side(threads=n, onednn=onednn)
            for n in contenders
            # Under autocast, linear layers go through oneDNN anyway.
            for onednn in {False, peer.precision == "f32"}
        }
        compiled_sides: dict[str, Side] = {}
        for n in contenders * peer.compiles:
            note(f"{name}: compiled PyTorch; the first time takes minutes")
            twin = stack.enter_context(serving(*twin_command, f"--compile-for={n}"))
            side = compiled_sides[counted(n, "thread")] = twin.side(threads=n)
            side(bench.seconds / 3)

        note(f"{name}: {counted(bench.rounds, 'round')}")
        ours, *runs = bench.take_turns(our_side, *eager_sides.values(), *compiled_sides.values())
        parameters, gflop = eager.ask("parameters"), eager.ask("flop_per_sample") / 1e9
    if parameters != ours[0].parameters:
        raise SystemExit(f"{name} has {ours[0].parameters} parameters, its twin {parameters:.0f}")

    def fastest(setups: Iterable[str], runs: list[list[Stretch]]) -> str:
        pairs = sorted(zip(setups, runs, strict=False), key=lambda it: -speed(it[1]))
        return next((f"{rate(found)} ({setup})" for setup, found in pairs), "not run")

    best = max(runs, key=speed)
    our_gflops, their_gflops = (gflop * speed(runs) for runs in (ours, best))
    work = f"{our_gflops:.0f} ({our_gflops / peak_gflops:.0%}) to {their_gflops:.0f}"
    row(
        f"[{WORKLOADS[name]}](../{config.relative_to(HERE.parent)})",
        f"{rate(ours)} ({our_setup})",
        fastest(eager_sides, runs),
        fastest(compiled_sides, runs[len(eager_sides) :]),
        spread(ratios(ours, best)),
        "not counted" if name in GROUPED else work,
        f"{mebibytes(peak(ours))} to {mebibytes(their_peak)} ({peak(ours) / their_peak:.2f})",
    )


def compare_training(bench: Bench, names: Sequence[str], peer: Peer) -> None:
    peak_gflops = fma_peak()
    print(f"\nThe FMA peak of {counted(CORES, 'core')} is {peak_gflops:.0f} GFLOP/s.")
    heading(
        "Workload",
        "trainer, samples/s",
        "PyTorch, eager",
        "Compiled",
        "Ratio to the best (spread)",
        "GFLOP/s (of the peak), to PyTorch's",
        "Peak memory, to eager PyTorch's",
    )
    for name in names:
        compare_workload(bench, name, peak_gflops, peer)

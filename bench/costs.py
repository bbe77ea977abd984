"""What exact mode, the sandbox and supervision cost, as shares of a ResNet step."""

import json
import subprocess
import time
import tomllib
from collections import Counter
from pathlib import Path
from statistics import median

from compare import CORES, HERE, Bench, counted, heading, layout, note, rate, ratios, row, spread
from measure import thread_nanoseconds
from ours import ENDLESS, Run, running, trainer_side
from training import WORKLOADS

RESNET = HERE / "resnet18.toml"
# A rank's threads that train and load. Any other counts as supervision.
WORKERS = {"main", "kernel", "loader"}
# Digests are seconds apart, so a run that is watched lasts this many stretches.
WATCHED_STRETCHES = 6
# The workload, its batch and its ranks, where the default cuts a rank's share of the batch.
CUT_BATCHES = [("resnet18", 64, 1), ("cnn", 128, 2), ("mlp", 128, 2)]


def job_nanoseconds(run: Run) -> Counter[str]:
    ranks = sum(map(thread_nanoseconds, run.events.pids.values()), Counter[str]())
    return ranks + Counter(supervisor=thread_nanoseconds(run.process.pid).total())


def watch_threads(command: list[str], seconds: float) -> dict[str, float]:
    """CPU seconds a sample, by thread name, in a run that is under way."""
    with running([*command, ENDLESS]) as run:
        warm = run.warm_up()
        start, before = time.monotonic(), job_nanoseconds(run)
        samples = run.speed(warm, seconds) * (time.monotonic() - start)
        spent = job_nanoseconds(run) - before
    return {name: nanoseconds / 1e9 / samples for name, nanoseconds in spent.most_common()}


def native_seconds(program: Path) -> float:
    """For a sample of the ResNet's dataset, from the same source compiled for this CPU."""
    table = tomllib.loads(RESNET.read_text())["data"]["train"]
    del table["plugin"]
    return float(subprocess.check_output([program, json.dumps(table)]))


def digest_share(command: list[str], seconds: float) -> tuple[float, int]:
    """The share of its time in which a rank hashes and copies its state, and how often it does."""
    with running([*command, ENDLESS, "--profile"]) as run:
        run.speed(run.warm_up(), seconds)
        steps = run.events.find("step")
        run.stop()
        trace = json.loads((run.out / "trace.json").read_text())
        spans = [it for it in trace if it["name"] == "digesting the state"]
        if not spans:
            raise run.failure("traced no digest")
    start, end = (1e6 * step.time for step in (steps[0], steps[-1]))
    lengths = [span["dur"] for span in spans if start <= span["ts"] < end - span["dur"] / 2]
    return sum(lengths) / (end - start), len(lengths)


def micro_batches(command: list[str]) -> int:
    with running([*command, "--set=train.max_steps=1"]) as run:
        run.steps_until(bool)
        run.stop()
        return sum(json.loads((run.out / "summary.json").read_text())["micro_batches"])


def cutting_costs(bench: Bench, command: list[str], a_rank: int) -> tuple[list[float], list[str]]:
    """The share of a step that one micro-batch a rank would save, by round; and both speeds."""
    uncut = [*command, f"--set=train.micro_batch={a_rank}"]
    runs = bench.take_turns(trainer_side(command), trainer_side(uncut))
    return [1 - ratio for ratio in ratios(*runs)], [rate(it) for it in runs]


def exact_share(bench: Bench, command: list[str]) -> tuple[float, str]:
    if (count := micro_batches(command)) == 1:
        return 0.0, "The batch is one micro-batch, so nothing is cut or added"
    costs, _ = cutting_costs(bench, command, tomllib.loads(RESNET.read_text())["train"]["batch"])
    return median(costs), f"{count} micro-batches against one: {spread(costs, '.1%', '')}"


def show_shares(bench: Bench, native: Path) -> None:
    command, seconds = bench.command(RESNET, *layout(1, CORES)), WATCHED_STRETCHES * bench.seconds
    threads = watch_threads(command, seconds)
    note(", ".join(f"{name} {1e6 * it:,.1f}" for name, it in threads.items()) + " µs a sample")
    whole, loading, unboxed = sum(threads.values()), threads["loader"], native_seconds(native)
    watching = sum(it for name, it in threads.items() if name not in WORKERS)
    digests, count = digest_share(command, seconds)
    costs = {
        "Exact mode": exact_share(bench, command),
        "The sandbox": (
            (loading - unboxed) / whole,
            f"Loaders take {1e6 * loading:.0f} µs a sample; the native plugin, {1e6 * unboxed:.0f}",
        ),
        "Supervision": (
            watching / whole,
            f"The supervisor takes {threads['supervisor'] / whole:.2%}, and ranks the rest",
        ),
        "Digests": (digests, f"{counted(count, 'digest')} in {seconds:.0f} s"),
    }
    heading("Cost", "Share of a ResNet step", "From")
    for name, (share, source) in costs.items():
        row(name, f"{share:.2%}", source)
    row("Together", f"{sum(share for share, _ in costs.values()):.2%}", "")


def show_cut_batches(bench: Bench) -> None:
    heading("A batch that is cut", "Default, samples/s", "One micro-batch a rank", "Cost (spread)")
    for name, batch, ranks in CUT_BATCHES:
        threads = max(1, CORES // ranks)
        cut = bench.command(HERE / f"{name}.toml", *layout(ranks, threads))
        cut.append(f"--set=train.batch={batch}")
        costs, speeds = cutting_costs(bench, cut, batch // ranks)
        row(
            f"{WORKLOADS[name]}, batch {batch}, "
            f"{counted(ranks, 'rank')} of {counted(threads, 'thread')}",
            *speeds,
            spread(costs, ".1%", ""),
        )


def show_costs(bench: Bench, native: Path) -> None:
    show_cut_batches(bench)
    show_shares(bench, native)

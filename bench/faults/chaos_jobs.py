"""The kinds of job that chaos is run on, each with the faults that only it can meet."""

import json
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM, Signals
from typing import NamedTuple

from . import chaos, session
from .chaos import Chaos
from .cluster import NODES, Cluster
from .table import Row
from .workload import Workload, toml

HERE = Path(__file__).parent
WORDS = 200


class Sharded(Chaos):
    def flags(self) -> list[str]:
        chances = {"shard": 0.8, "recompute": 0.5}
        drawn = {key: toml(self.chance.random() < chance) for key, chance in chances.items()}
        return [*super().flags(), *(f"--set=train.{key}={it}" for key, it in drawn.items())]


class LargeState(Chaos):
    """Its saves are streamed, and a replacement is filled beside training."""

    def faults(self) -> list[Callable[[], None]]:
        return [self.kill_a_rank_in_a_save, self.kill_the_supervisor_in_a_save, *super().faults()]

    def await_a_save(self) -> None:
        folder = self.job.out / "checkpoints"
        self.job.wait("a save", lambda: list(folder.glob("*.partial")), poll=0.002)

    def kill_a_rank_in_a_save(self) -> None:
        self.await_a_save()
        self.kill_a_rank()

    def kill_the_supervisor_in_a_save(self) -> None:
        self.await_a_save()
        self.kill_the_supervisor()


class PythonWorkers(Chaos):
    def flags(self) -> list[str]:
        workers = f"--set=loader.threads={self.chance.randint(1, 2)}"
        return [*chaos.FLAGS, workers, "--set=limits.plugin_call=1s"]

    def faults(self) -> list[Callable[[], None]]:
        usual = [it for it in super().faults() if it != self.await_a_trap]
        return [self.kill_a_worker, self.freeze_a_worker, self.kill_the_parent_of_workers, *usual]

    def strike(self, generation: int, signal: Signals, kind: str) -> None:
        """A rank's child starts the workers, which are its grandchildren."""
        job, rank = self.job, self.chance.randrange(self.job.ranks)
        since, victim = job.log.mark(), job.log.pids[rank]
        for _ in range(generation):
            children = job.wait("a Python process", partial(session.children, victim))
            victim = self.chance.choice(children)
        job.send(victim, signal)
        self.explained.add(job.expect("fault", since, kind=kind, rank=rank))
        # Each of the rank's loader threads may have lost its worker.
        self.move_on()
        self.explained.update(job.log.find("fault", since, kind=kind, rank=rank))

    def kill_a_worker(self) -> None:
        self.strike(2, SIGKILL, "plugin_trap")

    def freeze_a_worker(self) -> None:
        self.strike(2, SIGSTOP, "plugin_timeout")

    def kill_the_parent_of_workers(self) -> None:
        self.strike(1, SIGKILL, "io")


class Machines(Sharded):
    launch = staticmethod(Cluster)
    job: Cluster

    def faults(self) -> list[Callable[[], None]]:
        return [self.kill_a_machine, self.stop_a_machine, self.freeze_a_machine, *super().faults()]

    def lose(self, strike: Callable[[int], object], bring_back: Callable[[int], object]) -> None:
        job, node, since = self.job, self.chance.choice(NODES), self.job.log.mark()
        strike(node)
        self.explained.add(job.expect("fault", since, kind="node_lost"))
        job.reach(job.log.highest_step + self.chance.randint(0, 20))
        bring_back(node)
        job.expect("rank_started", since, node=node)

    def kill_a_machine(self) -> None:
        self.lose(lambda node: self.job.machines[node].stop(SIGKILL), self.job.start_machine)

    def stop_a_machine(self) -> None:
        self.lose(lambda node: self.job.machines[node].stop(SIGTERM), self.job.start_machine)

    def freeze_a_machine(self) -> None:
        machines = self.job.machines
        self.lose(
            lambda node: machines[node].signal_all(SIGSTOP),
            lambda node: machines[node].signal_all(SIGCONT),
        )


def setting(*settings: str) -> Callable[[Workload], Workload]:
    return lambda workload: replace(workload, settings=tuple(f"--set={it}" for it in settings))


def on_text(workload: Workload) -> Workload:
    """Rows of unlike lengths, and a tokenizer of their words."""
    folder, chance, words = workload.scratch, random.Random(0), [f"w{it}" for it in range(WORDS)]
    rows = ({"text": " ".join(chance.choices(words, k=chance.randint(2, 24)))} for _ in range(2000))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = {
        "type": "WordLevel",
        "vocab": dict(zip(words, range(WORDS), strict=True)),
        "unk_token": "w0",
    }
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = folder / "text.toml"
    config.write_text((HERE / config.name).read_text())
    return replace(workload, config=config)


def from_python(workload: Workload) -> Workload:
    out = workload.scratch / "fitted"
    command: list[str | Path] = [sys.executable, "-P", HERE / "fitted.py", workload.trainer, out]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return replace(workload, config=out / "config.toml", settings=("--allow-python",))


class Kind(NamedTuple):
    chaos: type[Chaos]
    prepare: Callable[[Workload], Workload]
    # Its share of the faults. Those that take seconds to start have fewer.
    weight: int


JOBS = {
    "plain": Kind(Chaos, setting(), 4),
    "sharded": Kind(Sharded, setting(), 4),
    "bf16": Kind(Sharded, setting("train.precision=bf16"), 3),
    "large": Kind(LargeState, setting("model.hidden=[2400,2400]"), 1),
    "text": Kind(Chaos, on_text, 3),
    "python": Kind(PythonWorkers, from_python, 1),
    "machines": Kind(Machines, setting(), 4),
}


def run(workload: Workload, jobs: list[str], faults: int, seed: int) -> Iterator[Row]:
    turns = [name for name in jobs for _ in range(JOBS[name].weight)]
    for name, share in Counter(islice(cycle(turns), faults)).items():
        for row in chaos.run(JOBS[name].chaos, JOBS[name].prepare(workload), share, seed):
            yield row._replace(what=f"{name}: {row.what}")

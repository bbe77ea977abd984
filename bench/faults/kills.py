"""The share of its speed that a run keeps while a random rank is killed every five seconds.

Fault-free and faulty runs alternate, so that a machine whose speed drifts slows both alike. Each is
timed from its first step to its last.
"""

import random
from collections.abc import Iterator, Sequence
from signal import SIGKILL
from statistics import median

from .job import Job
from .table import Row, same_bits
from .workload import Workload, training_seconds

RUN_SECONDS = 40
INTERVAL_SECONDS = 5
TARGET = 0.9


def kill_until_finished(job: Job, steps: int, chance: random.Random) -> int:
    kills = 0
    job.reach(1)
    # Half an interval at each end gives the run its full share of kills.
    pause = INTERVAL_SECONDS / 2
    # A kill in the very last steps would race with the exit.
    while job.watch(pause) and job.log.highest_step < 0.99 * steps:
        job.signal_rank(chance.randrange(job.ranks), SIGKILL)
        kills, pause = kills + 1, INTERVAL_SECONDS
    job.finish()
    named = len(job.log.find("fault", kind="rank_exit"))
    if named != kills or not kills:
        raise job.failure(f"{kills} ranks were killed, and {named} were named")
    return kills


def run(workload: Workload, rank_counts: Sequence[int], rounds: int, seed: int) -> Iterator[Row]:
    chance = random.Random(seed)
    for ranks in rank_counts:
        steps = workload.steps_in(RUN_SECONDS, ranks)
        ratios, hashes, kills = [], [], 0
        for _ in range(rounds):
            with workload.start(steps, ranks) as baseline:
                baseline.finish()
            with workload.start(steps, ranks) as job:
                kills += kill_until_finished(job, steps, chance)
            ratios.append(training_seconds(baseline) / training_seconds(job))
            hashes.append(job.weights_hash())
        kept = median(ratios)
        measured = f"{kept:.1%} (from {min(ratios):.1%} to {max(ratios):.1%})"
        yield Row(
            f"speed kept, {ranks} ranks, {kills} kills", measured, f"{TARGET:.0%}", kept >= TARGET
        )
        yield same_bits(hashes, baseline.weights_hash())

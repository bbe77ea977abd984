"""How soon each kind of fault is named, and how soon the failed step is committed.

A kill or a freeze begins just before its signal is sent. A trap or a hang begins when the warning
that the hiccup plugin logs beforehand arrives on the trainer's standard error, where a thread
stamps it. That line takes time to arrive, so these two look early by as much, even below zero.

"Named" runs to the `fault` event, less the deadline of a hang or a freeze. "Next step" runs from
the beginning of a trap or a kill, and from the naming of a hang or a freeze. Targets are held
against the worst case.

Every rank's plugin traps or hangs in the same step. A deadline leaves out the wait for a CPU, so
where ranks outnumber cores, that of a hang is as many times longer.
"""

import os
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from signal import SIGKILL, SIGSTOP, Signals
from statistics import median

from .events import Event
from .job import Job
from .table import Row, same_bits
from .workload import MICRO_BATCH, Workload

RUN_SECONDS = 8
FAULTS_A_RUN = 5
DEADLINE_MS = 500
WARNING = re.compile(r'warning: rank (\d+): transform plugin "hiccup": about to')

# When a fault began, and the event that named it.
Injection = tuple[float, Event]


@dataclass(frozen=True)
class Case:
    name: str
    # A signal to a rank, or what hiccup does.
    cause: Signals | str
    kind: str
    named_ms: int
    next_step_ms: int
    # The key of `[limits]` that must pass before the fault can be named.
    limit: str | None = None


CASES = [
    Case("plugin traps", "panic", "plugin_trap", 50, 100),
    Case("plugin hangs", "hang", "plugin_timeout", 100, 100, limit="plugin_call"),
    Case("rank killed", SIGKILL, "rank_exit", 100, 1000),
    Case("rank frozen", SIGSTOP, "rank_silent", 250, 1000, limit="silence"),
]


def signal_ranks(job: Job, signal: Signals, kind: str, steps: int) -> Iterator[Injection]:
    for nth in range(FAULTS_A_RUN):
        # An uneven gap, so that faults fall at every point between two heartbeats.
        job.settle(random.randint(steps // 50, steps // 20))
        if job.log.highest_step > 0.8 * steps:
            return
        rank, since = nth % job.ranks, job.log.mark()
        began = job.signal_rank(rank, signal)
        yield began, job.expect("fault", since, kind=kind, rank=rank)
        job.expect("rank_started", since, rank=rank)


def hiccups(job: Job, kind: str) -> Iterator[Injection]:
    warnings = [(int(m[1]), line.time) for line in job.lines if (m := WARNING.match(line.text))]
    for rank in range(job.ranks):
        began = [time for whose, time in warnings if whose == rank]
        faults = job.log.find("fault", kind=kind, rank=rank)
        if len(began) != len(faults):
            raise job.failure(f"rank {rank} had {len(began)} hiccups, but {len(faults)} {kind}")
        yield from zip(began, faults, strict=True)


def disturb(workload: Workload, case: Case, steps: int, ranks: int) -> tuple[Job, list[Injection]]:
    flags = [f"--set=limits.{case.limit}={DEADLINE_MS}ms"] if case.limit else []
    if isinstance(case.cause, str):
        flags += workload.hiccup(case.cause, every=steps * MICRO_BATCH // FAULTS_A_RUN)
    with workload.start(steps, ranks, flags) as job:
        if isinstance(case.cause, str):
            job.finish()
            injections = list(hiccups(job, case.kind))
        else:
            injections = list(signal_ranks(job, case.cause, case.kind, steps))
            job.finish()
    if not injections:
        raise job.failure(f"{case.name}: the run ended before any fault")
    return job, injections


def milliseconds(job: Job, case: Case, inject: Injection) -> tuple[float, float]:
    """Until the fault was named, and until the next step."""
    began, fault = inject
    step = job.log.step_after(fault)
    if step is None:
        raise job.failure(f"no step followed {fault}")
    if case.limit:
        spinning = job.ranks if case.cause == "hang" else 1
        deadline = DEADLINE_MS * max(1, spinning / len(os.sched_getaffinity(0)))
        return 1000 * (fault.time - began) - deadline, 1000 * (step.time - fault.time)
    return 1000 * (fault.time - began), 1000 * (step.time - began)


def row(what: str, times: Sequence[float], target_ms: int) -> Row:
    measured = f"median {median(times):4.0f} ms, worst {max(times):4.0f} ms of {len(times)}"
    return Row(what, measured, f"{target_ms} ms", max(times) <= target_ms)


def run(workload: Workload, rank_counts: Sequence[int]) -> Iterator[Row]:
    steps = workload.steps_in(RUN_SECONDS, ranks=2)
    hashes = []
    for case in CASES:
        for ranks in rank_counts:
            job, injections = disturb(workload, case, steps, ranks)
            hashes.append(job.weights_hash())
            named, next_step = zip(*(milliseconds(job, case, s) for s in injections), strict=True)
            title, late = f"{case.name}, {ranks} ranks", " past limit" if case.limit else ""
            yield row(f"{title}: named{late}", named, case.named_ms)
            yield row(f"{title}: next step", next_step, case.next_step_ms)
    yield same_bits(hashes, workload.baseline_hash(steps))

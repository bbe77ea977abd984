"""Whether memory stays flat in a long run: all processes' PSS, in its second tenth and its last."""

from collections.abc import Iterator
from statistics import median

from measure import job_bytes

from .table import Row
from .workload import Workload

RANKS = 2
PAUSE_SECONDS = 1
MAX_GROWTH = 0.02


def run(workload: Workload, steps: int) -> Iterator[Row]:
    tenths: list[list[int]] = [[] for _ in range(10)]
    with workload.start(steps, RANKS) as job:
        while job.watch(PAUSE_SECONDS) and job.log.highest_step < steps:
            size = job_bytes([*job.processes()])
            tenths[10 * job.log.highest_step // steps].append(size)
        job.finish()
    if not (tenths[1] and tenths[-1]):
        raise job.failure(f"{steps} steps are too few to sample every tenth of the run")
    early, late = median(tenths[1]), median(tenths[-1])
    growth = late / early - 1
    measured = f"{growth:+.1%} (from {early / 2**20:.1f} to {late / 2**20:.1f} MiB)"
    yield Row(f"growth over {steps} steps", measured, f"{MAX_GROWTH:+.0%}", growth <= MAX_GROWTH)

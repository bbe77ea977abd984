"""False alarms: 8 ranks with the default limits, on 2 cores that other work keeps busy."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .table import Row, none_of
from .workload import ENDLESS, Workload

RANKS = 8
CORES = 2
# A spinner ends with its parent, even if that is killed.
SPIN = "import os\nwhile os.getppid() == {parent}: sum(range(100_000))"


@contextmanager
def busy_cores() -> Iterator[None]:
    """Confines the processes started within to a few cores, with a spinner on each."""
    allowed = os.sched_getaffinity(0)
    cores = sorted(allowed)[:CORES]
    with ExitStack() as cleanup:
        cleanup.callback(os.sched_setaffinity, 0, allowed)
        os.sched_setaffinity(0, cores)
        for core in cores:
            spinner = subprocess.Popen([sys.executable, "-c", SPIN.format(parent=os.getpid())])
            cleanup.enter_context(spinner)
            cleanup.callback(spinner.kill)
            os.sched_setaffinity(spinner.pid, [core])
        yield


def run(workload: Workload, minutes: float) -> Iterator[Row]:
    with busy_cores(), workload.start(ENDLESS, RANKS) as job:
        job.reach(1)
        if not job.watch(60 * minutes):
            raise job.failure("the run ended by itself")
        job.stop()
    faults = [f"{fault.kind}: {fault.message}" for fault in job.log.find("fault")]
    warnings = [line.text for line in job.lines if line.text.startswith("warning:")]
    yield none_of(f"faults in {minutes:g} min, {job.log.highest_step} steps", faults)
    yield none_of("warnings", [text for text in warnings if "will be idle" not in text])

"""Runs `trainer` for a time, and takes its speed from its events."""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from faults.events import Event, EventLog
from measure import PeakMemory
from stretch import MIN_STEPS, WARM_SECONDS, Side, Stretch

DEADLINE_SECONDS = 600
POLL_SECONDS = 0.05
ENDLESS = "--set=train.max_steps=1000000000"


class Run:
    def __init__(self, command: Sequence[str], scratch: Path) -> None:
        self.out, self._log = scratch / "run", scratch / "log"
        self.kills = 0
        self._command = [*command, f"--out={self.out}"]
        self.events = EventLog(self.out / "events.jsonl")
        with self._log.open("wb") as sink:
            self.launched = time.time()
            self.process = subprocess.Popen(self._command, stdout=sink, stderr=sink)

    def failure(self, what: str) -> SystemExit:
        return SystemExit(f"{' '.join(self._command)} {what}:\n{self._log.read_text()}")

    def steps_until(self, is_enough: Callable[[list[Event]], bool]) -> list[Event]:
        """Waits for a step at least, and gives all so far."""
        deadline = time.monotonic() + DEADLINE_SECONDS
        while True:
            has_ended = self.process.poll() is not None
            self.events.read()
            if len(self.events.find("fault")) > self.kills:
                raise self.failure("had a fault")
            if (steps := self.events.find("step")) and is_enough(steps):
                return steps
            if has_ended or time.monotonic() > deadline:
                raise self.failure("ended early" if has_ended else "took too long")
            time.sleep(POLL_SECONDS)

    def warm_up(self) -> Event:
        """The last step that is not timed."""
        steps = self.steps_until(lambda steps: steps[-1].time >= steps[0].time + WARM_SECONDS)
        return next(step for step in steps if step.time >= steps[0].time + WARM_SECONDS)

    def speed(self, warm: Event, seconds: float) -> float:
        """Samples a second, over at least so many seconds after that step."""
        time.sleep(max(0, warm.time + seconds - time.time()))
        timed = self.steps_until(
            lambda steps: (
                steps[-1].time >= warm.time + seconds and len(steps) >= warm.step + MIN_STEPS
            )
        )[warm.step :]
        return sum(step.samples for step in timed) / (timed[-1].time - warm.time)

    def parameters(self) -> int:
        if found := re.search(r"^(\d+) parameters", self._log.read_text(), re.MULTILINE):
            return int(found[1])
        raise self.failure("did not count its parameters")

    def kill_rank(self, rank: int) -> None:
        self.kills += 1
        os.kill(self.events.pids[rank], signal.SIGKILL)

    def stop(self) -> None:
        self.process.terminate()
        self.wait()

    def wait(self) -> None:
        if self.process.wait(DEADLINE_SECONDS) not in (0, 128 + signal.SIGTERM):
            raise self.failure("failed")


@contextmanager
def running(command: Sequence[str]) -> Iterator[Run]:
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(command, Path(scratch))
        try:
            yield run
        finally:
            # Its ranks end with it.
            run.process.kill()
            run.process.wait()


def trainer_side(command: Sequence[str]) -> Side:
    """Each stretch is a new run. Its memory counts from its launch to its last checkpoint."""

    def stretch(seconds: float) -> Stretch:
        with running([*command, ENDLESS]) as run, PeakMemory(run.process.pid) as peak:
            speed = run.speed(run.warm_up(), seconds)
            run.stop()
            return Stretch(speed, peak.bytes, run.parameters())

    return stretch


def on_cores(count: int) -> list[str]:
    """Goes before a command, to hold it to so many cores."""
    return ["taskset", "--cpu-list", ",".join(map(str, sorted(os.sched_getaffinity(0))[:count]))]

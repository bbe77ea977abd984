"""What a stage has to work with, and how it tells the runner of its checks."""

import json
import os
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from faults.job import Failure, Job

KIT = Path(__file__).resolve().parents[2]
TRAINER = os.environ.get("TRAINER", "trainer")

# `check`, `status`, perhaps a `remark`, and measurements. All that was timed stands under
# `timings`.
Record = dict[str, Any]


@dataclass(frozen=True)
class Stage:
    # The first line of `trainer doctor --json`.
    machine: Record
    scratch: Path
    # Stand-ins compute on the CPU, so they get small sizes and more time.
    is_stand_in: bool
    channel: TextIO
    # For every command that reads a config.
    settings: list[str]

    def send(self, record: Record) -> None:
        print(json.dumps(record), file=self.channel, flush=True)

    @contextmanager
    def check(self, name: str) -> Iterator[Record]:
        """Passes unless its block raises or sets a `status`. The stage goes on either way."""
        print(f"\n== {name}", flush=True)
        record: Record = {"check": name, "status": "passed"}
        self.send({**record, "status": "running"})
        try:
            yield record
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            record |= {"status": "failed", "remark": str(error) or repr(error)}
        self.send(record)

    def config(self, name: str) -> Path:
        """That of a benchmark."""
        return KIT / "bench" / ("gpu_kit/small" if self.is_stand_in else "") / f"{name}.toml"

    def train(
        self,
        config: Path,
        out: str,
        *flags: str,
        ranks: int = 1,
        variables: Mapping[str, str] | None = None,
    ) -> Job:
        """Starts a run in a folder of that name, or resumes it. Its output goes to the log."""
        command = [TRAINER, f"--config={config}", *self.settings, *flags]
        print("$", *command, flush=True)
        patience = 300 if self.is_stand_in else 60
        return Job(command, self.scratch / out, ranks, True, variables, patience)


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failure(otherwise)


def summary(job: Job) -> Record:
    return dict(json.loads((job.out / "summary.json").read_text()))


def require_no_fault(job: Job) -> None:
    """Even one that the run survives."""
    for fault in job.log.find("fault"):
        raise job.failure(f"a fault of the kind {fault.kind}: {fault.message}")

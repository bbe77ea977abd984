"""Runs one training command, and measures its speed and the memory of its whole process tree."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# Reading PSS walks a process's page tables. The pause after a reading grows with its cost, so that
# sampling takes at most this share of one core.
SAMPLING_SHARE = 0.01
SHORTEST_PAUSE_SECONDS = 0.1
DEADLINE_SECONDS = 600


@dataclass(frozen=True)
class Measurement:
    samples_per_second: float
    peak_bytes: int


def process_tree(root: int) -> Iterator[int]:
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(FileNotFoundError, ProcessLookupError):
            # The parent's id is the second field after the name, which may itself hold brackets.
            parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    pending = [root]
    while pending:
        pid = pending.pop()
        yield pid
        pending += children.get(pid, [])


def proportional_bytes(pid: int) -> int:
    """Resident memory, with a page that n processes share counted as 1/n in each."""
    with suppress(FileNotFoundError, ProcessLookupError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Pss:"):
                return int(line.split()[1]) * 1024
    return 0


def peak_until_exit(process: subprocess.Popen[bytes]) -> int:
    peak = 0
    deadline = time.monotonic() + DEADLINE_SECONDS
    while process.poll() is None:
        if time.monotonic() > deadline:
            process.kill()
            raise TimeoutError(f"{process.args!r} did not end within {DEADLINE_SECONDS} s")
        start = time.process_time()
        peak = max(peak, sum(map(proportional_bytes, process_tree(process.pid))))
        time.sleep(max(SHORTEST_PAUSE_SECONDS, (time.process_time() - start) / SAMPLING_SHARE))
    return peak


def measure(command: Sequence[str]) -> Measurement:
    """Runs a command that takes `--out` and leaves `summary.json` there."""
    with tempfile.TemporaryDirectory() as scratch:
        out, log = Path(scratch, "run"), Path(scratch, "log")
        with (
            log.open("wb") as sink,
            subprocess.Popen([*command, "--out", out], stdout=sink, stderr=sink) as process,
        ):
            peak = peak_until_exit(process)
        if process.returncode != 0:
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read_text()}")
        summary = json.loads((out / "summary.json").read_text())
    return Measurement(summary["samples_per_second"], peak)

"""Reads the memory and CPU time of a whole process tree from /proc."""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

# Reading PSS walks a process's page tables. The pause after a reading grows with its cost, so that
# sampling takes at most this share of one core.
SAMPLING_SHARE = 0.01
SHORTEST_PAUSE_SECONDS = 0.1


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


def proportional_bytes(pid: int, part: str = "Pss") -> int:
    """Resident memory, with a page that n processes share counted as 1/n in each."""
    with suppress(FileNotFoundError, ProcessLookupError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith(f"{part}:"):
                return int(line.split()[1]) * 1024
    return 0


@cache
def memory_devices() -> set[int]:
    """Of the file systems whose files are memory."""
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    folders = [Path(mount[1]) for mount in mounts if mount[2] == "tmpfs"]
    with os.fdopen(os.memfd_create("probe")) as anonymous:
        devices = {os.fstat(anonymous.fileno()).st_dev}
    return devices | {folder.stat().st_dev for folder in folders if os.access(folder, os.F_OK)}


def files_in_memory(pid: int) -> Iterator[tuple[tuple[int, int], int]]:
    """Each that it has open, with the bytes that it takes."""
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if (found := descriptor.stat()).st_dev in memory_devices():
                    yield (found.st_dev, found.st_ino), found.st_blocks * 512


def job_bytes(pids: Sequence[int]) -> int:
    """PSS, with shared memory counted whole, since PSS misses what no process maps."""
    mapped = sum(proportional_bytes(pid, "Pss_Shmem") for pid in pids)
    held = dict(file for pid in pids for file in files_in_memory(pid))
    return sum(map(proportional_bytes, pids)) + max(0, sum(held.values()) - mapped)


def thread_nanoseconds(pid: int) -> Counter[str]:
    """The CPU time of a process's threads so far, by name. The first is `main`."""
    times: Counter[str] = Counter()
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            name = "main" if thread.name == str(pid) else (thread / "comm").read_text()
            times[name.rstrip("0123456789- \n")] += int(
                (thread / "schedstat").read_text().split()[0]
            )
    return times


class PeakMemory:
    """Samples a process tree for as long as its `with` block lasts."""

    def __init__(self, root: int) -> None:
        self.bytes = 0
        self._root = root
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample)

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *_error: object) -> None:
        self._done.set()
        self._sampler.join()

    def _sample(self) -> None:
        pause = SHORTEST_PAUSE_SECONDS
        while not self._done.wait(pause):
            start = time.thread_time()
            self.bytes = max(self.bytes, job_bytes([*process_tree(self._root)]))
            pause = max(SHORTEST_PAUSE_SECONDS, (time.thread_time() - start) / SAMPLING_SHARE)

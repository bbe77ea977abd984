"""The processes of a session. Unlike a process tree, it still holds those whose parent has died."""

import os
from contextlib import suppress
from pathlib import Path


def members(session: int) -> dict[int, str]:
    """The state letter of each live process, by its id."""
    states = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(FileNotFoundError, ProcessLookupError):
            # These fields follow the name, which may itself hold brackets.
            state, _parent, _group, its_session, *_ = stat.read_bytes().rpartition(b")")[2].split()
            if int(its_session) == session and state not in b"ZX":
                states[int(stat.parent.name)] = state.decode()
    return states


def send(session: int, pid: int, signal: int) -> bool:
    """Signals a process only if it is in the session: a logged id may have been reused."""
    with suppress(ProcessLookupError):
        if os.getsid(pid) == session:
            os.kill(pid, signal)
            return True
    return False


def children(pid: int) -> list[int]:
    found: list[str] = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(FileNotFoundError, ProcessLookupError):
            found += listing.read_text().split()
    return sorted(map(int, found))

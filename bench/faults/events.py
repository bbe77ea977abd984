"""Follows a run's `events.jsonl` as it grows."""

import json
from pathlib import Path
from typing import NamedTuple


class Event(NamedTuple):
    time: float
    event: str
    step: int = 0
    epoch: int = 0
    samples: int = 0
    loss: float = 0
    rank: int = -1
    pid: int = 0
    node: int = 0
    kind: str = ""
    message: str = ""


def parse(line: bytes) -> Event:
    record = json.loads(line)
    return Event(**{key: record[key] for key in Event._fields if record.get(key) is not None})


class EventLog:
    """The events written since this was made, and the state that they describe."""

    def __init__(self, path: Path) -> None:
        self.events: list[Event] = []
        self.highest_step = 0
        # Each rank's newest process, and the ranks whose newest process has become ready.
        self.pids: dict[int, int] = {}
        self.joined: set[int] = set()
        self._path = path
        self._offset = path.stat().st_size if path.exists() else 0

    def read(self) -> None:
        """Takes in the whole lines that are new."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                *lines, _unfinished = file.read().split(b"\n")
        except FileNotFoundError:
            return
        for line in lines:
            self._offset += len(line) + 1
            self._add(parse(line))

    def _add(self, event: Event) -> None:
        self.events.append(event)
        match event.event:
            case "step":
                self.highest_step = max(self.highest_step, event.step)
            case "rank_started":
                self.pids[event.rank] = event.pid
                self.joined.discard(event.rank)
            case "rank_joined":
                self.joined.add(event.rank)

    def mark(self) -> int:
        """The place of the next event, for `since`."""
        self.read()
        return len(self.events)

    def find(self, name: str, since: int = 0, **fields: int | str) -> list[Event]:
        return [
            event
            for event in self.events[since:]
            if event.event == name and all(getattr(event, key) == fields[key] for key in fields)
        ]

    def step_after(self, fault: Event) -> Event | None:
        """The first commit of the failed step or a later one, since loaders run ahead of steps."""
        later = self.find("step", self.events.index(fault))
        return next((event for event in later if event.step >= fault.step), None)

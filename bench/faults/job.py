"""One `trainer` command, from start to exit. Every wait on it has a name and a deadline."""

import json
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM, Signals
from signal import signal as on_signal
from typing import NamedTuple, Self, TypeVar

from . import session
from .events import Event, EventLog

# Times come from the events' own stamps, so slow polling costs no accuracy and spares the cores.
POLL_SECONDS = 0.02
PATIENCE_SECONDS = 60
CLEAN_UP_SECONDS = 5

T = TypeVar("T")


class Failure(Exception):
    """The trainer hung, or did not do what it promises."""


class Line(NamedTuple):
    """A line of output, and the Unix time at which it arrived."""

    time: float
    text: str


def clean_up_on_signals() -> None:
    """A job has a session of its own, so it would outlive a script that died without unwinding."""
    for signal in (SIGHUP, SIGINT, SIGTERM):
        on_signal(signal, lambda number, _: sys.exit(128 + number))


class Job:
    """Use it in `with`, which kills whatever is left of it."""

    def __init__(
        self,
        command: Sequence[str],
        out: Path,
        ranks: int,
        echo: bool = False,
        variables: Mapping[str, str] | None = None,
        patience: float = PATIENCE_SECONDS,
    ) -> None:
        self.out, self.ranks, self.patience = out, ranks, patience
        self.log = EventLog(out / "events.jsonl")
        self.lines: list[Line] = []
        self._command = [*command, f"--out={out}", f"--ranks={ranks}"]
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(variables or {})},
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self._progress = (0, time.monotonic())
        self._reader = threading.Thread(target=self._read_output, args=[echo], daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # The supervisor goes first, or it would replace the ranks.
        self._process.kill()
        self._process.wait(PATIENCE_SECONDS)
        for pid in self.processes():
            self.send(pid, SIGKILL)

    def _read_output(self, echo: bool) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for text in output:
                self.lines.append(Line(time.time(), text.rstrip()))
                if echo:
                    print(f"  {text}", end="", flush=True)

    def failure(self, what: str) -> Failure:
        last_lines = [line.text for line in self.lines[-20:]]
        return Failure("\n  ".join([what, f"$ {shlex.join(self._command)}", *last_lines]))

    def processes(self) -> dict[int, str]:
        return session.members(self._process.pid)

    def send(self, pid: int, signal: Signals) -> bool:
        """Says whether the job has that process."""
        return session.send(self._process.pid, pid, signal)

    def signal_rank(self, rank: int, signal: Signals) -> float:
        """Gives the Unix time just before the signal."""
        moment = time.time()
        if not self.send(self.log.pids[rank], signal):
            raise self.failure(f"rank {rank} was gone before it could be sent {signal.name}")
        return moment

    def signal_all(self, signal: Signals) -> None:
        """Python workers are in a process group of their own."""
        os.killpg(self._process.pid, signal)
        for pid in self.processes() if signal in (SIGSTOP, SIGCONT) else ():
            self.send(pid, signal)

    def _is_running(self) -> bool:
        # In this order, the log is whole once the answer is no.
        running = self._process.poll() is None
        self.log.read()
        return running

    def wait(self, what: str, found: Callable[[], T | None], poll: float = POLL_SECONDS) -> T:
        """Waits until `found` gives something true."""
        deadline = time.monotonic() + self.patience
        while True:
            running = self._is_running()
            if result := found():
                return result
            if not running:
                self._reader.join(1)
                raise self.failure(f"exit status {self._process.returncode} while awaiting {what}")
            if time.monotonic() > deadline:
                raise self.failure(f"waited {self.patience} s for {what}")
            time.sleep(poll)

    def expect(self, name: str, since: int = 0, **fields: int | str) -> Event:
        what = f"a `{name}` event {fields or ''}".strip()
        return self.wait(what, lambda: self.log.find(name, since, **fields))[0]

    def reach(self, step: int) -> None:
        self.wait(f"step {step}", lambda: self.log.highest_step >= step)

    def settle(self, steps: int) -> None:
        """Waits for every rank to be in, and then for that many steps never taken before."""
        self.wait("every rank to join", lambda: len(self.log.joined) == self.ranks)
        self.reach(self.log.highest_step + steps)

    def watch(self, seconds: float) -> bool:
        """Lets the job run for that long, and says whether it still does."""
        end = time.monotonic() + seconds
        while self._is_running():
            now = time.monotonic()
            if self.log.highest_step > self._progress[0]:
                self._progress = (self.log.highest_step, now)
            elif now - self._progress[1] > self.patience:
                raise self.failure(f"no new step and no exit for {self.patience} s")
            if now >= end:
                return True
            time.sleep(min(end - now, 0.25))
        return False

    def finish(self) -> str:
        """Lets the run finish, and gives the hash of its weights."""
        self.watch(float("inf"))
        self._check_exit(0)
        return self.weights_hash()

    def weights_hash(self) -> str:
        return str(json.loads((self.out / "summary.json").read_text())["weights_sha256"])

    def stop(self, signal: Signals = SIGTERM) -> None:
        """Ends the run by a signal to its supervisor; SIGINT goes to all, as from a terminal."""
        if signal == SIGINT:
            self.signal_all(signal)
        else:
            self._process.send_signal(signal)
        self.await_exit(signal)

    def await_exit(self, signal: Signals) -> None:
        self.wait(f"an exit after {signal.name}", lambda: self._process.returncode is not None)
        self._check_exit(-signal if signal == SIGKILL else 128 + signal)

    def _check_exit(self, status: int) -> None:
        deadline = time.monotonic() + CLEAN_UP_SECONDS
        while left := self.processes():
            if time.monotonic() > deadline:
                raise self.failure(f"processes {list(left)} are left after {CLEAN_UP_SECONDS} s")
            time.sleep(POLL_SECONDS)
        self._reader.join(1)
        if self._process.returncode != status:
            raise self.failure(f"exit status {self._process.returncode} instead of {status}")

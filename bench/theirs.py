"""Keeps a PyTorch twin alive between stretches, so that it imports and compiles once."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP
from typing import Any

from measure import PeakMemory
from stretch import Side, Stretch


class Twin:
    """It is stopped between questions, with all its workers, so it takes no time from others."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process

    def ask(self, service: str, **arguments: object) -> float:
        return float(self.answer(service, **arguments))

    def answer(self, service: str, **arguments: object) -> Any:  # noqa: ANN401
        process = self._process
        os.killpg(process.pid, SIGCONT)
        print(json.dumps([service, arguments]), file=process.stdin, flush=True)
        if not (answer := process.stdout and process.stdout.readline()):
            raise SystemExit(f"{process.args!r} failed")
        os.killpg(process.pid, SIGSTOP)
        return json.loads(answer)

    def side(self, **setup: object) -> Side:
        def stretch(seconds: float) -> Stretch:
            with PeakMemory(self._process.pid) as peak:
                speed = self.ask("speed", seconds=seconds, **setup)
            return Stretch(speed, peak.bytes)

        return stretch


@contextmanager
def serving(script: str, *arguments: str) -> Iterator[Twin]:
    command = [sys.executable, str(Path(__file__).with_name(script)), *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, process_group=0) as process:
        try:
            yield Twin(process)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, SIGKILL)

"""Finds the `trainer` binary, and speaks to its hidden commands."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import IO, Any

from . import _messages
from ._messages import Message
from .errors import ConfigError, TrainerError

DISTRIBUTION = "trainer-wasm"


def program() -> str:
    """That of `TRAINER`, or else the one installed with this package, or else the path's."""
    if given := os.environ.get("TRAINER"):
        return str(Path(shutil.which(given) or given).absolute())
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files(DISTRIBUTION) or []:
            if file.match("bin/trainer"):
                return str(file.locate())
    if found := shutil.which("trainer"):
        return found
    raise TrainerError(
        "there is no `trainer` binary; install the wheel, or set TRAINER to its path"
    )


def start(
    arguments: list[str], variables: dict[str, str] | None = None, **streams: Any
) -> "subprocess.Popen[bytes]":
    """The process ends with this one."""
    environment = {**os.environ, **(variables or {}), "TRAINER_CALLER": str(os.getpid())}
    return subprocess.Popen([program(), *arguments], env=environment, **streams)


def last_error(text: str) -> str:
    _, found, error = ("\n" + text).rpartition("\nerror: ")
    return error.strip() if found else ""


class Session:
    def __init__(self, process: "subprocess.Popen[bytes]", errors: IO[bytes]) -> None:
        self.process, self.errors = process, errors

    def ask(self, *requests: Message) -> Message:
        assert self.process.stdin
        try:
            for request in requests:
                _messages.write(self.process.stdin, request)
            return _messages.read(self.process.stdout)
        except (BrokenPipeError, EOFError):
            status = self.process.wait()
            self.errors.seek(0)
            said = self.errors.read().decode(errors="replace")
            raise ConfigError(
                last_error(said) or f"trainer ended with status {status}: {said}"
            ) from None


@contextmanager
def session(*arguments: str) -> Iterator[Session]:
    with tempfile.TemporaryFile() as errors:
        process = start(
            ["fit", *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors
        )
        try:
            yield Session(process, errors)
        finally:
            process.kill()
            with suppress(BrokenPipeError), process:
                pass

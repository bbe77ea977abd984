"""Runs the binary: passes on what it says, shows its progress, and hands it signals."""

import json
import os
import re
import secrets
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from . import _binary
from ._server import STOPPING
from .errors import ConfigError, Stopped, TrainingError

_BAD_INPUT, _SIGNALLED = 2, 128
_PROGRESS = re.compile(r"(epoch \d+), step \d+/\d+, (loss [^,]+)")


@dataclass
class Machine:
    """This process's place in a job that a launcher has started."""

    number: int
    variables: dict[str, str]

    @classmethod
    def find(cls) -> "Machine":
        has_secret = any(name in os.environ for name in ("TRAINER_SECRET", "TRAINER_SECRET_FILE"))
        asking = {} if has_secret else {"TRAINER_SECRET": secrets.token_hex()}
        process = _binary.start(
            ["fit", "machine"], asking, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        said, errors = process.communicate()
        if process.returncode:
            raise ConfigError(_binary.last_error(errors.decode(errors="replace")))
        found = json.loads(said)
        is_ours_to_make = found["number"] is not None and found["is_local"] and not has_secret
        return cls(
            found["number"] or 0,
            {"TRAINER_SECRET_FILE": str(_own_secret())} if is_ours_to_make else {},
        )


def _own_secret() -> Path:
    """For processes of one machine. Only this user can read it."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trainer"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=folder) as draft, suppress(FileExistsError):
        draft.write(secrets.token_hex())
        draft.flush()
        os.link(draft.name, folder / "secret")
    return folder / "secret"


@contextmanager
def _passing_signals(process: "subprocess.Popen[bytes]", caught: list[int]) -> Iterator[None]:
    def pass_on(number: int, _: Any) -> None:
        # A terminal has sent it SIGINT already, and would take another for a second Ctrl-C.
        is_impatient = number == signal.SIGINT and number in caught
        process.send_signal(signal.SIGINT if is_impatient else signal.SIGTERM)
        caught.append(number)

    with ExitStack() as undo:
        for number in STOPPING if threading.current_thread() is threading.main_thread() else []:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                undo.callback(signal.signal, number, signal.signal(number, pass_on))
        yield


class _Display:
    def __init__(self, out: Path | None) -> None:
        self.out = out
        self.bar: tqdm[Any] | None = None
        self.has_bar = out is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)

    def show(self, line: str, is_error: bool) -> None:
        if self.bar is not None and (progress := _PROGRESS.match(line)):
            self.bar.set_postfix_str(", ".join(progress.groups()), refresh=False)
        else:
            tqdm.write(line, file=sys.stderr if is_error else sys.stdout)
            sys.stdout.flush()

    def update(self, pid: int) -> None:
        if not (self.has_bar and self.out):
            return
        with suppress(OSError, ValueError):
            status = json.loads((self.out / "status.json").read_bytes())
            if status["supervisor"]["pid"] == pid and status["planned_steps"]:
                if self.bar is None:
                    self.bar = tqdm(
                        total=status["planned_steps"], initial=status["step"], unit="step"
                    )
                self.bar.total = status["planned_steps"]
                self.bar.update(status["step"] - self.bar.n)

    def close(self, is_finished: bool) -> None:
        if self.bar is not None:
            if is_finished and self.bar.total:
                self.bar.update(self.bar.total - self.bar.n)
            self.bar.close()


def _follow(process: "subprocess.Popen[bytes]", display: _Display) -> str:
    """Gives the error that it ends with."""
    error: list[str] = []
    with selectors.DefaultSelector() as selector:
        for stream in process.stdout, process.stderr:
            assert stream
            selector.register(stream, selectors.EVENT_READ, bytearray())
        # A process that the dataset has started may hold the pipes for longer.
        while selector.get_map() and ((ready := selector.select(0.25)) or process.poll() is None):
            for key, _ in ready:
                if not (piece := os.read(key.fd, 1 << 16)):
                    selector.unregister(key.fileobj)
                *lines, key.data[:] = (key.data + piece).split(b"\n")
                for line in (it.decode(errors="replace") for it in lines):
                    is_error = key.fileobj is process.stderr
                    if is_error and line.startswith("error: "):
                        error = [line.removeprefix("error: ")]
                    elif is_error and error and line.startswith("  "):
                        error.append(line)
                    else:
                        display.show(line, is_error)
            display.update(process.pid)
    return "\n".join(error)


def run(config: Path, out: Path, flags: list[str], machine: Machine) -> None:
    arguments = [f"--config={config}", f"--out={out}", "--allow-python", *flags]
    display, caught = _Display(None if machine.number else out), list[int]()
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        _binary.start(arguments, machine.variables, **streams) as process,
        _passing_signals(process, caught),
    ):
        try:
            error = _follow(process, display)
        except BaseException:
            process.terminate()
            raise
        finally:
            display.close(process.wait() == 0)
    status = process.returncode
    # The script then meets the signal as it would have: Ctrl-C becomes KeyboardInterrupt.
    for number in caught[:1]:
        signal.raise_signal(number)
    if status == _BAD_INPUT:
        raise ConfigError(_in_pythons_words(error, config))
    if status > _SIGNALLED:
        raise Stopped(f"a signal has stopped the run in {out}; the same call resumes it")
    if status:
        raise TrainingError(
            error or f"trainer ended with status {status}; the same call resumes the run"
        )


def _in_pythons_words(error: str, config: Path) -> str:
    error = re.sub(re.escape(str(config)) + r"(:\d+)*", "config", error)
    return error.replace("pass --overwrite", "pass overwrite=True").replace(
        "another --out", "another `out`"
    )

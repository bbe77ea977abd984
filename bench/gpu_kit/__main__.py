"""Checks and times trainer on this machine's GPU. The exit status is 0 only if all passed."""

import argparse
import ctypes
import gzip
import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGKILL

from faults.job import clean_up_on_signals
from measure import process_tree

from .stage import KIT, Record

# In seconds. A stage may take up to twice its share, out of what those before it have left.
SHARES = {"survey": 20, "operations": 80, "train": 55, "faults": 100, "speed": 215, "profile": 50}
IN_ALL = 525
LISTING = 60
STAND_INS_SLOWER = 6
LARGEST_LOG = 15 << 20
PR_SET_CHILD_SUBREAPER = 36


class Result:
    """result.json, which is whole at every moment."""

    def __init__(self, out: Path, stages: list[str]) -> None:
        self.out = out
        self.is_stand_in = False
        self.stages: dict[str, Record] = {name: {"status": "not run"} for name in stages}
        self.head: Record = {"status": "running"}
        self.write()

    def write(self) -> None:
        partial = self.out / "result.json.partial"
        partial.write_text(json.dumps({**self.head, "stages": self.stages}, indent=1) + "\n")
        partial.replace(self.out / "result.json")

    def add(self, stage: str, record: Record) -> None:
        """Takes the place of the record that said that the check was running."""
        if self.is_stand_in and record.pop("timings", None) is not None:
            record.pop("remark", None)
        checks = [it for it in self.stages[stage]["checks"] if it["status"] != "running"]
        self.stages[stage]["checks"] = [*checks, record]
        self.write()
        if record["status"] != "running" and (stage, record["status"]) != ("operations", "passed"):
            remark = record.get("remark", "").partition("\n")[0]
            print(f"  {record['status']:8}{record['check']}  {remark}".rstrip(), flush=True)

    def close(self, why_failed: str | None) -> int:
        self.head |= {"status": "failed", "why": why_failed} if why_failed else {"status": "passed"}
        self.write()
        print(f"FAILED: {why_failed}" if why_failed else "All passed.")
        print(f"The result is in {self.out / 'result.json'}")
        return int(bool(why_failed))


@contextmanager
def unpacked_binary() -> Iterator[None]:
    """The stages find it through the environment."""
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "trainer")
        binary.write_bytes(gzip.decompress((KIT / "trainer.gz").read_bytes()))
        binary.chmod(0o700)
        os.environ["TRAINER"] = str(binary)
        yield


def list_machine() -> Record:
    command = [os.environ["TRAINER"], "doctor", "--json"]
    try:
        said = subprocess.run(command, stdout=subprocess.PIPE, timeout=LISTING, check=True).stdout
        return dict(json.loads(said))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        return {"lacking": f"`trainer doctor` failed: {error}"}


def lines_until(pipe: int, deadline: float) -> Iterator[bytes]:
    """Raises TimeoutError if the other end is still open by then."""
    unfinished = b""
    while select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0]:
        if not (piece := os.read(pipe, 1 << 16)):
            return
        *lines, unfinished = (unfinished + piece).split(b"\n")
        yield from lines
    raise TimeoutError


def kill_descendants() -> None:
    """Orphans too, which come to this process. None may keep the GPU from the next stage."""
    for pid in [pid for pid in process_tree(os.getpid()) if pid != os.getpid()]:
        with suppress(ProcessLookupError):
            os.kill(pid, SIGKILL)


def shorten(log: Path) -> None:
    if log.stat().st_size > LARGEST_LOG:
        with log.open("rb") as file:
            head = file.read(LARGEST_LOG // 2)
            file.seek(-LARGEST_LOG // 2, os.SEEK_END)
            tail = file.read()
        log.write_bytes(head + b"\n[the middle is left out]\n" + tail)


def run_stage(name: str, seconds: float, settings: list[str], result: Result) -> None:
    print(name, flush=True)
    entry = result.stages[name] = {"status": "running", "log": f"{name}.log", "checks": []}
    started, log, (ours, theirs) = time.monotonic(), result.out / f"{name}.log", os.pipe()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, log.open("wb") as sink:
        given = [name, result.head["machine"], scratch, result.is_stand_in, theirs, seconds]
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpu_kit.stages", json.dumps([*given, settings])],
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=sink,
            pass_fds=[theirs],
        )
        os.close(theirs)
        try:
            for line in lines_until(ours, started + seconds):
                result.add(name, json.loads(line))
            status = process.wait(max(1, started + seconds - time.monotonic()))
            why = f"the stage's process ended with status {status}" if status else None
        except (TimeoutError, subprocess.TimeoutExpired):
            why = "the stage has passed its deadline"
        finally:
            os.close(ours)
            kill_descendants()
    shorten(log)

    running = [it["check"] for it in entry["checks"] if it["status"] == "running"]
    if why or not entry["checks"]:
        remark = why or "it made no check"
        result.add(name, {"check": (running or [name])[0], "status": "failed", "remark": remark})
    entry["status"] = (
        "failed" if any(it["status"] == "failed" for it in entry["checks"]) else "passed"
    )
    if not result.is_stand_in:
        entry["seconds"] = round(time.monotonic() - started, 1)
    result.write()


def allowance(stage: str, later: list[str], left: float) -> float:
    """All that the later stages do not need, or if time is short, a share like theirs."""
    own, theirs = SHARES[stage], sum(SHARES[name] for name in later)
    return min(2 * own, max(left - theirs, left * own / (own + theirs)))


def deadline(text: str) -> tuple[str, float]:
    stage, _, seconds = text.partition("=")
    if stage not in SHARES or not 0 < float(seconds) < 1e6:
        raise ValueError(text)
    return stage, float(seconds)


@unpacked_binary()
def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for result.json and the logs")
    parser.add_argument("stages", nargs="*", help=f"by default all: {', '.join(SHARES)}")
    parser.add_argument(
        "--deadline", type=deadline, action="append", default=[], metavar="STAGE=SECONDS"
    )
    parser.add_argument(
        "--disable-fusion", action="append", metavar="NAME", help="as in train.disable_fusions"
    )
    args, started = parser.parse_intermixed_args(), time.monotonic()
    if unknown := [name for name in args.stages if name not in SHARES]:
        parser.error(f"there is no stage {unknown[0]!r}; they are {', '.join(SHARES)}")
    stages = [name for name in SHARES if name in args.stages or not args.stages]
    fusions = args.disable_fusion
    settings = [f"--set=train.disable_fusions={json.dumps(fusions)}"] if fusions else []

    clean_up_on_signals()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        result = Result(args.out, stages)
    except OSError as error:
        parser.error(str(error))
    machine = list_machine()
    result.is_stand_in = any(gpu["name"] == "Stand-in GPU" for gpu in machine.get("gpus", []))
    result.head |= {"stand_ins": result.is_stand_in, "machine": machine}
    if result.is_stand_in:
        result.head["note"] = "From stand-ins for NVIDIA's libraries: it shows logic, not hardware."
    if machine["lacking"]:
        return result.close(f"no GPU can be used: {machine['lacking']}")

    for nth, name in enumerate(stages):
        seconds = allowance(name, stages[nth + 1 :], IN_ALL - (time.monotonic() - started))
        if result.is_stand_in:
            seconds = STAND_INS_SLOWER * SHARES[name]
        run_stage(name, dict(args.deadline).get(name, seconds), settings, result)
    failed = [name for name in stages if result.stages[name]["status"] != "passed"]
    return result.close(f"checks failed in {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    sys.exit(main())

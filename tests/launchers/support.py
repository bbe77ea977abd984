"""Namespaces to run launchers in, and what every run under one must show."""

import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
CONFIG = EXAMPLES / "digits.toml"
# Eight micro-batches a step, so that every rank has work.
SETTINGS = ["--set", "train.micro_batch=8"]
DIGITS = ["--config", CONFIG, "--device", "cpu", *SETTINGS]
# Long enough to be stopped in mid-run.
LONGER = ["--set", "train.epochs=100"]
SECRET = {"TRAINER_SECRET": "the launcher tests' secret"}
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
IS_ROOT = os.geteuid() == 0
# In seconds: any one wait, and all that runs in one sandbox.
PATIENCE = 120
LIFETIME = 600


def lacking(reason):
    if os.environ.get("TRAINER_TEST_REQUIRE_LAUNCHERS"):
        raise AssertionError(f"{reason}, and TRAINER_TEST_REQUIRE_LAUNCHERS is set")
    raise unittest.SkipTest(reason)


def need(*programs):
    if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
        lacking(f"not installed: {', '.join(missing)}")


def trainer():
    if "TRAINER" not in os.environ:
        raise AssertionError("set TRAINER to the path of the binary")
    return Path(os.environ["TRAINER"]).resolve(strict=True)


def environment():
    """Without the variables of any launcher that the tests themselves run under."""
    kept = {name: os.environ[name] for name in ("HOME", "XDG_CACHE_HOME") if name in os.environ}
    return kept | {"PATH": PATH}


@functools.cache
def weights_of_one_process(*more):
    with tempfile.TemporaryDirectory() as out:
        command = [trainer(), *DIGITS, *more, "--out", out]
        run = subprocess.run(
            command, env=environment(), capture_output=True, text=True, timeout=PATIENCE
        )
        assert run.returncode == 0, run.stderr
        return json.loads(Path(out, "summary.json").read_text())["weights_sha256"]


class Sandbox:
    """A temporary folder, and namespaces with no network but loopback.

    Launchers listen on every address, and their daemons leave their process groups. Here nobody
    else can reach them, and the kernel ends them all with the namespace's first process, which
    lasts until its input closes or LIFETIME has passed.
    """

    # The C library takes 127.0.0.1 alone for no IPv4 at all, and then resolves no name for Slurm.
    FIRST_PROCESS = f"""
        set -e
        ip link set lo up
        ip address add 127.0.0.2/8 dev lo
        hostname localhost
        echo ready
        timeout {LIFETIME} cat
        exit
    """

    def __init__(self, add_cleanup):
        need("unshare", "nsenter", "ip")
        self.folder = Path(tempfile.mkdtemp(prefix="launchers-"))
        add_cleanup(shutil.rmtree, self.folder)
        (self.folder / "bin").mkdir()
        (self.folder / "bin/trainer").symlink_to(trainer())
        path = f"{self.folder / 'bin'}{os.pathsep}{PATH}"
        self.env = environment() | {"PATH": path, "TMPDIR": str(self.folder)}
        self.started = []

        unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        unshare += [] if IS_ROOT else ["--map-root-user"]
        self.holder = subprocess.Popen(
            [*unshare, "bash", "-c", self.FIRST_PROCESS],
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        add_cleanup(self.close)
        if (line := self.holder.stdout.readline().strip()) != "ready":
            lacking(f"cannot make a network namespace, which may need root: {line}")

    def close(self):
        self.holder.communicate(timeout=PATIENCE)
        for process in self.started:
            process.wait(PATIENCE)

    def enter(self, command):
        spaces = f"/proc/{self.holder.pid}/ns"
        words = ["nsenter", f"--target={self.holder.pid}", "--net", "--uts", "--mount"]
        words += [f"--pid={spaces}/pid_for_children", f"--wd={self.folder}"]
        words += [] if IS_ROOT else ["--user", "--preserve-credentials"]
        return [*words, *command]

    def start(self, name, command, env=None):
        """Its output goes to NAME.log."""
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                self.enter(command),
                env=self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.started.append(process)
        return process

    def ask(self, *command):
        """The output of a command that must succeed."""
        run = subprocess.run(
            self.enter(command), env=self.env, capture_output=True, text=True, timeout=PATIENCE
        )
        assert run.returncode == 0, f"{command}: {run.stderr}{self.logs()}"
        return run.stdout.strip()

    def wait_for(self, what, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"waited in vain for {what}{self.logs()}"
            time.sleep(0.05)

    def logs(self):
        ends = ((log.name, log.read_text()[-2000:]) for log in sorted(self.folder.glob("*.log")))
        return "".join(f"\n--- {name}\n{end}" for name, end in ends)


class LauncherTest(unittest.TestCase):
    def setUp(self):
        self.box = Sandbox(self.addCleanup)
        self.out = self.box.folder / "run"
        self.arguments = [*DIGITS, "--out", self.out]

    def summary(self):
        return json.loads((self.out / "summary.json").read_text())

    def events(self, kind):
        path = self.out / "events.jsonl"
        # The last line may be half written.
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def wait_for_steps(self):
        before = len(self.events("step"))
        self.box.wait_for("training", lambda: len(self.events("step")) >= before + 20)

    def assert_exit(self, status, *processes):
        self.box.wait_for("the end", lambda: all(it.poll() is not None for it in processes))
        statuses = [it.returncode for it in processes]
        self.assertEqual(statuses, [status] * len(processes), self.box.logs())

    def assert_trained(self, *, nodes, ranks, starts=1, more=()):
        """Every task joined at each start, every rank computed, and the bits are one process's."""
        summary = self.summary()
        self.assertEqual(summary["weights_sha256"], weights_of_one_process(*more))
        self.assertEqual([count > 0 for count in summary["micro_batches"]], [True] * ranks)
        joined = sorted(event["node"] for event in self.events("node_joined"))
        self.assertEqual(joined, sorted([*range(1, nodes)] * starts))
        self.assertEqual(self.events("fault"), [])

    def assert_resumed(self, times):
        """Each time from the very step that it had stopped at, so no step was made twice."""
        steps = [event["step"] for event in self.events("step")]
        self.assertEqual(steps, [*range(1, self.summary()["steps"] + 1)])
        resumed = [event["step"] for event in self.events("resumed")]
        self.assertEqual([0 < step < len(steps) for step in resumed], [True] * times, resumed)

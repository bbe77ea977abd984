"""The wheel of `./x dist`, in a fresh virtual environment with the oldest PyTorch that it takes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PATIENCE = 900


def children(pid):
    lists = (it.read_text() for it in Path(f"/proc/{pid}/task").glob("*/children"))
    return [int(it) for it in " ".join(lists).split()]


class Wheel(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.home = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        (wheel,) = ROOT.glob("target/dist/*.whl")
        subprocess.run([sys.executable, "-m", "venv", cls.home / "venv"], check=True)
        install = [cls.home / "venv/bin/pip", "install", "--quiet", "--no-compile", wheel]
        subprocess.run([*install, "-r", HERE / "requirements.txt"], check=True)
        shutil.copy(HERE / "fine_tune.py", cls.home)
        # Nothing of the checkout, and no Rust.
        kept = {k: it for k, it in os.environ.items() if not k.startswith(("TRAINER", "PYTHON"))}
        cls.environment = kept | {"PATH": str(cls.home / "venv/bin")}

    def start(self, *words, folder=None):
        log = self.enterContext(tempfile.TemporaryFile("w+"))
        process = subprocess.Popen(
            words, cwd=folder or self.home, env=self.environment, stdout=log, stderr=log
        )
        process.log = log
        self.addCleanup(process.kill)
        return process

    def finish(self, process):
        status = process.wait(PATIENCE)
        process.log.seek(0)
        self.assertEqual(status, 0, said := process.log.read())
        return said

    def events(self, out, kind):
        path = self.home / out / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [it for it in map(json.loads, lines) if it["event"] == kind]

    def wait_for(self, process, out, kind, count):
        deadline = time.monotonic() + PATIENCE
        while len(self.events(out, kind)) < count:
            if process.poll() is not None or time.monotonic() > deadline:
                self.fail(f"no {kind} number {count}:\n{self.finish(process)}")
            time.sleep(0.02)

    def assert_survives(self, name):
        calm = self.start("python", "fine_tune.py", name, f"{name}-calm")
        process = self.start("python", "fine_tune.py", name, name)
        self.wait_for(process, name, "step", 1)
        ranks = {it["rank"]: it["pid"] for it in self.events(name, "rank_started")}
        (server,) = children(ranks[0])
        for worker in children(server):
            os.kill(worker, signal.SIGKILL)
        self.wait_for(process, name, "fault", 1)
        os.kill(ranks[1], signal.SIGKILL)
        self.finish(process)
        self.finish(calm)

        kinds = {it["kind"] for it in self.events(name, "fault")}
        self.assertEqual(kinds, {"plugin_trap", "rank_exit"})
        ours, theirs = (
            json.loads((self.home / out / "summary.json").read_text())
            for out in (name, f"{name}-calm")
        )
        self.assertEqual(ours["weights_sha256"], theirs["weights_sha256"])
        self.assertEqual([it > 0 for it in ours["micro_batches"]], [True, True])
        self.assertGreater(ours["eval"]["accuracy"], 0.9)
        for out in name, f"{name}-calm":
            shutil.rmtree(self.home / out)

    def test_distilbert(self):
        self.assert_survives("distilbert")

    def test_a_resnet_of_timm(self):
        self.assert_survives("resnet18")

    def test_it_has_the_command_and_its_types(self):
        self.assertIn("trainer 0.", self.finish(self.start("trainer", "--version")))
        self.assertEqual(len(list(self.home.glob("venv/lib/*/site-packages/trainer/py.typed"))), 1)

    def test_capture_holds_for_this_pytorch_too(self):
        command = ["python", "-B", "-m", "unittest"]
        modules = ["test_operations", "test_capture"]
        folder = ROOT / "tests/package"
        for process in [self.start(*command, it, folder=folder) for it in modules]:
            self.finish(process)

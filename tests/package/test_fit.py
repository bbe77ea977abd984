"""`fit` as a script or a notebook uses it: stopping, resuming, and telling one run from another."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.utils.data import Subset, TensorDataset

import trainer
from support import Between, Case, classified, command, events, plain, processes_of, wait_for

SCRIPT = Path(__file__).with_name("script.py")


def hash_of(out):
    return json.loads(Path(out, "summary.json").read_text())["weights_sha256"]


class Scripts(Case):
    def start_slowly(self):
        Path("slowly").touch()
        before, process = len(events("run", "step")), self.start(SCRIPT, "run")
        wait_for("steps", lambda: len(events("run", "step")) > before + 1 or process.poll())
        return process

    def on_a_terminal(self, *words):
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 100))
        said = b""
        with subprocess.Popen([sys.executable, *words], stdout=theirs, stderr=theirs) as process:
            os.close(theirs)
            with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
                while piece := terminal.read(1 << 16):
                    said += piece
        self.assertEqual(process.returncode, 0, said)
        return said.decode()

    def test_the_same_script_resumes_after_ctrl_c_and_after_a_kill(self):
        # As in a notebook, the classes are in no file.
        calm = self.on_a_terminal("-c", SCRIPT.read_text(), "calm")
        self.assertRegex(calm, r"100%.*100/100")

        process = self.start_slowly()
        os.killpg(process.pid, signal.SIGINT)
        self.assertIn("interrupted", self.assert_exit(process, 1))
        stopped = events("run", "step")[-1]["step"]
        self.assertEqual(events("run", "checkpoint")[-1]["step"], stopped)

        process = self.start_slowly()
        process.kill()
        wait_for("all processes to end", lambda: not processes_of(Path.cwd()))

        Path("slowly").unlink()
        said = self.assert_exit(self.start(SCRIPT, "run"), 0)
        first, second = (it["step"] for it in events("run", "resumed"))
        self.assertTrue(0 < stopped == first <= second < 100)
        self.assertEqual(hash_of("run"), hash_of("calm"))
        self.assertIn(re.search(r"sum \S+", calm)[0], said)
        self.assertEqual(len(list(Path("run/fit").iterdir())), 1)
        self.assertEqual(command("status", "run").returncode, 0)

    def test_importing_it_does_not_import_pytorch(self):
        code = "import sys, trainer; sys.exit('torch' in sys.modules)"
        self.assert_exit(self.start("-c", code), 0)


class Identity(Case):
    def again(self, seed=0, model=None, data=None, loss=F.cross_entropy, epochs=1, **options):
        torch.manual_seed(seed)
        self.model = (model or plain)()
        train = {"epochs": epochs, "batch": 20, "micro_batch": 3}
        options = {"resume": None} | options
        return self.fit(self.model, data or classified(), train, loss=loss, **options)

    def test_another_run_is_refused_and_the_folder_stays(self):
        first = self.again().summary["weights_sha256"]
        features, labels = classified().tensors
        for options, words in [
            ({"seed": 1}, ["other weights", "resume=True", "overwrite=True"]),
            ({"model": lambda: Between(lambda _, x: x.relu())}, ["computes something else"]),
            ({"loss": lambda *it: 2 * F.cross_entropy(*it)}, ["computes something else"]),
            ({"data": Subset(classified(), range(22))}, ["had 23 samples, and now has 22"]),
            ({"data": TensorDataset(-features, labels), "resume": True}, ["sample 0"]),
            ({"config": {"seed": 5}}, ["seed", "overwrite=True"]),
        ]:
            with self.subTest(words[0]), self.refused(trainer.ConfigError, *words):
                self.again(**options)
        self.assertEqual(hash_of("run"), first)

        # The same samples in another object are the same data, and the checkpoint wins.
        self.again(seed=1, data=list(classified()), epochs=2, resume=True)
        self.assertEqual([it["step"] for it in events("run", "step")], [1, 2, 3, 4])
        resumed = self.model.state_dict()
        self.again(epochs=2, overwrite=True)
        torch.testing.assert_close(resumed, self.model.state_dict(), atol=0, rtol=0)

    def test_a_classifier_gets_its_accuracy(self):
        run = self.again(eval_data=classified(), config={"checkpoint": {"best": ["accuracy"]}})
        features, labels = classified().tensors
        correct = (self.model(features).argmax(1) == labels).sum().item()
        self.assertAlmostEqual(run.summary["eval"]["accuracy"], correct / 23)

    def test_a_mistake_in_the_config_is_an_exception_and_leaves_nothing(self):
        with self.refused(trainer.ConfigError, "config", "learning_rate"):
            self.again(config={"optimizer": {"kind": "sgd", "learning_rate": 0.1}})
        self.assertFalse(Path("run").exists())


CONFIG = """
model = { plugin = "torch", path = "net" }
data.train = { plugin = "npy", path = "data.npz" }
loss = { plugin = "cross-entropy" }
optimizer = { kind = "sgd", lr = 0.1 }
train = { max_steps = 1, batch = 23, micro_batch = 3 }
"""


class Capture(Case):
    def test_a_config_trains_it_with_no_python(self):
        model, (features, labels) = plain(), classified().tensors
        model.first.bias.requires_grad_(False)
        trainer.capture(model, (features[:2],), "net")
        np.savez("data.npz", x=features, y=labels)
        Path("trainer.toml").write_text(CONFIG)
        for words in (
            ["--out=run", "--device=cpu"],
            ["plugin", "check", "torch", "--kind=model", "--config=trainer.toml"],
        ):
            ended = command(*words)
            self.assertEqual(ended.returncode, 0, ended.stdout + ended.stderr)

        F.cross_entropy(model(features), labels).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        torch.testing.assert_close(load_file("run/model.safetensors"), dict(model.state_dict()))

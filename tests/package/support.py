"""A scratch folder for each test, and plain PyTorch to hold `fit` to."""

import contextlib
import copy
import io
import json
import os
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import trainer
from trainer._binary import program

# In seconds.
PATIENCE = 240


class Between(nn.Module):
    """A linear layer, `middle(self, x)`, and a head."""

    def __init__(self, middle, **parts):
        super().__init__()
        self.first, self.head, self.middle = nn.Linear(4, 6), nn.Linear(6, 3), middle
        for name, part in parts.items():
            is_buffer = isinstance(part, torch.Tensor) and not isinstance(part, nn.Parameter)
            (self.register_buffer if is_buffer else self.__setattr__)(name, part)

    def forward(self, x):
        return self.head(self.middle(self, self.first(x)))


def plain():
    return Between(lambda _, x: x.tanh())


def classified(count=23):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randn(count, 4, generator=generator), torch.arange(count) % 3)


def events(out, name):
    path = Path(out, "events.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [it for it in map(json.loads, lines) if it["event"] == name]


def wait_for(what, found):
    deadline = time.monotonic() + PATIENCE
    while not (result := found()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.02)
    return result


def command(*words):
    """Runs the binary."""
    return subprocess.run([program(), *words], capture_output=True, text=True, timeout=PATIENCE)


def processes_of(folder):
    """Those whose command line names it."""

    def names_it(process):
        with contextlib.suppress(OSError):
            return os.fsencode(folder) in (process / "cmdline").read_bytes()

    return [it.name for it in Path("/proc").glob("[0-9]*") if names_it(it)]


class Case(unittest.TestCase):
    def setUp(self):
        self.enterContext(contextlib.chdir(self.enterContext(tempfile.TemporaryDirectory())))
        self.said = self.enterContext(contextlib.redirect_stdout(io.StringIO()))
        self.enterContext(contextlib.redirect_stderr(self.said))
        torch.manual_seed(0)

    def refused(self, kind, *parts):
        @contextlib.contextmanager
        def check():
            with self.assertRaises(kind) as caught:
                yield
            for part in parts:
                self.assertIn(part, str(caught.exception))

        return check()

    def start(self, *words):
        return self.start_command(sys.executable, *words)

    def start_command(self, *words):
        """It has a process group of its own, as from a shell, and writes to `said.txt`."""
        with Path("said.txt").open("w") as said:
            # A shell's background job ignores SIGINT, and its children would too.
            command = ["env", "--default-signal=INT", *words]
            process = subprocess.Popen(command, stdout=said, stderr=said, process_group=0)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)
        return process

    def assert_exit(self, process, status):
        ended, said = process.wait(PATIENCE), Path("said.txt").read_text()
        self.assertEqual(ended, status, said)
        return said

    def fit(self, model, data, train=None, config=None, **options):
        """Two steps of seven micro-batches, and then a short one."""
        settings = {
            "optimizer": {"kind": "sgd", "lr": 0.1, "weight_decay": 0.01},
            "sampler": {"plugin": "sequential"},
            "train": {"epochs": 1, "batch": 20, "micro_batch": 3} if train is None else train,
        }
        options = {"out": "run", "device": "cpu", "overwrite": "resume" not in options} | options
        return trainer.fit(model, data, config=settings | (config or {}), **options)

    def assert_trains_as_pytorch(self, model, data, loss, train=None, collate_fn=None, **options):
        """PyTorch takes each batch whole."""
        twin = copy.deepcopy(model)
        run = self.fit(
            model, data, train, loss=loss, eval_data=data, collate_fn=collate_fn, **options
        )
        batch = train["batch"] if train else 20

        def batches():
            for start in range(0, len(data), batch):
                items = [data[nth] for nth in range(start, min(start + batch, len(data)))]
                given = (collate_fn or default_collate)(items)
                if loss:
                    yield loss(twin(given[0]), given[1]), len(items)
                else:
                    yield (
                        (twin(*given) if isinstance(given, list | tuple) else twin(**given).loss),
                        len(items),
                    )

        optimizer = torch.optim.SGD(twin.parameters(), 0.1, weight_decay=0.01)
        if not twin.training:
            twin.train()
        steps = iter(events("run", "step"))
        for value, _ in batches():
            self.assertAlmostEqual(
                next(steps)["loss"], value.item(), delta=1e-4 * (1 + abs(value.item()))
            )
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=3e-5, rtol=1e-4)
        twin.eval()
        with torch.no_grad():
            self.evaluated = [(value.item(), size) for value, size in batches()]
        return run

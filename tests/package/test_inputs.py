"""What a script hands to the package is taken as it was meant, and what is its own stays."""

import ctypes
import multiprocessing
import signal
import subprocess
import tarfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import trainer
from support import Between, Case, classified, events, plain
from trainer import _objects
from trainer._calling import Convention


class Conditioned(nn.Linear):
    def forward(self, x, target, labels):
        return F.cross_entropy(super().forward(x) + target[:, None] * x[:, :3], labels)


class Arguments(Case):
    def test_labels_are_the_target_of_an_item_that_also_has_target(self):
        items = [{"x": x, "labels": y, "target": (y + 1) % 3} for x, y in classified(6)]
        model = Conditioned(4, 3)
        batch = torch.utils.data.default_collate(items)
        expected = model(**batch).item()
        self.fit(model, items)
        self.assertAlmostEqual(events("run", "step")[0]["loss"], expected, places=5)

        convention = Convention.find(plain(), batch, has_own_loss=False)
        torch.testing.assert_close(convention.name(batch)["target"], batch["labels"])
        convention.call(plain(), convention.name(batch))

    def test_labels_that_may_be_an_input_are_refused(self):
        model = nn.Module()
        model.forward = lambda x, labels: x
        batch = dict.fromkeys(["x", "labels", "target"], torch.zeros(2))
        with self.refused(trainer.ConfigError, "both `labels` and `target`"):
            Convention.find(model, batch, has_own_loss=False)

    def test_one_key_to_ignore_is_a_whole_key(self):
        trainer.write_shards([{"x": 1.0, "label": 0, "label_name": "a"}], "s", ignore="label_name")
        with tarfile.open("s/000000.tar") as shard:
            self.assertCountEqual(shard.getnames(), ["0.input.npy", "0.cls"])

    def test_one_folder_of_plugins_is_a_whole_path(self):
        with patch("trainer._job.run", side_effect=EOFError) as run, self.assertRaises(EOFError):
            self.fit(plain(), classified(), loss=F.cross_entropy, plugins="mine")
        self.assertEqual(
            [it for it in run.call_args.args[2] if "plugins" in it], ["--plugins=mine"]
        )

    def test_tensors_at_one_address_keep_their_lengths(self):
        array = np.arange(1000, dtype=np.float32)
        tensors = [torch.from_numpy(array[:800]), torch.from_numpy(array)]
        _objects.dump(tensors, Path("objects"))
        torch.testing.assert_close(_objects.load(Path("objects"))[0], tensors)


class Folder(Case):
    def again(self, weight):
        # It is too large for a float32, and so is stored among the constants.
        model = Between(lambda _, x: x.tanh(), salt=torch.randint(1 << 40, 1 << 50, (2,)))
        loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, weight]))
        return self.fit(model, classified(), loss=loss, resume=True)

    def test_a_changed_constant_is_refused_and_other_weights_are_not(self):
        self.again(5.0)
        with self.refused(trainer.ConfigError, "a constant", "overwrite=True"):
            self.again(10.0)
        self.again(5.0)

    def test_only_drafts_are_removed(self):
        logs = Path("run/fit/20240131/events")
        logs.parent.mkdir(parents=True)
        logs.touch()
        for _ in range(2):
            self.fit(plain(), classified(), loss=F.cross_entropy)
        self.assertTrue(logs.exists())
        self.assertEqual(len(list(Path("run/fit").iterdir())), 2)


class Spawning:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 0:
            self.stop_children()
            self.read_through_signals()
        return classified()[index]

    def stop_children(self):
        program = subprocess.Popen(["sleep", "60"])
        program.terminate()
        assert program.wait(10) == -signal.SIGTERM
        fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        fork.start()
        fork.terminate()
        fork.join(10)
        assert fork.exitcode == -signal.SIGTERM

    def read_through_signals(self):
        kills = "for it in INT TERM HUP USR1 USR2 XCPU; do kill -$it $PPID; sleep .02; done"
        with subprocess.Popen(["sh", "-c", f"{kills}; echo"], stdout=subprocess.PIPE) as shell:
            byte = ctypes.create_string_buffer(1)
            assert ctypes.CDLL(None).read(shell.stdout.fileno(), byte, 1) == 1


class Signals(Case):
    def test_a_worker_survives_the_signals_that_stop_its_children(self):
        run = self.fit(plain(), Spawning(), loss=F.cross_entropy)
        self.assertEqual((run.summary["skipped_samples"], events("run", "fault")), ([], []))

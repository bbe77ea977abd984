"""The user's dataset runs as it is, and is supervised as a plugin is."""

import ctypes
import os
import random
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

import trainer
from support import Case, classified, command, events, plain, processes_of, wait_for

# Seven micro-batches a step.
TRAIN = {"epochs": 6, "batch": 21, "micro_batch": 3}
LIMITS = {"plugin_call": "2s", "plugin_memory": "200MiB"}
HOARD = []
# These end other workers too, so each has an epoch to itself.
LATER = {"kill_server": 3, "kill_rank": 5}


def hang():
    time.sleep(1000)


def spin():
    while True:
        pass


def segfault():
    ctypes.string_at(0)


def fail():
    raise ValueError("no such picture")


def leak():
    for _ in range(100):
        HOARD.append(np.ones(10 << 20, np.uint8))
        time.sleep(0.01)


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_server():
    os.kill(os.getppid(), signal.SIGKILL)
    hang()


def kill_rank():
    stat = Path(f"/proc/{os.getppid()}/stat").read_text()
    os.kill(int(stat.rpartition(") ")[2].split()[1]), signal.SIGKILL)
    hang()


def count_visit(place):
    """Counts from 1, over all processes."""
    with Path(f"visits-{place}").open("ab", buffering=0) as visits:
        visits.write(b"x")
        return visits.tell()


def file_at(address):
    """That which this process maps there."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(it, 16) for it in line.split()[0].split("-"))
        if start <= address < end:
            return line


class Noisy:
    """It draws from every generator. A fault fires once, unless its sample is `broken`."""

    def __init__(self, faults=None, broken=()):
        self.data, self.faults, self.broken = classified(210), faults or {}, broken
        self.generator = np.random.default_rng()

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + self.generator.random() + torch.rand(4)
        if fault := self.faults.get(index):
            is_due = count_visit(index) == LATER.get(fault.__name__, 1)
            if is_due or index in self.broken:
                fault()
        features, label = self.data[index]
        return features + noise, label


class Workers(Case):
    def train(self, data, limits=None, **options):
        torch.manual_seed(0)
        config = {"limits": LIMITS | (limits or {})} | options.pop("config", {})
        return self.fit(plain(), data, TRAIN, config, loss=F.cross_entropy, **options)

    def test_each_fault_is_named_and_the_bits_stay(self):
        calm = self.train(Noisy(), config={"loader": {"threads": 1}})
        expected = {
            30: (hang, "plugin_timeout", "limits.plugin_call"),
            51: (spin, "plugin_timeout", "limits.plugin_call"),
            72: (segfault, "plugin_trap", "Segmentation fault"),
            93: (fail, "plugin_error", "ValueError: no such picture"),
            114: (leak, "plugin_memory", "limits.plugin_memory"),
            135: (killed, "plugin_trap", "signal 9"),
            156: (kill_server, "io", "the process that starts workers has ended"),
        }
        faults = {index: it[0] for index, it in expected.items()} | {200: kill_rank}
        run = self.train(Noisy(faults), ranks=3, config={"loader": {"threads": 2}})

        self.assertEqual(run.summary["weights_sha256"], calm.summary["weights_sha256"])
        self.assertEqual(run.summary["skipped_samples"], [])
        self.assertTrue(all(run.summary["micro_batches"]))
        reported = events("run", "fault")
        self.assertIn("rank_exit", [it["kind"] for it in reported])
        for index, (fault, kind, words) in expected.items():
            with self.subTest(fault.__name__):
                (own,) = (it for it in reported if it.get("index") == index)
                self.assertEqual(own["kind"], kind)
                self.assertIn(words, own["message"])
                if fault not in (killed, kill_server):
                    frames = [it.partition(":")[0] for it in own["backtrace"]]
                    wanted = [f"{name} ({__file__}" for name in (fault.__name__, "__getitem__")]
                    self.assertEqual(frames[-2:], wanted)
        wait_for("the workers to end", lambda: not processes_of(Path.cwd()))

    def test_a_loss_in_a_worker_survives_faults(self):
        def bits(faults, ranks):
            script = os.getpid()

            def loss(output, target):
                scale = float(output.detach().abs().mean()) + random.random()
                if faults and os.getpid() != script:
                    faults.get(count_visit("loss"), lambda: None)()
                return F.cross_entropy(output * scale, target)

            torch.manual_seed(0)
            config = {"limits": LIMITS}
            run = self.fit(plain(), classified(42), TRAIN, config, loss=loss, ranks=ranks)
            self.assertTrue(all(run.summary["micro_batches"]))
            return run.summary["weights_sha256"]

        # Each strikes one rank, so the others are left waiting for it. They are steps apart, since
        # a lost rank ends the others' calls, and a crash in an abandoned call is no fault.
        self.assertEqual(bits({}, 1), bits({1: segfault, 15: kill_rank}, 3))
        kinds = {it["kind"] for it in events("run", "fault")}
        self.assertEqual(kinds, {"plugin_trap", "rank_exit"})

    def test_a_sample_that_always_fails_is_skipped_and_can_be_replayed(self):
        run = self.train(
            Noisy({1: fail, 50: segfault}, broken=[1, 50]), {"bad_samples": 0.01}, ranks=2
        )
        self.assertEqual(sorted(it["index"] for it in events("run", "set_aside")), [1, 50])
        self.assertEqual(len(run.summary["skipped_samples"]), 2)
        number = next(it["number"] for it in events("run", "fault") if it["index"] == 1)
        replayed = command("replay", "run", f"--fault={number}", "--allow-python")
        self.assertEqual(replayed.returncode, 3)
        self.assertIn("no such picture", replayed.stderr)

        with self.refused(trainer.TrainingError, "limits.bad_samples", "no such picture"):
            self.train(Noisy({50: fail, 51: fail}, broken=[50, 51]), {"bad_samples": 0})

    def test_a_dataset_that_hangs_from_the_start_does_not_hang_the_script(self):
        data = Noisy(dict.fromkeys(range(210), hang), broken=range(210))
        with self.refused(trainer.ConfigError, "dataset", "limits.plugin_call", "at hang ("):
            self.train(data, {"plugin_call": "200ms"})
        self.assertFalse(Path("run").exists())

    def test_starting_counts_against_its_limit(self):
        class Slow(Noisy):
            def __setstate__(self, state):
                hang()

        with self.refused(trainer.ConfigError, "did not start within 1s (limits.startup)"):
            self.train(Slow(), {"startup": "1s"})
        wait_for("the workers to end", lambda: not processes_of(Path.cwd()))

    def test_a_worker_is_like_the_script_shares_tensors_and_is_not_forked_beside_a_thread(self):
        class Watching(Noisy):
            def __setstate__(self, state):
                self.__dict__ = state | {"opened_by": os.getpid()}
                threading.Thread(target=hang, daemon=True).start()

            def __getitem__(self, index):
                import beside_the_script

                assert self.opened_by == os.getpid(), "forked"
                assert file_at(self.data.tensors[0].data_ptr()).endswith("datasets.pickle")
                assert sys.argv == ["train.py", "--size", "3"]
                assert (os.environ["FLAVOUR"], Path.cwd()) == ("plain", beside_the_script.HOME)
                return super().__getitem__(index)

        Path("code").mkdir()
        Path("code/beside_the_script.py").write_text(
            "from pathlib import Path\nHOME = Path(__file__).resolve().parents[1]"
        )
        self.enterContext(patch.object(sys, "argv", ["train.py", "--size", "3"]))
        self.enterContext(patch.object(sys, "path", [*sys.path, "code"]))
        self.enterContext(patch.dict(os.environ, FLAVOUR="plain"))
        self.train(Watching(), config={"loader": {"threads": 1}})
        self.assertEqual((len(events("run", "step")), events("run", "fault")), (60, []))

    def test_a_sample_gets_other_numbers_in_each_epoch(self):
        class Telling(Noisy):
            def __getitem__(self, index):
                draws = random.random(), np.random.rand(), self.generator.random(), torch.rand([])
                with Path("draws.txt").open("a") as file:
                    print(*map(float, draws), file=file)
                return self.data[index]

        self.train(Telling())
        draws = np.loadtxt("draws.txt")
        for column in draws.T:
            self.assertGreater(len(set(column)), 0.99 * 6 * 210)

    def test_nothing_is_unpickled_without_the_flag(self):
        class Marking(Noisy):
            def __setstate__(self, state):
                self.__dict__ = state
                Path("unpickled").touch()

        run = self.train(Marking({50: fail}), eval_data=classified())
        shutil.copy("run/config.toml", "again.toml")
        commands = [
            ["eval", "run"],
            ["predict", "run", "--out=scores.csv"],
            ["replay", "run", "--fault=1"],
            ["--config=again.toml", "--out=again"],
            ["--config=again.toml", "--out=again", "--dry-run"],
        ]
        Path("unpickled").unlink()
        for words in commands:
            refused = command(*words)
            self.assertEqual(refused.returncode, 2, words)
            self.assertIn("pass --allow-python", refused.stderr)
        self.assertFalse(Path("unpickled").exists())
        self.assertEqual(command("export", "run", "--out=net.safetensors").returncode, 0)

        for words in commands[:4]:
            allowed = command(*words, "--allow-python")
            self.assertEqual(allowed.returncode, 0, allowed.stderr)
        self.assertTrue(Path("unpickled").exists())
        self.assertEqual(len(Path("scores.csv").read_text().splitlines()), 1 + 23)
        self.assertIn(run.summary["weights_sha256"], Path("again/summary.json").read_text())

    def test_what_has_no_indices_is_refused(self):
        class Stream(IterableDataset):
            def __iter__(self):
                return iter(classified())

        with self.refused(trainer.ConfigError, "an iterable has no indices", "write_shards"):
            self.train(Stream())
        with self.refused(trainer.ConfigError, "the DataLoader's `dataset`"):
            self.train(DataLoader(classified()))
        locked = Noisy()
        locked.lock = threading.Lock()
        with self.refused(trainer.ConfigError, "cannot be sent to a worker", "on first use"):
            self.train(locked)

"""Runs of the binary on configs, with no `fit`."""

import json
from pathlib import Path

import tomli_w
from safetensors.torch import load_file

from support import Case, command, events

SGD = {"kind": "sgd", "lr": 0.1}


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class ConfigCase(Case):
    def ask(self, *words, status=0):
        done = command(*map(str, words))
        self.assertEqual(done.returncode, status, done.stderr)
        return done

    def assert_says(self, done, *parts):
        for part in parts:
            self.assertIn(part, done.stdout + done.stderr)

    def train(self, config, *words, out="run", status=0):
        usual = {"loss": {"plugin": "cross-entropy"}, "optimizer": SGD}
        Path("trainer.toml").write_text(tomli_w.dumps(usual | config))
        return self.ask("--device=cpu", "--overwrite", "--out", out, *words, status=status)

    def summary(self, run="run"):
        return json.loads(Path(run, "summary.json").read_text())

    def weights(self, run="run"):
        return load_file(f"{run}/model.safetensors")

    def losses(self, run="run"):
        return [it["loss"] for it in events(run, "step")]

    def predict(self, *words, run="run"):
        lines = self.ask("predict", run, "--format=jsonl", "--device=cpu", *words).stdout
        return [json.loads(line) for line in lines.split("\n")[:-1]]

    def assert_same_bits(self, run, other):
        """Every rank of `other` must have had a part."""
        self.assertEqual(*(self.summary(it)["weights_sha256"] for it in (run, other)))
        self.assertNotIn(0, self.summary(other)["micro_batches"])

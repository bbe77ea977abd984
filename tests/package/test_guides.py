"""Some guides, as they are written, on less data."""

import csv
import os
import re
import shutil
import subprocess
import sys
import unittest
from pathlib import Path

from configs import ConfigCase
from support import PATIENCE
from trainer._binary import program

ROOT = Path(__file__).resolve().parents[2]


class GuideCase(ConfigCase):
    def copy_examples(self, count):
        """With an `./x data` that makes so many samples."""
        shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("data"))
        Path("x").write_text(
            f'#!/bin/sh\nPYTHONPATH=examples "{sys.executable}" -m make_data "$2" --count {count}\n'
        )
        Path("x").chmod(0o755)

    def follow(self, guide, count):
        """Takes a guide's name or path, and gives what its commands and programs print."""
        self.copy_examples(count)
        page = guide if guide.endswith(".md") else f"docs/examples/{guide}.md"
        environment = os.environ | {"PATH": f"{Path(program()).parent}:{os.environ['PATH']}"}
        said, text = "", (ROOT / page).read_text()
        for language, code in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
            words = ["sh", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
            done = subprocess.run(
                words, capture_output=True, text=True, env=environment, timeout=2 * PATIENCE
            )
            self.assertEqual(done.returncode, 0, done.stderr)
            said += done.stdout
        return said


class Guides(GuideCase):
    def rows_of(self, path):
        return list(csv.DictReader(Path(path).read_text().splitlines()))

    def test_topics(self):
        said, predicted = self.follow("topics", 48), self.rows_of("topics.csv")
        self.assertRegex(said, r"'label': '(network|files|numbers|windows|concurrency|mail)'")
        right = [it["class"] == it["target.class"] for it in predicted]
        self.assertAlmostEqual(sum(right) / 12, self.summary("runs/topics")["eval"]["accuracy"])

    def test_chat(self):
        self.assertIn("<|im_start|>assistant\n", self.follow("chat", 24))
        losses = self.losses("runs/chat")
        self.assertLess(self.summary("runs/chat")["eval"]["loss"], losses[0] - 0.5)

    def test_faster_rcnn(self):
        self.follow("faster-rcnn", 48)
        self.assertEqual(len(Path("boxes.jsonl").read_text().splitlines()), 8)
        self.assertLessEqual(
            {"map", "loss_box_reg"}, self.summary("runs/faster-rcnn")["eval"].keys()
        )

    def test_tables(self):
        self.follow("tables", 0)
        predicted = self.rows_of("passengers.csv")
        self.assertEqual(len(predicted), 262)
        self.assertGreater(sum(it["class"] == it["target.class"] for it in predicted) / 262, 0.75)

    @unittest.skipUnless(Path("/usr/share/datasets/fashion-mnist").exists(), "no Fashion-MNIST")
    def test_recipe(self):
        self.assertRegex(self.follow("recipe", 64), r"optimizer\.lr +0\.004 +0\.0004")
        self.assertGreater(self.summary("runs/slower")["eval"]["accuracy"], 0.25)
        self.assertIn("runs/slower", Path("compared.html").read_text())

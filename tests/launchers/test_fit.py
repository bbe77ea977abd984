"""A script that calls `trainer.fit`, under torchrun and under Slurm."""

import json
import re
import sys
from pathlib import Path

import test_slurm
from support import SECRET, LauncherTest, need

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = ROOT / "tests/package/script.py"


class Fit(LauncherTest):
    def test_all_processes_train_the_first_ones_weights(self):
        need("torchrun")
        test_slurm.start_slurm(self.box)
        self.box.env["PYTHONPATH"] = str(ROOT / "python")
        launches = {
            "alone": ([sys.executable], {}),
            # Processes of one machine need no secret of the user's.
            "torchrun": (["torchrun", "--nproc-per-node=2"], {}),
            "srun": (["srun", "-N2", "--ntasks-per-node=1", sys.executable], SECRET),
        }
        hashes, sums = set(), []
        for name, (launcher, variables) in launches.items():
            self.out = self.box.folder / name
            self.assert_exit(0, self.box.start(name, [*launcher, SCRIPT, name], variables))
            summary = json.loads((self.out / "summary.json").read_text())
            self.assertEqual(sum(map(bool, summary["micro_batches"])), 1 if name == "alone" else 2)
            hashes.add(summary["weights_sha256"])
            sums += re.findall(r"sum (-?[\d.]+)", (self.box.folder / f"{name}.log").read_text())
        self.assertEqual((len(hashes), len(sums), len(set(sums))), (1, 5, 1), self.box.logs())

    def test_a_machine_without_the_folder_is_not_left_with_an_untrained_model(self):
        job = SECRET | {
            "PYTHONPATH": str(ROOT / "python"),
            "TRAINER_NODES": "2",
            "TRAINER_COORDINATOR": "127.0.0.1:29501",
        }
        first, second = (
            self.box.start(out, [sys.executable, SCRIPT, out], job | {"TRAINER_NODE_RANK": node})
            for node, out in [("0", "run"), ("1", "elsewhere")]
        )
        self.assert_exit(0, first)
        self.assert_exit(1, second)
        self.assertEqual(self.summary()["status"], "finished")
        self.assertIn("the model here is untrained", self.box.logs())
